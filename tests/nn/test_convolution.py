import numpy as np
import pytest
import truth
from hypothesis import given, settings
from hypothesis import strategies as st
from truth import F32, assert_equal, assert_within_half_a_step, convolution, random_qarray, steps, values

import qarray as qa
from qarray import nn
from qarray.testing import assert_codes_equal, conv2d_operands

ONE = {"padding": ((1, 1), (1, 1))}
margins = st.tuples(st.integers(0, 2), st.integers(0, 2))
GEOMETRIES = {
    "3x3": ((2, 16, 9, 11), (35, 16, 3, 3), ONE),
    "1x1": ((2, 32, 5, 6), (19, 32, 1, 1), {}),
    "first layer": ((1, 3, 23, 21), (8, 3, 7, 7), {"stride": (2, 2), "padding": ((3, 3), (3, 3))}),
    "groups": ((2, 6, 9, 11), (15, 2, 2, 3), {"groups": 3, "dilation": (2, 1), "padding": ((0, 2), (1, 0))}),
    "many tiles": ((3, 20, 40, 37), (5, 20, 3, 3), ONE),
}


@settings(max_examples=150)
@given(axes=st.sampled_from([(None, None), (None, 0), (0, None)]), data=st.data())
def test_the_reference_is_exact(host, axes, data):
    x_qtype, w_qtype = (
        qa.QType(data.draw(st.sampled_from(["uint8", "int8"])), axis=axis, symmetric=False) for axis in axes
    )
    x, w, geometry = data.draw(conv2d_operands(x_qtype=x_qtype, w_qtype=w_qtype, padding=st.tuples(margins, margins)))
    expected = convolution(steps(x), steps(w), **geometry)
    assert_codes_equal(nn.conv2d(x, w, **geometry), expected)
    assert_codes_equal(nn.conv2d(x.transpose(0, 2, 3, 1), w, layout="NHWC", **geometry), expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("name", GEOMETRIES)
def test_accumulators_are_exact(product, name):
    rng, (x_shape, w_shape, geometry) = np.random.default_rng(0), GEOMETRIES[name]
    x, w = random_qarray(rng, "uint8", x_shape), random_qarray(rng, "int8", w_shape, 0, offset=name == "groups")
    result = nn.conv2d(x, w, **geometry)
    assert result.qtype == qa.QType("int32", x.scale * w.scale, axis=1)
    assert_equal(result.codes, convolution(steps(x), steps(w), **geometry))


@pytest.mark.parametrize(("channels", "filters", "axis"), [(37, 1, 0), (16, 2, None)])
def test_depthwise(device, channels, filters, axis):
    check_depthwise(device, channels, filters, axis)


def test_depthwise_with_work_groups(gpu_sizes, opencl):
    check_depthwise(opencl, 37, 1, 0)


def check_depthwise(device, channels, filters, axis):
    rng, geometry = np.random.default_rng(1), {"stride": (2, 1), "dilation": (1, 2), "padding": ((1, 0), (2, 2))}
    x = random_qarray(rng, "uint8", (2, channels, 9, 11))
    w = random_qarray(rng, "int8", (channels * filters, 1, 3, 2), axis)
    with qa.trace() as ran:
        result = nn.conv2d(x, w, groups=channels, **geometry)
    assert ran.events[-1].variant == ("reference" if device == "numpy" else "depthwise")
    assert_equal(result.codes, convolution(steps(x), steps(w), channels, **geometry))


@pytest.mark.parametrize("groups", [1, 18])
def test_epilogue(device, groups):
    rng = np.random.default_rng(2)
    x, w = (
        random_qarray(rng, "uint8", (2, 18, 7, 6)),
        random_qarray(rng, "int8", (18, 18 // groups, 3, 3), 0, offset=False),
    )
    scale, whole, qtype = x.scale * w.scale, rng.integers(-9000, 9000, 18), qa.QType("uint8", 2.5, 9)
    acc = np.maximum(convolution(steps(x), steps(w), groups, **ONE) + whole[:, None, None], 0)
    options = {"padding": "same", "groups": groups, "activation": "relu"}
    bias = qa.QArray(whole, scale, axis=0)
    assert_equal(nn.conv2d(x, w, bias, **options).codes, acc)
    result = nn.conv2d(x, w, bias, **options, qtype=qtype, rounding="gemmlowp")
    assert_equal(result.codes, truth.output_stage(acc, scale[:, None, None], qtype, "gemmlowp"))
    real = rng.normal(size=18)
    expected = np.maximum(convolution(values(x), values(w).astype(float), groups, **ONE) + real[:, None, None], 0)
    assert_within_half_a_step(nn.conv2d(x, w, real, **options, qtype=qa.QType("uint8", axis=1)), expected)


def test_padding_is_the_offset(product):
    x, w = qa.QArray(np.uint8([[[[101, 102], [103, 104]]]]), 1, 100), qa.QArray(np.ones((1, 1, 3, 3), np.int8), 1)
    assert_equal(nn.conv2d(x, w, padding=1).codes, np.full((1, 1, 2, 2), 10))


def test_16_and_32_bit_operands(device):
    rng = np.random.default_rng(3)
    x, w = random_qarray(rng, "int16", (1, 3, 6, 5)), random_qarray(rng, "int8", (4, 3, 3, 3), 0)
    assert_equal(nn.conv2d(x, w).codes, convolution(steps(x), steps(w)))
    wide = x.requantize("int32")
    assert_within_half_a_step(nn.conv2d(wide, w), convolution(values(wide).astype(float), values(w)))


def test_floats_and_scales_along_summed_axes(device):
    rng = np.random.default_rng(4)
    x, w, bias = (
        random_qarray(rng, "uint8", (3, 6, 30, 29), 1),
        random_qarray(rng, "int8", (10, 3, 3, 3), 0),
        np.arange(10),
    )
    expected = convolution(values(x).astype(float), values(w), 2, **ONE) + bias[:, None, None]
    assert_within_half_a_step(nn.conv2d(x, w, bias, padding=1, groups=2), expected)
    for filters in (w, values(w)):
        result = nn.conv2d(values(x), filters, bias, padding=1, groups=2)
        assert type(result) is np.ndarray and result.dtype == F32
        np.testing.assert_allclose(result, expected, atol=1e-3)


def test_an_empty_batch(device):
    x, w = qa.zeros((0, 2, 5, 5), qa.QType("uint8", 1, 3)), qa.quantize(np.ones((4, 2, 3, 3)), axis=0)
    assert nn.conv2d(x, w).shape == nn.conv2d(np.asarray(x), w).shape == (0, 4, 3, 3)


@pytest.mark.parametrize("batch", [8, 80])
@pytest.mark.parametrize("groups", [1, 32])
def test_extra_memory_is_bounded(device, batch, groups, monkeypatch):
    """Counts all that is allocated, the output too; a whole im2col matrix would be nine times the input."""
    rng = np.random.default_rng(5)
    x, w = random_qarray(rng, "uint8", (batch, 32, 56, 56)), random_qarray(rng, "int8", (32, 32 // groups, 3, 3), 0)

    def convolve(w):
        return nn.conv2d(x, w, padding=1, groups=groups, qtype=qa.QType("uint8", 1))

    convolve(w.copy())
    with truth.peak_memory(device, monkeypatch) as peak:
        result = convolve(w)
    assert result.nbytes < peak[0] < 2 * (x.nbytes + result.nbytes + w.nbytes)


@pytest.mark.parametrize("kind", ["quantized", "per filter", "per channel", "float32"])
def test_locally_connected(device, kind):
    rng = np.random.default_rng(6)
    x = random_qarray(rng, "uint8", (3, 4, 7, 6), 1 if kind == "per channel" else None)
    w, bias = (
        random_qarray(rng, "int8", (12, 5, 4, 3, 2), 1 if kind == "per filter" else None),
        rng.normal(size=(12, 5)),
    )
    geometry = {"stride": (2, 2), "padding": ((1, 1), (0, 0))}

    def layer(x, w):
        return np.einsum("ncyxij,yxocij->noyx", truth.windows(x, (3, 2), **geometry), w.reshape(4, 3, 5, 4, 3, 2))

    expected = np.maximum(layer(values(x).astype(float), values(w)) + bias.T.reshape(5, 4, 3), 0)
    if kind == "float32":
        result = nn.locally_connected2d(values(x), values(w), bias, activation="relu", **geometry)
        assert result.dtype == F32
        np.testing.assert_allclose(result, expected, atol=1e-3)
        return
    result = nn.locally_connected2d(x, w, bias, activation="relu", qtype=qa.QType("int16", axis=1), **geometry)
    assert result.qtype.axis == 1
    assert_within_half_a_step(result, expected)
    if kind != "per channel":
        assert_equal(nn.locally_connected2d(x, w, **geometry).codes, layer(steps(x), steps(w)))
