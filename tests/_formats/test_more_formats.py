"""Packed widths, small floats, tables, narrow and signed scales, and the named schemes."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from formats import FLOATS, IQ4_NL, TABLES, drawn, entries
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from truth import F32

import qarray as qa
import qarray.testing as qt

KINDS = {
    "int2": {"storage": "int2"},
    "uint3": {"storage": "uint3", "scale_dtype": "bfloat16"},
    "uint5": {"storage": "uint5", "scale_dtype": "float16", "signed_scale": True},
    "int6": {"storage": "int6", "scale_dtype": "float16", "intercept": True},
    "int7": {"storage": "int7", "scale_dtype": "float8_e8m0fnu"},
    "int8": {"storage": "int8", "scale_dtype": "float16"},
    **{name: {"storage": name} for name in (*FLOATS, "nf4")},
    **{f"table{len(x)}": {"storage": name, "table": x, "signed_scale": name == "uint4"} for name, x in TABLES.items()},
}
LAYOUTS = [(None, None), (0, None), (1, 8), (0, 5)]


def around(levels):
    """The levels, the ties between them, a hair to either side of each, and what lies beyond."""
    levels = np.unique(levels[np.isfinite(levels)])
    points = np.concatenate([levels, ((levels[1:].astype(float) + levels[:-1]) / 2).astype(F32), levels[[0, -1]] * 1.3])
    return np.concatenate([points, np.nextafter(points, F32(np.inf)), np.nextafter(points, -F32(np.inf))])


@pytest.mark.parametrize("storage", FLOATS)
def test_every_code_of_a_small_float(device, storage):
    dtype, levels = getattr(ml_dtypes, storage), entries(storage)
    found = qa.QArray(np.arange(len(levels)), 0.25, storage=storage).dequantize()
    assert_array_equal(found, levels * 0.25)
    assert_array_equal(np.signbit(found)[levels == 0], [False, True])
    x, most = (
        np.concatenate([around(levels), F32([-0.0, np.inf, -np.inf, 1e-40, 3e38])]),
        float(ml_dtypes.finfo(dtype).max),
    )
    assert_array_equal(qa.quantize(x, storage, scale=1).codes, x.clip(-most, most).astype(dtype).view(np.uint8))
    assert np.isnan(qa.quantize([np.nan], storage, scale=1)[0]) == storage.startswith("float8")
    assert_array_equal(qa.QArray(levels.astype(dtype), 1), levels)


@pytest.mark.parametrize("storage", ["nf4", "uint2", "uint7"])
def test_a_value_goes_to_the_nearest_entry(device, storage):
    levels = entries(storage, table := TABLES.get(storage))
    x, rising = around(levels), np.argsort(levels)
    q = qa.quantize(x * 4, storage, scale=4, table=table)
    distance = abs(x[:, None].astype(float) - levels[rising])
    is_tiny = abs(x) < 1e-30
    assert_array_equal(q.codes[~is_tiny], rising[distance.argmin(1)][~is_tiny])
    assert_array_equal(q, levels[q.codes] * 4)


def test_nf4_is_the_quantiles_of_the_normal_distribution():
    quantile, edge = pytest.importorskip("scipy.stats").norm.ppf, 1 - (1 / 30 + 1 / 32) / 2
    levels = np.sort([*quantile(np.linspace(edge, 0.5, 9)[:-1]), 0, *-quantile(np.linspace(edge, 0.5, 8)[:-1])])
    assert_allclose(qa.QType("nf4").table, levels / levels.max(), atol=1e-6)


def reads_and_writes(storage):
    rng, bits = np.random.default_rng(0), int(storage[-1])
    q, x = drawn(rng, storage, (9, 104), offsets=False)
    assert q.nbytes == 9 * 13 * bits
    for key in (np.s_[:], np.s_[1:, 3:], np.s_[::-2, ::3]):
        assert_array_equal(q[key], x[key])
        x[key] = rng.permuted(x[key])
        q[key] = x[key]
        assert_array_equal(q, x)
    assert_array_equal(q[[7, 2], [5, 103]], x[[7, 2], [5, 103]])


@pytest.mark.parametrize("storage", ["uint2", "int3", "int5", "uint7"])
def test_packed_codes_are_read_and_written_in_place(opencl, storage):
    reads_and_writes(storage)


@pytest.mark.parametrize("storage", [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 8)])
def test_every_width_on_the_host(host, storage):
    reads_and_writes(storage)


def test_packed_codes_with_work_groups(gpu_sizes):
    reads_and_writes("int6")


MOVES = [
    *(lambda x: x.T, lambda x: x[3:, 3:], lambda x: x[::-2, 1::3], lambda x: x[[4, 0, 4]], lambda x: x[:, [9, 1]]),
    *(lambda x: x.reshape(10, 2, 12), lambda x: x.copy(), lambda x: -x, lambda x: x * -0.5, lambda x: x.max(1)),
    *(lambda x: x.min(0), lambda x: x.argmax(1), lambda x: x < 0.1, lambda x: np.pad(x, 1), lambda x: np.flip(x)),
]
OTHERS = [
    *(lambda x: x + x[0], lambda x: x * x, np.tanh, abs, lambda x: np.maximum(x, 0), lambda x: x.sum(0), np.tril),
    *(lambda x: x.mean(), lambda x: x.std(1), lambda x: np.sort(x), lambda x: np.concatenate([x, x[1:]])),
    *(lambda x: x.ravel(), lambda x: x @ x.T, lambda x: x.T @ x, lambda x: np.ones((2, 10), F32) @ x, np.zeros_like),
    *(lambda x: np.where(x > 0, x, 0), lambda x: qa.nn.softmax(x, -1), lambda x: np.diag(x[0]), np.count_nonzero),
    lambda x: qa.nn.max_pool2d(x.reshape(1, 1, 10, 24), 3, padding=1),
    lambda x: qa.nn.avg_pool2d(x[None, None], 2, padding=1),
    lambda x: qa.nn.conv2d(x[None, None], x[None, None, :3, :3], padding=1),
    lambda x: qa.matmul_topk(x, x.T, 2).values,
]


@pytest.mark.filterwarnings("ignore:.*cannot be compiled.*np.diag")
@pytest.mark.parametrize("kind", KINDS)
def test_each_works_in_numpy_code(host, kind):
    rng = np.random.default_rng(0)
    for axis, block_size in LAYOUTS:
        q, x = drawn(rng, shape=(10, 24), axis=axis, block_size=block_size, **KINDS[kind])
        for i, call in enumerate(MOVES + OTHERS):
            expected = np.asarray(call(x), float)
            with np.errstate(under="ignore"):
                results = [call(q), *[qa.compile(call)(q)] * (block_size != 5)]
            for found in results:
                coarse = isinstance(found, qa.QArray) and i >= len(MOVES) and found.qtype.storage != "float32"
                share = (0.13 if "float8" in found.qtype.storage else 0.01) if coarse else 2e-6
                assert_allclose(np.asarray(found, float), expected, 0, share * abs(expected).max(), err_msg=str(i))


@pytest.mark.parametrize("kind", KINDS)
def test_each_is_kept_and_shown(host, tmp_path, kind):
    for axis, block_size in LAYOUTS:
        q, x = drawn(np.random.default_rng(0), shape=(10, 24), axis=axis, block_size=block_size, **KINDS[kind])
        qa.save(tmp_path / "q", {"odd": np.ones(3, np.int8), "q": q})
        copies = [pickle.loads(pickle.dumps(q)), *(qa.load(tmp_path / "q", mmap=m)["q"] for m in (False, True))]
        for copy in (*copies, qa.quantize(x, q.qtype), q[:], q.copy()):
            assert copy.qtype == q.qtype and copy.nbytes == q.nbytes
            assert_array_equal(copy, x)
        assert q[:, 3:].qtype.scale_dtype == q[[1, 0]].qtype.scale_dtype == q.qtype.scale_dtype
        assert q.scale.dtype == F32 and q.qtype.storage in repr(q) and q.qtype.storage in q._repr_html_()
        assert qa.compare(x, q).max_error == qa.compare(x, q).clipped == 0
    pytest.importorskip("matplotlib").use("Agg")
    assert qa.plot.values(x, q).has_data() and qa.plot.error_map(x + 1, q).has_data()
    __import__("matplotlib.pyplot").pyplot.close("all")


@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16", "float8_e8m0fnu"])
def test_a_narrow_scale_is_the_next_one_up(device, scale_dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(getattr(ml_dtypes, scale_dtype, scale_dtype))
    x = (rng.normal(size=(37, 70)) * 10.0 ** rng.uniform(-6, 5, (37, 1))).astype(F32)
    q, exact = (qa.quantize(x, "int8", axis=1, block_size=32, scale_dtype=kind) for kind in (scale_dtype, None))
    stored = q.scale.astype(dtype)
    below = (stored.view(f"u{dtype.itemsize}") - 1).view(dtype).astype(F32)
    assert (stored.astype(F32) == q.scale).all() and (below < exact.scale).all() and (exact.scale <= q.scale).all()
    assert_array_equal(q.codes, np.rint(x / q.scale.repeat(32, 1)[:, :70]))
    assert q.nbytes == x.size + 37 * 3 * dtype.itemsize


def awkward(rng):
    x = (rng.normal(size=(24, 96)) * 10.0 ** rng.uniform(-4, 2, (24, 1))).astype(ml_dtypes.bfloat16).astype(F32)
    x[0], x[1], x[2], x[3], x[4] = 0, 1.5, x[2] * 1e-9, np.resize([3, -3, 1], 96), np.resize([-3, 3, 0.75], 96)
    return x


def equals_gguf(scheme, bits):
    gguf, x = pytest.importorskip("gguf"), awkward(np.random.default_rng(0))
    kind = gguf.GGMLQuantizationType[scheme.upper()]
    q = qa.quantize(x, scheme)
    assert_array_equal(q, gguf.dequantize(gguf.quantize(x, kind), kind))
    assert q.nbytes * 8 == bits * x.size
    return x, q


@pytest.mark.parametrize(("scheme", "bits"), [("q8_0", 8.5), ("q4_0", 4.5), ("q5_1", 6)])
def test_schemes_equal_gguf(opencl, scheme, bits):
    equals_gguf(scheme, bits)


@pytest.mark.parametrize(("scheme", "bits"), [("q8_0", 8.5), ("q4_0", 4.5), ("q4_1", 5), ("q5_0", 5.5), ("q5_1", 6)])
def test_schemes_however_they_are_reached(host, scheme, bits):
    x, q = equals_gguf(scheme, bits)
    assert_array_equal(qa.quantize(x.T, scheme, axis=0).T, q)
    assert_array_equal(qa.quantize(x[:, :70], scheme)[:, :64], q[:, :64])
    assert_array_equal(qa.multiply(x, 1, qtype=scheme), q)
    assert_array_equal(qa.compile(lambda y: qa.quantize(y, scheme))(x), q)
    assert pickle.loads(pickle.dumps(qa.QType(scheme))) == qa.QType(scheme) != qa.QType(q.qtype.storage)
    for bad, cause in ((np.nan, "holds nan"), (np.inf, "holds inf"), (1e9, "too wide for float16")):
        with pytest.raises(ValueError, match=cause):
            qa.quantize(np.r_[x[5], bad], scheme)
        with pytest.warns(qa.RangeWarning):
            qa.multiply(np.r_[x[5], bad], 1, qtype=scheme)


@pytest.mark.parametrize(("scheme", "storage"), [("mxfp4", "float4_e2m1fn"), ("mxfp8", "float8_e4m3fn")])
def test_mx_follows_its_specification(device, scheme, storage):
    x, dtype = awkward(np.random.default_rng(0))[1:], getattr(ml_dtypes, storage)
    x[5] *= 2.0**-120
    most = float(ml_dtypes.finfo(dtype).max)
    exponent = np.frexp(abs(x).reshape(-1, 3, 32).max(-1))[1] - np.frexp(most)[1]
    scale, q = np.ldexp(1.0, np.maximum(exponent, -127)), qa.quantize(x, scheme)
    assert_array_equal(q.scale, scale)
    assert_array_equal(q.codes, (x / scale.repeat(32, 1)).clip(-most, most).astype(dtype).view(np.uint8))


def test_mxfp4_equals_gguf_away_from_ties(host):
    gguf, x = pytest.importorskip("gguf"), np.random.default_rng(0).normal(size=(50, 64)).astype(F32)
    kind = gguf.GGMLQuantizationType.MXFP4
    assert_array_equal(qa.quantize(x, "mxfp4"), gguf.dequantize(gguf.quantize(x, kind), kind))


def test_zeros_stay_zeros_in_a_table_that_has_none(host):
    x = np.r_[np.zeros(32), np.ones(32)]
    for q in (qa.quantize(x, "iq4_nl"), qa.quantize(x, "uint4", table=IQ4_NL, axis=0, block_size=32)):
        assert_allclose(q, x, 1e-3, 0)
    with pytest.raises(ValueError, match="zero is not in the table"):
        qa.zeros(3, qa.QType("uint4", 1, table=IQ4_NL))


def test_what_float8_keeps_and_what_it_reports(device):
    q = qa.quantize([1, np.nan, -2], "float8_e5m2", elastic=False)
    assert np.isnan(q + q).tolist() == [False, True, False] and np.nanmax(q) == q[0]
    with pytest.warns(qa.RangeWarning, match="saturated 1 of 3"):
        q[:] = [0, np.nan, -9]
        qa.synchronize()
    assert_array_equal(q, [0, np.nan, -2])
    assert qa.QArray([0x7C, 1], 1, storage="float8_e5m2").max() == np.inf


def test_float8_keeps_nan_beside_integers(host):
    q, whole = qa.quantize([1, np.nan], "float8_e4m3fn"), qa.quantize([1, 2], "int8")
    for result in (whole + q, q + whole, np.concatenate([whole, q])[2:], qa.quantize([1, 2], "nf4") * q):
        assert np.isnan(result).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: qa.QType("int4", table=[0, 1]), "uint1 to uint8"),
        (lambda: qa.QType("uint2", table=range(5)), "2 to 4 values"),
        (lambda: qa.QType("uint2", table=[0, np.nan]), "finite"),
        (lambda: qa.QArray([3], 1, storage="uint2", table=[0, 1, 2]), "0..2 for the table"),
        (lambda: qa.QType("nf4", 1, 3), "has only a scale"),
        (lambda: qa.QType("int8", 1e6, scale_dtype="float16"), "float16 scale lies in"),
        (lambda: qa.QType("int8", scale_dtype="int8"), "scale_dtype must be"),
        (lambda: qa.QType("int8", -1), "signed_scale=True"),
        (lambda: qa.quantize([1], "q4_0", block_size=64), "settles all but axis"),
        (lambda: qa.quantize([1], "q4_k"), "'q4_0'"),
        (lambda: qa.quantize([1e9], "int8", scale_dtype="float16"), "too wide for float16"),
        (lambda: qa.quantize([np.nan], "nf4"), "holds nan"),
        (lambda: qa.quantize([np.inf], "float8_e5m2"), "holds inf"),
    ],
)
def test_bad_input(host, call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("qtype", ["int3", "nf4", "float8_e4m3fn", "mxfp4", "q4_1", "iq4_nl"])
@given(st.data())
def test_strategies_and_assertions(qtype, data):
    with qa.options(device="numpy"):
        q = data.draw(qt.qarrays(qtype=qtype))
        assert q.qtype.storage == qa.QType(qtype).storage and q.qtype.scale_dtype == qa.QType(qtype).scale_dtype
        if "too large" not in repr(q):
            qt.assert_codes_equal(eval(repr(q), {"QArray": qa.QArray, "np": np}), q)
        qt.assert_within_steps(q, q.dequantize())
        x, grid = data.draw(qt.quantize_operands(qtype=qtype))
        found = qa.quantize(x, grid)
        qt.assert_codes_equal(found.codes, found)


def test_assertions_count_in_levels(host):
    q = qa.quantize([1, -2, 0.26], "float4_e2m1fn", scale=1)
    qt.assert_within_steps(q, [1.25, -2.5, 0.26])
    qt.assert_codes_equal([3, 12, 8], q, atol=1)
    for wrong in (
        lambda: qt.assert_within_steps(q, [1.3, -2, 0.5]),
        lambda: qt.assert_codes_equal([10, 12, 1], q, atol=3),
    ):
        with pytest.raises(AssertionError, match="1 of 3"):
            wrong()


def test_version_4_opens(host):
    folder = Path(__file__).parents[1] / "fixtures"
    pickled = pickle.loads((folder / "version4.pickle").read_bytes())
    assert pickled["scheme"] == qa.QType("q4_0", axis=0) and pickled["qtype"] == qa.QType("nf4", scale_dtype="bfloat16")
    expected = {"int3": [-2, 1.5, 0.5], "signed": [[32, -30], [0.5, 1]], "intercept": [1.5, 3], "float8": [896, np.nan]}
    expected |= {"mxfp4": [0.75, -0.125], "table": [-3, 8, 0]}
    for saved in (pickled, qa.load(folder / "version4.safetensors")):
        for name, values in expected.items():
            assert_array_equal(saved[name], values)
