"""Division and square roots where the driver promises nothing, against integers. The path is forced on every device."""

import math

import numpy as np
import pytest
from truth import F32, assert_equal

import qarray as qa
from qarray.cl.runtime import programs

SPECIAL = F32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, 1.1754942e-38, 1.1754944e-38, 3.4028235e38, 3])
ZERO = qa.QArray(np.int8(0), 1)
# Each takes a QArray, which it needs in order to run as a kernel, and leaves its floats as they are.
divide = qa.fuse(lambda q, x, y: np.where(q == 0, x / y, x))
sqrt = qa.fuse(lambda q, x: np.where(q == 0, np.sqrt(x), x))


def nearest(top, bottom):
    """The float32 nearest to a ratio of positive integers."""
    exponent = top.bit_length() - bottom.bit_length()
    exponent -= top << max(-exponent, 0) < bottom << max(exponent, 0)
    last = max(exponent, -126) - 23
    top, bottom = top << max(-last, 0), bottom << max(last, 0)
    digits, rest = divmod(top, bottom)
    value = math.ldexp(digits + (2 * rest + digits % 2 > bottom), last)
    return value if value < 2**128 else math.inf


def quotient(x, y):
    (a, b), (c, d) = abs(x).as_integer_ratio(), abs(y).as_integer_ratio()
    return math.copysign(nearest(a * d, b * c), x * y)


def root(x):
    a, b = x.as_integer_ratio()
    square = (a << 400) // b
    whole = math.isqrt(square)
    return nearest(2 * whole + (whole * whole < square), 1 << 201)


def any_floats(rng, count):
    return rng.integers(1, 0x7F800000, count, np.int32).view(F32) * rng.choice(F32([-1, 1]), count)


def hard_quotients(rng):
    """Those nearest to halfway that exist: x * 2**25 = y * odd + r, for a tiny r. Then ties, and floats of any size."""
    pairs = []
    for y in (rng.integers(1 << 22, 1 << 23, 6000) * 2 + 1).tolist():
        for r in (-3, -1, 1, 3):
            odd = -r * pow(y, -1, 1 << 25) % (1 << 25)
            pairs += [((y * odd + r) >> 25, y)] * (odd >= 1 << 24)
    x, y = np.array(pairs, F32).T
    x, y = (np.ldexp(z, rng.integers(-100, 100, len(z))) for z in (x, y))
    ties = np.ldexp(F32(rng.integers(1, 999, 2000)), -149), np.ldexp(F32(1), rng.integers(0, 11, 2000))
    return [np.concatenate(parts) for parts in zip((x, y), ties, any_floats(rng, (2, 9000)))]


def hard_roots(rng):
    """Next to the squares of halfway points, exact squares, and floats of any size."""
    halfway = rng.integers(1 << 23, 1 << 24, 2_000_000) * 2 + 1
    squares = (halfway * halfway).astype(F32)
    closest = squares[np.argsort(abs(squares.astype(np.int64) - halfway * halfway))[:4000]]
    scaled = np.ldexp(closest, 2 * rng.integers(-70, 30, len(closest)))
    return np.concatenate([scaled, F32(np.arange(1, 4096)) ** 2, abs(any_floats(rng, 9000)), SPECIAL[7:]])


def assert_same_bits(found, expected):
    expected = np.array(expected, F32)
    assert_equal(np.isnan(found), np.isnan(expected))
    assert_equal(found[found == found].view(np.int32), expected[found == found].view(np.int32))


@pytest.fixture(params=["as it is", "corrected", "12 ulps high", "12 ulps low and flushing"])
def arithmetic(request, without, monkeypatch):
    if request.param != "as it is":
        without("divide")
    if "ulps" in request.param:
        factor = "(1 + 0x3p-22f)" if "high" in request.param else "(1 - 0x3p-22f)"
        kernel = programs.Programs.kernel

        def spoiled(self, program, *rest):
            source = program.source
            for estimate in ("1.0f / CONVERT(float, d)", "CALL(float, sqrt, square)"):
                assert source.count(estimate) == 1
                source = source.replace(estimate, f"{estimate} * {factor}")
            return kernel(self, program._replace(source=source), *rest)

        monkeypatch.setattr(programs.Programs, "kernel", spoiled)
    if "flushing" in request.param:
        options = programs.build_options
        monkeypatch.setattr(programs, "build_options", lambda features: [*options(features), "-cl-denorms-are-zero"])


def test_quotients(arithmetic):
    x, y = hard_quotients(np.random.default_rng(0))
    assert_same_bits(divide(ZERO, x, y), list(map(quotient, x.tolist(), y.tolist())))
    x, y = (part.ravel() for part in np.meshgrid(SPECIAL, SPECIAL))
    with np.errstate(all="ignore"):
        assert_same_bits(divide(ZERO, x, y), x / y)


def test_roots(arithmetic):
    x = hard_roots(np.random.default_rng(0))
    assert_same_bits(sqrt(ZERO, x), list(map(root, x.tolist())))
    with np.errstate(all="ignore"):
        assert_same_bits(sqrt(ZERO, np.r_[SPECIAL, -SPECIAL]), np.sqrt(np.r_[SPECIAL, -SPECIAL]))


def test_quantizing_on_and_beside_ties(arithmetic):
    """The smallest scales have subnormal data, which a device that flushes must still round as the others do."""
    rng = np.random.default_rng(0)
    for scale in F32([*rng.uniform(1, 2, 24) * 2.0 ** rng.integers(-70, 70, 24), 1.2e-38, 1.9e-38, 3e33]):
        ties = ((np.r_[-9:9, rng.integers(-32000, 32000, 300)] + 0.5) * float(scale)).astype(F32)
        x = np.concatenate([ties, np.nextafter(ties, F32(np.inf)), np.nextafter(ties, F32(-np.inf))])
        expected = [round(quotient(value, float(scale))) for value in x.tolist()]
        assert_equal(qa.quantize(x, "int16", scale=scale).codes, expected)
