import math

import numpy as np
import pytest
import truth
from truth import F32, UNUSUAL, assert_equal, assert_within_half_a_step, random_qarray, values

import qarray as qa
from qarray import _devices

GRID = qa.QType("uint8", 0.05, 101)


def chain(a, b, gain):
    return np.maximum(a * gain + b, -1) / (abs(b) + 1)


def test_a_chain_is_one_launch_with_one_rounding(device):
    rng = np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (7, 45)), random_qarray(rng, "int8", (45,), 0)
    with qa.trace() as ran:
        result = qa.fuse(qtype=GRID)(chain)(a, b, gain=0.3)
    assert [(event.op, event.device) for event in ran.events] == [("chain", device)]
    assert_equal(result.codes, truth.quantized(chain(values(a), values(b), 0.3), GRID, "acl"))


def test_it_compiles_once_for_all_shapes_scales_and_numbers(opencl):
    rng, fused = np.random.default_rng(1), qa.fuse(chain, qtype=GRID)
    counts = set()
    for shape, gain in [((30,), 2), ((5, 7), 1), ((2, 3, 999), -1.0)]:
        a, b = (qa.QArray(truth.random_codes(rng, "uint8", shape), rng.uniform(0.01, 0.1), 9) for _ in range(2))
        assert_equal(fused(a, b, gain).codes, truth.quantized(chain(values(a), values(b), gain), GRID, "acl"))
        counts.add(len(_devices.named(opencl).programs.built))
    assert len(counts) == 1


def test_result_rules(host):
    rng = np.random.default_rng(2)
    a, b = random_qarray(rng, "int8", (5, 6), 0), random_qarray(rng, "int16", (6,))
    expected, fused = chain(values(a), values(b), 2), qa.fuse(chain)
    assert fused(a, b, 2).qtype == chain(a, b, 2).qtype == qa.QType("float32")
    assert_within_half_a_step(fused(a, b, 2), expected)
    for plain in (fused(a, values(b), 2), fused(values(a), values(b), 2)):
        assert type(plain) is np.ndarray
        assert_equal(plain, expected)
    assert_equal(fused(a, values(b).astype(float), 2.1), chain(values(a), values(b).astype(float), 2.1))


def test_what_can_be_traced(host):
    rng = np.random.default_rng(3)
    q, captured, mask = random_qarray(rng, "int16", (40,), offset=False), qa.quantize([0.5]), rng.random(40) < 0.5

    @qa.fuse
    def inner(x):
        return qa.prelu(x, 0.25)

    def function(x, keep, power):
        y = inner(x) ** power
        before = y * 2
        y += captured
        return np.where((x > 0) & ~keep, y, before).clip(max=9), np.clip(x, -1, 1) < y, x

    found, expected = qa.fuse(function)(q, mask, 2), function(values(q), mask, 2)
    assert_within_half_a_step(found[0], expected[0])
    assert_equal(found[1], expected[1])
    assert_equal(values(found[2]), expected[2])


def test_truth_values_keep_their_type(host):
    def function(x):
        y = x * 1
        np.greater(x, 0, out=y)
        return y + y, ~np.where(x > 0, x > 3, x < -1), np.maximum(x > 3, x < 0)

    q = qa.quantize([-2, -1, 1, 4], scale=1)
    for found, expected in zip(qa.fuse(function)(q), function(values(q))):
        assert found.dtype == expected.dtype
        assert_equal(np.asarray(found), expected)


def in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (np.sum, r"np\.sum"),
        (lambda x: x @ x, r"np\.matmul"),
        (lambda x: x - x.mean(), r"\.mean"),
        (lambda x: x[0], "indexing"),
        (lambda x: x if x > 0 else -x, r"np\.where"),
        (lambda x: math.exp(x), "float"),
        (np.add.accumulate, r"np\.add\.accumulate"),
        (lambda x: np.add(x, 1, dtype=F32), "dtype="),
        (lambda x: qa.add(x, x, overflow="wrap"), "overflow="),
        (in_place, "in place"),
        (lambda x: None, "must return"),
    ],
)
def test_what_cannot_is_named(function, words):
    with pytest.raises(TypeError, match=words):
        qa.fuse(function)(qa.quantize([1, 2]))


def test_long_chains_of_many_arrays(host):
    q = qa.quantize([1, 2])
    assert_equal(values(qa.fuse(lambda x: sum([x] * 300))(q)), [300, 600])
    assert_equal(values(qa.fuse(lambda *xs: sum(xs))(*[q.copy() for _ in range(17)])), [17, 34])


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_array(device, rng, kind):
    q, x = qa.quantize(rng.normal(size=(7, 33))), rng.integers(9, size=(7, 33))
    found = qa.fuse(lambda q, x: np.exp(q) * x + 1)(q, UNUSUAL[kind](x))
    np.testing.assert_allclose(found, np.exp(np.array(q, float)) * x + 1, 1e-5)


def test_fields_of_one_record_array(device):
    records = np.array([(1.5, 2), (-3, 4)], [("x", np.float32), ("n", np.int32)])
    found = qa.fuse(lambda q, x, n: q * x + n)(qa.quantize([2, 1]), records["x"], records["n"])
    assert found.tolist() == [5, 1]
