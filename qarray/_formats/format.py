"""Format: everything about one way of storing values. The rest of qarray asks it."""

from __future__ import annotations

import abc
import functools
from typing import Any, NamedTuple

import numpy as np

from .._base import checks
from .._base.checks import Array
from .._ir import elements
from .._ir import expr as e
from .._ir.evaluation import evaluate
from .._ir.expr import F32, I32, DType, Expr
from .._ir.losses import Check

FLOAT_RULES = ("half_even", "acl", "half_away")
INTEGER_RULES = ("gemmlowp", "single")
RULES = FLOAT_RULES + INTEGER_RULES
RUNTIME_NAMES = ("litert", "xnnpack", "onnxruntime", "pytorch", "litert-default", "tflite-micro", "cmsis-nn")
OVERFLOWS = ("saturate", "wrap")


class Format(abc.ABC):
    """Each finite value has a rank, from `low` to `high`, and neighbouring values have neighbouring ranks."""

    name: str
    dtype: DType  # of the codes in a buffer
    low: int
    high: int

    is_uniform = False  # its codes are integers, a step apart
    is_affine = False  # every code is an integer that stands for `scale * (code - offset)`, and no more
    is_ordered = True  # codes sort as their values do
    is_float = False  # it keeps NaN and infinities, has no parameters, and nothing is fitted
    is_plain = False  # it is an ndarray's, not a QArray's
    holds_sums = False  # it is that of a product's accumulators, and has room to spare
    table: tuple[float, ...] | None = None  # the user's values for its codes

    # The format flags: what an array may have beside its storage. `base` is the format with none.
    missing: int | None = None  # the code that reads as NaN
    has_intercept = False  # so zero may have no code, and the scale may be negative
    has_signed_scale = False  # it may be negative with no intercept

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    @property
    def base(self) -> Format:
        return self

    def with_flags(self, **traits: Any) -> Format:
        """With other values of `missing`, `has_intercept` or `has_signed_scale`."""
        return self

    def inheriting(self, *operands: Format) -> Format:
        """The format of a result in this storage, which has what any of the operands has."""
        return self

    @abc.abstractmethod
    def decode(self, grid: GridForm) -> Expr:
        """The value of the variable that is named as the grid is."""

    @abc.abstractmethod
    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str, check: Check | None = None) -> Expr:
        """The code for a float."""

    @abc.abstractmethod
    def checked_codes(self, codes: Any) -> Array:
        """A user's codes, or the error that says what is wrong with them."""

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        """The scale and the intercept for `low..high`. With no intercept, the offset, and 0 is in the range."""
        raise TypeError(f"{self.name} has no grid to fit")

    def sizes(self, codes: Array, offset: int) -> Array:
        """How far each code lies from zero, in the steps that a check counts."""
        sizes: Array = np.abs(codes.astype(np.int64 if self.bits > 16 else np.int32) - offset)
        return sizes if self.missing is None else np.where(codes == self.missing, 0, sizes)

    def ranks(self, codes: Array) -> Array:
        return codes.astype(np.int64)

    def codes_of(self, ranks: Array) -> Array:
        return ranks.astype(self.unpacked)

    @property
    def bits(self) -> int:
        return elements.bits_of(self.dtype)

    @property
    def signed(self) -> bool:
        return self.low < 0

    @property
    def is_symmetric(self) -> bool:
        """Whether its usual fit is. At 2 or 3 bits that would waste too large a share of the codes."""
        return self.signed and not self.has_intercept and (self.bits > 3 or not self.is_uniform)

    @property
    def keeps_nan(self) -> bool:
        return self.is_float or self.missing is not None

    @property
    def scale_may_be_negative(self) -> bool:
        return self.has_intercept or self.has_signed_scale

    @property
    def is_shifted(self) -> bool:
        """Whether the offset may stand for something other than zero."""
        return self.has_intercept

    @property
    def lacks_zero(self) -> bool:
        """Whether only a scale of 0 gives zeros."""
        return False

    @property
    def is_mirrored(self) -> bool:
        """Whether each value has its opposite."""
        return False

    @property
    def last_step(self) -> float:
        """The widest step, as a share of the distance from the middle to an end."""
        return 2 / max(self.high - self.low - 1, 2)

    def places(self, unscaled: Array) -> Array:
        """Where `value / scale + offset` lies among the codes, when those are numbered in the order of their values."""
        return unscaled

    def place_of(self, codes: Array) -> Array:
        return codes

    @property
    def ends(self) -> tuple[int, int]:
        """The lowest and highest codes that stand for numbers."""
        return self.low + (self.missing == self.low), self.high - (self.missing == self.high)

    @property
    def span(self) -> tuple[int, int]:
        """The codes that a fit uses: the longer run beside any missing one."""
        if self.missing is None:
            return self.low, self.high
        return max((self.low, self.missing - 1), (self.missing + 1, self.high), key=lambda run: run[1] - run[0])

    @property
    def middle(self) -> int:
        """The offset of a symmetric grid. It is the storage's usual one, unless a missing code lies well inside."""
        (first, last), usual = self.span, (self.low + self.high + 1) // 2
        return usual if 5 * min(usual - first, last - usual) >= 2 * (last - first) else (first + last + 1) // 2

    @property
    def anchor(self) -> int:
        """The offset of a grid that is fitted with an intercept."""
        return min(max(self.span[0], 0), self.span[1])

    @property
    def unpacked(self) -> DType:
        """The type of the codes in an ndarray, and of offsets."""
        return elements.on_host(self.dtype)

    @property
    def in_bytes(self) -> Format:
        """The narrowest format of whole bytes that has all its codes: that of results, and of a product's factors."""
        return self

    @property
    def file_dtype(self) -> DType:
        """What other programs should take the codes in a file for."""
        return self.dtype

    def values(self, codes: Array, scale: Array, offset: Array, intercept: Any = 0) -> Array:
        """`decode`, on the host."""
        given = dict(
            zip(("x", "x_scale", "x_offset", "x_intercept"), map(np.asarray, (codes, scale, offset, intercept)))
        )
        with np.errstate(over="ignore"):
            return np.asarray(evaluate((decode(GridForm("x", self, bool(np.any(offset)))),), given)[0])

    def nearest_codes(self, values: Array) -> Array:
        """`encode` at scale 1, on the host."""
        given = {"x": np.asarray(values), "out_scale": np.ones(())}
        with np.errstate(over="ignore"):
            codes = evaluate((encode(e.variable("x", F32), GridForm("out", self, False), "half_even"),), given)[0]
            return np.asarray(codes).astype(self.unpacked)


