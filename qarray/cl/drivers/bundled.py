"""Tells the PoCL that is installed with qarray which CPU to compile for.

Its LLVM 14 knows CPUs by their model numbers. It builds nothing for one that is newer than itself, and takes a Zen 4
for a Zen 3. Later PoCL chooses by the CPU's instruction sets, and so does this module, by replacing the name in the
device's record. That record's layout is private, so only the one binary that `pyproject.toml` pins is touched.

The trial's child runs this file too, so it imports only the standard library.
"""

import ctypes
import os

_LIBRARY, _TRIPLE = b"libpocl-21062cec.so", b"x86_64-unknown-linux-gnu"  # the digits are a hash of the binary
_VERSION = "3.0-rc2"
_TRIPLE_AT, _NAME_AT = 632, 640  # two pointers in `struct _cl_device_id`
# The targets of the driver's own libraries of built-in functions, best first, with NumPy's names for what they need.
_TARGETS = {
    "skylake-avx512": "AVX512F AVX512CD AVX512BW AVX512DQ AVX512VL AVX2 FMA3 F16C",
    "haswell": "AVX2 FMA3 F16C",
    "ivybridge": "AVX F16C",
    "sandybridge": "AVX",
    "penryn": "SSE41",
    "core2": "SSSE3",
    "x86-64": "",
}


def target_for(instructions: "dict[str, bool]") -> str:
    return next(name for name, needs in _TARGETS.items() if all(map(instructions.get, needs.split())))


def is_bundled(device: int, driver_version: str) -> bool:
    """`device` is the address of a device's record, which begins with a pointer into its driver's library."""
    if driver_version != _VERSION or os.name != "posix":
        return False
    found = (ctypes.c_char_p * 4)()  # a `Dl_info`, whose first field is the library's path
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p.from_address(device), found):
        return False
    is_that_file = os.path.basename(found[0] or b"") == _LIBRARY
    return is_that_file and ctypes.c_char_p.from_address(device + _TRIPLE_AT).value == _TRIPLE


def retarget(device: int, driver_version: str, target: str) -> bool:
    """Whether this is the bundled driver's device, which from now on compiles for `target`."""
    if not is_bundled(device, driver_version):
        return False
    strdup = ctypes.CDLL(None).strdup  # PoCL may free the name
    strdup.restype = ctypes.c_void_p
    ctypes.c_void_p.from_address(device + _NAME_AT).value = strdup(target.encode())
    return True
