"""What a group of measurements is given, and the rows that it yields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

QARRAY = "qarray"


@dataclass(frozen=True)
class Setup:
    device: Any  # an entry of qarray.devices()
    variant: str | None
    quick: bool
    patience: float
    models: Sequence[Path] = ()

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def budget(self, seconds: float) -> float:
        return 0 if self.quick else seconds * self.patience


@dataclass(frozen=True)
class Row:
    """With the unit "x", `value` is qarray's speed over the peer's. The target of a time is its limit."""

    work: str
    peer: str
    value: float
    target: float | None = None
    unit: str = "x"
    note: str = ""
    charted: bool = True
    seconds: tuple[float, ...] = ()  # per call: qarray's, then the peer's

    @property
    def is_time(self) -> bool:
        return self.unit in ("s", "µs")

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value <= self.target if self.is_time else self.value >= self.target

    def cells(self) -> tuple[str, str, str]:
        """The result, the target and the verdict, as text."""
        unit = "x" if self.unit == "x" else f" {self.unit}"
        digits = {"x": 2, "s": 3, "µs": 1, "TOPS": 0}[self.unit]
        target = "" if self.target is None else f"{'<=' if self.is_time else '>='} {self.target:g}{unit}"
        return f"{self.value:.{digits}f}{unit}", target, {None: "", True: "met", False: "MISSED"}[self.met]


def beside(work: str, peer: str, seconds: dict[Any, float], target: float | None = None, **more: Any) -> Row:
    """The row for qarray's and the peer's entries in `seconds`."""
    return Row(work, peer, seconds[peer] / seconds[QARRAY], target, seconds=(seconds[QARRAY], seconds[peer]), **more)


def shape_name(shape: tuple[int, ...]) -> str:
    return f"{shape[0]}³" if len(shape) == 3 and len(set(shape)) == 1 else "x".join(map(str, shape))
