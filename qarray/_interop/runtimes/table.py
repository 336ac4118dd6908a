"""The one table of operator by runtime. The operations, the models, the tests and the manual read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._formats.format import RUNTIME_NAMES, Format
from .litert import LITERT
from .litert_default import LITERT_DEFAULT
from .method import Method, Runtime
from .micro import CMSIS_NN, MICRO
from .multiplier import Multiplier, runtime_of
from .onnxruntime import ONNXRUNTIME
from .pytorch import PYTORCH
from .xnnpack import XNNPACK

RUNTIMES = dict(
    zip(RUNTIME_NAMES, (LITERT, XNNPACK, ONNXRUNTIME, PYTORCH, LITERT_DEFAULT, MICRO, CMSIS_NN), strict=True)
)


def runtime_for(rounding: Any) -> Runtime | None:
    """None for anything else, such as one of the rules."""
    if isinstance(rounding, str):
        return RUNTIMES.get(rounding)
    if isinstance(rounding, Multiplier):
        return runtime_of(rounding)
    return rounding if isinstance(rounding, Runtime) else None


def method_for(runtime: Runtime, op: str, storages: Sequence[Format | None]) -> Method:
    """`storages` are the operands' and the result's, which may be None for any. Narrow weights count as bytes."""
    what = f"rounding={runtime!r}"
    if op not in runtime.methods:
        others = ", ".join(repr(name) for name, other in RUNTIMES.items() if op in other.methods)
        raise ValueError(f"{what} is not known for {op}" + f"; {others} can do it" * bool(others))
    names = [_name(storage) if storage else None for storage in storages]
    if op in ("conv2d", "conv_transpose2d", "linear") and storages[1] and storages[1].is_affine:
        names[1] = storages[1].in_bytes.name
    for method in runtime.methods[op]:
        if not method.types and all(x is None or x.is_affine for x in storages):
            return method
        if any(all(ours in (None, theirs) for ours, theirs in zip(names, x)) for x in method.signatures if x):
            return method
    known = [_written(x) for method in runtime.methods[op] for x in method.signatures if x] or ["integer QArrays"]
    raise ValueError(f"{what} is not known for {op} of {_written(names)}; it takes {', or '.join(known)}")


def _name(storage: Format) -> str:
    is_usual = storage is storage.base and storage.table is None
    return storage.name if is_usual else f"{storage.name} with a table, intercept, missing code or signed scale"


def _written(signature: Sequence[str | None]) -> str:
    return " and ".join(map(str, signature[:-1])) + f" to {signature[-1]}" * bool(signature[-1])
