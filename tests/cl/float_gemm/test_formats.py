"""Products with each family of format, on the kernels that decode it themselves."""

import numpy as np
import pytest
from conftest import OPENCL, only_on
from formats import IQ4_NL, TABLES, drawn
from guards import Guards
from truth import F32, untraced

import qarray as qa
from qarray import _devices

HALF = {"scale_dtype": "float16", "signed_scale": True}
WEIGHTS = {
    "q5_0": {"storage": "uint5", "block_size": 32, "offsets": False, **HALF},
    "q4_k": {"storage": "uint4", "block_size": 16, "intercept": True},
    "q6_k": {"storage": "int6", "block_size": 16},
    "iq4_nl": {"storage": "uint4", "block_size": 32, "table": IQ4_NL, **HALF},
    "int3": {"storage": "int3", "block_size": 128},
    "uint7": {"storage": "uint7"},
    "ternary": {"storage": "uint2", "table": TABLES["uint2"]},
}
ON_TENSOR_CORES = WEIGHTS | {
    "q4_1": {"storage": "uint4", "block_size": 32, "offsets": False, "intercept": True, "scale_dtype": "float16"},
    "q5_1": {"storage": "uint5", "block_size": 32, "offsets": False, "intercept": True},
    "int8_shifted": {"storage": "int8", "block_size": 48, "offsets": False, "intercept": True},
    "uint8_shifted": {"storage": "uint8", "intercept": True},
    "q4_0": {"storage": "uint4", "block_size": 32, **HALF},
    "int7": {"storage": "int7", "block_size": 64},
    "mxfp4": {"storage": "float4_e2m1fn", "block_size": 32, "scale_dtype": "float8_e8m0fnu"},
    "nf4": {"storage": "nf4", "block_size": 64, "scale_dtype": "bfloat16"},
    "e4m3": {"storage": "float8_e4m3fn"},
    "mxfp8": {"storage": "float8_e4m3fn", "block_size": 32, "scale_dtype": "float8_e8m0fnu"},
    "e5m2": {"storage": "float8_e5m2", "block_size": 128},
}


def devices_with(feature):
    @pytest.fixture(params=[device for device in OPENCL if feature in _devices.named(device).features])
    def fixture(request):
        yield from only_on(request.param, None, request)

    return fixture


cpu, hopper = devices_with("pocl"), devices_with("wgmma")


def weights(rng, fields, depth, columns, is_k_contiguous=True, batch=()):
    shape, summed = ((*batch, columns, depth), -1) if is_k_contiguous else ((*batch, depth, columns), -2)
    q, x = drawn(rng, shape=shape, axis=summed if "block_size" in fields else -3 - summed, **fields)
    return (q.mT, x.mT) if is_k_contiguous else (q, x)


def check(variant, a, b, expected, share, **options):
    with qa.options(variant=variant, result="float32", **options), qa.trace() as ran:
        found = np.asarray(a @ b)
    assert variant in {event.variant for event in ran.events if event.op == "matmul"}
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.nanmax(abs(expected)))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_few_rows_on_a_cpu(cpu, monkeypatch, kind):
    guards, rng, rows = Guards(cpu, monkeypatch), np.random.default_rng(0), 1 + len(kind) % 3
    for depth, columns in [(264, 37), (576, 300), (4504, 19)]:
        (q, w), x = weights(rng, WEIGHTS[kind], depth, columns), rng.normal(size=(rows, depth)).astype(F32)
        check("nibbles", x, q, x.astype(float) @ w, 3e-6)
    assert guards.are_whole()


@pytest.mark.parametrize("kind", ["q4_1", "q5_1"])
@pytest.mark.parametrize(("variant", "rows"), [("nibbles", 1), ("panels", 17)])
def test_an_infinity_does_not_cancel_with_an_intercept(cpu, variant, rows, kind):
    rng = np.random.default_rng(0)
    (q, w), x = weights(rng, ON_TENSOR_CORES[kind], 384, 131), rng.normal(size=(rows, 384)).astype(F32)
    x[0, 3] = np.inf
    with qa.options(variant=variant), np.errstate(invalid="ignore"):
        np.testing.assert_array_equal((x @ q)[0], np.inf * w[3])


