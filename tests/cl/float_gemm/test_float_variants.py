"""Every variant of the floating-point product can be forced, takes an epilogue, and is checked at first use."""

import dataclasses

import numpy as np
import pytest
from conftest import OPENCL, only_on
from guards import Guards
from truth import F32, assert_within_half_a_step, random_qarray, values

import qarray as qa
from qarray import _devices
from qarray._ir import packings
from qarray.cl.float_gemm.family import FLOAT_GEMM

VARIANTS = [(d, v.name) for d in OPENCL for v in FLOAT_GEMM.variants if v.supports(_devices.named(d).features)]
ANY_ROWS = [(device, name) for device, name in VARIANTS if name not in ("blocks", "nibbles", "float8", "gemv")]


@pytest.fixture(params=ANY_ROWS, ids="-".join)
def forced(request):
    """Gives the error to allow."""
    is_half = request.param[1] in ("half", "int16")
    with qa.options(precision="half" if is_half else "highest"):
        for _ in only_on(*request.param, request):
            yield 2e-3 if is_half else 1e-5


@pytest.mark.parametrize("swapped", [False, True])
def test_bias_activation_and_grid(forced, swapped):
    rng, grid = np.random.default_rng(0), qa.QType("int16", 2.0**-7, -9)
    for batch, rows, depth, columns in [((), 1, 32, 48), ((2,), 19, 1120, 272), ((), 203, 96, 16)]:
        x, w = rng.normal(size=(*batch, rows, depth)).astype(F32), random_qarray(rng, "uint8", (depth, columns), 1)
        bias = rng.normal(size=columns).astype(F32)
        expected = np.clip(x.astype(float) @ values(w) + bias, -40, 90)
        a, b, bias, expected = (w.T, x.mT, bias[:, None], expected.mT) if swapped else (x, w, bias, expected)
        with qa.trace() as ran:
            found = qa.matmul(a, b, bias=bias, activation=(-40, 90), qtype=grid)
        assert_within_half_a_step(found, expected, 3 * forced)
        assert {event.op for event in ran.events} <= {"matmul", "pack_left"}


def test_a_product_into_its_own_factor(forced):
    rng = np.random.default_rng(0)
    a, w = qa.quantize(rng.normal(size=(21, 288)), "float32"), random_qarray(rng, "uint8", (288, 288), 1)
    expected = a.dequantize().astype(float) @ values(w)
    a @= w
    np.testing.assert_allclose(a, expected, atol=forced * abs(expected).max())


@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
@pytest.mark.parametrize(("storage", "block_size"), [("int8", None), ("uint4", 32), ("int4", 24), ("float16", None)])
@pytest.mark.parametrize("variant", ["thin", "panels", "int16"])
def test_any_shape_on_a_cpu(opencl, monkeypatch, variant, storage, block_size, transposed):
    """Odd pitches and starts, ragged edges, several stretches, a depth that is cut, and batches of weights."""
    if "cpu" not in _devices.named(opencl).features or (opencl, variant) not in VARIANTS:
        pytest.skip("about CPUs")
    guards, rng, is_half = Guards(opencl, monkeypatch), np.random.default_rng(0), variant == "int16"
    shapes = [(4, 7, 5), (7, 4501, 37), (8, 70001, 3), (12, 37, 8501), (199, 533, 291), (2, 3, 4, 301, 83)]
    shapes += [(199, 533, 16), (37, 300, 17), (25, 511, 99)]
    for *batch, m, k, n in shapes:
        shape, summed = ((*batch, n + 2, k), -1) if transposed else ((*batch, k, n + 2), -2)
        if storage == "float16":
            w = qa.quantize(rng.normal(size=shape), storage)
        else:
            w = random_qarray(rng, storage, shape, len(shape) + (summed if block_size else -3 - summed), block_size)
        w, x = (w.mT if transposed else w)[..., 1:-1], rng.normal(size=(*batch, m, k + 1)).astype(F32)[..., 1:]
        x = np.asfortranarray(x) if n > 100 else x
        with qa.options(variant=variant, precision="half" if is_half else "highest"), qa.trace() as ran:
            found = np.asarray(x @ w)
        expected = x.astype(float) @ (w.codes if storage == "float16" else values(w))
        assert {event.variant for event in ran.events if event.op == "matmul"} - {"portable"} == {variant}
        np.testing.assert_allclose(found, expected, rtol=0, atol=(1e-3 if is_half else 3e-6) * np.abs(expected).max())
    assert guards.are_whole()


def hard_rows(rng, rows, depth):
    """Value 7 of each meets only zeros."""
    x = rng.normal(size=(rows, depth)).astype(F32)
    yield from (x, x * F32(1e30), x * F32(1e-33), x * 0, np.rint(x * 9))
    for special in (300, 1e4, 1e9, np.inf, np.nan):
        for place in (7, 9):
            yield np.where((np.arange(depth) == place) & (np.arange(rows)[:, None] == 0), F32(special), x)


