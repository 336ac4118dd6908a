"""The choices that `python -m qarray tune` has saved."""

from __future__ import annotations

import json
import os
from pathlib import Path

from .._ir.primitives import Device


def path() -> Path:
    from platformdirs import user_config_path

    return Path(os.environ.get("QARRAY_TUNING") or user_config_path("qarray") / "tuning.json")


def saved() -> dict[str, object]:
    """By device, then by class. Tuning changes only speed, so a file that cannot be read counts as none."""
    try:
        found = json.loads(path().read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def key_of(device: Device) -> str:
    return f"{device.name}, {device.driver}"


def tuned_for(device: Device) -> dict[str, object]:
    found = saved().get(key_of(device))
    return found if isinstance(found, dict) else {}
