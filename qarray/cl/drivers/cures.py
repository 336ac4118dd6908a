"""The advice that messages give. `tests/long/drivers.py` follows what can be followed on Linux."""

from __future__ import annotations

import platform
import sys

INTEL = "pip install intel-opencl-rt intel-cmplr-lib-rt"
CONDA = "conda install -c conda-forge pocl"
APT = "apt install pocl-opencl-icd"
# pyopencl's wheel for macOS can load only Apple's driver.
CONDA_ON_MAC = "conda install -c conda-forge pyopencl pocl"

NO_LINKER = "needs the linker `ld`, which is not on PATH: install binutils"
BROKEN_LINKER = "it runs the linker `ld`, so check that or reinstall binutils"
NO_EXECUTION = "set POCL_CACHE_DIR to a folder from which code may be run"
BUSY = "check whether another program holds the device or its memory"
UPDATE = "update or remove that driver"


def another_driver() -> str:
    """How to get a CPU driver on this system."""
    ways = []
    if sys.platform == "linux":
        ways.append(f"PoCL (`{APT}`, or `{CONDA}` in a conda environment)")
    if sys.platform == "darwin":
        ways.append(f"PoCL (`{CONDA_ON_MAC}` in a conda environment)")
    elif platform.machine() in ("x86_64", "AMD64"):
        ways.append(f"Intel's runtime, which also runs on AMD CPUs (`{INTEL}`, the extra `intel`)")
    return f"install {' or '.join(ways) or 'an OpenCL driver for the CPU'}"
