"""Idioms of NumPy programs that a QArray must not get wrong."""

import ml_dtypes
import numpy as np
import pytest
from truth import F32, assert_equal, values

import qarray as qa
from qarray._ir.view import View

X = np.random.default_rng(0).normal(size=(6, 6))


@pytest.mark.parametrize("layout", [{}, {"axis": 0}, {"axis": 1, "block_size": 4}])
@pytest.mark.parametrize("call", [("ii->i",), ("ji",), ("...i->i...",), (None, [0, 0], [0])])
def test_einsum_gives_views_where_numpy_does(layout, call):
    q = qa.quantize(X, **layout)
    x = values(q)
    ours, theirs = (np.einsum(call[0], a) if call[0] else np.einsum(a, *call[1:]) for a in (q, x))
    assert_equal(values(ours), theirs)
    ours[:2] = theirs[:2] = 0
    assert_equal(values(q), x)
    for summing in ("ii", "ij->i"):
        assert_equal(np.einsum(summing, q), np.einsum(summing, x))


@pytest.mark.parametrize("storage", ["int8", "int16"])
@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, 1e20])
@pytest.mark.parametrize("wrapped", [lambda f: f, qa.compile])
def test_a_finite_mask_keeps_the_other_values(storage, mask, wrapped):
    q, keep = qa.quantize(X, storage), X > 0
    assert_equal(wrapped(lambda q: np.where(keep, q, mask))(q), np.where(keep, values(q), np.float32(mask)))
    assert_equal(wrapped(lambda q: np.where(keep, mask, q))(q), np.where(keep, np.float32(mask), values(q)))


def test_a_large_number_beside_large_values_is_no_mask():
    assert isinstance(np.where(X > 0, qa.quantize(X * 1e4), -1e5), qa.QArray)
    assert isinstance(np.where(X > 0, qa.quantize(X), -100), qa.QArray)


def test_an_int32_factor_keeps_16_bits_beside_a_16_bit_one(host):
    rng = np.random.default_rng(1)
    a = qa.quantize(rng.normal(size=(64, 64)), "int16")
    x = values(a).astype(float)
    with qa.options(result="int32"):
        twice = a + a
    for ours, truth in ((a @ a @ a, x @ x @ x), (a @ (a @ a), x @ x @ x), (twice @ a, 2 * x @ x)):
        assert np.linalg.norm(values(ours) - truth) < 1e-4 * np.linalg.norm(truth)
    filters = qa.quantize(rng.normal(size=(2, 1, 3, 3)), "int16")
    windows = np.lib.stride_tricks.sliding_window_view(2 * x, (3, 3))
    truth = np.einsum("yxij,oij->oyx", windows, values(filters)[:, 0])
    assert np.linalg.norm(values(qa.nn.conv2d(twice[None, None], filters))[0] - truth) < 1e-4 * np.linalg.norm(truth)


def test_the_highest_rank():
    q = qa.quantize(X).reshape((1,) * 62 + X.shape)
    for call in (np.transpose, np.triu, lambda a: np.roll(a, 1), lambda a: np.roll(a, 1, -1), lambda a: a.flat[[3, 9]]):
        assert_equal(values(call(q)).ravel(), call(values(q).squeeze()).ravel())


def test_masked_codes_are_never_read_as_values():
    q = qa.QArray(np.ma.masked_equal(np.int16([100, -32767]), -32767), 0.01)
    assert q.missing == -32767 and np.array_equal(q, [1, np.nan], equal_nan=True)
    q = qa.QArray(np.ma.array(np.int8([5, 5, -128]), mask=[0, 1, 0]), 1)  # the hidden code and the usual one are in use
    assert np.array_equal(q, [5, np.nan, -128], equal_nan=True)
    with pytest.raises(ValueError, match="every uint4 code is in use"):
        qa.QArray(np.ma.masked_greater(np.arange(17), 15), 1, storage="uint4")
    with pytest.raises(TypeError, match="missing=True"):
        qa.quantize(np.ma.masked_equal([1.0, 2.0], 2))


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_shuffling_gives_a_permutation_or_an_error():
    q = qa.quantize(X)
    for rng in (np.random.default_rng(0), np.random.RandomState(0)):
        with pytest.raises(TypeError, match="permutation"):
            rng.shuffle(q)
    assert_equal(q.codes, qa.quantize(X).codes)
    q[0] = q[1]
    assert_equal(q.codes[0], q.codes[1])
    rng.shuffle(row := q[2])
    assert sorted(row.codes) == sorted(qa.quantize(X).codes[2])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_ml_dtypes_arrays_are_real_numbers(name):
    x = np.array([0, 1, 3, 6], getattr(ml_dtypes, name))
    assert_equal(qa.quantize(x, scale=0.5).codes, np.int8([0, 2, 6, 12]))


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_dlpack():
    q = qa.quantize(OnlyDLPack(X), axis=0)
    assert_equal(q.codes, qa.quantize(X, axis=0).codes)
    assert_equal(np.from_dlpack(q.T), values(q).T)
    assert qa.QArray(OnlyDLPack(np.int16([1, 2])), 0.5).qtype == qa.QType("int16", 0.5)
    with pytest.raises(BufferError, match="without a copy"):
        q.__dlpack__(copy=False)


