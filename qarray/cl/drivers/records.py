"""Small files in a cache folder, if there is one. A damaged file is missing, and a failed write is lost."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator

_LONGEST_WAIT = 120


def read(folder: str | None, name: str, newer_than: float = 0) -> bytes | None:
    if folder is not None:
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
            checksum, _, content = file.read().partition(b"\n")
            if checksum == _checksum(content) and os.fstat(file.fileno()).st_mtime >= newer_than:
                return content
    return None


def write(folder: str | None, name: str, content: bytes) -> None:
    if folder is not None:
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as drafts:
            with open(draft := os.path.join(drafts, name), "wb") as file:
                file.write(_checksum(content) + b"\n" + content)
            os.replace(draft, os.path.join(folder, name))


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@contextlib.contextmanager
def turn(folder: str | None, name: str) -> Iterator[None]:
    """Keeps many workers from all making a record at once. It only saves work, so failing to lock is harmless."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        if folder is not None:
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(os.path.join(folder, f"{name}.lock"), _LONGEST_WAIT))
        yield
