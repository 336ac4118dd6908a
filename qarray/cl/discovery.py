"""Finds the OpenCL devices that can be trusted, and says why the others were passed over."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from .._ir.primitives import Device
from .drivers import cures
from .drivers.hardware import POCL, Hardware, claims, kind_of, label_of, objection

if TYPE_CHECKING:  # this imports much of the standard library, which `import qarray` should not wait for
    from .drivers.verdicts import Verdict

_CPU_DRIVERS = ("pocl", "intelocl")


class Survey(NamedTuple):
    usable: tuple[Hardware, ...]  # best first
    passed_over: tuple[str, ...]
    lost_gpus: tuple[str, ...] = ()  # those reasons that concern a GPU, or a driver that may have one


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
    from .drivers import folders, installed, trial, verdicts

    extension = installed.extension()
    drivers = installed.libraries(extension) if extension else []
    for folder in installed.dll_folders(drivers):
        os.add_dll_directory(folder)  # type: ignore[attr-defined]
    # Oclgrind stands in for the loader, and would count the trial among the user's kernels.
    fingerprint = None
    verdict: Verdict | None = None
    if extension and "oclgrind" not in os.environ.get("LD_PRELOAD", ""):
        fingerprint = f"{installed.fingerprint(extension)}{'' if folders.pocl() else '-uncached'}"
        find = functools.partial(trial.load, extension, meanwhile=_pyopencl)
        verdict = verdicts.recall(fingerprint, find, lambda old: retry and old.has_faults())
    cl = _pyopencl()
    if isinstance(cl, Exception):
        return Survey((), (f"pyopencl cannot be imported ({cl})",))

    hidden = verdict.hidden if verdict else {}
    reasons = {library: f"the driver {library} {fault}" for library, fault in hidden.items()}
    passed_over = list(reasons.values())
    lost_gpus = [reason for library, reason in reasons.items() if not any(name in library for name in _CPU_DRIVERS)]
    trial.loaded = [library for library in drivers if library not in hidden]
    if hidden and not trial.loaded:
        return Survey((), tuple(passed_over))
    before = _threads()
    try:
        handles = _load(cl, extension, trial.loaded, passed_over)
    except OSError as error:
        return Survey((), (*passed_over, f"the drivers cannot be loaded ({error})"))
    started = sorted(_threads() - before)

    usable = []
    for handle, found in zip(handles, _judged(cl, handles, verdict and fingerprint, retry)):
        if isinstance(found, str):
            passed_over.append(f"{label_of(handle)} {found}")
            lost_gpus += passed_over[-1:] if kind_of(cl, handle) == "gpu" else []
        else:
            usable.append(found)
    if all(handle.platform.name == POCL for handle in handles):
        _spread(started, len(handles))
    return Survey(_ranked(usable), tuple(passed_over), tuple(lost_gpus))


def _judged(cl: Any, handles: list[Any], fingerprint: str | None, retry: bool) -> list[Hardware | str]:
    """Each device with the features that it has earned, or why it is passed over. The trials run side by side."""
    from .drivers import background, bundled, conformance, host, installed, trust
    from .gemm.family import dense

    def checks(features: frozenset[str]) -> list[conformance.Check]:
        return conformance.core(features, dense(features))

    def judge(handle: Any) -> Hardware | str:
        if reason := objection(cl, handle):
            return reason
        device = Device(kind_of(cl, handle), handle.name.strip(), f"{handle.platform.name} {handle.driver_version}")
        hardware = Hardware(device, handle, claims(cl, handle), (), fingerprint)
        if bundled.retarget(
            handle.int_ptr, handle.driver_version, target := bundled.target_for(host.instruction_sets())
        ):
            hardware = hardware._replace(target=target)
        if fingerprint is not None:
            return trust.earned(hardware, checks, retry)
        if handle.platform.name == POCL and installed.lacks_linker():
            return cures.NO_LINKER
        return hardware._replace(features=hardware.features - {"own_header", "direct"})

    return [task.result() for task in [background.Task(functools.partial(judge, handle)) for handle in handles]]


def _ranked(usable: list[Hardware]) -> tuple[Hardware, ...]:
    """GPUs first, then by the best product that each has. The first of a kind has the kind as its name."""
    from .gemm.family import GEMM, dense

    def rank(found: Hardware) -> tuple[bool, int]:
        return found.device.kind != "gpu", GEMM.variants.index(dense(found.features)[0])

    named: list[Hardware] = []
    for found in sorted(usable, key=rank):
        device = found.device
        number = sum(other.device.kind == device.kind for other in named)
        named.append(
            found._replace(device=Device(f"{device}:{number}", device.name, device.driver)) if number else found
        )
    return tuple(named)


@functools.cache
def _pyopencl() -> Any:
    """The module, or why there is none. Importing it loads no driver."""
    from .drivers import folders

    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        return error
    # Its own caches raise at the first kernel if they are unwritable or corrupt. It works as well without them.
    try:
        from platformdirs import user_cache_dir

        sound = all(folders.writable(user_cache_dir(name, name)) for name in ("pytools", "pyopencl"))
        if sound:
            importlib.import_module("pyopencl.invoker")
    except Exception:
        sound = False
    if not sound:
        cl._PYOPENCL_NO_CACHE = True
    return cl


def _load(cl: Any, extension: str | None, drivers: list[str], passed_over: list[str]) -> list[Any]:
    """Loads the drivers into this process, and returns their devices."""
    from .drivers import installed

    steering: Any = installed.only(drivers, extension) if extension else contextlib.nullcontext({})
    is_steered = bool(os.environ.get("OCL_ICD_VENDORS"))
    with steering as more, installed.environment({**installed.pocl_settings(), **more}):
        return _list(cl, passed_over, is_steered)


def _list(cl: Any, passed_over: list[str], is_steered: bool) -> list[Any]:
    global _loaded
    _loaded = True
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        where = " where OCL_ICD_VENDORS points" if is_steered else ""
        passed_over.append(f"no {'other ' if passed_over else ''}OpenCL driver is installed{where} ({error})")
        return []
    handles = []
    # The loader may list one driver twice.
    for driver in {(p.name, p.version): p for p in platforms}.values():
        try:
            listed = driver.get_devices()
        except cl.Error:
            listed = []
        if not listed:
            cure = "; its cache folder may be unwritable: set POCL_CACHE_DIR" if driver.name == POCL else ""
            passed_over.append(f"{driver.name} lists no device{cure}")
        handles += listed
    return handles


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


def _after_fork() -> None:
    global _surveying
    _surveying = threading.Lock()  # its holder may have been another thread


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
