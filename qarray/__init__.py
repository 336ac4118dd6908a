"""Quantized arrays that drop into NumPy code."""

import importlib as _importlib
import typing as _typing

from . import nn
from ._array import QArray
from ._base import moved as _moved
from ._base.notices import RangeWarning
from ._devices import devices, synchronize
from ._formats.qtype import QType
from ._ops import connect as _connect  # noqa: F401
from ._ops.calibrator import Calibrator
from ._ops.creation import dequantize, empty, quantize, requantize, zeros
from ._ops.founding import add, divide, maximum, minimum, multiply, prelu, squared_difference, subtract
from ._ops.matmul import matmul
from ._options import options, set_options
from ._tools.display.trace import trace
from .nn._ranking import matmul_topk, topk

if _typing.TYPE_CHECKING:
    from . import lowp, plot
    from . import testing as testing
    from ._compile import CompileWarning, compile
    from ._compile.fuse import fuse
    from ._interop.files.api import load, load_metadata, save
    from ._interop.files.cf import from_cf, to_cf
    from ._interop.models import load_model, quantize_model
    from ._tools.advice import advise
    from ._tools.compare import compare

__version__ = "0.2.0"

__all__ = [
    "Calibrator",
    "CompileWarning",
    "QArray",
    "QType",
    "RangeWarning",
    "add",
    "advise",
    "compare",
    "compile",
    "dequantize",
    "devices",
    "divide",
    "empty",
    "from_cf",
    "fuse",
    "load",
    "load_metadata",
    "load_model",
    "lowp",
    "matmul",
    "matmul_topk",
    "maximum",
    "minimum",
    "multiply",
    "nn",
    "options",
    "plot",
    "prelu",
    "quantize",
    "quantize_model",
    "requantize",
    "save",
    "set_options",
    "squared_difference",
    "subtract",
    "synchronize",
    "to_cf",
    "topk",
    "trace",
    "zeros",
]

_moved.register()

# Imported on first use, to keep `import qarray` quick: modules, and the homes of functions.
_LATER = {
    **dict.fromkeys(("lowp", "plot", "testing"), ""),
    **dict.fromkeys(("compile", "CompileWarning"), "_compile"),
    **dict.fromkeys(("load", "load_metadata", "save"), "_interop.files.api"),
    **dict.fromkeys(("from_cf", "to_cf"), "_interop.files.cf"),
    "fuse": "_compile.fuse",
    **dict.fromkeys(("load_model", "quantize_model"), "_interop.models"),
    "advise": "_tools.advice",
    "compare": "_tools.compare",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _LATER:
        raise AttributeError(f"module 'qarray' has no attribute {name!r}")
    module = _importlib.import_module(f".{_LATER[name] or name}", __name__)
    return getattr(module, name) if _LATER[name] else module


def __dir__() -> list[str]:
    return sorted({*__all__, *_LATER, "__version__"})
