"""The CPU that this process runs on."""

from __future__ import annotations

import contextlib
import functools
import platform

import numpy as np

from .trial_child import may_use_tiles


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


def instruction_sets() -> dict[str, bool]:
    """NumPy asks the CPU itself, on every system."""
    return getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]


def instructions() -> frozenset[str]:
    """The features that tuned kernels need."""
    has = instruction_sets()
    flags = cpu_info().get("flags", "").split()
    # NumPy does not look for AVX-VNNI. Linux does, but under an emulator it describes another CPU.
    avx_vnni = "avx_vnni" in flags and ("avx512f" in flags) == has.get("AVX512F")
    found = {
        "avx2": has.get("AVX2"),
        "avx512_vnni": has.get("AVX512VNNI"),
        "vnni": has.get("AVX512VNNI") or avx_vnni,
        "amx": "amx_int8" in flags and has.get("AVX512VNNI") and is_x86_linux() and may_use_tiles(),
        "popcount": has.get("AVX512VPOPCNTDQ"),
        "vbmi": has.get("AVX512VBMI"),
        "neon": has.get("ASIMDDP"),
    }
    return frozenset(name for name, present in found.items() if present)
