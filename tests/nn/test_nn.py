import math

import numpy as np
import pytest
import truth
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, steps, values

import qarray as qa
from qarray import nn


def test_linear(device):
    rng = np.random.default_rng(0)
    x, w = random_qarray(rng, "uint8", (2, 3, 20)), random_qarray(rng, "int8", (7, 20), 0)
    assert_equal(nn.linear(x, w).codes, steps(x) @ steps(w).T)


@pytest.mark.parametrize("axis", [None, 1, 2])
def test_max_pool(device, axis):
    q = random_qarray(np.random.default_rng(1), "int8", (2, 19, 9, 8), axis)
    expected = truth.windows(values(q), (3, 2), (2, 1), ((1, 1), (1, 1)), (1, 2), -np.inf).max((4, 5))
    result = nn.max_pool2d(q, (3, 2), (2, 1), 1, (1, 2))
    assert_equal(nn.max_pool2d(values(q), (3, 2), (2, 1), 1, (1, 2)), expected)
    if axis == 2:
        assert_within_half_a_step(result, expected, slack=0)
    else:
        assert result.qtype == q.qtype
        assert_equal(values(result), expected)
        assert_equal(
            values(nn.max_pool2d(q.transpose(0, 2, 3, 1), 2, layout="NHWC")).transpose(0, 3, 1, 2),
            values(nn.max_pool2d(q, 2)),
        )


@pytest.mark.parametrize("axis", [None, 1])
def test_avg_pool(device, axis):
    q = random_qarray(np.random.default_rng(2), "uint8", (2, 19, 9, 8), axis)
    patches = truth.windows(values(q).astype(float), (3, 3), (2, 2), ((1, 1), (1, 1)), fill=np.nan)
    result = nn.avg_pool2d(q, 3, 2, 1)
    assert result.qtype.storage == "float32"
    with qa.options(result="uint8"):
        assert nn.avg_pool2d(q, 3, 2, 1).qtype.axis == axis
    assert_within_half_a_step(result, np.nansum(patches, (4, 5)) / 9)
    assert_within_half_a_step(nn.avg_pool2d(q, 3, 2, 1, count_include_pad=False), np.nanmean(patches, (4, 5)))
    np.testing.assert_allclose(nn.avg_pool2d(values(q), (9, 8)), values(q).mean((2, 3), keepdims=True), atol=1e-5)


def test_pooling_in_ceil_mode(host):
    row = np.arange(1, 6, dtype=F32).reshape(1, 1, 1, 5)
    assert nn.max_pool2d(row, (1, 2), ceil_mode=True).ravel().tolist() == [2, 4, 5]
    assert nn.avg_pool2d(row, (1, 2), ceil_mode=True).ravel().tolist() == [1.5, 3.5, 5]
    assert nn.avg_pool2d(row, (1, 2), padding=(0, 1), ceil_mode=True).ravel().tolist() == [0.5, 2.5, 4.5]
    assert nn.avg_pool2d(row, (1, 6), 2, ceil_mode=True).ravel().tolist() == [3]
    assert nn.avg_pool2d(row, (1, 2), divisor_override=1).ravel().tolist() == [3, 7]


@pytest.mark.parametrize("dim", [-1, 0])
def test_softmax(device, dim):
    q = random_qarray(np.random.default_rng(3), "uint8", (21, 37), 0) * 30
    powers = np.exp(values(q).astype(float) - values(q).max(dim, keepdims=True))
    expected = powers / powers.sum(dim, keepdims=True)
    assert_within_half_a_step(nn.softmax(q, dim), expected, 1e-5)
    assert_within_half_a_step(nn.softmax(q, axis=dim, qtype=qa.QType("uint16", 1 / 65535)), expected, 1e-5)


def test_layer_norm(device):
    rng = np.random.default_rng(4)
    q, weight, bias = (
        random_qarray(rng, "int8", (5, 3, 37)),
        rng.normal(size=(3, 37)),
        random_qarray(rng, "int16", (3, 37)),
    )
    x = values(q).astype(float)
    expected = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1) * weight + values(bias)
    assert_within_half_a_step(nn.layer_norm(q, (3, 37), weight, bias, 0.1), expected, 1e-5)
    np.testing.assert_allclose(nn.layer_norm(values(q), 37).std(-1), 1, atol=1e-4)


def test_rms_norm(device):
    rng = np.random.default_rng(4)
    q, weight = random_qarray(rng, "uint8", (5, 3, 37)), rng.normal(size=(3, 37))
    x = values(q).astype(float)
    expected = x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 0.1) * weight
    assert_within_half_a_step(nn.rms_norm(q, (3, 37), weight, 0.1), expected, 1e-5)
    tiny = np.full((2, 37), 2.0**-11.5, F32)  # whose square is float32's epsilon
    np.testing.assert_allclose(nn.rms_norm(tiny, 37), 0.5**0.5, rtol=1e-6)
    np.testing.assert_allclose(nn.rms_norm(tiny.astype(float), 37), 1, rtol=1e-8)