def test_compile_takes_an_einsum_view():
    q = qa.quantize(X)
    assert_equal(values(qa.compile(lambda q: np.einsum("ii->i", q), strict=True)(q)), values(q).diagonal())


@pytest.mark.parametrize("layout", [{}, {"axis": 0}, {"axis": 1, "block_size": 4}])
@pytest.mark.parametrize("key", [np.array(1), (slice(None), np.array(1)), (np.array(1), np.array(2), ...)], ids=str)
def test_an_index_array_of_no_axes_gives_a_copy(layout, key):
    q = qa.quantize(X, **layout)
    x, picked = values(q), q[key]
    assert_equal(values(picked), x[key])
    picked[...] = 0
    assert_equal(values(q), x)


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "call",
    [
        "np.cumsum(a, 0, np.float32)",
        "np.cumsum(a, dtype=np.float32)",
        "np.cumsum(a, out=np.zeros(40, 'f'))",
        "np.vecdot(a, a, out=np.zeros((), 'f'))",
        "np.dot(a[None], a, np.zeros(1, 'f'))",
        "np.outer(a, a, out=np.zeros((40, 40), 'f'))",
        "np.einsum('i,i', a, a, out=np.zeros((), 'f'))",
    ],
)
def test_a_named_float32_result_is_not_first_rounded_to_16_bits(device, storage, call):
    q = qa.quantize(np.linspace(3000, 4000, 40), storage)
    for _ in range(4):
        found, expected = (eval(call, {"np": np, "a": a}) for a in (q, values(q)))
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5)


def test_round_takes_numpys_integers():
    q = qa.quantize(X)
    assert_equal(values(np.round(q, np.int64(1))), np.round(values(q), 1))


@pytest.mark.parametrize(
    "make", [lambda x: qa.quantize(x, "int16") + 1e5, lambda x: qa.QArray(np.int32(x * 50) + 2**28, 1)]
)
def test_argsort_is_stable_where_codes_share_a_value(device, make):
    q = make(np.random.default_rng(0).normal(size=2000))
    assert len(np.unique(values(q))) < len(np.unique(q.codes))
    assert_equal(np.argsort(q, kind="stable"), np.argsort(values(q), kind="stable"))


@pytest.mark.parametrize("call", [np.log, np.sqrt, lambda a: 1 / a, lambda a: np.exp(a * 99)])
@pytest.mark.parametrize("wrapper", [lambda call: call, qa.compile])
def test_errstate_raises_as_in_numpy(call, wrapper):
    q, call = qa.quantize([-1.0, 0, 2]), wrapper(call)
    with np.errstate(all="ignore"):
        for _ in range(4):
            call(q)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        call(q)


def test_a_list_of_weights_that_cannot_be_stacked_stays_a_list():
    first, second, bias = qa.quantize([X, X[:, :2], X[0]], axis=1)
    assert (first.scale.shape, second.scale.shape, type(bias)) == ((6,), (2,), np.ndarray)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_slice_of_an_ndarray_is_read_where_it_lies(device, transposed):
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(3, 101, 77)).astype(F32)
    x = whole[:, 2:-1, 1:-3].T if transposed else whole[:, 2:-1, 1:-3]
    w, kept = qa.quantize(rng.normal(size=(x.shape[-1], 5))), qa.quantize(x, "float32")
    assert np.shares_memory(View.borrow(x).buffer.host, whole)
    for _ in range(4):  # a call that recurs takes a shortcut
        before, copy = np.array(kept), x.copy()
        whole += 1
        assert_equal(np.asarray(kept), before)
        kept, copy = qa.quantize(x, "float32"), copy + 1
        assert_equal(np.asarray(kept), copy)
        assert_equal(kept + x, copy * 2)
        assert_equal(qa.quantize(x, axis=1).codes, qa.quantize(copy, axis=1).codes)
        np.testing.assert_allclose(x @ w, copy @ np.asarray(w), rtol=1e-5, atol=1e-4)
