"""Remembers on disk what the trial of the drivers found."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from . import installed

# Not every cure changes the fingerprint, so a fault is looked into again after this many seconds.
_FAULTS_LAST = 3600
_LONGEST_WAIT = 120


class Verdict(NamedTuple):
    devices: dict[str, str | None]  # the fault of each, by `label`
    hidden: dict[str, str]  # the fault of each driver that must not even be loaded
    lasting: bool = True

    def has_faults(self) -> bool:
        return bool(self.hidden) or any(self.devices.values())


def label(platform: str, version: str, name: str) -> str:
    return f"{name.strip()} ({platform.strip()} {version.strip()})"


def recall(fingerprint: str, find: Callable[[], Verdict | None], outdated: Verdict | None = None) -> Verdict | None:
    """The verdict on file, unless that is `outdated`. Otherwise one process finds it, and the others wait for it."""
    name = f"drivers-1-{fingerprint}.json"
    folder: str | None = installed.cache("qarray")
    if (verdict := _read(os.path.join(installed.cache("qarray"), name))) not in (None, outdated):
        return verdict
    if not installed.writable(installed.cache("qarray")):
        folder = installed.stand_in("drivers")
    if folder is None:
        return find()
    path = os.path.join(folder, name)
    with _turn(path + ".lock"):
        if (verdict := _read(path)) in (None, outdated) and (verdict := find()) is not None and verdict.lasting:
            _write(path, verdict)
    return verdict


def _read(path: str) -> Verdict | None:
    try:
        with open(path, encoding="utf-8") as file:
            stored = json.load(file)
        verdict = Verdict(dict(stored["devices"]), dict(stored["hidden"]))
        recent = abs(time.time() - os.path.getmtime(path)) < _FAULTS_LAST
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return verdict if recent or not verdict.has_faults() else None


def _write(path: str, verdict: Verdict) -> None:
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
        draft = os.path.join(folder, "draft")
        with open(draft, "w", encoding="utf-8") as file:
            json.dump({"devices": verdict.devices, "hidden": verdict.hidden}, file, indent=1)
        os.replace(draft, path)


@contextlib.contextmanager
def _turn(path: str) -> Iterator[None]:
    """Keeps many workers from all trying the drivers at once. It only saves work, so failing to lock is harmless."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            deadline = time.monotonic() + _LONGEST_WAIT
            with contextlib.suppress(OSError):
                file = stack.enter_context(open(path, "a"))
                while time.monotonic() < deadline:
                    try:
                        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which a forked child does not inherit
                        break
                    except (BlockingIOError, PermissionError):
                        time.sleep(0.02)
        yield
