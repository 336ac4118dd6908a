"""A call gives the same type and values eagerly, compiled and fused."""

import warnings

import numpy as np
import pytest
from numpy_calls import CALLS, LAYOUTS, find, operands
from truth import saturates, values

import qarray as qa
from qarray._array import handlers
from qarray._ir.operations import UFUNCS

HANDLED = {*handlers.ON_DEVICE, *handlers.REARRANGING}
# Their results' shapes depend on values, they give Python's bool, or NumPy does them for these arguments.
NOT_COMPILED = (
    "extract",
    "where",
    "nonzero",
    "flatnonzero",
    "argwhere",
    "allclose",
    "array_equal",
    "array_equiv",
    "partition",
)
FORMULAS = """
    a + b; a - a; a * b; a / b; a * 3; a / -7; a + 273.15; 1 - a; -a; abs(a); a**2; a**0.5; 2**a; a > b; a + v;
    np.maximum(a, 0); np.minimum(a, b); np.maximum(a, 0.3); np.clip(a, -0.5, 0.5); np.where(a > 0, a, -1e9);
    np.where(a > b, a, b); np.where(a > 0, a, 0); np.where(a > 0, np.nan, b); np.where((a > 0) & ~(b > 0), 1.0, a);
    a + np.ones(6); a * np.ones(6, np.float32); a + np.arange(6); qa.prelu(a, 0.25); qa.nn.gelu(a); qa.add(a, b)
"""


def assert_alike(found, expected):
    if isinstance(expected, (tuple, list)):
        assert isinstance(found, type(expected)) and len(found) == len(expected)
        for pair in zip(found, expected):
            assert_alike(*pair)
        return
    assert type(found) is type(expected)
    if isinstance(expected, qa.QArray):
        kinds = [(x.qtype.storage, x.qtype.axis, x.qtype.block_size, x.elastic) for x in (found, expected)]
        assert kinds[0] == kinds[1]
        found, expected = values(found), values(expected)
    if not isinstance(expected, (np.ndarray, np.generic)):
        assert found == expected
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    reach = np.abs(expected * 1.0).max(initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(found * 1.0, expected * 1.0, rtol=2e-6, atol=2e-6 * reach)


def check(text, layout, wrappers, function=None):
    """The arrays are compared too, since a call may write to them."""
    used = [name for name in operands(layout) if name in compile(text, "", "eval").co_names]
    call = eval(f"lambda {', '.join(used)}: {text}", {"np": np, "qa": qa, "f": function})
    found = []
    for wrap in (lambda f: f, *wrappers):
        given = [operands(layout)[name] for name in used]
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", DeprecationWarning)
            found.append((wrap(call)(*given), given))
    for other in found[1:]:
        assert_alike(other, found[0])


def strictly(function):
    return qa.compile(function, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in CALLS))
@pytest.mark.launches_nothing
@saturates
def test_a_function(device, name, layout):
    must_compile = find(name) in HANDLED and name not in NOT_COMPILED
    for arguments in (arguments for called, arguments in CALLS if called == name):
        check(f"f({arguments})", layout, [strictly if must_compile else qa.compile], find(name))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_a_ufunc(device, ufunc, layout):
    for arguments in ["a"] if ufunc.nin == 1 else ["a, b", "a, 0.75", "2, b"]:
        check(f"f({arguments})", layout, [strictly, qa.fuse], ufunc)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("text", [text.strip() for text in FORMULAS.split(";")])
def test_a_formula(device, text, layout):
    check(text, layout, [strictly, qa.fuse])


PICKS = """
    s.max(1, keepdims=True); s.min(); np.sort(s)[:, :1]; s[:, [2]]; np.roll(s, 6, 1); np.concatenate([s, s])[4:];
    np.pad(s, 1)[1:-1, 1:-1]; s.T.reshape(-1).reshape(6, 4).T; np.maximum.reduce(s, 0); np.maximum(s, 0); s.copy()
"""


@pytest.mark.parametrize("step", ["a + b", "a * 3", "a * b", "np.exp(half)", "half @ half.T @ half"])
@pytest.mark.parametrize("pick", [text.strip() for text in PICKS.split(";")])
def test_a_variable_has_one_value(host, step, pick):
    function = eval(f"lambda a, b, half: (lambda s: s == {pick})({step})", {"np": np})
    a, b = (operands("tensor")[name] for name in "ab")
    given = a, b, qa.quantize(b, "float16")
    assert (strictly(function)(*given) == function(*given)).all()


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"missing": True}])
@pytest.mark.parametrize("update", ["*= 0.5", "+= 3", "/= -4"])
@pytest.mark.parametrize("part", ["i", ":, i", "i:", ":i", "i : i + 4"])
def test_an_update_at_a_run_time_position_changes_only_that_part(device, part, update, options):
    names = {}
    exec(f"def step(a, i):\n    a[{part}] {update}", names)
    q, step = qa.quantize(np.random.default_rng(0).normal(size=(8, 8)), "int16", **options), qa.compile(names["step"])
    x = values(q)
    for i in np.int64([1, 3, 2]):
        step(q, i), names["step"](x, i)
        np.testing.assert_allclose(values(q), x, atol=2e-3)
