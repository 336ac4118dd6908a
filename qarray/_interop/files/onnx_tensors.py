"""One ONNX tensor's data, wherever it is kept."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..._base.checks import Array
from .entries import Source

_NAMES = {"float": "float32", "double": "float64", "float4e2m1": "float4_e2m1fn"}
_NAMES |= {"float8e4m3fn": "float8_e4m3fn", "float8e5m2": "float8_e5m2"}


class Constant:
    """An initializer, or the value of a Constant node. Its size is checked at once, and its data read on request."""

    def __init__(self, onnx: Any, proto: Any, name: str, model: str) -> None:
        self._onnx, self._proto, self.name = onnx, proto, name
        self.shape = tuple(proto.dims)
        if not proto.data_type or proto.data_type not in onnx.TensorProto.DataType.values():
            raise ValueError(f"it has type number {proto.data_type}; a newer onnx package may know it")
        kind = onnx.TensorProto.DataType.Name(proto.data_type).lower()
        self.kind: str = _NAMES.get(kind, kind)
        width = re.search(r"\d+", self.kind)
        bits, count = int(width[0]) if width else 8, math.prod(self.shape)
        self.bits, self.nbytes = bits, -(-count * bits // 8)
        if min(self.shape, default=0) < 0:
            raise ValueError(f"its shape is {self.shape}")
        self._external: tuple[Path, int] | None = None
        needed, unit = self.nbytes, "bytes"
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            fields = {field.key: field.value for field in proto.external_data}
            path, start = _beside(model, fields.get("location", "")), int(fields.get("offset", 0))
            end = start + max(needed, int(fields.get("length", 0)))
            if not 0 <= start <= end <= (size := path.stat().st_size):
                raise ValueError(f"its data would end at byte {end:,}, but {fields['location']!r} has {size:,}")
            self._external, held = (path, start), int(fields.get("length", 0)) or needed
        elif proto.HasField("raw_data"):
            held = len(proto.raw_data)
        else:
            held, unit = len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type))), "numbers"
            needed = self.nbytes if bits in (2, 4) else count * (2 if "complex" in kind else 1)
        if held != needed:
            raise ValueError(f"shape {self.shape} of {self.kind} needs {needed:,} {unit}, but it has {held:,}")

    def read(self) -> Array:
        """In a type that NumPy has: narrow integers become 8-bit, and narrow floats float32."""
        proto = self._proto
        if self._external is not None:
            path, start = self._external
            with path.open("rb") as file:
                data = Source(str(path), file, start + self.nbytes).read(start, self.nbytes).tobytes()
            proto = self._onnx.TensorProto(dims=self.shape, data_type=proto.data_type, raw_data=data)
        array = self._onnx.numpy_helper.to_array(proto)
        if issubclass(array.dtype.type, (np.number, np.bool_)):
            return array.copy()
        return array.astype({"i": np.int8, "u": np.uint8}.get(self.kind[0], np.float32))


def _beside(model: str, location: str) -> Path:
    """A file in the model's folder. Download caches link both into one other folder, so that one counts too."""
    folder, relative = Path(model).parent, Path(location)
    path = Path(os.path.realpath(folder / relative))
    homes = (Path(os.path.realpath(folder)), Path(os.path.realpath(model)).parent)
    if relative.anchor or ".." in relative.parts or not any(path.is_relative_to(home) for home in homes):
        raise ValueError(f"its data is in {location!r}, which is outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data is in {location!r}, and there is no such file beside the model")
    return path
