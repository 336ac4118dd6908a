"""Replacing a file all at once."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_TEMPORARY = ".qarray-{}.tmp"
_unswept = ("", 0)  # the last folder saved to, and how many more saves to it may skip the sweep


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes `path`'s place once it is whole and on the disk. A link is followed, as `open` would."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, _TEMPORARY.format(os.urandom(8).hex()))
    try:
        earlier = _replaceable(path)
        _sweep(folder)
        # Never more open than the earlier file, even for a moment.
        mode = 0o666 if earlier is None else 0o600
        with contextlib.ExitStack() as claim:
            with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
                    claim.enter_context(_locked(temporary, waits=True))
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


@contextlib.contextmanager
def _locked(path: str | Path, waits: bool) -> Iterator[None]:
    """The lock ends with its process, however that dies. Windows needs none, since it will not remove an open file."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with open(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _sweep(folder: str) -> None:
    """Removes the files of killed saves. A run of saves to a large folder lists about 1,000 names for each."""
    global _unswept
    if _unswept[0] == folder and _unswept[1]:
        _unswept = folder, _unswept[1] - 1
        return
    names = [path.name for path in Path(folder).glob("*")]
    _unswept = folder, len(names) // 1000
    for name in fnmatch.filter(names, _TEMPORARY.format("[0-9a-f]" * 16)):
        path = Path(folder, name)
        with contextlib.suppress(OSError):
            status = path.lstat()
            may_be_new = not status.st_size and time.time() < status.st_mtime + 60  # and so not yet locked
            if stat.S_ISREG(status.st_mode) and not may_be_new:
                with _locked(path, waits=False):
                    path.unlink()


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
