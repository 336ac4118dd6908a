import numpy as np
import pytest
from truth import F32, assert_equal, peak_memory, random_qarray, steps, untraced, values

import qarray as qa
from qarray._engine import planning, search


@pytest.fixture
def small_boxes(monkeypatch):
    for name, size in (("_BOX", 2048), ("_GPU_BOX", 2048), ("_LEAST_WIDTH", 256)):
        monkeypatch.setattr(search, name, size)
    planning.forget()
    yield
    planning.forget()


def first(scores, k, largest=True):
    return np.argsort(-scores if largest else scores, kind="stable")[..., :k]


@pytest.mark.parametrize("axis", [None, 0])
def test_exact_values_over_many_boxes(device, small_boxes, axis):
    rng = np.random.default_rng(0)
    a, index = random_qarray(rng, "uint8", (19, 24)), random_qarray(rng, "int8", (1027, 24), axis)
    sums = steps(a) @ steps(index).T
    scores = sums.astype(F32) * (a.scale * index.scale)
    found = qa.matmul_topk(a, index.T, 7)
    assert_equal(found.indices, first(scores, 7))
    assert_equal(found.values.codes, np.take_along_axis(sums, found.indices, 1))
    assert_equal(found.values.dequantize(), np.take_along_axis(scores, found.indices, 1))


def test_float_queries_with_a_mask(device, small_boxes):
    rng = np.random.default_rng(1)
    x, index = rng.normal(size=(11, 64)).astype(F32), random_qarray(rng, "int4", (900, 64), 1, 32)
    where, scores = rng.random(900) < 0.3, x.astype(float) @ values(index).T
    where[:600] = False
    found = qa.matmul_topk(x, index.T, 5, largest=False, where=where)
    assert_equal(found.indices, first(np.where(where, scores, np.inf), 5, largest=False))
    np.testing.assert_allclose(found.values, np.take_along_axis(scores, found.indices, 1), rtol=1e-5)


SHAPES = [((8,), (8, 300)), ((300, 8), (8,)), ((2, 300, 8), (8,)), ((8,), (2, 8, 300)), ((3, 1, 5, 8), (2, 8, 300))]


@pytest.mark.parametrize(("left", "right"), [*SHAPES, ((0, 8), (8, 9)), ((2, 0), (0, 9))])
@pytest.mark.parametrize("kinds", ["uint8 int8", "int16 int4", "float16 int8", "int8 float64", "float32 float32"])
@pytest.mark.parametrize("k", [0, 4])
def test_it_is_topk_of_the_product(host, small_boxes, left, right, kinds, k):
    rng = np.random.default_rng(2)
    a, b = (
        rng.normal(size=shape).astype(kind)
        if kind in ("float32", "float64")
        else qa.quantize(rng.normal(size=shape), kind)
        for shape, kind in zip((left, right), kinds.split())
    )
    found, expected = qa.matmul_topk(a, b, k), qa.topk(a @ b, k)
    assert type(found.values) is type(expected.values) and found.values.dtype == expected.values.dtype
    assert isinstance(found.values, np.ndarray) or found.values.qtype.storage == expected.values.qtype.storage
    assert_equal(found.indices, expected.indices)
    np.testing.assert_allclose(np.asarray(found.values), np.asarray(expected.values), rtol=1e-5)


def test_a_nan_that_is_allowed_comes_before_anything_that_is_not(host):
    found = qa.matmul_topk(np.ones(1), np.array([[1, np.nan, 0]]), 2, largest=False, where=[False, True, True])
    assert found.indices.tolist() == [2, 1]


def test_scales_whose_product_is_no_float32(host):
    a, b = qa.QArray(np.full((1, 1), 100, np.int8), 1e-20), qa.QArray(np.array([[1, 100, 7]], np.int8), 1e-20)
    assert qa.matmul_topk(a, b, 2).indices.tolist() == [[1, 2]]


def test_the_product_is_never_held(device, monkeypatch):
    rng = np.random.default_rng(3)
    a, b = (random_qarray(rng, "int8", (n, 16), offset=False) for n in (512, 1 << 17 + 2 * device.startswith("gpu")))
    with peak_memory(device, monkeypatch) as peak:
        found = qa.matmul_topk(a, b.T, 3)
    assert peak[0] < 4 * len(a) * len(b) / 4
    assert_equal(found.indices[:2], untraced(lambda: first(steps(a[:2]) @ steps(b).T, 3)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 6}, ValueError, "k"),
        ({"k": 2, "where": np.arange(5)}, TypeError, "where must hold booleans"),
        ({"k": 2, "where": np.ones(4, bool)}, ValueError, "where"),
        ({"k": 2, "where": np.arange(5) == 1}, ValueError, "where leaves only 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        qa.matmul_topk(np.ones((2, 3)), qa.quantize(np.ones((3, 5))), **arguments)
