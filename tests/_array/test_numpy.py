"""NumPy's functions on QArrays give what they give on the values."""

import io
import runpy
import warnings

import numpy as np
import pytest
import truth
from children import ROOT
from numpy_calls import CALLS, ELSEWHERE, LAYOUTS, find, operands
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, saturates, values

import qarray as qa
from qarray._array import handlers, tables
from qarray._array import methods as _methods
from qarray._ir.operations import UFUNCS

SUPPORT = runpy.run_path(str(ROOT / "docs/make_support.py"))
TABLES = {
    "device": {*UFUNCS, *handlers.ON_DEVICE},
    "codes": set(handlers.REARRANGING),
    "values": SUPPORT["on_values"]() | set(handlers.COUNTING),  # test_statistics.py has arrays that are counted
    "refused": set(tables.REFUSED),
}
ELEMENTWISE = sorted(
    {f for f in TABLES["device"] | TABLES["values"] if isinstance(f, np.ufunc) and not f.signature} - {np.ldexp},
    key=lambda ufunc: ufunc.__name__,
)


def test_the_tables_are_disjoint():
    listed = [function for table in TABLES.values() for function in table]
    assert len(listed) == len(set(listed)) > 300


def test_every_function_is_called_below():
    called = {find(name) for name, _ in CALLS} | {*ELEMENTWISE, *handlers.named(ELSEWHERE)}
    assert not (TABLES["device"] | TABLES["codes"] | TABLES["values"]) - called


@pytest.mark.skipif(not np.__version__.startswith("2.4."), reason="the page lists the functions of NumPy 2.4")
def test_the_support_page_is_current():
    assert SUPPORT["PAGE"].read_text(encoding="utf-8") == SUPPORT["page"]()


def assert_same(found, expected, slack=2e-6):
    if isinstance(expected, (tuple, list)):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair, slack)
    elif isinstance(found, qa.QArray):
        assert found.shape == np.shape(expected)
        finite = np.isfinite(expected)
        assert_within_half_a_step(found, expected, slack)
        assert_equal(values(found)[~finite], np.asarray(expected)[~finite])
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
        reach = np.abs(expected[np.isfinite(expected)] * 1.0).max(initial=0)
        np.testing.assert_allclose(found * 1.0, expected * 1.0, rtol=slack, atol=slack * reach)
    else:
        assert found == expected


def check_call(name, arguments, layout):
    function, quantized = find(name), operands(layout)
    plain = {key: values(q) for key, q in quantized.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        expected = eval(f"f({arguments})", {"np": np, "f": function}, plain)
        # What the tables say is done without dequantizing must be.
        has_a_handler = function in TABLES["device"] | TABLES["codes"] and name not in ("where", "argsort")
        with qa.options(fallback="error" if has_a_handler else "allow"):
            found = eval(f"f({arguments})", {"np": np, "f": function}, quantized)
    if name == "unique_values":
        found, expected = np.sort(found), np.sort(expected)
    if expected is None:
        assert_equal(quantized["a"].codes, truth.quantized(plain["a"], quantized["a"].qtype))
    assert_same(found, expected)
    exact = function in TABLES["codes"] and isinstance(found, qa.QArray)
    if exact:
        assert_equal(values(found), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in CALLS))
@saturates
def test_function(host, name, layout):
    for arguments in (arguments for called, arguments in CALLS if called == name):
        check_call(name, arguments, layout)


@pytest.mark.parametrize(
    "name", ["sum", "var", "max", "argmin", "any", "linalg.norm", "take", "concatenate", "pad", "einsum", "where"]
)
def test_function_on_a_device(opencl, name):
    for arguments in (arguments for called, arguments in CALLS if called == name):
        check_call(name, arguments, "rows")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ufunc", ELEMENTWISE, ids=lambda ufunc: ufunc.__name__)
def test_ufunc(host, ufunc, layout):
    a, b = (operands(layout)[name] for name in "ab")
    for args in [(a,)] if ufunc.nin == 1 else [(a, b), (a, 0.75), (2, b), (a, values(b)), (a, a)]:
        with np.errstate(all="ignore"), qa.options(fallback="error" if ufunc in UFUNCS else "allow"):
            found = ufunc(*args)
            expected = ufunc(*(values(x) if isinstance(x, qa.QArray) else x for x in args))
        assert_same(found, expected)
        if ufunc in UFUNCS and expected.dtype == F32:
            assert isinstance(found, qa.QArray) == (not isinstance(args[-1], np.ndarray))


