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
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping

Changes = Mapping[str, str | None]  # to the environment; None unsets

NO_LINKER = "needs the linker `ld`, which is not on PATH: install binutils"

_STEERING = ("POCL_", "OCL_", "OPENCL_", "CUDA_", "GPU_", "ROCR_", "RUSTICL_", "LD_", "DYLD_", "LIBRARY_PATH")


def extension() -> str | None:
    """The file of pyopencl's compiled module, which is linked with the loader."""
    spec = importlib.util.find_spec("pyopencl")
    folders = (spec and spec.submodule_search_locations) or ()
    files = (os.path.join(folder, f"_cl{end}") for folder in folders for end in importlib.machinery.EXTENSION_SUFFIXES)
    return next((os.path.abspath(file) for file in files if os.path.isfile(file)), None)


def libraries(extension: str) -> list[str]:
    """The drivers that the loader will open, as its .icd files name them. Windows and macOS have no such files."""
    chosen = os.environ.get("OCL_ICD_VENDORS")
    vendors = os.environ.get("OPENCL_VENDOR_PATH")
    folders = [vendors] if vendors else ["/etc/OpenCL/vendors", os.path.join(sys.prefix, "etc/OpenCL/vendors")]
    found = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    if not chosen or os.path.isdir(chosen):
        folders = [*([chosen] if chosen else folders), os.path.join(os.path.dirname(extension), ".libs")]
        files = [file for folder in folders for file in sorted(glob.glob(os.path.join(glob.escape(folder), "*.icd")))]
    elif chosen.endswith(".icd"):
        files = [chosen, os.path.join(folders[0], chosen)]
    else:
        files, found = [], [*found, chosen]
    for file in files:
        with contextlib.suppress(OSError), open(file, "rb") as lines:
            found.append(os.fsdecode(lines.readline().strip()))
    return list(dict.fromkeys(filter(None, found)))


@contextlib.contextmanager
def only(libraries: list[str]) -> Iterator[Changes]:
    """The environment in which the loader opens just these drivers."""
    with tempfile.TemporaryDirectory(prefix="qarray-") as folder:
        for number, library in enumerate(libraries):
            with open(os.path.join(folder, f"{number}.icd"), "wb") as file:
                file.write(os.fsencode(library) + b"\n")
        # The loader in pyopencl's wheel also looks under PYOPENCL_HOME.
        yield {"OCL_ICD_VENDORS": folder + os.sep, "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": None}


def fingerprint(extension: str) -> str:
    """Changes with whatever is known to make or break a driver."""
    drivers = libraries(extension)
    searched = [os.path.join(os.path.dirname(extension), ".libs"), os.path.join(sys.prefix, "lib")]
    searched += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    # Installing any of the system's libraries rewrites ld.so.cache.
    files = [extension, "/etc/ld.so.cache", shutil.which("ld") or ""]
    files += [os.path.join(folder, driver) for driver in drivers for folder in searched]
    steering = sorted(item for item in os.environ.items() if item[0].startswith(_STEERING))
    cpu = [cpu_info().get(field) for field in ("model name", "model", "flags", "CPU part", "Features")]
    facts = (drivers, [_stamp(file) for file in files], steering, cpu, platform.machine(), platform.release())
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _stamp(file: str) -> tuple[str, int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return os.path.realpath(file), status.st_size, status.st_mtime_ns, status.st_mode


def cpu_info() -> dict[str, str]:
    """What Linux says of the first core."""
    fields = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            name, colon, value = line.partition(":")
            if not colon:
                break
            fields[name.strip()] = value.strip()
    return fields


def lacks_linker() -> bool:
    return sys.platform == "linux" and not shutil.which("ld")


def cache(name: str) -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), name)


def pocl_cache() -> str:
    return os.environ.get("POCL_CACHE_DIR") or cache("pocl/kcache")


def writable(folder: str) -> bool:
    """Makes the folder if need be. Only writing tells of a full disk or a quota."""
    if folder.startswith("~"):  # there is no home
        return False
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"x")
    except OSError:
        return False
    return True


def stand_in(name: str) -> str | None:
    """A temporary folder for a cache that cannot be written. Code is loaded from it, so it is this user's alone."""
    with contextlib.suppress(OSError):
        user = os.getuid() if hasattr(os, "getuid") else None
        folder = os.path.join(tempfile.gettempdir(), f"qarray-{user}-{name}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        status = os.lstat(folder)
        private = user is None or (status.st_uid == user and status.st_mode & 0o077 == 0)
        if stat.S_ISDIR(status.st_mode) and private and writable(folder):
            return folder
    return None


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
