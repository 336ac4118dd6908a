"""`save` and `load`, and which reader takes a file. The formats are imported on first use, to keep `import` quick."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._array import QArray
from ..._base import notices
from ..._base.checks import Array
from ..._ir.writing import writes
from .entries import Contents, Entry, Source, blaming

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_FOREIGN = (".onnx", ".gguf", ".tflite")
_MISTAKEN = {
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz file",
    b"\x93NUMPY": "an .npy file, which numpy.load reads",
    **dict.fromkeys((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle, which qarray never loads"),
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page; the download may have failed"),
}
_MOST_NOTES = 8


def save(
    path: FilePath,
    array_or_dict: QArray | Array | Mapping[str, QArray | Array],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes arrays to a file.

    Every value is kept, or ValueError says what the format lacks. The file appears all at once: whatever goes wrong, an
    earlier one stays whole.

    Parameters
    ----------
    path
        Where to write. ``.gguf`` and ``.onnx`` choose those formats, and other names get safetensors.
    array_or_dict
        A QArray, an ndarray, or a dict of them by name.
    metadata
        Maps strings to strings, or in GGUF also to numbers and lists.

    Examples
    --------
    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "w.safetensors")
    ...     qa.save(path, qa.quantize([1, 2]))
    ...     qa.load(path).codes
    array([1, 2], dtype=int8)
    """
    from . import gguf_export, native, onnx_export

    name, is_bare = _name(path), not isinstance(array_or_dict, Mapping)
    if (suffix := _suffix(name)) == ".tflite":
        raise ValueError(f"cannot save to {name}: save writes safetensors, GGUF and ONNX, not TFLite")
    arrays = dict(array_or_dict) if isinstance(array_or_dict, Mapping) else {"array": array_or_dict}
    for key, array in arrays.items():
        native.check(key, array, "what is saved" if is_bare else f"the value of {key!r}")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict; got {type(metadata).__name__}")
    for key, value in (metadata := metadata or {}).items():
        if not isinstance(key, str) or not (isinstance(value, str) or suffix == ".gguf"):
            raise TypeError(
                f"metadata must have strings for keys, and except in GGUF for values; got {key!r}: {value!r:.80}"
            )
    with writes.lock:  # or another thread could change an array's scale between its pieces
        if suffix not in _FOREIGN:
            return native.save(name, arrays, is_bare, metadata)
        try:
            (gguf_export if suffix == ".gguf" else onnx_export).save(name, arrays, metadata)
        except ValueError as error:
            raise ValueError(f"cannot save to {name}: {str(error).removeprefix(f'cannot save to {name}: ')}") from None


def load(path: FilePath, *, mmap: bool = False) -> Any:
    """Reads what `save` wrote, or the tensors of a safetensors, ONNX, GGUF or TFLite file.

    All that a QArray can hold stays quantized, and a quantized layer's tensors become one array. Nothing is unpickled
    or run. A file that cannot be read raises ValueError, which names the file and the cause.

    Parameters
    ----------
    path
        A file, or a checkpoint's folder. Any shard gives its whole checkpoint.
    mmap
        Whether the arrays of a safetensors file are read from the disk only as they are used. Writing to them never
        changes the file. The other formats are always read into memory.

    Returns
    -------
    dict, QArray or ndarray
        The tensors by name, or the one array that was saved without a dict.

    Examples
    --------
    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "w.safetensors")
    ...     qa.save(path, {"w": qa.quantize([1, 2], "int4")})
    ...     qa.load(path)["w"]
    QArray([1., 2.], storage='int4', scale=1.0, offset=0)
    """
    from .loaded import Loaded

    arrays, name = Loaded(), _name(path)
    with opened(path, mmap, joins=True) as contents:
        for key, entry in contents.entries.items():
            if entry.read is None:
                notices.warn(f"tensor {key!r} of {name} is left out: {entry.note}")
                continue
            with blaming(f"tensor {key!r}"):
                arrays[key] = entry.read()
    if notes := contents.notes:
        more = [f"and {len(notes) - _MOST_NOTES:,} more"] * (len(notes) > _MOST_NOTES)
        notices.warn(f"in {name}, {'; '.join([*notes[:_MOST_NOTES], *more])}")
    if text := _expansion(contents, arrays):
        notices.warn(f"in {name}, {text}")
    return arrays.popitem()[1] if contents.bare else arrays