ACTIVATIONS = {
    "gelu": (nn.gelu, lambda x: x * math.erfc(-x / 2**0.5) / 2),
    "gelu by tanh": (
        lambda x, **more: nn.gelu(x, "tanh", **more),
        lambda x: x / 2 * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "silu": (nn.silu, lambda x: x / (1 + math.exp(-x))),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    layer, exact = ACTIVATIONS[name][0], np.vectorize(ACTIVATIONS[name][1], [float])
    x = np.linspace(-12, 12, 4001).astype(F32)
    np.testing.assert_allclose(layer(x), exact(x.astype(float)), 2e-6, 2e-7)
    np.testing.assert_allclose(layer(x.astype(float)), exact(x.astype(float)), 1e-14, 2e-15)
    assert_equal(layer(F32([-np.inf, -3e38, np.nan, 3e38, np.inf])), F32([0, 0, np.nan, 3e38, np.inf]))
    for storage in ("int8", "int16"):
        q = qa.quantize(x / 3, storage)
        expected = exact(values(q).astype(float))
        assert layer(q).qtype.storage == "float32"
        assert_within_half_a_step(layer(q), expected, 1e-5)
        assert_within_half_a_step(layer(q, qtype=qa.QType("uint8", 0.02, 20)), expected, 1e-5)
    assert_within_half_a_step(qa.fuse(lambda q: layer(q) * q)(q), expected * values(q), 1e-5)


@pytest.mark.parametrize("k", [pytest.param(0, marks=pytest.mark.launches_nothing), 3, 200])
@pytest.mark.parametrize(("axis", "largest"), [(0, True), (1, False)])
def test_topk(device, k, axis, largest):
    q = random_qarray(np.random.default_rng(5), "int8", (4, 300), axis)
    expected = np.argsort(-values(q) if largest else values(q), axis=1, kind="stable")[:, :k]
    found, indices = qa.topk(q.T, k, 0, largest)
    assert_equal(indices.T, expected)
    assert_equal(values(found).T, np.take_along_axis(values(q), expected, 1))


def images(*shape):
    return qa.QArray(np.ones(shape, np.int8), 1)


X = images(1, 4, 5, 5)
BAD = {
    r"groups=4.*\(1, 4, 5, 5\).*\(6, 1, 3, 3\)": lambda: nn.conv2d(X, images(6, 1, 3, 3), groups=4),
    r"channels.*\(2, 3, 3, 3\)": lambda: nn.conv2d(X, images(2, 3, 3, 3)),
    r"\(2, 4, 3, 3\) spans \(7, 7\).*\(1, 4, 5, 5\)": lambda: nn.conv2d(X, images(2, 4, 3, 3), dilation=3),
    r"bias must have shape \(2,\).*got \(3,\)": lambda: nn.conv2d(X, images(2, 4, 3, 3), [1, 2, 3]),
    r"x must have the 4 axes.*\(4, 5, 5\)": lambda: nn.conv2d(X[0], images(2, 4, 3, 3)),
    "stride": lambda: nn.conv2d(X, images(2, 4, 3, 3), stride=0),
    "padding must be at least": lambda: nn.conv2d(X, images(2, 4, 3, 3), padding=-1),
    "layout": lambda: nn.conv2d(X, images(2, 4, 3, 3), layout="CHWN"),
    "9 positions": lambda: nn.locally_connected2d(X, images(8, 2, 4, 3, 3)),
    r"bias must have shape \(9, 2\)": lambda: nn.locally_connected2d(X, images(9, 2, 4, 3, 3), [1, 2]),
    "w must be": lambda: nn.linear(X, images(5, 4)),
    "at most half": lambda: nn.max_pool2d(X, 2, padding=2),
    "spans": lambda: nn.avg_pool2d(X, 6),
    "dim": lambda: nn.softmax(X, 4),
    "normalized_shape": lambda: nn.layer_norm(X, 4),
    "weight": lambda: nn.layer_norm(X, 5, np.ones(4)),
    "approximate must be": lambda: nn.gelu(X, "sigmoid"),
    "eps must be": lambda: nn.rms_norm(X, 5, eps=-1),
    "k must be at most 5": lambda: nn.topk(X, 6),
}


@pytest.mark.parametrize("words", BAD)
def test_refused(words):
    with qa.trace() as ran, pytest.raises(ValueError, match=words):
        BAD[words]()
    assert not ran.events
