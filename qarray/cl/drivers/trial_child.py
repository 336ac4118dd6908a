"""The program that tries one OpenCL device, in a process that may die of it.

It reads pyopencl's extension module, the device's label, its job from `conformance`, the seconds it may live, and the
source of `bundled`. It reaches the drivers through the loader that pyopencl is linked with, so it imports no package.
Every step is announced first, so that the last report says where a driver crashed or hung.
"""

import ast
import ctypes
import glob
import mmap
import os
import sys
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

MARK = "qarray-trial "  # drivers print too
_ALL_DEVICES, _COPY_HOST_PTR = c_uint64(0xFFFFFFFF), c_uint64(32)
_PLATFORM_NAME, _DEVICE_NAME, _DRIVER_VERSION, _BUILD_LOG = 0x902, 0x102B, 0x102D, 0x1183
_USUAL_START = 0.04  # seconds of a core, for an interpreter to get as far as `main`
_MOST = 256
CALLING = "calling a kernel directly"
# The folder in which PoCL keeps a kernel that is compiled for groups of one work-item.
ONE_ITEM = "1-1-1-goffs0*"


def report(what: str, value: object) -> None:
    print(f"\n{MARK}{(what, value)!a}", flush=True)


def may_use_tiles() -> bool:
    """Linux grants AMX's registers to a process that asks: `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0)


class Loader:
    def __init__(self, extension: str) -> None:
        if sys.platform == "win32":
            self._libraries = [ctypes.CDLL("OpenCL.dll", winmode=0)]
        else:
            self._libraries = [ctypes.CDLL(None), ctypes.CDLL(extension, os.RTLD_LAZY)]  # preloaded symbols win
        self._find("clGetPlatformIDs")

    def _find(self, name: str) -> "ctypes._NamedFuncPointer":
        return next(getattr(library, name) for library in self._libraries if hasattr(library, name))

    def call(self, name: str, *args: object) -> None:
        if code := self._find(name)(*args):
            raise RuntimeError(f"{name} gave error {code}")

    def create(self, name: str, *args: object) -> c_void_p:
        function, code = self._find(name), c_int()
        function.restype = c_void_p
        made = function(*args, byref(code))
        if not made:
            raise RuntimeError(f"{name} gave error {code.value}")
        return c_void_p(made)

    def handles(self, name: str, *args: object) -> list[c_void_p]:
        found, count = (c_void_p * _MOST)(), c_uint()
        failed = self._find(name)(*args, _MOST, found, byref(count))
        return [] if failed else [c_void_p(handle) for handle in found[: count.value]]

    def text(self, name: str, *args: object) -> str:
        text = ctypes.create_string_buffer(1 << 16)
        self._find(name)(*args, c_size_t(len(text) - 1), text, None)
        return text.value.decode(errors="replace").strip()


def list_devices(cl: Loader) -> dict[tuple[str, str, str], c_void_p]:
    """One of each model, by its platform's name, its driver's version and its own name."""
    devices: dict[tuple[str, str, str], c_void_p] = {}
    for platform in cl.handles("clGetPlatformIDs"):
        for device in cl.handles("clGetDeviceIDs", platform, _ALL_DEVICES):
            version, name = (cl.text("clGetDeviceInfo", device, field) for field in (_DRIVER_VERSION, _DEVICE_NAME))
            devices.setdefault((cl.text("clGetPlatformInfo", platform, _PLATFORM_NAME), version, name), device)
    return dict(sorted(devices.items()))


def run(cl: Loader, device: c_void_p, job: dict[str, Any]) -> bytes:
    report("step", "opening the device")
    context = cl.create("clCreateContext", None, 1, byref(device), None, None)
    queue = cl.create("clCreateCommandQueue", context, device, c_uint64(0))
    results = ctypes.create_string_buffer(b"\xa5" * job["result_bytes"], job["result_bytes"])
    buffers = [
        cl.create("clCreateBuffer", context, _COPY_HOST_PTR, c_size_t(len(content)), content)
        for content in (job["inputs"], results)
    ]

    report("step", "building a kernel")
    program = cl.create("clCreateProgramWithSource", context, 1, byref(c_char_p(job["source"])), None)
    try:
        cl.call("clBuildProgram", program, 1, byref(device), job["options"], None, None)
    except RuntimeError as error:
        raise RuntimeError(f"{error} {cl.text('clGetProgramBuildInfo', program, device, _BUILD_LOG)}") from None
    kernel = cl.create("clCreateKernel", program, b"trial")

    report("step", "running a kernel")
    if job["tiles"]:
        may_use_tiles()
    for position, buffer in enumerate(buffers):
        cl.call("clSetKernelArg", kernel, position, c_size_t(ctypes.sizeof(buffer)), byref(buffer))
    items, group = c_size_t(job["items"]), c_size_t(job["group"])
    cl.call("clEnqueueNDRangeKernel", queue, kernel, 1, None, byref(items), byref(group), 0, None, None)
    cl.call("clEnqueueReadBuffer", queue, buffers[1], 1, c_size_t(0), c_size_t(len(results)), results, 0, None, None)
    if job["direct"] is not None:
        report("step", CALLING)
        row = slice(*job["direct"])
        results[row] = called_directly(job)[row]  # type: ignore[call-overload]
    return results.raw


def called_directly(job: dict[str, Any]) -> bytes:
    """As `runtime/team.py` does it."""
    inputs, results = mmap.mmap(-1, len(job["inputs"])), mmap.mmap(-1, job["result_bytes"])  # they must be aligned
    inputs.write(job["inputs"])
    values = [c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory))) for memory in (inputs, results)]
    table = (c_void_p * 8)(*map(ctypes.addressof, values))
    for file in glob.glob(f"{glob.escape(os.environ.get('POCL_CACHE_DIR', ''))}/*/*/trial/{ONE_ITEM}/*.so"):
        for group in range(job["items"]):
            ctypes.CDLL(file)._pocl_kernel_trial_workgroup(table, bytes(256), c_size_t(group), None, None)
    return results[:]


def main() -> None:
    slowness = time.process_time() / _USUAL_START
    extension, wanted, job, seconds, bundled = ast.literal_eval(sys.stdin.read())
    if sys.platform != "win32":
        import resource
        import signal

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(seconds)  # in case the parent is killed while a driver hangs
    cl = Loader(extension)
    report("step", "starting")
    report("slowness", slowness)
    devices = list_devices(cl)
    report("devices", list(devices))
    if job is not None:
        labels = {f"{name} ({platform} {version})": device for (platform, version, name), device in devices.items()}
        try:
            if wanted not in labels:
                report("missing", True)
            else:
                if job["target"] is not None:
                    module: dict[str, Any] = {}
                    exec(bundled, module)
                    version = cl.text("clGetDeviceInfo", labels[wanted], _DRIVER_VERSION)
                    module["retarget"](labels[wanted].value, version, job["target"])
                report("results", run(cl, labels[wanted], job))
        except RuntimeError as error:
            report("error", str(error))
    os._exit(0)  # unloading a driver takes time


if __name__ == "__main__":
    main()
