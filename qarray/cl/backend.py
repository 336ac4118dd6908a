"""The primitives on one OpenCL device, and what stands in for a kernel that cannot be trusted."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._base import notices, settings
from .._base.checks import Shape
from .._ir import work
from .._ir.expr import I32, DType, Expr
from .._ir.primitives import Backend, Fold, Product, Stage
from .._ir.view import View
from . import choice
from .choice import Choice
from .drivers.hardware import Hardware
from .float_gemm import tiled
from .gemm import depthwise, offsets, packing, tiles
from .gemm.variants import VARIANTS, Variant
from .map import elementwise
from .reduce import folding
from .runtime.programs import BuildError, GroupTooLargeError
from .runtime.queue import Runtime
from .tuning import class_of


class OpenCL(Runtime):
    """Under `"auto"`, `fallback` does the work of a kernel that the driver cannot build."""

    def __init__(self, hardware: Hardware, fallback: Backend) -> None:
        super().__init__(hardware)
        self.has_float64 = "float64" in hardware.features
        self.tuned = choice.tuned_for(self.device)
        self._fallback = fallback
        self._faults: dict[tuple[Choice, DType, DType], str | None] = {}
        self._warned = False

    def map(self, op: str, stage: Stage) -> None:
        self._attempt(elementwise.run, self._fallback.map, op, stage)

    def reduce(
        self, op: str, shape: Shape, axes: Shape, folds: tuple[Fold, ...], inputs: Mapping[str, View], then: Stage
    ) -> None:
        self._attempt(folding.run, self._fallback.reduce, op, shape, axes, folds, inputs, then)

    def matmul(self, op: str, product: Product, then: Stage) -> None:
        self._attempt(OpenCL._multiply, self._fallback.matmul, op, product, then)

    def float_matmul(self, op: str, a: View, b: Expr, inputs: Mapping[str, View], out: View) -> None:
        self._attempt(tiled.run, self._fallback.float_matmul, op, a, b, inputs, out)

    def synchronize(self) -> None:
        self.finish()

    def is_brief(self, amount: int, elements: int) -> bool:
        return amount <= max(8 * self.most_work, work.MEMORY_BOUND * elements)

    @property
    def variants(self) -> list[Variant]:
        return [variant for variant in VARIANTS.values() if variant.supports(self.features)]

    def choose(self, shape_class: str, a: DType, b: DType) -> Choice:
        """The forced variant, or the best for the class that passes its check."""
        name = settings.get("variant")
        variants = [variant for variant in self.variants if name in (None, variant.name)]
        if not variants:
            names = ", ".join(repr(variant.name) for variant in self.variants)
            raise ValueError(f"variant {name!r} does not run on {self.device.name}, which has {names}")
        for candidate in choice.ranked(variants, self.tuning, self.tuned, shape_class):
            if not (fault := self._fault(candidate, a, b)):
                return candidate
            if name is None:
                self._warn(f"a slower product. The {candidate.variant.name!r} variant cannot be used: {fault}")
        raise RuntimeError(f"variant {name!r} cannot be used on {self.device.name}: {fault}")

    def _multiply(self, op: str, product: Product, then: Stage) -> None:
        if depthwise.supports(product) and settings.get("variant") is None:
            depthwise.run(self, op, product.without_border(self), then)
            return
        a, b = (np.dtype(f"{factor.dtype.kind}1") for factor in (product.a, product.b))
        shape_class = class_of(tiles.rows_of(product), product.shape[-1])
        chosen = self.choose(shape_class, a, b)
        if packing.left_in_border(chosen.variant, product) is None:
            product = product.without_border(self)
        offsets.run(self, chosen, op, product, then)

    def _attempt(self, primitive: Callable[..., None], instead: Callable[..., None], *args: Any) -> None:
        try:
            primitive(self, *args)
        except BuildError as error:
            if isinstance(error, GroupTooLargeError) and self._narrow(error.limit):
                return self._attempt(primitive, instead, *args)
            if settings.get("device") != "auto" or settings.get("variant") is not None:
                raise
            self._warn(f"NumPy for some work, which is slower. {error}")
            instead(*args)

    def _narrow(self, limit: int) -> bool:
        """Whether work-groups have become smaller, to keep to that limit."""
        before, self.tuning = self.tuning, self.tuning.within(max(limit, 1))
        return self.tuning != before

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            notices.warn(f"On {self.device.name}, which a newer driver may cure, qarray is using {what}")

    def _fault(self, chosen: Choice, a: DType, b: DType) -> str | None:
        if chosen.variant.needs and (chosen, a, b) not in self._faults:
            # An empty context keeps the check out of the user's trace, and out of the plan being recorded.
            self._faults[chosen, a, b] = contextvars.Context().run(self._check, chosen, a, b)
        return self._faults.get((chosen, a, b))

    def _check(self, chosen: Choice, a_type: DType, b_type: DType) -> str | None:
        """A ragged product of full-range codes, against NumPy."""
        bits = np.random.default_rng(0).integers(0, 256, (2, 48, 301), np.uint8)
        a, b = bits[0, :37].view(a_type), bits[1].view(b_type)
        product, out = Product(View.of(a), View.of(b)), self.allocate((len(a), len(b)), I32)
        shift = chosen.variant.shift_for(a_type, b_type)
        try:
            tiles.run(self, chosen, "check", product, Stage((tiles.RAW,), (out,), {}), shift)
        except BuildError as error:
            if isinstance(error, GroupTooLargeError) and chosen.tile == self.tuning.portable and error.limit:
                raise  # its tile can shrink
            return str(error)
        return None if np.array_equal(out.read(), (a.astype(np.int32) + shift) @ b.T) else "it gave a wrong product"
