"""Finds the OpenCL devices that can be trusted, and says why the others were passed over."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.backend import Device

if TYPE_CHECKING:  # these import much of the standard library, which `import qarray` should not wait for
    from .verdicts import Verdict


class Hardware(NamedTuple):
    device: Device
    handle: Any
    features: frozenset[str]


class Survey(NamedTuple):
    usable: tuple[Hardware, ...]  # GPUs first
    passed_over: tuple[str, ...]


_found: Survey | None = None
_surveying = threading.Lock()
_loaded = False


def survey(retry: bool = False) -> Survey:
    """Looks once per process. With `retry`, a fault remembered from another process is looked into again."""
    global _found
    if _found is None:
        with _surveying:
            _found = _found or _survey(retry)
    return _found


def has_surveyed() -> bool:
    """Whether this process has loaded the drivers, or begun to."""
    return _loaded


def _survey(retry: bool) -> Survey:
    from . import installed, verdicts

    usual = installed.pocl_cache()
    pocl_cache = usual if installed.writable(usual) else installed.stand_in("pocl")
    changes: dict[str, str | None] = {}
    if pocl_cache and (pocl_cache != usual or "HOME" not in os.environ):  # with no HOME, users would share one
        changes["POCL_CACHE_DIR"] = pocl_cache

    fresh = False

    def find() -> Verdict | None:
        from . import trial

        nonlocal fresh
        fresh = True
        assert extension is not None
        return trial.run(extension, pocl_cache, meanwhile=_pyopencl)

    # Oclgrind stands in for the loader, and would count the trial among the user's kernels.
    extension = None if "oclgrind" in os.environ.get("LD_PRELOAD", "") else installed.extension()
    fingerprint = f"{installed.fingerprint(extension)}{'' if pocl_cache else '-uncached'}" if extension else None
    verdict = verdicts.recall(fingerprint, find) if fingerprint else None
    if fingerprint and verdict and retry and verdict.has_faults() and not fresh:
        verdict = verdicts.recall(fingerprint, find, outdated=verdict)
    cl = _pyopencl()
    if isinstance(cl, Exception):
        return Survey((), (f"pyopencl cannot be imported ({cl})",))

    hidden = verdict.hidden if verdict else {}
    passed_over = [f"the driver {library} {fault}" for library, fault in hidden.items()]
    before = _threads()
    with contextlib.ExitStack() as stack:
        if hidden and extension:
            rest = [library for library in installed.libraries(extension) if library not in hidden]
            if not rest:
                return Survey((), tuple(passed_over))
            try:
                changes |= stack.enter_context(installed.only(rest))
            except OSError as error:
                return Survey((), (*passed_over, f"the other drivers cannot be loaded without it ({error})"))
        with installed.environment(changes):
            handles = _list(cl, passed_over)
    started = sorted(_threads() - before)

    labels = [verdicts.label(handle.platform.name, handle.driver_version, handle.name) for handle in handles]
    if fingerprint and verdict and not fresh and set(labels) - set(verdict.devices):  # new hardware or a new driver
        verdict = verdicts.recall(fingerprint, find, outdated=verdict)
    tried = verdict.devices if verdict else {}
    usable: list[Hardware] = []
    for label, handle in zip(labels, handles):
        reason = tried.get(label) or _objection(cl, handle)
        if label not in tried and _is_pocl(handle.platform) and installed.lacks_linker():
            reason = installed.NO_LINKER
        if reason:
            passed_over.append(f"{label} {reason}")
            continue
        kind = "cpu" if handle.type & cl.device_type.CPU else "gpu"
        rank = sum(found.device.kind == kind for found in usable)
        driver = f"{handle.platform.name} {handle.driver_version}"
        device = Device(f"{kind}:{rank}" if rank else kind, handle.name.strip(), driver)
        usable.append(Hardware(device, handle, _features(handle, kind, installed.cpu_info().get("flags", ""))))
    if all("pocl" in found.features for found in usable):
        _spread(started, sum(_is_pocl(handle.platform) for handle in handles))
    return Survey(tuple(sorted(usable, key=lambda found: found.device.kind != "gpu")), tuple(passed_over))


@functools.cache
def _pyopencl() -> Any:
    """The module, or why there is none. Importing it loads no driver."""
    from . import installed

    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        return error
    # Its own caches raise at the first kernel if they are unwritable or corrupt. It works as well without them.
    try:
        from platformdirs import user_cache_dir

        sound = all(installed.writable(user_cache_dir(name, name)) for name in ("pytools", "pyopencl"))
        if sound:
            importlib.import_module("pyopencl.invoker")
    except Exception:
        sound = False
    if not sound:
        cl._PYOPENCL_NO_CACHE = True
    return cl


def _list(cl: Any, passed_over: list[str]) -> list[Any]:
    """Loads the drivers into this process, and returns their devices."""
    global _loaded
    _loaded = True
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        passed_over.append(f"no {'other ' if passed_over else ''}OpenCL driver is installed ({error})")
        return []
    handles = []
    # The loader may list one driver twice.
    for driver in {(p.name, p.version): p for p in platforms}.values():
        try:
            listed = driver.get_devices()
        except cl.Error:
            listed = []
        if not listed:
            cure = "; its cache folder may be unwritable: set POCL_CACHE_DIR" if _is_pocl(driver) else ""
            passed_over.append(f"{driver.name} lists no device{cure}")
        handles += listed
    return handles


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
    if handle.single_fp_config & needed != needed and handle.platform.name != "Oclgrind":
        return "cannot divide float32 with correct rounding, so its codes would not be exact"
    return None


def _features(handle: Any, kind: str, cpu_flags: str) -> frozenset[str]:
    features = set()
    if handle.double_fp_config:
        features.add("float64")
    if kind == "cpu" and _is_pocl(handle.platform):
        flags = set(cpu_flags.split())  # PoCL names only a generic target
        features |= {"pocl"} | flags & {"avx2", "avx512_vnni"}
        if flags & {"avx_vnni", "avx512_vnni"}:
            features.add("vnni")
    if handle.platform.name == "Oclgrind":
        features.add("oclgrind")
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


def _after_fork() -> None:
    global _surveying
    _surveying = threading.Lock()  # its holder may have been another thread


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
