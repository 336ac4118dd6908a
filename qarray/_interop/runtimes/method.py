"""What a runtime is: a method for each operator and set of types. Also the steps that many methods share."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Array, Shape
from ..._formats.format import Format
from ..._ir import expr as e
from ..._ir.expr import F32, I32, I64, Expr

# Gives the result of `add` or `at_least` over a row or a window. Floats are added in order.
Folder = Callable[[e.Op, Expr], Expr]
Table = Callable[[Expr], Expr]


class UnknownError(ValueError):
    """Says what the runtime needs of its operands."""


class Side(NamedTuple):
    """An operand's or the result's grid, on the host. Scales are float32, and offsets int32.

    `channels` is the shape in which a number for each channel meets the result.
    """

    storage: Format
    scale: Array
    offset: Array
    channels: Shape = ()

    @property
    def steps(self) -> Array:
        """Of every code, from the lowest."""
        return np.arange(self.storage.low, self.storage.high + 1) - self.offset

    @property
    def values(self) -> Array:
        return self.steps.astype(F32) * self.scale


class Pool(NamedTuple):
    """What the method of an average pool may depend on."""

    includes_padding: bool  # there is some, and it counts
    is_whole: bool  # the window is the image
    is_channels_last: bool  # in memory, as one channel or one pixel always is


class Method(NamedTuple):
    """One way of computing an operator, for the `types` listed as "operand operand result", with commas between.

    `prepare` runs on the host. It takes the `Side` of each operand and of the result, and then any numbers, and gives
    parameters. `formula` takes the operands' steps, or a product's sums, and then those parameters: an array as a
    variable, or for the first `tables` as a function of an index. It gives the result's whole steps, not yet saturated.
    An operator that reduces also gets a `Folder`, after the steps, and a pool then the size of each window.
    """

    types: str
    summary: str
    prepare: Callable[..., tuple[Any, ...]]
    formula: Callable[..., Expr]
    names: str = ""  # of its first parameters, for test vectors
    tables: int = 0
    needs_float64: bool = False
    broadcasts: bool = True  # its formula is the same where an operand is broadcast along the last axis
    takes_bias: bool = False  # `prepare` gets a product's bias as real values, then its groups; the sums lack it
    bound: Callable[[Array, Side], Array] | None = None  # in place of the runtime's, for a method taken from another
    otherwise: Method | None = None  # what the runtime does with the operands that `prepare` or `broadcasts` refuses

    @property
    def signatures(self) -> list[tuple[str, ...]]:
        return [tuple(signature.split()) for signature in self.types.split(",")]


@dataclass(frozen=True, eq=False)
class Runtime:
    """`bound` gives the steps of an activation's limit on a grid."""

    name: str
    methods: Mapping[str, Sequence[Method]]
    bound: Callable[[Array, Side], Array]

    def __repr__(self) -> str:
        return repr(self.name) if self.name.islower() else self.name

    def taking(self, op: str, types: str) -> list[Method]:
        """Its methods for those of the types that it has, for another runtime to share."""
        wanted = [tuple(signature.split()) for signature in types.split(",")]
        shared = [(method, [" ".join(x) for x in method.signatures if x in wanted]) for method in self.methods[op]]
        return [x._replace(types=", ".join(kept), bound=x.bound or self.bound) for x, kept in shared if kept]


def alike(storages: str, count: int) -> str:
    """The types of an operator whose operands and result share one of the storages."""
    return ", ".join(" ".join([storage] * (count + 1)) for storage in storages.split())


def require(condition: Any, what: str) -> None:
    if not np.all(condition):
        raise UnknownError(what)


def require_grid(x: Side, scale: float, offset: int) -> None:
    require(x.scale == F32.type(scale) and x.offset == offset, f"a result of scale {scale} and offset {offset}")


def require_symmetric(*sides: Side, role: str = "arrays") -> None:
    for side in sides:
        require(side.offset == 0, f"{side.storage.name} {role} with offset 0")


def half_away(t: Array) -> Array:
    """C's `round`."""
    t = np.clip(t, -(2.0**40), 2.0**40)
    whole = np.trunc(t)
    return np.asarray(whole + np.trunc(2 * (t - whole)))


def nearest(t: Expr) -> Expr:
    """Ties go to even. Every storage of 16 bits or fewer saturates well within this."""
    return e.nearest(e.clamp(e.nan_to_zero(t), -(2.0**20), 2.0**20))


def nearest_away(t: Expr) -> Expr:
    t = e.clamp(e.nan_to_zero(t), -(2.0**20), 2.0**20)
    whole = t.to(I32)
    return whole + ((t - whole.to(t.dtype)) * 2).to(I32)


def fused(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32 with one rounding, of arrays or expressions."""
    return e.fma(a, b, c) if isinstance(a, Expr) else e.fma.numpy(a, b, c)


def by_ratio(types: str, check: Callable[[Side, Side, Side], None] = lambda *_: None) -> Method:
    """For sums of products."""

    def prepare(x: Side, w: Side, out: Side) -> tuple[Array]:
        check(x, w, out)
        return (x.scale * w.scale / out.scale,)

    return Method(
        types, "float32 ratio, ties to even", prepare, lambda acc, ratio: nearest(acc.to(F32) * ratio), "ratio"
    )


def by_reciprocal() -> Method:
    """Quantizes floats."""

    def prepare(x: Side, out: Side) -> tuple[Array]:
        require(out.scale.size == 1, "one scale")
        return (1 / out.scale,)

    return Method(
        "float32 int8, float32 uint8", "Times `1 / scale`, ties to even", prepare, lambda x, by: nearest(x * by)
    )


def by_table(types: str, summary: str, function: Callable[..., Array]) -> Method:
    """`function` takes what `prepare` does, and gives the steps for every code of its one operand."""

    def prepare(x: Side, out: Side, *numbers: Array) -> tuple[Array, Array]:
        return np.clip(function(x, out, *numbers), -(2**20), 2**20).astype(I32), x.offset - I32.type(x.storage.low)

    return Method(types, summary, prepare, lambda x, table, first: table(x + first), "table", tables=1)


def greatest(types: str) -> Method:
    def prepare(x: Side, out: Side) -> tuple[()]:
        require_grid(out, float(x.scale), int(x.offset))
        return ()

    return Method(types, "Exact", prepare, lambda x, fold: fold(e.at_least, x))


def total(x: Expr, fold: Folder) -> Expr:
    return fold(e.add, x.to(I64))


def from_c(name: str, *arrays: Array) -> Array:
    """A float32 function of this machine's C library, whose last bit a runtime's table may depend on."""
    arrays = np.broadcast_arrays(*(np.asarray(x, F32) for x in arrays))
    keys = np.stack(arrays, -1).view(f"i{4 * len(arrays)}").ravel()  # each distinct argument is computed once
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    found = map(_c_function(name, len(arrays)), *(x.ravel()[firsts].tolist() for x in arrays))
    return np.fromiter(found, F32)[places].reshape(arrays[0].shape)


@functools.cache
def _c_function(name: str, count: int) -> Any:
    function = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)[name]
    function.argtypes, function.restype = [ctypes.c_float] * count, ctypes.c_float
    return function
