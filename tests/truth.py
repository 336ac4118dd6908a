"""Ground truth that shares no code with qarray, and dense random operands."""

import contextlib
import contextvars
import math
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import strategies as st

import qarray as qa
from qarray import _devices

STORAGES = ["uint8", "int8", "uint16", "int16", "int32", "uint4", "int4"]
F32 = np.float32

saturates = pytest.mark.filterwarnings("ignore::qarray.RangeWarning")
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def limits(storage):
    bits = int(storage.lstrip("uint"))
    return (0, 2**bits - 1) if storage.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def random_codes(rng, storage, shape):
    """Uniform, with one in eight at an extreme."""
    low, high = limits(storage)
    codes = np.where(rng.random(shape) < 1 / 8, rng.choice([low, high], shape), rng.integers(low, high + 1, shape))
    return codes.astype(re.sub("int[2-7]$", "int8", storage))


def random_qtype(rng, storage, shape=(), axis=None, block_size=None, offset=True):
    layout = () if axis is None else (shape[axis],)
    if block_size:
        layout = tuple(-(-n // block_size) if i == axis % len(shape) else n for i, n in enumerate(shape))
    low, high = limits(storage)
    offsets = rng.integers(low, high + 1, layout) if offset else 0
    scale = rng.uniform(1, 16, layout) / (high - low)
    return qa.QType(storage, scale, offsets, axis=axis, block_size=block_size)


def on_grid(codes, qtype):
    layout = {"axis": qtype.axis, "block_size": qtype.block_size, "storage": qtype.storage}
    return qa.QArray(codes, qtype.scale, qtype.offset, **layout)


def random_qarray(rng, storage, shape, axis=None, block_size=None, offset=True):
    return on_grid(random_codes(rng, storage, shape), random_qtype(rng, storage, shape, axis, block_size, offset))


def spread(array, qtype, shape):
    if qtype.block_size:
        array = np.repeat(array, qtype.block_size, qtype.axis).take(range(shape[qtype.axis]), qtype.axis)
    elif qtype.axis is not None:
        array = array.reshape([-1 if i == qtype.axis % len(shape) else 1 for i in range(len(shape))])
    return np.broadcast_to(array, shape)


def parameters(qtype, shape):
    """Scale and offset, one of each per element."""
    return spread(qtype.scale, qtype, shape), spread(qtype.offset, qtype, shape).astype(np.int64)


def steps(q):
    return q.codes.astype(np.int64) - parameters(q.qtype, q.shape)[1]


def is_float(q):
    return q.qtype.storage in ("float32", "float16", "bfloat16")


def values(q):
    if is_float(q):
        return q.codes.astype(F32) if q.qtype.storage != "bfloat16" else (q.codes.astype(np.uint32) << 16).view(F32)
    real = steps(q).astype(F32) * parameters(q.qtype, q.shape)[0]
    real = real if q.qtype.include_zero else real + spread(q.intercept, q.qtype, q.shape)
    return real if q.missing is None else np.where(q.codes == q.missing, F32("nan"), real)


def round_fraction(x, away=False):
    if away:
        return int(math.copysign(math.floor(abs(x) + Fraction(1, 2)), x))
    return round(x)


def code(t, offset, storage, rounding, overflow="saturate"):
    """The code for a float32 number of steps, in Python's exact arithmetic."""
    low, high = limits(storage)
    if np.isnan(t) or t == 0:
        return offset
    if np.isinf(t):
        return high if t > 0 else low
    if rounding == "acl" and abs(offset) > 2**23:
        t, offset = Fraction(float(t)) + offset, 0
    elif rounding == "acl":
        t, offset = t + F32(offset), 0
    whole = round_fraction(t if isinstance(t, Fraction) else Fraction(float(t)), rounding == "half_away") + offset
    return (whole - low) % (high - low + 1) + low if overflow == "wrap" else min(max(whole, low), high)


def codes_of_steps(t, qtype, rounding, overflow="saturate"):
    offsets = parameters(qtype, t.shape)[1]
    found = [code(x, int(z), qtype.storage, rounding, overflow) for x, z in zip(t.flat, offsets.flat)]
    return np.array(found, np.int64).reshape(t.shape)


def quantized(x, qtype, rounding="half_even", overflow="saturate"):
    with np.errstate(all="ignore"):
        t = np.asarray(x, F32) / parameters(qtype, np.shape(x))[0]
    return codes_of_steps(np.asarray(t), qtype, rounding, overflow)


def multiplier_and_shift(real):
    fraction, exponent = math.frexp(real)
    multiplier = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2))
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (0, 0) if -exponent > 31 else (multiplier, -exponent)


