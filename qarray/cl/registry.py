"""Families of kernels and their variants, and which variant and tile each class of shape gets."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._base.checks import Array
from .._ir.primitives import Elementwise, FloatProduct, Gemm, Product
from .._ir.view import View
from .runtime.lowering import Lowering
from .tuning import NO_TILE, Tile, Tuning

ANY = ("*",)


@dataclass(frozen=True, eq=False)
class Variant:
    """One kernel for a family's primitive. `lower(lowering, choice, op, primitive)` adds its launches.

    `tiles` has the classes of shape that each tile takes by default, or ANY for the rest; `tune` tries them all.
    With none, the variant takes every class, in its `usual_tile`. Work that it `accepts` but that never
    `suits` it goes to another variant, unless this one is forced. Work that it `claims` comes to it before any other.
    """

    name: str
    lower: Callable[[Lowering, Choice, str, Any], None]
    needs: frozenset[str] = frozenset()
    accepts: Callable[[Any], bool] = lambda _: True
    tiles: Mapping[Tile, tuple[str, ...]] = field(default_factory=dict)
    usual_tile: Callable[[Tuning], Tile] = lambda _: NO_TILE
    suits: Callable[[Any], bool] = lambda _: True
    claims: Callable[[Any], bool] = lambda _: False

    def supports(self, features: frozenset[str]) -> bool:
        return self.needs <= features

    def choices(self, tuning: Tuning) -> dict[Choice, tuple[str, ...]]:
        return {Choice(self, tile): names for tile, names in (self.tiles or {self.usual_tile(tuning): ANY}).items()}


class Choice(NamedTuple):
    variant: Any
    tile: Tile

    @property
    def as_json(self) -> list[object]:
        return [self.variant.name, *self.tile]

    def sums(self, lowering: Lowering, product: Product | FloatProduct) -> View:
        """Lowers the product with no epilogue, for a `Sample`."""
        out = lowering.allocate(product.shape, product.acc.dtype)
        self.variant.lower(lowering, self, "check", Gemm(product, Elementwise((product.acc,), (out,), {})))
        return out


class ShapeClass(NamedTuple):
    """The products within these limits that no earlier class has. `tune` times the `samples`, each M x K x N."""

    samples: tuple[tuple[int, int, int], ...]
    rows: float = math.inf
    columns: float = math.inf
    outputs: float = math.inf


class Sample(NamedTuple):
    """Where a variant puts its answer to a small case, and NumPy's. `tolerance` is a share of the largest value."""

    out: View
    expected: Array
    tolerance: float = 0


class Family(NamedTuple):
    """The variants for one kind of primitive, best first.

    `size` gives a primitive's rows and columns. Before a choice is first used for each `case` of primitive, it must
    get its `sample(lowering, choice, case)` right.
    """

    name: str
    variants: list[Variant]
    classes: Mapping[str, ShapeClass] = {"any": ShapeClass(())}
    size: Callable[[Any], tuple[int, int]] = lambda _: (0, 0)
    sample: Callable[[Lowering, Choice, Any], Sample] | None = None
    case: Callable[[Any], Hashable] = lambda _: None

    def class_of(self, rows: int, columns: int) -> str:
        return next(
            name
            for name, limit in self.classes.items()
            if rows <= limit.rows and columns <= limit.columns and rows * columns <= limit.outputs
        )


def ranked(variants: list[Variant], tuning: Tuning, tuned: Mapping[str, object], shape_class: str) -> Iterator[Choice]:
    """Best first: the user's own tuning, the tables' choices for the class, and then any other variant."""
    tables = [variant.choices(tuning) for variant in variants]
    yield from (choice for table in tables for choice in table if tuned.get(shape_class) == choice.as_json)
    for table in tables:
        yield from [choice for name in (shape_class, *ANY) for choice in table if name in table[choice]][:1]
    yield from (next(iter(table)) for table in tables)
