"""Reductions that go over their rows several times."""

import numpy as np
import pytest
from guards import Guards
from truth import assert_within_half_a_step, random_qarray, values

import qarray as qa

LENGTHS = [9, 17, 100, 1031, 8003]


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def assert_one_launch_each(lengths):
    rng, grid = np.random.default_rng(0), qa.QType("int16", 2.0**-12)
    for n in lengths:
        q = random_qarray(rng, "uint8", (37, n + 1))[:, 1:]
        real = values(q).astype(float)
        with qa.trace() as ran:
            shares, scaled, spread = qa.nn.softmax(q, qtype=grid), qa.nn.layer_norm(q, n, qtype=grid), q.std(-1)
        assert [event.op for event in ran.events] == ["softmax", "layer_norm", "std"]
        assert_within_half_a_step(shares, softmax(real))
        np.testing.assert_allclose(values(scaled), layer_norm(real), atol=2.0**-13 + 1e-5)
        np.testing.assert_allclose(spread, real.std(-1), rtol=1e-5, atol=1e-6)


def test_one_launch_each(opencl, monkeypatch):
    guards = Guards(opencl, monkeypatch)
    assert_one_launch_each(LENGTHS)
    assert guards.are_whole()


def test_one_launch_each_by_work_groups(gpu_sizes):
    assert_one_launch_each([100, 8003])


@pytest.mark.parametrize(("shape", "axis"), [((37, 301), 1), ((301, 37), 0), ((1, 70001), 1)])
def test_a_fitted_softmax_spans_its_values(device, shape, axis):
    """Rows that lie across memory, or are few and long, take a launch for each round."""
    q = random_qarray(np.random.default_rng(0), "uint8", shape)
    found, expected = qa.nn.softmax(q, axis, qtype="uint8"), softmax(values(q).astype(float), axis)
    assert found.offset == 0 and found.scale == pytest.approx(expected.max() / 255, rel=1e-5)
    assert_within_half_a_step(found, expected, 1e-5)
