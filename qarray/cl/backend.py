"""The primitives on one OpenCL device, and the choice of product variant."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping

import numpy as np

from .._base import notices, settings
from .._base.backend import Fold, Product, Stage
from .._base.checks import Shape
from .._base.expr import I32, DType, Expr
from .._base.view import View
from . import depthwise, float_matmul, matmul, reduce
from . import map as mapping
from .discovery import Hardware
from .runtime import Runtime
from .variants import VARIANTS, Variant


class OpenCL(Runtime):
    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware)
        self.has_float64 = "float64" in hardware.features
        self._faults: dict[tuple[Variant, DType, DType], str | None] = {}
        self._reported: set[Variant] = set()

    def map(self, op: str, stage: Stage) -> None:
        mapping.run(self, op, stage)

    def reduce(
        self, op: str, shape: Shape, axes: Shape, folds: tuple[Fold, ...], inputs: Mapping[str, View], then: Stage
    ) -> None:
        reduce.run(self, op, shape, axes, folds, inputs, then)

    def matmul(self, op: str, product: Product, then: Stage) -> None:
        if depthwise.supports(product) and settings.get("variant") is None:
            depthwise.run(self, op, product, then)
            return
        a, b = (np.dtype(f"{factor.dtype.kind}1") for factor in (product.a, product.b))
        matmul.run(self, self.variant_for(a, b), op, product, then)

    def float_matmul(self, op: str, a: View, b: Expr, inputs: Mapping[str, View], out: View) -> None:
        float_matmul.run(self, op, a, b, inputs, out)

    def synchronize(self) -> None:
        self.finish()

    def variant_for(self, a: DType, b: DType) -> Variant:
        """The forced variant, or the best one that this device supports and that passes its check."""
        supported = [variant for variant in VARIANTS.values() if variant.supports(self.features)]
        if (name := settings.get("variant")) is not None:
            forced = VARIANTS[name]
            if forced not in supported:
                names = ", ".join(repr(variant.name) for variant in supported)
                raise ValueError(f"variant {name!r} does not run on {self.device.name}, which has {names}")
            if fault := self._fault(forced, a, b):
                raise RuntimeError(f"variant {name!r} cannot be used on {self.device.name}: {fault}")
            return forced
        for variant in supported[:-1]:
            if not (fault := self._fault(variant, a, b)):
                return variant
            if variant not in self._reported:
                self._reported.add(variant)
                notices.warn(
                    f"qarray is using a slower product on {self.device.name}, which a newer driver may cure. "
                    f"Its {variant.name!r} variant cannot be used: {fault}"
                )
        return supported[-1]

    def _fault(self, variant: Variant, a: DType, b: DType) -> str | None:
        if variant.needs and (variant, a, b) not in self._faults:
            # An empty context keeps the check out of the user's trace.
            self._faults[variant, a, b] = contextvars.Context().run(self._check, variant, a, b)
        return self._faults.get((variant, a, b))

    def _check(self, variant: Variant, a_type: DType, b_type: DType) -> str | None:
        """A ragged product of full-range codes, against NumPy."""
        bits = np.random.default_rng(0).integers(0, 256, (2, 48, 301), np.uint8)
        a, b = bits[0, :37].view(a_type), bits[1].view(b_type)
        product, out = Product(View.of(a), View.of(b)), self.allocate((len(a), len(b)), I32)
        try:
            matmul.run(self, variant, "check", product, Stage((product.acc,), (out,), {}))
        except RuntimeError as error:
            return str(error)
        return None if np.array_equal(out.read(), a.astype(np.int32) @ b.T) else "it gave a wrong product"
