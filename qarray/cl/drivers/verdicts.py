"""Remembers on disk what the trials of the drivers found."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import NamedTuple

from . import folders, records

# Not every cure changes the fingerprint, so a fault is looked into again after this many seconds.
_FAULTS_LAST = 3600


class Verdict(NamedTuple):
    devices: dict[str, str | None]  # the fault of each, by its label
    hidden: dict[str, str]  # the fault of each driver that must not even be loaded
    narrowed: dict[str, str]  # in the trial of one device, why each feature is withheld
    lasting: bool = True

    def has_faults(self) -> bool:
        return bool(self.hidden) or any(self.devices.values())


def recall(
    key: str, find: Callable[[], Verdict | None], is_outdated: Callable[[Verdict], bool] = lambda _: False
) -> Verdict | None:
    """The verdict on file, unless that is outdated. Otherwise one process finds it, and the others wait for it."""
    name = f"verdict-{key}"
    first = _read(name)
    if first is not None and not is_outdated(first):
        return first
    with records.turn(folders.own(), name):
        if (verdict := _read(name)) in (None, first) and (verdict := find()) is not None and verdict.lasting:
            records.write(folders.own(), name, json.dumps(verdict).encode())
    return verdict


def _read(name: str) -> Verdict | None:
    content = records.read(folders.own(), name)
    if content is None:
        return None
    verdict = Verdict(*json.loads(content))
    return (
        None if verdict.has_faults() and not records.read(folders.own(), name, time.time() - _FAULTS_LAST) else verdict
    )
