"""The sizes that kernels work in, and the kernel for each class of product, as data."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """The outputs of one work-group of a product, the work-items in it, and the stages of its pipeline."""

    rows: int
    columns: int
    group: int
    lanes: int
    stages: int = 0


class Tuning(NamedTuple):
    group: int  # work-items in a group of map and reduce
    vector_bytes: int  # of the widest operand, per load
    aligns: bool  # whether aligned vectors are worth programs of their own
    span: int  # most elements for one work-item of map
    ahead: int  # elements that map fetches ahead
    fold_span: int  # fewest elements worth a work-item of reduce
    fold_items: int  # work-items that fill the device
    fold_vectors: int  # that one work-item of reduce folds side by side
    pack_span: int  # most codes of one column for one work-item of the packing kernel
    packed_bytes: int  # most memory for the packed left factor at a time
    portable: Tile
    floating: Tile
    slice_work: int  # most work queued for each unit: a few hundredths of a second, as a rule
    units: int = 1  # the device's cores or multiprocessors

    def within(self, limit: int) -> Tuning:
        """With no more work-items in a group than that."""
        most = 1 << limit.bit_length() - 1
        portable, floating = (tile._replace(group=min(tile.group, most)) for tile in (self.portable, self.floating))
        return self._replace(group=min(self.group, most), portable=portable, floating=floating)


# A CPU driver runs work-groups as tasks, so each is one work-item with plenty to do.
CPU = Tuning(
    group=1,
    vector_bytes=128,
    aligns=False,
    span=1 << 15,
    ahead=512,
    fold_span=1 << 14,
    fold_items=1 << 12,
    fold_vectors=128,
    pack_span=1 << 10,
    packed_bytes=1 << 23,
    portable=Tile(48, 128, 1, 16),
    floating=Tile(192, 256, 1, 16),
    slice_work=1 << 31,
)
GPU = Tuning(
    group=256,
    vector_bytes=16,
    aligns=True,
    span=0,
    ahead=1 << 21,
    fold_span=64,
    fold_items=1 << 19,
    fold_vectors=1,
    pack_span=16,
    packed_bytes=1 << 29,
    portable=Tile(6, 256, 64, 4),
    floating=Tile(6, 256, 64, 4),
    slice_work=1 << 33,
)


class ShapeClass(NamedTuple):
    """The products within these limits that no earlier class has. `tune` times the `samples`, each M x K x N."""

    samples: tuple[tuple[int, int, int], ...]
    rows: float = float("inf")
    columns: float = float("inf")
    outputs: float = float("inf")


CLASSES = {
    "thin": ShapeClass(((1, 3072, 3072), (12, 2048, 6144)), rows=32),
    "narrow": ShapeClass(((20000, 320, 48), (6000, 1280, 64)), columns=64),
    "medium": ShapeClass(((10000, 640, 96), (3000, 1280, 128)), columns=128),
    "small": ShapeClass(((96, 1280, 1280), (640, 640, 640)), outputs=1 << 21),
    "large": ShapeClass(((1536, 1536, 1536), (3072, 640, 1280))),
}


def class_of(rows: int, columns: int) -> str:
    return next(
        name
        for name, limit in CLASSES.items()
        if rows <= limit.rows and columns <= limit.columns and rows * columns <= limit.outputs
    )


# Each variant's tiles: the classes that a tile takes by default, if any, and "*" for the rest.
# `tune` tries every tile for every class.
TILES: dict[str, dict[Tile, str]] = {
    "wgmma": {
        Tile(128, 256, 256, 8, 4): "large",
        Tile(128, 128, 256, 8, 3): "*",
        Tile(128, 64, 256, 8, 4): "narrow small",
        Tile(64, 64, 128, 8, 6): "thin",
        Tile(64, 64, 128, 8, 4): "",
    },
    "mma": {Tile(128, 128, 256, 8, 2): "*"},
    "vnni": {Tile(48, 256, 1, 16): "*", Tile(24, 512, 1, 16): "narrow"},
    "neon": {Tile(48, 256, 1, 16): "*", Tile(24, 512, 1, 16): "narrow"},
    "avx2": {Tile(48, 256, 1, 16): "*", Tile(24, 512, 1, 16): "narrow"},
}
