"""xarray's `engine="qarray"`. Its own backends read the file, with nothing decoded."""

from __future__ import annotations

import os
from typing import Any

import xarray as xr
from xarray.backends.common import datatree_from_dict_with_io_cleanup

from .reading import decoded

_DECODERS = ("mask_and_scale", "decode_times", "decode_timedelta", "use_cftime", "concat_characters", "decode_coords")


class Backend(xr.backends.BackendEntrypoint):
    """`reader` names the engine that reads the file, if xarray's guess will not do. It gets any other keywords."""

    description = "Open netCDF and Zarr, keeping packed variables as QArrays"
    open_dataset_parameters = ("filename_or_obj", "drop_variables", *_DECODERS)
    supports_groups = True

    def open_dataset(self, filename_or_obj: Any, **options: Any) -> xr.Dataset:
        reading, decoding = _parted(filename_or_obj, **options)
        return decoded(xr.open_dataset(filename_or_obj, **reading), **decoding)

    def open_groups_as_dict(self, filename_or_obj: Any, **options: Any) -> dict[str, xr.Dataset]:
        reading, decoding = _parted(filename_or_obj, **options)
        return {path: decoded(raw, **decoding) for path, raw in xr.open_groups(filename_or_obj, **reading).items()}

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        return datatree_from_dict_with_io_cleanup(self.open_groups_as_dict(filename_or_obj, **options))


def _parted(source: Any, reader: str | None = None, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for reading, and those for decoding. xarray would know Zarr only by a suffix."""
    is_folder = isinstance(source, (str, os.PathLike)) and os.path.isdir(os.path.expanduser(source))
    engine = reader or ("zarr" if is_folder or type(source).__module__.startswith("zarr.") else None)
    decoding = {name: options.pop(name) for name in _DECODERS if name in options}
    return options | dict.fromkeys(_DECODERS, False) | {"engine": engine, "cache": False}, decoding