def test_every_elementwise_kernel(opencl):
    """Many to a kernel, chosen by a selector, as compiling each alone would take minutes."""
    rng = np.random.default_rng(1)
    a, b = (random_qarray(rng, "int16", (150,), offset=False) for _ in range(2))
    a[:3] = b[2:5] = 0
    for basic in (True, False):
        every = [ufunc for ufunc, record in UFUNCS.items() if record.basic == basic]
        for some in (every[i : i + 16] for i in range(0, len(every), 16)):

            def chosen(which, a, b, some=some):
                result = a
                for i, ufunc in enumerate(some):
                    result = np.where(which == i, ufunc(*(a, b)[: ufunc.nin]), result)
                return result

            which = np.arange(len(some), dtype=F32)[:, None]
            with np.errstate(all="ignore"):
                found, expected = qa.fuse(chosen)(which, a, b), chosen(which, values(a), values(b))
            for ufunc, row, wanted in zip(some, found, expected):
                np.testing.assert_allclose(row, wanted, *(0, 0) if basic else (2e-6, 1e-6), err_msg=ufunc.__name__)


@pytest.mark.parametrize(("storage", "axis", "block_size"), [("uint8", None, None), ("int4", 1, 20)])
def test_tables_give_numpys_own_values_everywhere(device, storage, axis, block_size):
    q = random_qarray(np.random.default_rng(2), storage, (9, 50), axis, block_size)
    assert_equal(values(np.tanh(q)), np.tanh(values(q)))
    with qa.options(result="int8"):
        result = np.tanh(q)
    assert_equal(result.codes, truth.quantized(np.tanh(values(q)), result.qtype, "acl"))


@pytest.mark.parametrize("shape", [(3, 50000), (5000, 37)])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_long_reductions(device, shape, axis):
    q = qa.QArray(np.random.default_rng(3).integers(2**30, 2**31, shape), 0.5)
    assert_equal(q.sum(axis), truth.steps(q).sum(axis).astype(F32) / 2)
    assert_equal(q.argmax(axis), q.codes.argmax(axis))


def test_picking_among_codes_is_exact(device):
    q = random_qarray(np.random.default_rng(4), "int8", (5, 40), 0)
    x, mask = values(q), np.arange(40) % 3 == 0
    for found, expected in [(abs(q), abs(x)), (np.where(mask, q, 0), np.where(mask, x, 0)), (q.max(1), x.max(1))]:
        assert found.qtype.storage == "int8"
        assert_equal(values(found), expected)


def test_masks_of_nan_or_infinity_are_kept(host):
    q = qa.quantize([1, 2], scale=1)
    for mask in (np.nan, -np.inf):
        assert_same(np.where([True, False], q, mask), F32([1, mask]))
        assert np.where([True, False], mask, q).qtype.storage == "float32"
    assert round(q @ q) == 5 and q != "auto"


def test_joins_keep_parameters_where_they_can(host):
    rng = np.random.default_rng(5)
    rows, columns, flat = (random_qarray(rng, "int8", (4, 6), axis) for axis in (0, 1, None))
    blocks = random_qarray(rng, "int8", (4, 6), 1, 4)
    lossless = [
        ([rows, flat], 0),
        ([columns, columns], 0),
        ([flat, flat], 1),
        ([blocks, blocks], 0),
        ([blocks, blocks], 1),
    ]
    for pieces, axis in lossless:
        joined = np.concatenate(pieces, axis)
        assert joined.qtype.storage == "int8"
        assert_equal(values(joined), np.concatenate([values(x) for x in pieces], axis))
    assert np.concatenate([flat, flat * 3]).qtype.storage == np.concatenate([rows, columns]).qtype.storage == "float32"
    assert type(np.concatenate([rows, values(rows)])) is np.ndarray


def test_ufunc_keywords_and_methods(device):
    q, x = qa.quantize([[1, 2, 3], [4, 5, 6]], scale=0.5), F32([[1, 2, 3], [4, 5, 6]])
    mask = np.array([True, False, True])
    for call in [
        lambda a: np.add(a, 1, out=a.copy(), where=mask),
        lambda a: np.add(a, 1, out=np.zeros((2, 3)), where=mask),
        lambda a: np.greater(a, 2, out=np.zeros((2, 3), int)),
        lambda a: np.add(a, a, dtype=np.float64),
        lambda a: np.add.reduce(a),
        lambda a: np.add.reduce(a, 1, initial=3, where=mask),
        lambda a: np.maximum.reduce(a, axis=None),
        lambda a: np.multiply.reduce(a, 1),
        lambda a: np.add.accumulate(a, 1, out=a.copy()),
        lambda a: np.add.reduceat(a, [0, 2], 1),
        lambda a: np.subtract.outer(a, a[0]),
        lambda a: np.divmod(a, 2, out=(a.copy(), None)),
        lambda a: np.cumsum(a, 1, None, b := a.copy()) is b and b,
        lambda a: np.sum(a, 0, out=a[0].copy()),
        lambda a: np.add.at(b := a.copy(), ([0, 0], [1, 1]), 2) or b,
        lambda a: a == np.float64(1 + 1e-12),
    ]:
        assert_same(call(q), call(x))


def test_every_attribute_of_ndarray_is_there_or_refused(host):
    q = operands("rows")["a"]
    for name in (name for name in dir(np.ndarray) if not name.startswith("_")):
        if name in _methods.REFUSED:
            with pytest.raises(AttributeError, match=f"has no '{name}': its"):
                getattr(q, name)
        elif name not in ("itemset", "newbyteorder", "ptp", "tostring"):  # on their way out of NumPy
            assert hasattr(q, name), name


