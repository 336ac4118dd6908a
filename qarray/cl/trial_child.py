"""The program that tries one OpenCL device, in a process that may die of it.

Its arguments are pyopencl's extension module, the number of the device to try, and the seconds it may live.
It reaches the drivers through the loader that this module is linked with, so it need not import NumPy or pyopencl.
Every step is announced first, so that the last report says where a driver crashed or hung.
"""

import contextlib
import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

MARK = "qarray-trial "  # drivers print too
_SOURCE = b"__kernel void trial(__global int *out) { *out = 42; }"
_ALL_DEVICES, _READ_WRITE = c_uint64(0xFFFFFFFF), c_uint64(1)
_PLATFORM_NAME, _DEVICE_NAME, _DRIVER_VERSION, _BUILD_LOG = 0x902, 0x102B, 0x102D, 0x1183
_QUICK = b"-D_OPENCL_H_"
_MOST = 256


def report(what: str, value: object) -> None:
    os.write(1, f"\n{MARK}{(what, value)!a}\n".encode())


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


def _program(cl: Loader, context: c_void_p) -> c_void_p:
    return cl.create("clCreateProgramWithSource", context, 1, byref(c_char_p(_SOURCE)), None)


def _build(cl: Loader, context: c_void_p, device: c_void_p, options: bytes) -> c_void_p:
    program = _program(cl, context)
    try:
        cl.call("clBuildProgram", program, 1, byref(device), options, None, None)
    except RuntimeError as error:
        raise RuntimeError(f"{error} {cl.text('clGetProgramBuildInfo', program, device, _BUILD_LOG)}") from None
    return program


def try_device(cl: Loader, device: c_void_p, platform: str, version: str) -> None:
    report("step", "opening the device")
    context = cl.create("clCreateContext", None, 1, byref(device), None, None)
    queue = cl.create("clCreateCommandQueue", context, device, c_uint64(0))
    out = cl.create("clCreateBuffer", context, _READ_WRITE, c_size_t(4), None)

    report("step", "building a kernel")
    program = None
    if platform == "Portable Computing Language":
        with contextlib.suppress(RuntimeError):  # shortcuts only: the plain build decides if they fail
            # The option skips most of the header. After compiling, the wheel's PoCL finds the program in its cache,
            # and does not spend 0.7 s reading its built-in functions.
            if version.startswith("3.0"):
                cl.call("clCompileProgram", _program(cl, context), 0, None, _QUICK, 0, None, None, None, None)
            program = _build(cl, context, device, _QUICK)
    program = program or _build(cl, context, device, b"")
    kernel = cl.create("clCreateKernel", program, b"trial")

    report("step", "running a kernel")
    one, answer = c_size_t(1), c_int()
    cl.call("clSetKernelArg", kernel, 0, c_size_t(ctypes.sizeof(out)), byref(out))
    cl.call("clEnqueueNDRangeKernel", queue, kernel, 1, None, byref(one), byref(one), 0, None, None)
    cl.call("clEnqueueReadBuffer", queue, out, 1, c_size_t(0), c_size_t(4), byref(answer), 0, None, None)
    if answer.value != 42:
        raise RuntimeError("it gave a wrong answer")


def main(extension: str, number: int, seconds: int) -> None:
    if sys.platform != "win32":
        import resource
        import signal

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(seconds)  # in case the parent is killed while a driver hangs
    cl = Loader(extension)
    report("step", "starting")
    devices = list_devices(cl)
    report("devices", list(devices))
    if number < len(devices):
        (platform, version, _), device = list(devices.items())[number]
        try:
            if platform != "Oclgrind":
                try_device(cl, device, platform, version)
        except RuntimeError as error:
            report("error", str(error))
        else:
            report("passed", True)
    os._exit(0)  # unloading a driver takes time


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
