"""Replacing a file all at once."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes `path`'s place once it is whole and on the disk. A link is followed, as `open` would."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".qarray-{os.urandom(8).hex()}.tmp")
    try:
        earlier = _replaceable(path)
        # Never more open than the earlier file, even for a moment.
        mode = 0o666 if earlier is None else 0o600
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if earlier is not None:
                _inherit(temporary, earlier)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    with contextlib.suppress(OSError):  # Windows and some file systems cannot sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _replaceable(path: str) -> os.stat_result | None:
    try:
        earlier = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return None
    if stat.S_ISDIR(earlier.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(earlier.st_mode):
        raise ValueError(f"cannot save to {path}: it is not a regular file")
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return earlier


def _inherit(path: str, earlier: os.stat_result) -> None:
    """The earlier file's group, owner and permissions, as far as this user and file system can give them."""
    for owner in ((-1, earlier.st_gid), (earlier.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, *owner)
    with contextlib.suppress(OSError):
        os.chmod(path, earlier.st_mode & 0o777)
