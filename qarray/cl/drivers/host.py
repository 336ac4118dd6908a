"""The CPU that this process runs on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform

import numpy as np


@functools.cache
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


def description() -> str:
    info = cpu_info()
    name = info.get("model name") or platform.processor()
    numbers = [f"{field} {info[field]}" for field in ("cpu family", "model", "CPU part") if field in info]
    return ", ".join(filter(None, [platform.machine(), name, *numbers]))


def is_x86_linux() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def _may_use_tiles() -> bool:
    """Linux grants AMX's registers to a process that asks: `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""
    return is_x86_linux() and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0


def instructions() -> frozenset[str]:
    """The features that tuned kernels need. NumPy asks the CPU itself, on every system."""
    has = getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]
    flags = cpu_info().get("flags", "").split()
    # NumPy does not look for AVX-VNNI. Linux does, but under an emulator it describes another CPU.
    avx_vnni = "avx_vnni" in flags and ("avx512f" in flags) == has.get("AVX512F")
    found = {
        "avx2": has.get("AVX2"),
        "avx512_vnni": has.get("AVX512VNNI"),
        "vnni": has.get("AVX512VNNI") or avx_vnni,
        "amx": "amx_int8" in flags and has.get("AVX512VNNI") and _may_use_tiles(),
        "neon": has.get("ASIMDDP"),
    }
    return frozenset(name for name, present in found.items() if present)
