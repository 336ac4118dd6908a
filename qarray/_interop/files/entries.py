"""What every reader gives: a list of what the file holds, whose values are read only on request."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import platform
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..._base.checks import Array, Shape


class Entry(NamedTuple):
    type: str
    shape: Shape
    nbytes: int  # in the file
    read: Callable[[], Any] | None  # None for what qarray cannot read; `note` then says why
    note: str = ""


class Contents(NamedTuple):
    format: str
    entries: dict[str, Entry]
    bare: bool = False  # one array was saved, not a dict
    metadata: Mapping[str, Any] = {}
    notes: tuple[str, ...] = ()  # of what is loaded, but not as it was meant


class Source(NamedTuple):
    """An open file. Everything is read through this one handle, in case another process replaces the path."""

    path: str
    file: BinaryIO
    size: int
    mmap: bool = False

    def read(self, start: int, count: int) -> Array:
        """Those bytes, in memory of their own."""
        memory = np.empty(count, np.uint8)
        self.file.seek(start)
        if self.file.readinto(memory) != count:  # type: ignore[attr-defined]
            raise truncated("the data", start + count, os.fstat(self.file.fileno()).st_size)
        return memory

    def mapped(self) -> Array:
        """All the bytes, copied on write."""
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        # Without MAP_NORESERVE, which Python names from 3.13, Linux refuses a file larger than its memory.
        usual = 0x4000 if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64") else 0
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", usual)
        return np.frombuffer(mmap.mmap(self.file.fileno(), 0, flags), np.uint8)


def truncated(what: str, end: int, size: int) -> ValueError:
    return ValueError(f"it is truncated or damaged: {what} would end at byte {end:,}, but the file has {size:,}")


def granularity(axis: int | None, block_size: int | None) -> str:
    if axis is None:
        return "per tensor"
    return f"per axis {axis}" if block_size is None else f"blocks of {block_size} on axis {axis}"


def unused(name: str, taken: Container[str]) -> str:
    """`name`, or else the first of `name#2`, `name#3` ... that is free."""
    free, count = name, 1
    while free in taken:
        count += 1
        free = f"{name}#{count}"
    return free


def optional(module: str, extra: str, path: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{path} needs qarray-cl\'s {extra!r} extra ({error}); in a clone of qarray, run: pip install ".[{extra}]"'
        ) from error


@contextlib.contextmanager
def blaming(what: str, unless: type[Exception] = OSError) -> Iterator[None]:
    """Other projects' readers raise all sorts of things at a bad file."""
    try:
        yield
    except (OSError, MemoryError, unless):
        raise
    except Exception as error:
        raise ValueError(f"{what}: {error}") from error
