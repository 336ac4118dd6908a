"""The tensor-core kernel that reads weights as they lie, on drawn formats, layouts, alignments and shapes."""

import numpy as np
import pytest
from conftest import OPENCL, only_on
from guards import Guards
from truth import F32, random_qarray, steps, untraced, values

import qarray as qa
from qarray import _devices


@pytest.fixture(params=[device for device in OPENCL if "mma" in _devices.named(device).features])
def nvidia(request):
    yield from only_on(request.param, None, request)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_shape(rng):
    """Half are aligned."""
    rows = pick(rng, 1, 3, 8, 13, 32, 47, 64, 90, 128, 300)
    depth, columns = pick(rng, 1, 37, 500, 1500, 5000), pick(rng, 2, 50, 130, 700)
    grain = pick(rng, 1, 32)
    return pick(rng, (), (), (3,)), rows, -(-depth // grain) * grain, -(-columns // grain) * grain, grain


def draw_weights(rng, storage, batch, depth, columns, skipped, block_size):
    is_k_contiguous = pick(rng, False, True)
    shape = (*batch, columns + skipped, depth) if is_k_contiguous else (*batch, depth, columns + skipped)
    if "float" in storage:
        w = untraced(lambda: qa.quantize(rng.normal(size=shape), storage))
    else:
        axis = len(batch) + int(is_k_contiguous == bool(block_size))
        w = random_qarray(rng, storage, shape, axis, block_size, pick(rng, False, True))
    return (w.mT if is_k_contiguous else w)[..., skipped:]


def real(x):
    return untraced(lambda: np.asarray(x, F32)).astype(float)


def ran_by(variant, a, b, **options):
    with qa.options(variant=variant, result="float32", **options), qa.trace() as ran:
        found = np.asarray(a @ b)
    assert [event.variant for event in ran.events if event.op == "matmul"] == [variant]
    return found


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.parametrize("variant", ["thin", "half"])
def test_floats(nvidia, monkeypatch, variant, seed):
    if variant == "half" and "wgmma" not in _devices.named(nvidia).features:
        pytest.skip("about Hopper")
    guards, rng = Guards(nvidia, monkeypatch), np.random.default_rng([seed, variant == "half"])
    batch, rows, depth, columns, grain = draw_shape(rng)
    storage = ["int4", "uint4", "int8", "uint8", "int4", "int8", "float16", "bfloat16"][seed % 8]
    if "float" in storage:
        left, columns = storage, max(columns, 320)
    else:
        left = pick(rng, "float16", "float16", "bfloat16", "float32", "uint8")
    block_size = pick(rng, 16, 32, 32, 48, 128, 256, *[None] * 3 * (left != "uint8"))
    if left == "uint8":
        columns, depth = max(columns, 320), max(depth, 288)
    own = pick(rng, batch, ()) if left != "uint8" and "float" not in storage else batch
    w = draw_weights(rng, storage, own, depth, columns, grain * pick(rng, 0, 3), block_size)
    x = rng.normal(size=(*batch, rows, depth))
    x = untraced(lambda: qa.quantize(x, left, axis=-2 if left == "uint8" else None))
    expected, precision = real(x) @ real(w), "half" if variant == "half" else "highest"
    a, b, expected = (w.mT, x.mT, expected.mT) if seed % 5 == 0 else (x, w, expected)
    tolerance = (2e-3 if variant == "half" else 2e-6) * abs(expected).max()
    for _ in range(2):  # the second call needs the counts of parts to be back at zero
        np.testing.assert_allclose(ran_by(variant, a, b, precision=precision), expected, rtol=0, atol=tolerance)
    assert guards.are_whole()


@pytest.mark.parametrize("seed", range(48))
def test_exact(nvidia, monkeypatch, seed):
    guards, rng = Guards(nvidia, monkeypatch), np.random.default_rng(seed)
    batch, rows, depth, columns, grain = draw_shape(rng)
    storage = ["int4", "uint4", "int8", "uint8"][seed % 4]
    w = draw_weights(rng, storage, pick(rng, batch, ()), depth, columns, grain * pick(rng, 0, 3), None)
    x = random_qarray(rng, pick(rng, "uint8", "int8", "uint8", "int4"), (*batch, rows, depth), offset=seed % 3)
    with qa.options(variant="streamed"), qa.trace() as ran:
        found = x @ w
    assert [event.variant for event in ran.events if event.op == "matmul"] == ["streamed"]
    assert "pack_right" not in {event.op for event in ran.events}
    np.testing.assert_array_equal(found.codes, steps(x).astype(float) @ steps(w).astype(float))
    assert guards.are_whole()


@pytest.mark.parametrize(("storage", "code"), [("uint4", 15), ("int4", -8), ("uint8", 255), ("int8", -128)])
def test_the_largest_exact_sums(nvidia, storage, code):
    x, w = qa.QArray(np.full((2, 32768), 255, np.uint8), 1), qa.QArray(np.full((32768, 32), code), 1, storage=storage)
    with qa.options(variant="streamed"):
        assert ((x @ w).codes == 32768 * 255 * code).all()


@pytest.mark.parametrize("precision", ["highest", "half"])
@pytest.mark.parametrize(("rows", "weights"), [(1e30, 1e-25), (1e-30, 1e32), (1e7, 1e7), (1e-12, 1e-12), (1e-25, 1e-9)])
def test_nothing_overflows_as_float16_would(opencl, precision, rows, weights):
    """Each row and each column has its own range."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(40, 256)) * rows * 10.0 ** rng.integers(-3, 4, (40, 1))).astype(F32)
    scale = rng.uniform(1, 2, (8, 64)) * weights * 10.0 ** rng.integers(-3, 4, 64)
    w = qa.QArray(rng.integers(0, 256, (256, 64), np.uint8), scale, 3, axis=0, block_size=32)
    with qa.options(precision=precision):
        found = x @ w
    bound = abs(x.astype(float)) @ abs(values(w).astype(float))
    assert (abs(found - x.astype(float) @ values(w)) <= (1e-3 if precision == "half" else 1e-6) * bound).all()


@pytest.mark.parametrize("precision", ["highest", "half"])
def test_an_infinity_or_a_nan_stays_in_its_row(opencl, precision):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(40, 250)).astype(F32), random_qarray(rng, "int4", (250, 64), 0, 32)
    x[3, 7], x[5, 249], x[6, 0] = np.inf, -np.inf, np.uint32(0x7F800001).view(F32)
    with qa.options(precision=precision), np.errstate(invalid="ignore"):
        found, expected = x @ w, (x.astype(float)[..., None] * values(w)).sum(1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3 * abs(expected[7:]).max())
