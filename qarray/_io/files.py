"""`save` and `load`, and which reader takes a file. The formats are imported on first use, to keep `import` quick."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._array import QArray
from .._base import notices
from .._base.checks import Array
from .entries import Contents, Source, blaming

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_FOREIGN = {".onnx": "ONNX", ".gguf": "GGUF", ".tflite": "TFLite"}
_MISTAKEN = {
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz file",
    b"\x93NUMPY": "an .npy file, which numpy.load reads",
    **dict.fromkeys((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle, which qarray never loads"),
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page; the download may have failed"),
}


def save(path: FilePath, array_or_dict: QArray | Array | Mapping[str, QArray | Array]) -> None:
    """Writes a QArray, an ndarray or a dict of them as a safetensors file, at exactly that path.

    The file appears all at once: whatever goes wrong, an earlier one stays whole. Views are saved as copies.
    """
    from . import native

    name = _name(path)
    if (other := _FOREIGN.get(_suffix(name))) is not None:
        raise ValueError(f"cannot save to {name}: save writes safetensors, not {other}")
    native.save(name, array_or_dict)


def load(path: FilePath, *, mmap: bool = False) -> Any:
    """What ``save`` wrote, or a dict by name of the tensors in a safetensors, ONNX, GGUF or TFLite file.

    With ``mmap``, the arrays of a safetensors file are read from the disk as they are used. They can be written
    to, which never changes the file. The other formats are always read into memory.

    Nothing is unpickled or run. A file that cannot be read raises ValueError, naming the file and the cause.
    """
    arrays = {}
    with opened(path, mmap) as contents:
        for name, entry in contents.entries.items():
            if entry.read is None:
                notices.warn(f"tensor {name!r} of {_name(path)} is left out: {entry.note}")
                continue
            with blaming(f"tensor {name!r}"):
                arrays[name] = entry.read()
    return arrays.popitem()[1] if contents.bare else arrays


@contextlib.contextmanager
def opened(path: FilePath, mmap: bool = False) -> Iterator[Contents]:
    """What a file holds. Any ValueError, there or in reading an entry, is given the file's name."""
    name = _name(path)
    try:
        mode = os.stat(name).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe could wait for ever
            raise ValueError("it is not a regular file")
        with open(name, "rb") as file:
            reader = _reader(file.read(32), _suffix(name))
            yield reader(Source(name, file, os.fstat(file.fileno()).st_size, mmap))
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}") from error.__cause__


def _reader(head: bytes, suffix: str) -> Callable[[Source], Contents]:
    """The first bytes decide. ONNX has no signature, but nearly always begins with its field number 1."""
    from . import gguf, native, onnx, tflite

    if not head:
        raise ValueError("it is empty")
    if head.startswith(b"GGUF"):
        return gguf.contents
    if head[4:7] == b"TFL":
        return tflite.contents
    if head[4:9] == b"\0\0\0\0{":
        return native.contents
    for signature, what in _MISTAKEN.items():
        if head.startswith(signature) and len(head) > 8:
            raise ValueError(f"it is {what}")
    if suffix == ".onnx" or (head[0] == 8 and suffix not in (".safetensors", *_FOREIGN)):
        return onnx.contents
    if len(head) <= 8:
        raise ValueError(f"it is truncated: there are only {len(head)} bytes")
    if head[8:9] == b"{":
        return native.contents
    raise ValueError(f"it is not a safetensors, ONNX, GGUF or TFLite file; it begins with {head[:12]!r}")


def _name(path: FilePath) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a str or an os.PathLike; got {type(path).__name__}")
    return os.fsdecode(path)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
