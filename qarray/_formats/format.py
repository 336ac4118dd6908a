"""Format: everything about one way of storing values. The rest of qarray asks it."""

from __future__ import annotations

import abc
import functools
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import Array
from .._ir import elements
from .._ir import expr as e
from .._ir.evaluation import evaluate
from .._ir.expr import F32, I32, DType, Expr

FLOAT_RULES = ("half_even", "acl", "half_away")
INTEGER_RULES = ("gemmlowp", "single")
RULES = FLOAT_RULES + INTEGER_RULES
OVERFLOWS = ("saturate", "wrap")


class Format(abc.ABC):
    """Each finite value has a rank, from `low` to `high`, and neighbouring values have neighbouring ranks."""

    name: str
    dtype: DType  # of the codes in a buffer
    low: int
    high: int

    is_affine = False  # a code is an integer that stands for `scale * (code - offset)`; otherwise it has no parameters
    is_ordered = True  # codes sort as their values do
    is_float = False  # it keeps NaN and infinities, and nothing is fitted
    is_plain = False  # it is an ndarray's, not a QArray's
    holds_sums = False  # it is that of a product's accumulators, and has room to spare
    version = 1  # of the first files and pickles that can hold it

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    @abc.abstractmethod
    def decode(self, grid: GridForm) -> Expr:
        """The value of the variable that is named as the grid is."""

    @abc.abstractmethod
    def encode(self, value: Expr, grid: GridForm, rule: str, overflow: str) -> Expr:
        """The code for a float."""

    @abc.abstractmethod
    def checked_codes(self, codes: Any) -> Array:
        """A user's codes, or the error that says what is wrong with them."""

    def fitted(self, low: Expr, high: Expr, symmetric: bool) -> tuple[Expr, Expr]:
        """The scale and offset for values in `low..high`, a range that includes 0."""
        raise TypeError(f"{self.name} has no grid to fit")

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
    def middle(self) -> int:
        """The offset of a symmetric grid."""
        return (self.low + self.high + 1) // 2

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

    def values(self, codes: Array, scale: Array, offset: Array) -> Array:
        """`decode`, on the host."""
        given = {"x": np.asarray(codes), "x_scale": np.asarray(scale), "x_offset": np.asarray(offset)}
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

    A grid called `g` brings the variables `g_scale` and, unless every offset is zero, `g_offset`.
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


@functools.cache
def decode(grid: GridForm) -> Expr:
    return grid.storage.decode(grid)


@functools.cache
def encode(value: Expr, grid: GridForm, rule: str, overflow: str = "saturate") -> Expr:
    return grid.storage.encode(value, grid, rule, overflow)