class GridForm(NamedTuple):
    """What an expression must know of a grid: everything but the numbers.

    A grid called `g` brings the variables `g_scale`, `g_offset` unless every offset is zero, and any `g_intercept`.
    """

    name: str
    storage: Format
    has_offset: bool

    @property
    def codes(self) -> Expr:
        return e.variable(self.name, self.storage.dtype)

    @property
    def scale(self) -> Expr:
        return e.variable(f"{self.name}_scale", F32)

    @property
    def offset(self) -> Expr:
        return e.variable(f"{self.name}_offset", I32) if self.has_offset else e.constant(0, I32)

    @property
    def intercept(self) -> Expr:
        return e.variable(f"{self.name}_intercept", F32) if self.storage.has_intercept else e.constant(0, F32)


_decoded: dict[tuple[Expr, DType], GridForm] = {}


@functools.cache
def decode(grid: GridForm) -> Expr:
    found = grid.storage.decode(grid)
    _decoded.setdefault((found, grid.storage.dtype), grid)
    return found


def form_of(values: Expr, codes: DType) -> GridForm | None:
    """A form for which `decode` gave that expression."""
    return _decoded.get((values, codes))


@functools.cache
def encode(value: Expr, grid: GridForm, rule: str, overflow: str = "saturate", check: Check | None = None) -> Expr:
    return grid.storage.encode(value, grid, rule, overflow, check)


def float_rule(rounding: Any) -> str:
    if isinstance(rounding, str) and rounding in INTEGER_RULES:
        raise ValueError(
            f"rounding={rounding!r} scales integer accumulators, as in requantize, and in matmul of integer QArrays "
            "with no table, intercept, missing code or signed scale; "
            f"for real values use {', '.join(map(repr, FLOAT_RULES))}"
        )
    return rule_among(FLOAT_RULES, rounding)


def rule_among(rules: tuple[str, ...], rounding: Any) -> str:
    """For where no runtime's method has been found."""
    if checks.one_of("rounding", rounding, rules + RUNTIME_NAMES) in RUNTIME_NAMES:
        raise ValueError(f"rounding={rounding!r} is not known for this operation; use {', '.join(map(repr, rules))}")
    return str(rounding)
