"""Finds the OpenCL devices that can be trusted, and says why the others were passed over."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shutil
from typing import Any, NamedTuple

from .._base.backend import Device


class Hardware(NamedTuple):
    device: Device
    handle: Any
    features: frozenset[str]


class Survey(NamedTuple):
    usable: tuple[Hardware, ...]  # GPUs first
    passed_over: tuple[str, ...]


@functools.cache
def survey() -> Survey:
    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        return Survey((), (f"pyopencl cannot be imported ({error})",))
    before = _threads()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        return Survey((), (f"no OpenCL driver is installed ({error})",))

    usable: list[Hardware] = []
    passed_over: list[str] = []
    # The loader may list one driver twice.
    for driver in {(p.name, p.version): p for p in platforms}.values():
        try:
            handles = driver.get_devices()
        except cl.Error:
            handles = []
        if not handles:
            cure = "; its cache folder may be unwritable: set POCL_CACHE_DIR" if _is_pocl(driver) else ""
            passed_over.append(f"{driver.name} lists no device{cure}")
        for handle in handles:
            name, version = handle.name.strip(), f"{driver.name} {handle.driver_version}"
            if reason := _objection(cl, handle):
                passed_over.append(f"{name} ({version}) {reason}")
                continue
            kind = "cpu" if handle.type & cl.device_type.CPU else "gpu"
            rank = sum(found.device.kind == kind for found in usable)
            device = Device(f"{kind}:{rank}" if rank else kind, name, version)
            usable.append(Hardware(device, handle, _features(handle, kind)))
    if all("pocl" in found.features for found in usable):
        _spread(sorted(_threads() - before), len(usable))
    return Survey(tuple(sorted(usable, key=lambda found: found.device.kind != "gpu")), tuple(passed_over))


def has_surveyed() -> bool:
    return survey.cache_info().currsize > 0


def _is_pocl(driver: Any) -> bool:
    return driver.name == "Portable Computing Language"


def _threads() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


def _spread(workers: list[int], drivers: int) -> None:
    """Gives each of PoCL's workers a core of its own, if it started one per core and the user has not decided.

    Linux otherwise often wakes them all on one core, and a kernel of a few milliseconds runs on that alone.
    """
    if workers and "POCL_AFFINITY" not in os.environ:
        cores = sorted(os.sched_getaffinity(0)) * drivers
        for worker, core in zip(workers, cores) if len(workers) == len(cores) else ():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(worker, {core})


def _objection(cl: Any, handle: Any) -> str | None:
    needed = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT | cl.device_fp_config.INF_NAN
    if not (handle.available and handle.compiler_available):
        return "is not available or has no compiler"
    if not handle.endian_little:
        return "is big-endian"
    if handle.single_fp_config & needed != needed:
        return "cannot divide float32 with correct rounding, so its codes would not be exact"
    if _is_pocl(handle.platform) and platform.system() == "Linux" and not shutil.which("ld"):
        return "needs the linker `ld`, which is not on PATH: install binutils"
    return None


def _features(handle: Any, kind: str) -> frozenset[str]:
    features = set()
    if handle.double_fp_config:
        features.add("float64")
    if kind == "cpu" and _is_pocl(handle.platform):
        flags = _cpu_flags()
        features |= {"pocl"} | flags & {"avx2", "avx512_vnni"}
        if flags & {"avx_vnni", "avx512_vnni"}:
            features.add("vnni")
    if "cl_khr_integer_dot_product" in handle.extensions.split():
        features.add("dot")
    if handle.platform.name == "NVIDIA CUDA":
        capability = (handle.compute_capability_major_nv, handle.compute_capability_minor_nv)
        features.add("nvidia")
        if capability >= (8, 0):
            features.add("mma")
        if capability == (9, 0):
            features.add("wgmma")
    return frozenset(features)


def _cpu_flags() -> set[str]:
    """PoCL names only a generic target, so ask the system."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    except OSError:
        return set()
