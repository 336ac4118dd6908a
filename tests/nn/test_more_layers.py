"""Transposed convolution, means and activations, by qarray's own rules."""

import numpy as np
import pytest
import truth
from truth import F32, assert_equal, random_qarray, steps, values

import qarray as qa
from qarray import nn
from qarray.testing import assert_within_steps


def scattered(x, w, stride, padding, output_padding, dilation, groups):
    """Each pixel adds its filters to the result."""
    sides = [
        (n - 1) * s + (k - 1) * d + 1 + m
        for n, s, k, d, m in zip(x.shape[2:], stride, w.shape[2:], dilation, output_padding)
    ]
    out, each = np.zeros((len(x), groups, w.shape[1], *sides), x.dtype), len(w) // groups
    for channel, i, j, a, b in np.ndindex(len(w), *x.shape[2:], *w.shape[2:]):
        place = i * stride[0] + a * dilation[0], j * stride[1] + b * dilation[1]
        out[:, channel // each, :, place[0], place[1]] += np.outer(x[:, channel, i, j], w[channel, :, a, b])
    return out.reshape(len(x), -1, *sides)[:, :, padding[0] : sides[0] - padding[0], padding[1] : sides[1] - padding[1]]


@pytest.mark.parametrize("seed", range(24))
def test_a_transposed_convolution(host, seed):
    rng = np.random.default_rng(seed)
    groups, limits = 1 + seed % 3, {"stride": (1, 4), "padding": (0, 3), "output_padding": (0, 2), "dilation": (1, 3)}
    geometry = {name: rng.integers(*ends, 2).tolist() for name, ends in limits.items()} | {"groups": groups}
    x = random_qarray(rng, ["uint8", "int4"][seed % 2], (2, 2 * groups, 5, 6), [None, 0][seed // 2 % 2])
    w = random_qarray(rng, "int8", (2 * groups, 3, *rng.integers(1, 4, 2)))
    assert_equal(nn.conv_transpose2d(x, w, **geometry).codes, scattered(steps(x), steps(w), **geometry))
    w, bias = random_qarray(rng, "int8", w.shape, seed % 2), rng.normal(size=3 * groups)
    expected = scattered(np.float64(values(x)), np.float64(values(w)), **geometry) + bias[:, None, None]
    found = nn.conv_transpose2d(values(x).transpose(0, 2, 3, 1), w, bias, layout="NHWC", **geometry)
    np.testing.assert_allclose(found.transpose(0, 3, 1, 2), expected, atol=1e-5 * abs(expected).max())
    found = nn.conv_transpose2d(x, w, bias, **geometry)
    np.testing.assert_allclose(found, expected, atol=0.02 * abs(expected).max())


def test_a_transposed_convolution_on_a_device(opencl):
    rng = np.random.default_rng(0)
    x, w = random_qarray(rng, "uint8", (2, 7, 5, 6)), random_qarray(rng, "int8", (7, 5, 3, 4), 1)
    expected = scattered(steps(x), steps(w), (2, 3), (1, 0), (0, 0), (1, 1), 1)
    assert_equal(nn.conv_transpose2d(x, w, stride=(2, 3), padding=(1, 0)).codes, expected)


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (nn.tanh, np.tanh),
        (nn.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
        (lambda x, **how: nn.leaky_relu(x, 0.3, **how), lambda x: np.maximum(x, 0.3 * x)),
        (lambda x, **how: nn.mean(x, (0, -1), **how), lambda x: x.mean((0, -1))),
        (lambda x, **how: nn.mean(x, axis=1, keepdims=True, **how), lambda x: x.mean(1, keepdims=True)),
        (
            lambda x, **how: nn.softmax(x, beta=0.5, **how),
            lambda x: np.exp(x / 2) / np.exp(x / 2).sum(-1, keepdims=True),
        ),
        (lambda x, **how: qa.subtract(x, x[0], activation="relu6", **how), lambda x: np.clip(x - x[0], 0, 6)),
    ],
)
def test_a_function(host, function, formula):
    x = qa.quantize(np.random.default_rng(0).normal(size=(5, 7, 9)) * 3, "uint8")
    expected = formula(np.float64(values(x)))
    np.testing.assert_allclose(function(values(x)), expected, rtol=1e-5, atol=1e-6)
    for call in (function, qa.compile(function, strict=True)):
        assert_within_steps(call(x, qtype="uint8"), expected, 0.501)
        np.testing.assert_allclose(call(x), expected, rtol=1e-5, atol=1e-6)
        assert_within_steps(call(x, qtype=qa.QType("int16", 0.01, 5), rounding="half_away"), expected, 0.501)


@pytest.mark.parametrize("rule", ["half_even", "half_away", "acl"])
def test_pools_and_means_follow_the_rule(host, rule):
    x, grid = qa.QArray(np.arange(-16, 16, dtype=np.int8).reshape(1, 1, 1, 32), 1), qa.QType("int8", 2, 1)
    expected, how = truth.quantized(F32(values(x)), grid, rule), {"qtype": grid, "rounding": rule}
    for found in (nn.max_pool2d(x, 1, **how), nn.avg_pool2d(x, 1, **how), nn.mean(x, 0, True, **how)):
        assert_equal(found.codes, expected)
