"""The folders that caches are kept in."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
import tempfile

from platformdirs import user_cache_dir


@functools.cache
def own() -> str | None:
    """For verdicts and compiled kernels. None if nothing can be written."""
    usual = user_cache_dir("qarray", appauthor=False)
    return usual if writable(usual) else _stand_in("cache")


def pocl_default() -> str:
    """Where PoCL keeps its kernels if it is told nothing. It follows the XDG rule on macOS too."""
    if sys.platform == "win32":
        usual = os.path.join(os.environ.get("LOCALAPPDATA") or tempfile.gettempdir(), "pocl")
    else:
        usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pocl/kcache")
    return os.environ.get("POCL_CACHE_DIR") or usual


@functools.cache
def pocl() -> str | None:
    return pocl_default() if writable(pocl_default()) else _stand_in("pocl")


def writable(folder: str) -> bool:
    """Makes the folder if need be. Only writing tells of a full disk or a quota."""
    if folder.startswith("~"):  # there is no home
        return False
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"x")
    except OSError:
        return False
    return True


def _stand_in(name: str) -> str | None:
    """A temporary folder for a cache that cannot be written. Code is loaded from it, so it is this user's alone."""
    with contextlib.suppress(OSError):
        user = os.getuid() if hasattr(os, "getuid") else None
        folder = os.path.join(tempfile.gettempdir(), f"qarray-{user}-{name}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        status = os.lstat(folder)
        private = user is None or (status.st_uid == user and status.st_mode & 0o077 == 0)
        if stat.S_ISDIR(status.st_mode) and private and writable(folder):
            return folder
    return None
