"""The primitives on one OpenCL device, and what stands in for a kernel that cannot be trusted."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Hashable

import numpy as np

from .._base import notices, settings
from .._ir import work
from .._ir.plan import Builder
from .._ir.primitives import Backend, Elementwise, Gemm, Primitive, Product
from . import families, registry, tuned
from .drivers.hardware import Hardware
from .gemm import popcount
from .gemm.family import GEMM
from .registry import Choice, Family
from .runtime.lowering import Lowering
from .runtime.programs import BuildError, GroupTooLargeError
from .runtime.queue import Runtime
from .sort.selection import FEW_ALONE
from .tuning import NO_TILE


class OpenCL(Runtime):
    """Under `"auto"`, `fallback` does the work of a kernel that the driver cannot build."""

    def __init__(self, hardware: Hardware, fallback: Backend) -> None:
        super().__init__(hardware)
        self.home: Backend | None = self
        self.has_float64 = "float64" in hardware.features
        self.tuned = tuned.tuned_for(self.device)
        self._fallback = fallback
        self._faults: dict[tuple[Choice, Hashable], str | None] = {}
        self._warned = False

    def lower(self, builder: Builder, op: str, primitive: Primitive) -> None:
        before = len(builder.steps)
        try:
            chosen = self.choose(families.family_of(primitive), primitive)
            chosen.variant.lower(Lowering(self, builder), chosen, op, primitive)
        except BuildError as error:
            del builder.steps[before:]
            if isinstance(error, GroupTooLargeError) and self._narrow(error.limit):
                return self.lower(builder, op, primitive)
            if settings.get("device") != "auto" or settings.get("variant") is not None:
                raise
            self._warn(f"NumPy for some work, which is slower. {error}")
            self._fallback.lower(builder, op, primitive)

    def selects(self, product: Product, k: int) -> bool:
        gemm = Gemm(product, Elementwise((), (), {}))
        is_taken = "pocl" in self.features and self.tuning.group == 1 and k <= FEW_ALONE and popcount.accepts(gemm)
        return is_taken and self.choose(GEMM, gemm).variant.name == "popcount"

    def synchronize(self) -> None:
        self.finish()
        self.counters.settle()

    def is_brief(self, amount: int, elements: int) -> bool:
        return amount <= max(8 * self.most_work, work.MEMORY_BOUND * elements)

    def choose(self, family: Family, primitive: Primitive) -> Choice:
        """The forced variant if the family has one of that name, or else the best that passes its check."""
        if family.sample is None:  # it has one variant
            return Choice(family.variants[0], NO_TILE)
        name = settings.get("variant")
        variants = [variant for variant in family.variants if variant.supports(self.features)]
        if is_forced := any(variant.name == name for variant in family.variants):
            if not any(variant.name == name for variant in variants):
                names = ", ".join(repr(variant.name) for variant in variants)
                raise ValueError(f"variant {name!r} does not run on {self.device.name}, which has {names}")
            variants = [variant for variant in variants if variant.name == name]
        variants = [
            variant for variant in variants if variant.accepts(primitive) and (is_forced or variant.suits(primitive))
        ]
        if not variants:
            raise ValueError(f"variant {name!r} cannot do this {family.name}; docs/kernels.md says what it takes")
        first = [Choice(variant, NO_TILE) for variant in variants if variant.claims(primitive)]
        shape_class = family.class_of(*family.size(primitive))
        for chosen in itertools.chain(first, registry.ranked(variants, self.tuning, self.tuned, shape_class)):
            if not (fault := self._fault(family, chosen, family.case(primitive))):
                return chosen
            if not is_forced and chosen.variant is not variants[-1]:
                self._warn(f"a slower {family.name}. The {chosen.variant.name!r} variant cannot be used: {fault}")
        raise BuildError(f"variant {chosen.variant.name!r} cannot be used on {self.device.name}: {fault}")

    def _narrow(self, limit: int) -> bool:
        """Whether work-groups have become smaller, to keep to that limit."""
        before, self.tuning = self.tuning, self.tuning.within(max(limit, 1))
        return self.tuning != before

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            notices.warn(f"On {self.device.name}, which a newer driver may cure, qarray is using {what}")

    def _fault(self, family: Family, chosen: Choice, case: Hashable) -> str | None:
        if (chosen, case) not in self._faults:
            # An empty context keeps the check out of the user's trace.
            self._faults[chosen, case] = contextvars.Context().run(self._check, family, chosen, case)
        return self._faults.get((chosen, case))

    def _check(self, family: Family, chosen: Choice, case: Hashable) -> str | None:
        assert family.sample is not None
        builder = Builder(0, 0)
        try:
            out, expected, tolerance = family.sample(Lowering(self, builder), chosen, case)
        except BuildError as error:
            if (
                isinstance(error, GroupTooLargeError)
                and error.limit
                and not chosen.variant.tiles
                and not chosen.variant.needs
            ):
                raise  # its groups can shrink
            return str(error)
        place = builder.place(out.buffer)
        found = out._replace(buffer=builder.plan([place]).run(())[place]).read()
        return None if np.all(abs(found - expected) <= tolerance * abs(expected).max()) else "it gave a wrong product"
