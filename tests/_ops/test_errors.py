"""Bad input is refused by name, before anything runs or changes."""

import numpy as np
import pytest
from truth import assert_equal

import qarray as qa

ONES = np.ones((2, 3), np.int8)
Q, GRID = qa.QArray(ONES, 1), qa.QType("int8", 1)

BAD = [
    (ValueError, "storage", lambda out: qa.QType("float64")),
    (ValueError, "qtype", lambda out: qa.quantize([1], "int9")),
    *[(ValueError, "scale", lambda out, s=s: qa.QType("int8", s)) for s in (0, -1, np.nan, np.inf, 1e-60, 1e60)],
    (ValueError, "scale.*index 1", lambda out: qa.QType("int8", [1, 0], axis=0)),
    (TypeError, "scale", lambda out: qa.QType("int8", "1")),
    (TypeError, "scale", lambda out: qa.QArray(ONES, None)),
    (ValueError, "needs an axis", lambda out: qa.QType("int8", [1, 2])),
    (ValueError, "scale of shape", lambda out: qa.QArray(ONES, [1, 2], axis=1)),
    (ValueError, "scale of shape", lambda out: qa.QArray(ONES, ONES, axis=1, block_size=2)),
    (ValueError, "offset", lambda out: qa.QType("uint8", 1, -1)),
    (ValueError, "offset", lambda out: qa.QType("int8", 1, 2**70)),
    (TypeError, "offset", lambda out: qa.QType("int8", 1, 0.5)),
    (ValueError, "offset", lambda out: qa.QType("int8", [1, 2], [1, 2, 3], axis=0)),
    (ValueError, "offset needs a scale", lambda out: qa.quantize([1], offset=1)),
    (TypeError, "zero_point", lambda out: qa.QType("int8", 1, 1, zero_point=1)),
    (ValueError, "symmetric", lambda out: qa.QType("int8", 1, 3, symmetric=True)),
    (ValueError, "block_size", lambda out: qa.QType("int8", block_size=4)),
    (ValueError, "block_size", lambda out: qa.QType("int8", axis=0, block_size=0)),
    (ValueError, "axis", lambda out: qa.quantize(ONES, axis=2)),
    (TypeError, "axis", lambda out: qa.quantize(ONES, axis=0.0)),
    (TypeError, "codes", lambda out: qa.QArray([1.0], 1)),
    (ValueError, "codes", lambda out: qa.QArray([300], 1, storage="uint8")),
    (ValueError, "codes", lambda out: qa.QArray([2**40], 1)),
    (TypeError, "x must", lambda out: qa.quantize([1j])),
    (TypeError, "x has masked", lambda out: qa.quantize(np.ma.masked_equal([1, 2], 1))),
    (ValueError, "scale cannot", lambda out: qa.quantize([1], GRID, scale=2)),
    (ValueError, "method", lambda out: qa.quantize([1], method="best")),
    (ValueError, "rounding", lambda out: qa.quantize([1], rounding="up")),
    (ValueError, "accumulators", lambda out: qa.quantize([1], rounding="gemmlowp")),
    (ValueError, "rounding", lambda out: Q.requantize(GRID, rounding=None)),
    (TypeError, "q must", lambda out: qa.dequantize(ONES)),
    (ValueError, "qtype needs a scale", lambda out: qa.zeros(3, "int8", elastic=False)),
    (ValueError, "shape", lambda out: qa.empty(-1, GRID)),
    (ValueError, r"a of shape \(2, 3\) and b of shape \(3, 2\)", lambda out: qa.add(Q, Q.T, out=out)),
    (ValueError, "out of shape", lambda out: qa.add(Q.T, 1, out=out)),
    (ValueError, "overflow", lambda out: qa.add(Q, Q, out=out, overflow="clip")),
    (ValueError, "qtype", lambda out: qa.add(Q, Q, out=out, qtype=qa.QType("int8", 2))),
    (TypeError, "b must", lambda out: qa.add(Q, "1", out=out)),
    (TypeError, "out", lambda out: qa.add(Q, Q, out=ONES.copy())),
    (TypeError, "out", lambda out: qa.add(Q, Q, out=[0])),
    (ValueError, "out is read-only", lambda out: qa.add(Q, Q, out=np.broadcast_to(out[0], (2, 3)))),
    (ValueError, r"a of shape \(2, 3\) by b of shape \(2, 3\)", lambda out: qa.matmul(Q, Q, out=out)),
    (ValueError, "batch", lambda out: np.broadcast_to(Q, (2, 2, 3)) @ np.broadcast_to(Q.T, (3, 3, 2))),
    (ValueError, "b is 0-d", lambda out: Q @ 2),
    (ValueError, "out must have", lambda out: qa.matmul(Q, Q.T, out=out)),
    (ValueError, "bias", lambda out: qa.matmul(Q[:, :2], Q, bias=[1, 2], out=out)),
    (ValueError, "activation", lambda out: qa.matmul(Q[:, :2], Q, activation="tanh", out=out)),
    (ValueError, "activation", lambda out: qa.matmul(Q[:, :2], Q, activation=(1, 0), out=out)),
    (TypeError, "activation", lambda out: qa.matmul(Q[:, :2], Q, activation=6, out=out)),
    (ValueError, "value of shape", lambda out: out.__setitem__(0, [1, 2])),
    (ValueError, "value of shape", lambda out: out.__setitem__([0, 1], [1, 2])),
    (IndexError, "out of bounds", lambda out: out.__setitem__(2, 1)),
    (IndexError, "out of bounds", lambda out: out[[0, -3]]),
    (IndexError, "too many", lambda out: out[0, 0, 0]),
    (IndexError, "index must", lambda out: out[0.5]),
    (ValueError, "reshape", lambda out: out.reshape(4)),
    (ValueError, "device", lambda out: qa.options(device="tpu")),
    (ValueError, "device", lambda out: out.to_device("cuda")),
    (ValueError, "variant", lambda out: qa.set_options(variant="fast")),
    (ValueError, "result", lambda out: qa.options(result="float64")),
    (ValueError, "fallback", lambda out: qa.options(fallback="ignore")),
    (TypeError, "colour", lambda out: qa.options(colour="red")),
]


@pytest.mark.parametrize(("error", "words", "call"), BAD, ids=[words for _, words, _ in BAD])
def test_refused(error, words, call):
    out = qa.QArray(ONES * 7, 1)
    with qa.trace() as ran, pytest.raises(error, match=words):
        call(out)
    assert not ran.events
    assert_equal(out.codes, ONES * 7)