@pytest.mark.parametrize("kind", ["q4_1", "q5_1", "q4_k", "int8_shifted", "uint8_shifted"])
@pytest.mark.parametrize(("variant", "rows"), [("gemv", 1), ("thin", 1), ("thin", 37)])
def test_nor_does_one_on_tensor_cores(hopper, variant, rows, kind):
    rng = np.random.default_rng(0)
    q, w = weights(rng, ON_TENSOR_CORES[kind], 2304, 131, is_k_contiguous=rows == 1)
    x = rng.normal(size=(rows, 2304)).astype(F32)
    for specials in ({1003: np.inf}, {2: -np.inf, 2301: np.inf}, {5: np.inf, 700: np.nan}):
        y = x.copy()
        y[-1, list(specials)] = list(specials.values())
        with qa.options(variant=variant), np.errstate(invalid="ignore"):
            found, expected = np.asarray(y @ q), (y[:, :, None] * w).sum(1)
        np.testing.assert_array_equal(found[-1], expected[-1])
        np.testing.assert_allclose(found[:-1], expected[:-1], atol=1e-5 * abs(x @ w).max())


INTEGERS = {name: x for name, x in ON_TENSOR_CORES.items() if "table" not in x and "int" in x["storage"]}
INTEGERS |= {"int2": {"storage": "int2", "block_size": 64}, "int4": {"storage": "int4"}, "int8": {"storage": "int8"}}


@pytest.mark.parametrize("kind", INTEGERS)
def test_a_row_or_two_from_whole_words(hopper, monkeypatch, kind):
    guards, rng = Guards(hopper, monkeypatch), np.random.default_rng(0)
    for rows, depth, columns, storage in [(1, 17056, 137, None), (1, 96, 5, "bfloat16"), (2, 1152, 9000, "float16")]:
        (q, w), x = weights(rng, INTEGERS[kind], depth, columns + 3), rng.normal(size=(rows, depth)).astype(F32)
        x = qa.quantize(x, storage) if storage else x
        check("gemv", x, q[:, 3:], np.asarray(x, float) @ w[:, 3:], 3e-6)
    assert guards.are_whole()


def test_a_row_keeps_its_range_and_its_infinities(hopper):
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (40, 256), np.int8)
    codes[:, 7] = 0
    q, x = qa.QArray(codes, 1.0, storage="int4").T, rng.normal(size=(1, 256)).astype(F32)
    x[0, 7] = 1e6
    for size in (1, 1e30, 1e-33):
        check("gemv", x * F32(size), q, (x * F32(size)).astype(float) @ codes.T, 3e-6)
    x[0, 9] = np.inf
    with qa.options(variant="gemv"), np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(x @ q, x @ codes.T)


@pytest.mark.parametrize(("variant", "kind", "is_k_contiguous"), [("panels", "q5_0", True), ("thin", "e4m3", False)])
def test_any_format_on_a_cpu(cpu, variant, kind, is_k_contiguous):
    rng = np.random.default_rng(0)
    (q, w), x = weights(rng, ON_TENSOR_CORES[kind], 301, 83, is_k_contiguous), rng.normal(size=(21, 301)).astype(F32)
    check(variant, x, q, x.astype(float) @ w, 3e-6)


@pytest.mark.parametrize(("right", "rows"), [("int6", 5), ("uint3", 50), ("int2", 9)])
def test_odd_widths_are_exact(device, right, rows):
    rng = np.random.default_rng(0)
    a, b = drawn(rng, "uint3", (rows, 301))[0], drawn(rng, right, (301, 37) if rows < 9 else (37, 301))[0]
    b = b if rows < 9 else b.T
    assert np.array_equal((a @ b).codes, (a.codes.astype(int) - a.offset) @ (b.codes.astype(int) - b.offset))


