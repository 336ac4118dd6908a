"""A call that recurs becomes a straight-line function, which must give just what the call gave the first time."""

import threading
import warnings

import numpy as np
import pytest
from numpy_calls import CALLS, LAYOUTS, find, operands
from truth import F32, assert_equal, values

import qarray as qa
from qarray._array import handlers
from qarray._engine import planning, shortcuts
from qarray._ir.operations import UFUNCS

STORAGES = [
    "int8",
    "uint8",
    "int16",
    "int4",
    "uint3",
    "int32",
    "nf4",
    "float8_e4m3fn",
    "float16",
    "bfloat16",
    "float32",
]


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(shortcuts, "HOT", 1)
    yield
    planning.forget()


def slowly(call):
    """While work is traced, no shortcut is taken."""
    with qa.trace():
        return call()


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, (tuple, list)):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_identical(*pair)
    elif isinstance(expected, qa.QArray):
        assert (found.qtype, found.elastic, found.flags, found.strides) == (
            expected.qtype,
            expected.elastic,
            expected.flags,
            expected.strides,
        )
        assert_equal(found.codes, expected.codes)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found * 1.0, expected * 1.0, 1e-6, 1e-6)  # BLAS orders its sums by their layout
    else:
        assert found == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in CALLS if find(name) in handlers.PLANNED))
def test_a_function(name, layout):
    given = operands(layout) | {"np": np, "f": find(name)}
    for code in (compile(f"f({arguments})", "", "eval") for called, arguments in CALLS if called == name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            expected = slowly(lambda: eval(code, given))  # noqa: B023
            for _ in range(3):
                assert_identical(eval(code, given), expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_every_ufunc_on_rows_and_columns_with_changing_numbers(storage, rng):
    q = qa.quantize(rng.normal(size=(5, 5)), storage)
    with np.errstate(all="ignore"):
        for ufunc in UFUNCS:
            for i, number in enumerate((0.5, -3, np.float64(0.1), 0.0, -0.0)):
                for given in ((q[i], q[4 - i]), (q[:, i], number), (number, q[i, ::-1]))[: 2 * ufunc.nin - 1]:
                    given = given[: ufunc.nin]
                    assert_identical(ufunc(*given), slowly(lambda: ufunc(*given)))  # noqa: B023


@pytest.mark.parametrize(
    "line", ["a[i] + a[j]", "a[i, :4] @ a[j, :4]", "a[:, i].sum()", "np.stack([a[i], a[j]])", "a[i] * (j + 1.5)"]
)
def test_one_shortcut_serves_every_row(line, monkeypatch, rng):
    a = qa.quantize(rng.normal(size=(20, 20)), "int16")
    call, plain = eval(f"lambda a, i, j: {line}"), values(a)
    np.asarray(call(a, 0, 1))
    monkeypatch.setattr(planning, "run", None)
    for i, j in rng.integers(20, size=(30, 2)).tolist():
        np.testing.assert_allclose(np.asarray(call(a, i, j)), call(plain, i, j), 1e-5, 1e-5)


@pytest.mark.parametrize("storage", ["int8", "int4", "float32"])
@pytest.mark.parametrize("scale", [None, 1.0])
def test_writes_that_overlap_or_do_not(storage, scale, rng):
    x = rng.integers(-1, 2, (12, 9)).astype(F32)
    q = qa.quantize(x.astype(int), storage, **{} if storage == "float32" else {"scale": scale})
    for i, j, k in rng.integers(6, size=(200, 3)).tolist():
        for a in (q, x):
            a[i, :4] = a[j, k : k + 4]
            np.minimum(a[k : k + 3, i], a[j : j + 3, i], out=a[i : i + 3, i])
            a[j, k] = -a[i, j] or 1
        assert_equal(values(q), x)


def test_a_shortcut_follows_scales_options_and_elasticity(rng):
    x = rng.normal(size=8).astype(F32)
    a, b = qa.quantize(x), qa.quantize(x)
    for factor in (1, 1, 1e-6, 1, 1e6):
        b *= factor
        assert_identical(a + b, slowly(lambda: a + b))  # noqa: B023
    with qa.options(result="uint8"):
        assert np.exp(a).qtype.storage == "uint8"
    assert np.exp(a).qtype.storage == "float32"
    fixed = qa.quantize(x, scale=a.scale)
    assert [np.copy(q).elastic for q in (a, a, fixed, fixed, a)] == [True, True, False, False, True]


def test_results_share_nothing(rng):
    q = qa.quantize(rng.normal(size=8))
    for call in (lambda: q * 2, lambda: np.zeros_like(q), lambda: np.exp(q), q.dequantize, lambda: np.pad(q, 1)):
        first, second, third = (call() for _ in range(3))
        before = np.array(second)
        third[...] = 1e4 * np.arange(len(third))
        first *= -3
        assert_equal(np.array(second), before)
        assert_equal(np.array(call()), before)


def test_a_view_from_a_shortcut_follows_its_array(rng):
    q = qa.quantize(rng.normal(size=(3, 4)), axis=0)
    views = [q.T for _ in range(3)]
    views[-1][0, 0] = 10
    assert abs(q[0, 0] - 10) < 0.1
    for view in views:
        assert_equal(values(view), values(q).T)


def test_warnings_and_errors_come_every_time():
    q, fixed = qa.quantize([1.0, 2.0]), qa.zeros(2, "int8", scale=0.001)
    for _ in range(4):
        with pytest.warns(qa.RangeWarning, match="saturated 2 of 2") as caught:
            fixed[:] = q
        assert caught[0].filename == __file__
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            fixed[:] = q
        with pytest.raises(np.exceptions.AxisError):
            q.sum(1)
        with pytest.raises(TypeError):
            q.sum(0.0)
        assert q.sum(0) == values(q).sum()
    assert np.geterr()["over"] == "warn"


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("more", [{}, {"missing": True}, {"include_zero": False}])
def test_single_elements(storage, more, rng):
    if more and "int" not in storage:
        pytest.skip("only integers have these")
    q = qa.quantize(rng.normal(size=(7, 5)) + 3 * ("include_zero" in more), storage, **more)
    q = qa.quantize(np.array(q), q.qtype)[::-1, 1:]
    expected = np.array(q)
    assert [[q[i, np.int64(j)] for j in range(-4, 0)] for i in range(7)] == expected.tolist()
    assert type(q[0, 0]) is F32
    with np.errstate(all="ignore"):
        for i, j in np.ndindex(q.shape):
            q[i, j] = number = float(expected[6 - i, j]) * rng.uniform(0.8, 1.1)
            assert q[i, j] == np.array(qa.quantize([number], q.qtype))[0]


def test_an_element_is_never_read_on_other_parameters():
    q, seen, done = qa.quantize(np.ones(64), "int16"), set(), threading.Event()

    def read():
        while not done.is_set():
            seen.update((round(float(q[0])), round(float((q[:2] * 1.0).sum()) / 2)))

    reader = threading.Thread(target=read)
    reader.start()
    with np.errstate(all="ignore"):
        for _ in range(300):
            q[40:] = 64
            q[40:] = 0.3
    done.set()
    reader.join()
    assert seen == {1}