def fixed_point(x, multiplier, shift, rounding):
    def half_up(fraction):
        return math.floor(fraction + Fraction(1, 2))

    x = min(max(x, -(2**31)), 2**31 - 1)
    if rounding == "single" or shift < 0:
        return half_up(Fraction(x * multiplier, 2**31) / Fraction(2) ** shift)
    return round_fraction(Fraction(half_up(Fraction(x * multiplier, 2**31)), 2**shift), away=True)


def output_stage(acc, scale, qtype, rounding):
    """The codes for int32 accumulators of that scale."""
    scale, (out_scale, offset) = np.broadcast_to(scale, acc.shape), parameters(qtype, acc.shape)
    if rounding not in ("gemmlowp", "single"):
        return codes_of_steps(acc.astype(F32) * (scale / out_scale), qtype, rounding)
    low, high = limits(qtype.storage)
    found = [
        min(max(fixed_point(int(x), *multiplier_and_shift(float(s) / float(so)), rounding) + int(z), low), high)
        for x, s, so, z in zip(acc.flat, scale.flat, out_scale.flat, offset.flat)
    ]
    return np.array(found).reshape(acc.shape)


def assert_equal(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)


def assert_within_half_a_step(q, expected, slack=1e-6):
    """`slack` allows for float32's own rounding, relative to the largest value."""
    assert q.shape == np.shape(expected)
    bits = {"float32": 24, "float16": 11, "bfloat16": 8}.get(q.qtype.storage)
    half = np.abs(expected) * 2.0**-bits if bits else abs(parameters(q.qtype, q.shape)[0]) / 2
    finite = np.isfinite(expected)
    bound = half + slack * np.abs(expected).max(initial=0, where=finite)
    with np.errstate(invalid="ignore"):
        is_near = np.abs(values(q).astype(np.float64) - expected) <= bound
    assert np.where(finite, is_near, (values(q) == expected) | np.isnan(values(q)) & np.isnan(expected)).all()


def untraced(function, device="numpy"):
    """Runs outside the test's options and trace, so by default on the reference, and without waiting for kernels."""

    def run():
        with qa.options(device=device):
            return function()

    return contextvars.Context().run(run)


@contextlib.contextmanager
def peak_memory(device, monkeypatch):
    """A list that gets the most bytes newly held during the block, on the host or on the device."""
    fresh, peak = [], []
    if device != "numpy":
        pool = _devices.named(device)._pool
        pool.empty()
        monkeypatch.setattr(pool, "_new", lambda size, nbytes, new=pool._new: fresh.append(size) or new(size, nbytes))
    tracemalloc.start()
    try:
        yield peak
        peak.append(max(tracemalloc.get_traced_memory()[1], sum(fresh)))
    finally:
        tracemalloc.stop()


def windows(x, size, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), fill=0):
    """(N, C, rows, columns, kh, kw) of NCHW images."""
    x = np.pad(x, ((0, 0), (0, 0), *padding), constant_values=fill)
    reach = [(n - 1) * step + 1 for n, step in zip(size, dilation)]
    every = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def convolution(x, w, groups=1, **geometry):
    pairs = zip(np.split(windows(x, w.shape[2:], **geometry), groups, 1), np.split(w, groups))
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", patches, filters) for patches, filters in pairs], 1)


def _field(x, other, align=False):
    records = np.zeros(x.shape, np.dtype([("other", other), ("x", F32)], align=align))
    records["x"] = x
    return records["x"]


# Ways to hold small whole numbers that files give, and that kernels cannot read as they are.
UNUSUAL = {code: lambda x, code=code: x.astype(code) for code in (">f4", ">f8", ">i2", "uint32", "uint64", "g")} | {
    "unaligned": lambda x: _field(x, np.uint8),
    "field": lambda x: _field(x, np.float64, True),
    "subclass": lambda x: x.astype(F32).view(np.recarray),
    "memoryview": lambda x: memoryview(x.astype(F32)),
}