@pytest.mark.parametrize(
    ("variant", "rows", "share"), [("int16", 30, 2e-3), ("nibbles", 1, 1e-5), ("nibbles", 2, 1e-5)]
)
def test_rows_that_integers_would_not_hold(opencl, variant, rows, share):
    """Both kernels round rows to integers where that is accurate enough, and must see where it is not."""
    if (opencl, variant) not in VARIANTS:
        pytest.skip("it is PoCL's")
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (40, 576), np.int8)
    codes[:, 7] = 0
    w = qa.QArray(codes, 1.0, storage="int4").T
    for x in hard_rows(rng, rows, 576):
        with qa.options(variant=variant, precision="half"), np.errstate(invalid="ignore"):
            found, expected = x @ w, (x[:, None].astype(float) * codes).sum(-1)
        is_exact = variant == "nibbles" and np.array_equal(x, np.rint(x)) and abs(x).max() < 99
        largest = abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=0 if is_exact else share * largest)


@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
@pytest.mark.parametrize(("left", "right", "block_size"), [("int8", "int4", 32), ("uint8", "uint4", 128)])
@pytest.mark.parametrize("name", [device for device, name in VARIANTS if name == "blocks"][:1])
def test_8_bit_rows_times_4_bit_blocks(name, monkeypatch, left, right, block_size, transposed):
    guards, rng, offset = Guards(name, monkeypatch), np.random.default_rng(0), left == "uint8"
    for *batch, m, k, n in [
        (9, 129, 3),
        (7, 4501, 37),
        (2, 17001, 5),
        (3, 151, 4501),
        (211, 1063, 291),
        (3, 13, 301, 83),
    ]:
        shape = (*batch, n + 2, k) if transposed else (*batch, k, n + 2)
        w = random_qarray(rng, right, shape, len(batch) + transposed, block_size, offset)
        w, x = (
            (w.mT if transposed else w)[..., 1:-1],
            random_qarray(rng, left, (*batch, m, k), len(batch), None, offset),
        )
        expected, results = values(x).astype(float) @ values(w), []
        for is_packed in (False, True):
            monkeypatch.setattr(packings, "USES", 1 if is_packed else 99)
            with qa.options(device=name, result="float32"), qa.trace() as ran:
                results.append(np.asarray(x @ w))
            assert {event.variant for event in ran.events if event.op == "matmul"} == {"blocks"}
            assert ("pack_right" in {event.op for event in ran.events}) == is_packed
        np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-6 * np.abs(expected).max())
        assert np.array_equal(*results)
    assert guards.are_whole()


@pytest.mark.parametrize(
    ("storage", "block_size"),
    [("int4", 32), ("uint4", 64), ("uint4", 384), ("int4", None), ("int2", 16), ("uint2", None)],
)
def test_a_few_rows_times_nibbles_along_the_depth(opencl, monkeypatch, storage, block_size):
    if not {"cpu", "pocl"} <= _devices.named(opencl).features:
        pytest.skip("it is PoCL's")
    guards, rng = Guards(opencl, monkeypatch), np.random.default_rng(0)
    for *batch, m, k, n in [(1, 2, 2), (1, 577, 211), (1, 17001, 19), (3, 5506, 35), (2, 3, 130, 83)]:
        shape, axis = (*batch, n + 1, k + -k % 4), len(batch) + bool(block_size)
        w = random_qarray(rng, storage, shape, axis, block_size, storage[0] == "u")[..., 1:, :k].mT
        x = rng.normal(size=(*batch, m, k)).astype(F32)
        with qa.options(variant="nibbles"):
            found = x @ w
        expected = x.astype(float) @ values(w)
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    assert guards.are_whole()


@pytest.mark.parametrize("transposed", [False, True], ids=["across", "down"])
def test_a_long_sum_of_equal_terms(forced, transposed):
    """Every rounding goes the same way."""
    depth, codes = 100_000 // 32 * 32, np.full((100_000 // 32 * 32, 16), 77, np.int8)
    w = qa.QArray(codes.T.copy(), 0.013).T if transposed else qa.QArray(codes, 0.013)
    found = np.full((4, depth), 0.1234567, F32) @ w
    np.testing.assert_allclose(found, depth * 0.1234567 * 77 * 0.013, rtol=forced)


@pytest.mark.launches_nothing
def test_a_forced_variant_that_cannot_do_the_work_raises(opencl):
    w = qa.QArray(np.ones((33, 5), np.int8), 1)
    for name, x in [("depthwise", w.T), ("half", np.ones(33, F32))]:
        with qa.options(variant=name), pytest.raises(ValueError, match=f"variant '{name}'"):
            x @ w


def test_a_wrong_variant_is_passed_over(without, request):
    def doubled(lowering, chosen, op, gemm):
        reduction.lower(lowering, chosen, op, gemm._replace(product=gemm.product._replace(b=gemm.product.b * 2)))

    without()
    reduction = FLOAT_GEMM.variants[-2]
    FLOAT_GEMM.variants.insert(0, dataclasses.replace(reduction, name="wrong", lower=doubled))
    request.addfinalizer(lambda: FLOAT_GEMM.variants.pop(0))
    with pytest.warns(UserWarning, match="'wrong' variant cannot be used: it gave a wrong product"):
        assert (np.ones(33, F32) @ qa.QArray(np.ones((33, 5), np.int8), 1) == 33).all()
