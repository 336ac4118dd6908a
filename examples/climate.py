"""Finds the mean and spread over time of a packed data set that is larger than a Dask cluster's memory.

Without a file it makes up daily temperatures, packed in int16 with a gap, and writes them to a temporary Zarr store.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from dask.diagnostics import ProgressBar
from dask.distributed import Client, LocalCluster, progress

import qarray as qa

SHAPE, CHUNK_DAYS = (360, 720), 30
PACKING = {"scale_factor": 100 / 65532, "add_offset": 270.0, "_FillValue": np.int16(-32767), "units": "K"}


def made_up(days: np.ndarray) -> np.ndarray:
    latitude = np.linspace(-1, 1, SHAPE[0])[:, None]
    climate = 20_000 - 35_000 * latitude**2 + 8_000 * latitude * np.sin(days / 58)[:, None, None]
    rng = np.random.default_rng(days[0])
    codes = climate.astype(np.int16) + rng.integers(-3000, 3000, (len(days), *SHAPE), np.int16)
    codes[::3, 100:140, 200:300] = PACKING["_FillValue"]
    return codes


def write(path: Path, days: int) -> None:
    chunks = da.arange(days, chunks=CHUNK_DAYS)
    codes = chunks.map_blocks(made_up, new_axis=(1, 2), chunks=(*chunks.chunks, *SHAPE), meta=np.empty((0, 0, 0), "i2"))
    with ProgressBar(minimum=2):
        xr.Dataset({"t2m": (("time", "lat", "lon"), codes, PACKING)}).to_zarr(
            path, consolidated=False, encoding={"t2m": {"compressors": None}}
        )


def opened(path: Path, name: str, engine: str | None) -> xr.DataArray:
    options = {"engine": engine or "zarr", "consolidated": False} if path.is_dir() else {"engine": engine}
    dataset = xr.open_dataset(path, chunks={"time": CHUNK_DAYS}, **options)
    if name not in dataset or "time" not in dataset[name].dims:
        raise SystemExit(f"{path} has no variable {name!r} along time; it has {', '.join(map(str, dataset))}")
    return dataset[name]


def moments(chunk: qa.QArray) -> np.ndarray:
    """The count, mean and variance over the first axis, from the codes. Its floats are never in memory."""
    count = len(chunk) - np.isnan(chunk).sum(0)
    return np.stack([count, np.nanmean(chunk, 0), np.nanvar(chunk, 0)])[None]


def mean_and_spread(field: xr.DataArray) -> da.Array:
    data = field.transpose("time", ...).data
    each = data.map_blocks(moments, new_axis=1, chunks=(1, 3, *data.chunks[1:]), meta=np.empty((0,) * (data.ndim + 1)))
    count, mean, variance = each[:, 0], da.nan_to_num(each[:, 1]), da.nan_to_num(each[:, 2])
    # Sums of squares in float64 keep enough digits, and need only one pass over the chunks.
    total = count.sum(0)
    whole = (count * mean).sum(0) / total
    return da.stack([whole, da.sqrt((count * (variance + mean**2)).sum(0) / total - whole**2)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path, help="a netCDF file or a Zarr store")
    parser.add_argument("--variable", default="t2m")
    parser.add_argument("--days", type=int, default=3650, help="of made-up data")
    parser.add_argument("--address", help="of a running scheduler, whose workers have qarray installed")
    parser.add_argument("--memory", default="800MB", help="the limit of each local worker")
    args = parser.parse_args()
    if args.days < 3 or (args.path and not args.path.exists()):
        parser.error(f"there is no {args.path}" if args.path else "--days must be 3 or more")

    with contextlib.ExitStack() as stack:
        if args.path is None:
            args.path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "t2m.zarr")
            write(args.path, args.days)
        packed, decoded = (opened(args.path, args.variable, engine) for engine in ("qarray", None))
        local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        cluster = args.address or stack.enter_context(LocalCluster(memory_limit=args.memory, **local))
        client = stack.enter_context(Client(cluster))
        limits = sum(client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit or 0).values())
        stored = packed.size * packed.encoding["dtype"].itemsize
        print(f"{stored / 1e6:,.0f} MB packed, and {decoded.nbytes / 1e6:,.0f} MB decoded")
        print(f"the workers may use {limits / 1e6:,.0f} MB")
        began = time.perf_counter()
        progress(found := mean_and_spread(packed).persist())
        mean, spread = found.compute()
        print(f"\nmeans from {np.nanmin(mean):.2f} to {np.nanmax(mean):.2f}, in {time.perf_counter() - began:.1f} s")

        few = decoded.transpose("time", ...)[..., ::50].astype(float)
        for ours, theirs in ((mean, few.mean("time")), (spread, few.std("time"))):
            np.testing.assert_allclose(ours[..., ::50], theirs, rtol=1e-4)
        print("a sample agrees with xarray's decoded values")


if __name__ == "__main__":
    main()
