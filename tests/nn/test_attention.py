"""Attention against float64 NumPy, in every variant."""

import math
import tracemalloc

import numpy as np
import pytest
from conftest import OPENCL, only_on
from guards import Guards
from truth import F32, random_qarray, values

import qarray as qa
from qarray import _devices
from qarray.cl.attention.family import ATTENTION

attention = qa.nn.scaled_dot_product_attention
VARIANTS = [(name, x.name) for name in OPENCL for x in ATTENTION.variants if x.supports(_devices.named(name).features)]


@pytest.fixture(params=[("numpy", None), *(x for x in VARIANTS if x[1] != "tensor")], ids=lambda x: f"{x[0]}-{x[1]}")
def variant(request):
    yield from only_on(*request.param, request)


@pytest.fixture(params=[x for x in VARIANTS if x[1] == "tensor"], ids="-".join)
def tensor_cores(request):
    yield from only_on(*request.param, request)


def expected(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    q, k, v = (
        np.asarray(values(x) if isinstance(x, qa.QArray) and x.qtype.storage != "float16" else x, float)
        for x in (q, k, v)
    )
    if enable_gqa:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or 1 / math.sqrt(q.shape[-1]))
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    if is_causal:
        rows, keys = scores.shape[-2:]
        scores = np.where(np.tri(rows, keys, keys - rows if is_causal == "lower_right" else 0), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def check(*operands, tolerance=1e-5, **options):
    found, truth = np.asarray(attention(*operands, **options)), expected(*operands, **options)
    assert found.shape == truth.shape
    np.testing.assert_allclose(found, truth, rtol=0, atol=tolerance * np.abs(truth).max())


@pytest.mark.parametrize("is_causal", [False, True, "lower_right"])
def test_grouped_heads_of_awkward_sizes(variant, monkeypatch, is_causal):
    guards, rng = variant != "numpy" and Guards(variant, monkeypatch), np.random.default_rng(0)
    for rows, keys in [(1, 1), (1, 1031), (37, 37), (67, 131), (45, 19)]:
        q = rng.normal(0, 2, (2, rows, 6, 41)).astype(F32).swapaxes(1, 2)
        k, v = (rng.normal(size=(2, 2, keys, n)).astype(F32) for n in (41, 23))
        check(q, k, v, is_causal=is_causal, enable_gqa=True)
    assert not guards or guards.are_whole()


def test_quantized_keys_and_values_with_masks(variant):
    rng = np.random.default_rng(1)
    q = rng.normal(size=(3, 21, 64)).astype(F32)
    k, v = random_qarray(rng, "uint8", (3, 150, 64), 1), random_qarray(rng, "int4", (1, 150, 64), 2, 32)
    allowed, scale = rng.random((21, 150)) < 0.5, 1 / float(np.abs(values(k)).max())
    allowed[3], allowed[4, :140] = False, False
    check(q, k, v, attn_mask=allowed, scale=scale)
    check(q, k, v, attn_mask=np.where(allowed[5], rng.normal(size=(3, 1, 150)), -np.inf).astype(F32), scale=scale)
    assert not attention(q, k, v, allowed)[:, 3].any()


def test_many_equal_keys_stay_accurate(variant):
    check(
        np.ones((3, 16), F32), np.full((100_003, 16), 0.3, F32), np.full((100_003, 16), 0.1234567, F32), tolerance=3e-5
    )


def test_heads_of_whole_vectors(variant):
    q, k, v = (np.random.default_rng(n).normal(size=(2, n, 128)).astype(F32) for n in (3, 2049, 2049))
    check(q, k, v[::-1])


def test_nan_reaches_only_its_own_rows(variant):
    q, k, v = np.random.default_rng(2).normal(size=(3, 9, 16)).astype(F32)
    q[4, 7] = np.nan
    assert np.isnan(attention(q, k, v)).all(1).tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("is_causal", [False, True, "lower_right"])
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (40, 24)])
def test_float16_on_tensor_cores(tensor_cores, is_causal, depth, width):
    rng = np.random.default_rng(3)
    for rows, keys in [(1, 1), (37, 37), (259, 531), (145, 19)]:
        shapes = (2, 6, rows, depth), (2, 2, keys, depth), (2, 2, keys, width)
        operands = [qa.quantize(rng.normal(0, 2, shape), "float16") for shape in shapes]
        with qa.options(precision="half"):
            check(*operands, is_causal=is_causal, enable_gqa=True, tolerance=2e-3)


def test_the_result_follows_the_rules(device):
    x = np.random.default_rng(4).normal(size=(2, 5, 16)).astype(F32)
    q, half, grid = qa.quantize(x), qa.quantize(x, "float16"), qa.QType("uint8", 0.05, 128)
    assert type(attention(x, q, q)) is np.ndarray
    assert attention(half, q, q).qtype.storage == "float16" and attention(q, q, q).qtype.storage == "float32"
    assert attention(x, q, q, qtype=grid).qtype == grid
    assert np.abs(attention(x, q, q, qtype=grid) - expected(x, q, q)).max() <= 0.0251
    check(q, q, q, tolerance=1 / 250)
    assert not attention(x, x[:, :0], x[:, :0]).any() and attention(x[:, :0], x, x).shape == (2, 0, 16)


def test_the_scores_are_never_all_held(device):
    x = np.random.default_rng(5).normal(size=(3000, 16)).astype(F32)
    attention(x, x, x)
    tracemalloc.start()
    attention(x, x, x)
    peak, _ = tracemalloc.get_traced_memory()[::-1], tracemalloc.stop()
    assert peak[0] < 3000 * 3000


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4,), (3, 4), (3, 4)], {}, "positions and features"),
        ([(2, 4), (3, 5), (3, 4)], {}, "same features"),
        ([(6, 2, 4), (2, 3, 4), (2, 3, 4)], {}, "enable_gqa=True"),
        ([(5, 2, 4), (2, 3, 4), (2, 3, 4)], {"enable_gqa": True}, "must divide"),
        ([(2, 1025)] * 3, {}, "1024 features"),
        ([(2, 4)] * 3, {"attn_mask": np.ones((2, 3), bool)}, "attn_mask of shape"),
        ([(2, 4)] * 3, {"attn_mask": np.ones((2, 2), int)}, "booleans"),
        ([(2, 4)] * 3, {"dropout_p": 0.1}, "dropout_p"),
        ([(2, 4)] * 3, {"is_causal": "yes"}, "lower_right"),
        ([(2, 4)] * 3, {"scale": np.nan}, "finite"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(*(np.ones(shape, F32) for shape in shapes), **options)