@pytest.mark.parametrize("is_k_contiguous", [False, True], ids=["across", "down"])
@pytest.mark.parametrize("kind", ON_TENSOR_CORES)
def test_tensor_cores(hopper, monkeypatch, kind, is_k_contiguous):
    guards, rng = Guards(hopper, monkeypatch), np.random.default_rng(0)
    for rows, depth, columns, storage in [
        (3, 1024, 256, None),
        (13, 301, 83, "float16"),
        (99, 333, 140, "float16"),
        (150, 2112, 352, "float16"),
    ]:
        (q, w), x = weights(rng, ON_TENSOR_CORES[kind], depth, columns, is_k_contiguous), rng.normal(size=(rows, depth))
        x = qa.quantize(x, storage) if storage else x.astype(F32)
        is_half = rows > 64 or kind == "nf4"
        options = {"precision": "half"} if is_half else {}
        check("half" if rows > 64 else "thin", x, q, np.asarray(x, float) @ w, 2e-3 if is_half else 1e-5, **options)
    assert guards.are_whole()


@pytest.mark.parametrize(("variant", "rows"), [("thin", 5), ("thin", 70), ("half", 70)])
@pytest.mark.parametrize("layout", [{}, {"axis": -2}, {"axis": -1, "block_size": 64}], ids=["one", "lines", "blocks"])
def test_intercepts_that_cancel_or_dominate(hopper, variant, rows, layout):
    """An outlier puts zero far from the intercept, and a shift leaves the steps tiny beside it."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, rows, 4000)).astype(F32), rng.normal(size=(2, 200, 4000))
    share, options = (2e-3, {"precision": "half"}) if variant == "half" else (1e-5, {})
    outlying = w.copy()
    outlying[..., 7], x[..., 7] = -150, 0
    for real in (outlying, 1e9 + 1e3 * w, 1e-12 * w, np.full_like(w, 3)):
        q = untraced(lambda real=real: qa.quantize(real, qa.QType("uint8", include_zero=False, **layout)))
        for each in (q, untraced(lambda q=q: q + 1e6)):  # which shares its scales
            check(variant, x, each.mT, x.astype(float) @ untraced(each.dequantize).mT, share, **options)


@pytest.mark.parametrize("storage", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_code_on_tensor_cores(hopper, storage):
    q = qa.QArray(np.arange(256)[None].repeat(2, 0), 1, storage=storage)
    for x in (F32([[1, 1]]), qa.quantize([[1, 1]], "float16")):
        with qa.options(variant="thin", result="float32"):
            found, expected = np.asarray(x @ q)[0], 2 * q.dequantize()[0]
        finite = np.isfinite(expected)
        assert np.array_equal(found[finite], expected[finite]) and not np.isfinite(found[~finite]).any()


@pytest.mark.parametrize("is_k_contiguous", [False, True], ids=["across", "down"])
@pytest.mark.parametrize(("left", "right"), [("e4m3fn", "e4m3fn"), ("e5m2", "e4m3fn"), ("e4m3fn", "e5m2")])
def test_float8_times_float8(hopper, monkeypatch, left, right, is_k_contiguous):
    guards, rng = Guards(hopper, monkeypatch), np.random.default_rng(0)
    for batch, rows, depth, columns in [((), 1, 7, 2), ((3,), 131, 1501, 83), ((), 1700, 2176, 1900)]:
        a, x = drawn(rng, f"float8_{left}", (*batch, rows, depth), -2)
        q, w = weights(rng, {"storage": f"float8_{right}"}, depth, columns, is_k_contiguous, batch)
        check("float8", a, q, x.astype(float) @ w, 1e-3)
    assert guards.are_whole()


def test_a_long_float8_sum_does_not_stall(hopper):
    a = qa.quantize(np.random.default_rng(0).uniform(0.5, 1, (70, 1 << 16)), "float8_e4m3fn")
    check("float8", a, a.T, np.asarray(a, float) @ np.asarray(a, float).T, 6e-3)