METHODS = """
    x.sum(0); x.mean(); x.std(1); x.argmax(1); x.clip(0, 1); x.compress([1, 0, 1], 0); x.cumsum(1); x.dot(x.T);
    x.round(1); x.real; x.imag; x.mT; x.flatten('F'); x.item(7); x.item(1, 2); x.flat[3:9]; x.flat[-1]; list(x.flat);
    x.tobytes(); x.astype(int); x.take([1], 1); x.trace(); x.nonzero(); x.strides; x.itemsize; x.T.flags['C'];
    x.T.flags.f_contiguous; x.sort() or x; x.fill(0) or x; 0 in x; x.flat.__setitem__(5, 0) or x; x.copy('F').strides;
    np.copy(x.T).strides; x.T.flags.fnc; x.flat.copy(); np.sum(x, 0, out=np.zeros(6, int))
"""


@pytest.mark.parametrize("code", [code.strip() for code in METHODS.split(";")])
def test_method(host, code):
    q = operands("rows")["a"]
    x = values(q)
    assert_same(eval(code, {"np": np, "x": q}), eval(code, {"np": np, "x": x}))


def test_functions_that_write_files_or_leave_memory_unset(host, tmp_path):
    q = operands("rows")["a"]
    for save in (np.save, np.savez, np.savez_compressed, np.savetxt):
        save(file := io.BytesIO(), q)
        file.seek(0)
        loaded = np.loadtxt(file) if save is np.savetxt else np.load(file)
        assert_equal(loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"], values(q))
    q.tofile(tmp_path / "raw")
    assert_equal(np.fromfile(tmp_path / "raw", F32, like=q), values(q).ravel())
    fixed = qa.quantize(q, q.qtype)
    assert np.empty_like(fixed).qtype == q.qtype and np.empty(3, like=q).shape == (3,)
    assert np.empty_like(q).qtype.storage == np.zeros_like(q, shape=3).qtype.storage == "float32"
    assert type(np.empty_like(q, np.float64)) is type(np.zeros_like(fixed, shape=3)) is np.ndarray


@pytest.mark.parametrize("function", sorted(TABLES["refused"], key=lambda f: f.__name__), ids=lambda f: f.__name__)
def test_refusals_give_a_reason(function):
    count = getattr(function, "nin", 1 + ("index" in function.__name__ or function.__name__.startswith("busday")))
    q = qa.quantize([[1, 2]])
    with pytest.raises(TypeError, match="does not take a QArray: it needs"):
        function(*[[q] if function is np.ravel_multi_index else q] * count)


def test_the_fallback_option_finds_host_work():
    q = qa.quantize([1, 2])
    with qa.options(fallback="warn"), pytest.warns(UserWarning, match="np.cumprod") as warned:
        np.cumprod(q)
    assert warned[0].filename == __file__
    with qa.options(fallback="error"), pytest.raises(TypeError, match=r"np\.add\.accumulate"):
        np.add.accumulate(q)


def test_unknown_array_types_get_their_turn():
    class Other:
        def __array_ufunc__(self, *args, **kwargs):
            return "theirs"

        __array_function__ = __array_ufunc__

    q = qa.quantize([1, 2])
    assert q + Other() == np.concatenate([q, Other()]) == "theirs"
    assert (q + np.ma.masked_equal([1, 2], 1)).mask.tolist() == [True, False]


@pytest.mark.parametrize(("name", "arguments"), [x for x in CALLS if find(x[0]) in TABLES["device"] | TABLES["codes"]])
def test_no_handler_takes_an_argument_that_it_does_not_know(name, arguments):
    handler = (handlers.ON_DEVICE | handlers.REARRANGING)[find(name)]
    assert eval(f"f({arguments}, added_later=True)", {"np": np, "f": handler}, operands("tensor")) is NotImplemented


def test_a_new_positional_argument_is_not_ignored_either():
    def numpys(a, axis=0, added_later=False): ...

    for handler, passes in [(lambda a, *args, **kwargs: "ours", "axis"), (lambda a, axis=0: "ours", "")]:
        guarded = handlers.guarded(numpys, handler, passes)
        assert (guarded(1, 2), guarded(1, axis=2), guarded(1, 2, True)) == ("ours", "ours", NotImplemented)


@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize("kind", [{}, {"missing": True}, {"qtype": "float16"}, {"axis": 0}], ids=str)
def test_sorting_downwards_leaves_nan_last(host, kind, axis):
    x = np.random.default_rng(0).normal(size=(5, 7))
    x[1, 2] = np.nan if kind.keys() & {"missing", "qtype"} else 0
    q = qa.quantize(x, **kind)
    # As NumPy 2.5 and later pass it on.
    found = q.__array_function__(np.sort, [qa.QArray], (q, axis), {"descending": True})
    np.testing.assert_allclose(found.dequantize(), -np.sort(-q.dequantize(), axis), atol=1e-6)
