"""What can be learnt about the OpenCL drivers without loading one, and the environment that steers them."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import importlib.machinery
import importlib.util
import os
import platform
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping

from . import folders, host, threads

Changes = Mapping[str, str | None]  # to the environment; None unsets

_STEERING = ("POCL_", "OCL_", "OPENCL_", "CL_", "CUDA_", "GPU_", "ROCR_", "RUSTICL_", "LD_", "DYLD_", "LIBRARY_PATH")
_HOMEBREW = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
_SYSTEM_VENDORS = "/etc/OpenCL/vendors"


def extension() -> str | None:
    """The file of pyopencl's compiled module, which is linked with the loader."""
    spec = importlib.util.find_spec("pyopencl")
    folders = (spec and spec.submodule_search_locations) or ()
    files = (os.path.join(folder, f"_cl{end}") for folder in folders for end in importlib.machinery.EXTENSION_SUFFIXES)
    return next((os.path.abspath(file) for file in files if os.path.isfile(file)), None)


def libraries(extension: str) -> list[str]:
    """The drivers to load. The registry on Windows, and Apple's framework, may add their own."""
    found: dict[str, str] = {}
    for library in (*_in_prefixes(), *_known_to_loader(extension)):
        # Two builds of PoCL with one soname bind to each other's device modules, and corrupt the heap.
        name = os.path.basename(library)
        found.setdefault("libpocl" if name.startswith(("libpocl.so", "libpocl.2")) else name, library)
    return list(found.values())


def _known_to_loader(extension: str) -> list[str]:
    chosen, vendors = os.environ.get("OCL_ICD_VENDORS"), os.environ.get("OPENCL_VENDOR_PATH") or _SYSTEM_VENDORS
    found = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    if not chosen or os.path.isdir(chosen):
        found += [*_listed_in(chosen or vendors), *_listed_in(os.path.join(os.path.dirname(extension), ".libs"))]
    elif chosen.endswith(".icd"):
        found += [_named_by(chosen), _named_by(os.path.join(vendors, chosen))]
    else:
        found.append(chosen)
    return list(filter(None, found))


def _in_prefixes() -> Iterator[str]:
    """The drivers that pip, conda and Homebrew install, of which the loader in pyopencl's wheel knows nothing.

    A user who has told the loader where to look gets only what is there.
    """
    if os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH"):
        return
    named = map(os.environ.get, ("CONDA_PREFIX", "HOMEBREW_PREFIX"))
    for prefix in filter(None, dict.fromkeys([sys.prefix, *named, sys.base_prefix, site.USER_BASE, *_HOMEBREW])):
        # Intel's .icd file holds a placeholder for the prefix, which pip does not fill in.
        for library in _listed_in(os.path.join(prefix, "etc/OpenCL/vendors")):
            places = (library, os.path.join(prefix, "lib", os.path.basename(library)))
            yield from [place for place in places if os.path.isabs(place) and os.path.isfile(place)][:1]
        if os.path.isfile(library := os.path.join(prefix, "Library", "bin", "intelocl64.dll")):
            yield library


def _listed_in(folder: str) -> list[str]:
    return [_named_by(file) for file in sorted(glob.glob(os.path.join(glob.escape(folder), "*.icd")))]


def _named_by(file: str) -> str:
    with contextlib.suppress(OSError), open(file, "rb") as lines:
        return os.fsdecode(lines.readline().removeprefix(b"\xef\xbb\xbf").strip())
    return ""


def dll_folders(libraries: list[str]) -> list[str]:
    """Windows does not look beside a driver for the libraries that it needs, nor for the loader that came with it."""
    return [os.path.dirname(library) for library in libraries if library.endswith(".dll") and os.path.isabs(library)]


@contextlib.contextmanager
def only(libraries: list[str], extension: str) -> Iterator[Changes]:
    """The environment in which the loader opens just these drivers."""
    home = os.path.dirname(extension)
    if sys.platform == "win32":
        path = os.pathsep.join([*dll_folders(libraries), os.environ.get("PATH", "")])
        yield {"OCL_ICD_FILENAMES": os.pathsep.join(libraries) or None, "PATH": path}
    elif set(libraries) == set(_known_to_loader(extension)):
        yield {"PYOPENCL_HOME": home}  # where the loader in pyopencl's wheel finds the wheel's PoCL
    else:
        with tempfile.TemporaryDirectory(prefix="qarray-") as folder:
            for number, library in enumerate(libraries):
                with open(os.path.join(folder, f"{number:03}.icd"), "wb") as file:
                    file.write(os.fsencode(library) + b"\n")
            yield {"OCL_ICD_VENDORS": folder + os.sep, "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": None}


def pocl_settings() -> dict[str, str | None]:
    """The environment in which PoCL starts. It leaves alone what the user has set."""
    # With its JIT, PoCL writes no shared libraries, which are what `runtime/team.py` calls.
    settings: dict[str, str | None] = {} if "POCL_CPU_JIT" in os.environ else {"POCL_CPU_JIT": "0"}
    if not os.environ.keys() & {"POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"}:
        settings["POCL_MAX_PTHREAD_COUNT"] = str(threads.allowed())
    if cache := folders.pocl():
        settings["POCL_CACHE_DIR"] = cache
    return settings


def fingerprint(extension: str) -> str:
    """Changes with whatever is known to make or break a driver."""
    drivers = libraries(extension)
    searched = [os.path.join(os.path.dirname(extension), ".libs"), os.path.join(sys.prefix, "lib")]
    searched += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    # Installing any of the system's libraries rewrites ld.so.cache.
    files = [extension, "/etc/ld.so.cache", shutil.which("ld") or ""]
    files += [os.path.join(folder, driver) for driver in drivers for folder in searched]
    steering = sorted(item for item in os.environ.items() if item[0].startswith(_STEERING))
    cpu = [host.cpu_info().get(field) for field in ("model name", "cpu family", "model", "flags", "CPU part")]
    machine = (cpu, sorted(host.instructions()), platform.machine(), platform.release())
    return digest(drivers, [_stamp(file) for file in files], steering, machine)


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _stamp(file: str) -> tuple[str, int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return os.path.realpath(file), status.st_size, status.st_mtime_ns, status.st_mode


def lacks_linker() -> bool:
    return sys.platform == "linux" and not shutil.which("ld")


@contextlib.contextmanager
def environment(changes: Changes) -> Iterator[None]:
    """The loader and the drivers read their settings once, so the user's can be put back."""
    before = {name: os.environ.get(name) for name in changes}
    try:
        _update(changes)
        yield
    finally:
        _update(before)


def _update(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
