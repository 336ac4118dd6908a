"""The sizes that kernels work in on each kind of device, as data."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """The outputs of one work-group of a product, the work-items in it, and the stages of its pipeline."""

    rows: int
    columns: int
    group: int
    lanes: int
    stages: int = 0


NO_TILE = Tile(0, 0, 0, 0)  # for a kernel that has no choice of them


def even(extent: int, most: int, step: int) -> int:
    """The size, a multiple of `step`, of the fewest even pieces of about `most`."""
    return -(-extent // (-(-extent // most) * step)) * step


class Tuning(NamedTuple):
    group: int  # work-items in a group of map and reduce
    vector_bytes: int  # of the widest operand, per load
    aligns: bool  # whether aligned vectors are worth programs of their own
    span: int  # most elements for one work-item of map
    ahead: int  # elements that map fetches ahead
    fold_span: int  # fewest elements worth a work-item of reduce
    fold_alone: int  # most elements for each work-item of one group, if that saves a second launch
    fold_whole: int  # most elements for one task that goes over them several times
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
    fold_alone=1 << 17,
    fold_whole=1 << 16,
    fold_items=1 << 12,
    fold_vectors=128,
    pack_span=1 << 10,
    packed_bytes=1 << 23,
    portable=Tile(48, 128, 1, 16),
    floating=Tile(6, 256, 1, 16),
    slice_work=1 << 31,
)
GPU = Tuning(
    group=256,
    vector_bytes=16,
    aligns=True,
    span=0,
    ahead=1 << 21,
    fold_span=64,
    fold_alone=256,
    fold_whole=1 << 18,
    fold_items=1 << 19,
    fold_vectors=1,
    pack_span=16,
    packed_bytes=1 << 29,
    portable=Tile(6, 256, 64, 4),
    floating=Tile(6, 256, 64, 4),
    slice_work=1 << 33,
)