def load_metadata(path: FilePath) -> dict[str, Any]:
    """Reads a file's metadata. GGUF's numbers keep their NumPy types, so `save` writes them back unchanged.

    Parameters
    ----------
    path
        Anything that `load` takes.

    Examples
    --------
    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "w.safetensors")
    ...     qa.save(path, qa.quantize([1, 2]), {"unit": "K"})
    ...     qa.load_metadata(path)
    {'unit': 'K'}
    """
    with opened(path) as contents:
        return dict(contents.metadata)


def _expansion(contents: Contents, arrays: dict[str, Any]) -> str:
    def has_grown(entry: Entry, array: Any) -> bool:
        if isinstance(array, QArray):  # by a scale for every few weights
            return array.size > 1024 and array.nbytes > 2.5 * entry.nbytes > 0
        return bool(array.dtype == np.float32 and array.nbytes > entry.nbytes > 0)

    grown = [key for key, array in arrays.items() if has_grown(contents.entries[key], array)]
    if not grown:
        return ""
    kinds = ", ".join(sorted({contents.entries[key].type for key in grown}))
    before, after = (sum(x[key].nbytes for key in grown) for x in (contents.entries, arrays))
    which = f"tensor {grown[0]!r}" + f" and {len(grown) - 1:,} more" * (len(grown) > 1)
    cause = "no QArray has that layout, so each is float32 or has a scale per weight"
    return f"{which}, of {kinds}, grew from {before:,} to {after:,} bytes; {cause}"


@contextlib.contextmanager
def opened(path: FilePath, mmap: bool = False, joins: bool = False) -> Iterator[Contents]:
    """What a file or a checkpoint holds. Any ValueError, there or in reading an entry, is given its name.

    Unless it `joins` a checkpoint's shards and its layers' tensors, those of a safetensors file are as stored.
    """
    from . import checkpoints, shards

    name = _name(path)
    try:
        with contextlib.ExitStack() as stack:

            def read(file: str) -> Contents:
                source = stack.enter_context(_source(file, mmap))
                with contextlib.nullcontext() if file == name else blaming(os.path.basename(file)):
                    return _reader(source.file.read(32), _suffix(file))(source)

            if os.path.isdir(name) or shards.is_index(name):
                files, known = shards.in_folder(name) if os.path.isdir(name) else shards.beside(name), {}
            else:
                known = {name: read(name)}
                is_shard = shards.count_of(known[name]) > 1 or (joins and known[name].format == "safetensors")
                files = shards.beside(name) if is_shard else [name]
            contents = shards.joined([known.get(file) or read(file) for file in files])
            has_layers = joins and contents.format == "safetensors"
            yield checkpoints.joined(contents, Path(files[0]).parent) if has_layers else contents
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}") from error.__cause__


@contextlib.contextmanager
def model_source(path: FilePath) -> Iterator[tuple[Source, bool]]:
    """The file, and whether it is ONNX rather than TFLite. Any ValueError is given the file's name."""
    from . import onnx, tflite

    name = _name(path)
    try:
        with _source(name, False) as source:
            if (reader := _reader(source.file.read(32), _suffix(name))) not in (tflite.contents, onnx.contents):
                raise ValueError("it is not a TFLite or ONNX file; qarray.load reads its tensors")
            yield source, reader is onnx.contents
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}") from error.__cause__


@contextlib.contextmanager
def _source(name: str, mmap: bool) -> Iterator[Source]:
    if not stat.S_ISREG(os.stat(name).st_mode):  # opening a pipe could wait for ever
        raise ValueError("it is not a regular file")
    with open(name, "rb") as handle:
        yield Source(name, handle, os.fstat(handle.fileno()).st_size, mmap)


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
    if "\0" in (name := os.fsdecode(path)):
        raise ValueError("path holds a null byte; it must be a file's name, not its contents")
    return name


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
