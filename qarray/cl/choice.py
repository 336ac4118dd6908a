"""Which variant and tile each class of product gets on a device: the user's own tuning, or else the table's."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .._ir.primitives import Device
from .gemm.variants import Variant
from .tuning import TILES, Tile, Tuning


class Choice(NamedTuple):
    variant: Variant
    tile: Tile


def tiles_of(variant: Variant, tuning: Tuning) -> dict[Tile, str]:
    return TILES.get(variant.name) or {tuning.portable: "*"}


def ranked(variants: list[Variant], tuning: Tuning, tuned: Mapping[str, object], shape_class: str) -> Iterator[Choice]:
    """Best first."""
    every = [Choice(variant, tile) for variant in variants for tile in tiles_of(variant, tuning)]
    yield from (choice for choice in every if tuned.get(shape_class) == as_json(choice))
    for variant in variants:
        tiles = tiles_of(variant, tuning)
        named = (tile for word in (shape_class, "*") for tile, classes in tiles.items() if word in classes.split())
        yield Choice(variant, next(named))


def as_json(choice: Choice) -> list[object]:
    return [choice.variant.name, *choice.tile]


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
