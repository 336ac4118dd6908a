"""What a runtime's name or a Multiplier does beyond the table's cells: biases, sums, refusals and compile."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from truth import assert_equal, random_qarray, steps, untraced

import qarray as qa
from qarray import lowp, nn

GRID = qa.QType("int8", 0.5, -3)


def scaled(x, multiplier, shift, rule):
    """In exact fractions."""
    real = Fraction(int(x) * int(multiplier), 2**31)
    if rule == "single" or shift <= 0:
        return (real / Fraction(2) ** int(shift) + Fraction(1, 2)) // 1
    real = Fraction((real + Fraction(1, 2)) // 1, 2 ** int(shift))
    return (abs(real) + Fraction(1, 2)) // 1 * (-1 if real < 0 else 1)


def test_the_known_differences(host):
    x, w = qa.QArray(np.int8([[[[90]]]]), 0.062760025), qa.QArray(np.int8([[[[109]]]]), 0.0031283442)
    found = [nn.conv2d(x, w, qtype=qa.QType("int8", 0.037401788, -128), rounding=r) for r in ("gemmlowp", "litert")]
    assert [q.codes.item() for q in found] == [-76, -77]
    x, w, bias = qa.QArray(np.int8([[3]]), 0.1), qa.QArray(np.int8([[5]]), 0.3), qa.QArray([7], 0.030000003)
    assert nn.linear(x, w, bias, rounding="litert").codes.item() == 22
    assert nn.avg_pool2d(qa.QArray(np.int8([[[[0, 0], [1, 1]]]]), 1), 2, rounding="litert").codes.item() == 1
    one, five = qa.QArray(np.int8([1]), 1), qa.QArray(np.int8([5]), 1)
    assert qa.multiply(one, five, qtype=qa.QType("int8", 4), rounding="litert").codes.item() == 2
    x, w = qa.QArray(np.full((1, 1023), 32767, np.int16), 1), qa.QArray(np.full((1, 1023), 127, np.int8), 1)
    assert nn.linear(x, w, rounding="litert").item() == 4_257_121_407


def test_a_bias_past_int32_is_exact(host):
    x, w, bias = (
        qa.QArray(np.int16([[3]]), 0.1),
        qa.QArray(np.int8([[5], [1]]), 0.7),
        np.array([2**45 + 1, -(2**33) - 3]),
    )
    assert_equal(nn.linear(x, w, bias * float(x.scale * w.scale), rounding="litert"), bias + np.array([[15, 3]]))


@pytest.mark.parametrize("rule", ["gemmlowp", "single"])
def test_the_output_stage_of_64_bits(device, rule):
    rng = np.random.default_rng(0)
    shift, multiplier = np.arange(-31, 32), rng.choice([2**30, 2**31 - 1, 1518500250, 3, -(2**31)], 63)
    acc = rng.integers(-(2**61), 2**61, (99, 63)) >> rng.integers(0, 61, (99, 63))
    found = lowp.output_stage(
        acc,
        np.full(63, 5),
        multiplier=multiplier,
        shift=shift,
        offset=7,
        dtype="int16",
        rounding=rule,
        clamp=(-9000, 30000),
    )
    expected = [
        [min(max(scaled(x + 5, *pair, rule) + 7, -9000), 30000) for x, *pair in zip(row, multiplier, shift)]
        for row in acc
    ]
    assert_equal(found, np.int16(expected))
    assert len(np.unique(found)) > 200


@pytest.mark.parametrize("rule", ["gemmlowp", "single"])
def test_a_multiplier_for_each_channel(host, rule):
    rng = np.random.default_rng(0)
    x, w = random_qarray(rng, "uint8", (2, 7, 5, 5)), random_qarray(rng, "int8", (5, 7, 1, 1), 0)
    given = lowp.Multiplier(rng.integers(2**30, 2**31, 5), rng.integers(7, 10, 5), rule)
    sums = np.einsum("nchw,oc->nhwo", steps(x), steps(w)[..., 0, 0])
    expected = np.vectorize(scaled)(sums, given.multiplier, given.shift, rule).astype(int) - 3
    expected, how = np.int8(expected.clip(-128, 127)), {"qtype": GRID, "rounding": pickle.loads(pickle.dumps(given))}
    assert_equal(nn.conv2d(x, w, **how).codes, expected.transpose(0, 3, 1, 2))
    assert_equal(nn.conv2d(x.transpose(0, 2, 3, 1), w, layout="NHWC", **how).codes, expected)
    assert_equal(nn.linear(x.transpose(0, 2, 3, 1), w[..., 0, 0], **how).codes, expected)
    assert_equal(qa.requantize(qa.QArray(sums, 1), **how).codes, expected)
    assert_equal(nn.conv2d(x, w).requantize(**how).codes, expected.transpose(0, 3, 1, 2))
    with pytest.raises(ValueError, match="one number, or 4"):
        nn.conv2d(x, w[:4], **how)


def test_compile_gives_the_same_codes(host):
    def network(x, w, bias, slope):
        how = {"qtype": GRID, "rounding": "litert"}
        y = nn.conv2d(qa.quantize(x, **how), w, bias, padding=1, activation="relu6", **how)
        y = qa.add(nn.leaky_relu(y, slope, **how), nn.sigmoid(y, rounding="litert"), activation="relu", **how)
        y = nn.mean(nn.avg_pool2d(nn.max_pool2d(y, 2, rounding="litert"), 2, rounding="litert"), (2, 3), **how)
        return nn.softmax(qa.matmul(y, y.T, **how), rounding="litert"), y

    rng = np.random.default_rng(0)
    w, compiled = qa.quantize(rng.normal(size=(5, 3, 3, 3)) / 9, axis=0), qa.compile(network, strict=True)
    for slope in (0.2, 0.7):
        arguments = np.float32(rng.normal(size=(4, 3, 8, 8)) * 9), w, rng.normal(size=5), slope
        for found, expected in zip(compiled(*arguments), network(*arguments)):
            assert found.qtype == expected.qtype
            assert_equal(found.codes, expected.codes)


def test_out_takes_the_codes(host):
    a = random_qarray(np.random.default_rng(0), "int8", (9, 9))
    for function in (qa.add, qa.matmul):
        expected, out = function(a, a, qtype=a.qtype, rounding="litert"), a.copy()
        assert function(out, out, out=out, rounding="litert") is out
        assert_equal(out.codes, expected.codes)


Q, IMAGES = qa.QArray(np.ones((2, 2), np.int8), 0.5, 1), qa.QArray(np.ones((1, 1, 3, 3), np.int8), 1)
LITERT = {"qtype": GRID, "rounding": "litert"}


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("not known for maximum", lambda: qa.maximum(Q, Q, **LITERT)),
        ("not known for hardswish; 'litert', 'pytorch'", lambda: nn.hardswish(Q, qtype=GRID, rounding="xnnpack")),
        ("of int8 and float32.*it takes int8 and int8 to int8", lambda: qa.add(Q, 1.5, **LITERT)),
        ("intercept", lambda: qa.add(Q, qa.QArray(Q.codes, 1, intercept=2), **LITERT)),
        ("needs a qtype with a scale", lambda: qa.add(Q, Q, rounding="litert")),
        ("needs a qtype with a scale", lambda: nn.linear(Q, Q, qtype="int8", rounding="onnxruntime")),
        ("one scale for each array", lambda: qa.add(Q, qa.QArray(Q.codes, [1, 2], axis=0), **LITERT)),
        ("one scale for the input", lambda: nn.linear(Q, qa.QArray(Q.codes, [1, 2], axis=1), **LITERT)),
        ("offset 0", lambda: nn.conv2d(IMAGES, Q[None, None], **LITERT)),
        ("scale 0.00390625 and offset -128", lambda: nn.softmax(Q, **LITERT)),
        ("scale 1.0 and offset 0", lambda: nn.max_pool2d(IMAGES, 2, **LITERT)),
        ("count_include_pad=False", lambda: nn.avg_pool2d(IMAGES, 3, padding=1, rounding="litert")),
        ("ceil_mode", lambda: nn.avg_pool2d(IMAGES, 2, ceil_mode=True, rounding="litert")),
        ("saturates", lambda: qa.add(Q, Q, overflow="wrap", **LITERT)),
        ("not known for this operation", lambda: qa.fuse(rounding="litert")),
        ("broadcast", lambda: qa.add(Q, Q[:, :1], qtype=GRID, rounding="onnxruntime")),
        ("bias must be finite", lambda: nn.linear(Q, qa.QArray(Q.codes, 1), [np.nan, 0], **LITERT)),
        ("'litert', 'xnnpack'", lambda: qa.add(Q, Q, rounding="tflite")),
        ("shift", lambda: lowp.Multiplier(1, 32)),
        ("clamp", lambda: lowp.output_stage(np.int32([1]), multiplier=1, clamp=(9, 1))),
    ],
)
def test_what_is_not_known_is_refused(host, words, call):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.launches_nothing
def test_a_device_without_float64_leaves_the_work_to_the_host(opencl, without, monkeypatch):
    narrowed, rng = without("float64"), np.random.default_rng(0)
    x, w = random_qarray(rng, "int8", (300, 70)), qa.QArray(rng.integers(-127, 128, (9, 70), np.int8), 1e-3)
    with pytest.raises(TypeError, match="has no float64; rounding='litert' needs it for linear"):
        nn.linear(x, w, qtype=GRID, rounding="litert")
    monkeypatch.setattr("qarray._devices._best", lambda: narrowed)
    found = untraced(lambda: nn.linear(x, w, qtype=GRID, rounding="litert"), "auto")
    real = steps(x) @ steps(w).T * (np.float64(x.scale) * w.scale / GRID.scale)
    assert_equal(found.codes, np.int8(np.clip(np.trunc(real + np.copysign(0.5, real)) - 3, -128, 127)))
