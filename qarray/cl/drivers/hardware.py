"""What a device claims to be able to do. The trial then takes away any claim that its results do not bear out."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._ir.primitives import Device
from . import host

POCL = "Portable Computing Language"

# What a device may lose in its trial, and how `info` words the loss.
LOSSES = {
    "own_header": "reading the driver's whole header, so compiling is slower",
    "direct": "launching through the driver's queue, so small work is slower",
    "calls_64": "built-in functions on at most 32 bytes at a time",
    "calls_32": "built-in functions on at most 16 bytes at a time",
    "divide": "division and square roots corrected in the kernel",
    "subnormals": "subnormal floats flushed to zero",
    "float64": "no float64",
    "amx": "no AMX",
    "avx512_vnni": "no AVX512-VNNI",
    "vnni": "no VNNI",
    "avx2": "no AVX2",
    "neon": "no NEON dot product",
    "dot": "no integer dot product",
}


class Hardware(NamedTuple):
    """Each feature is a macro in the kernels, such as HAS_FLOAT64.

    `narrowed` says why each claimed feature was withheld. `fingerprint` names the verdicts on this machine's
    drivers, and is None where no trial can be run. `target` is the CPU that the bundled driver was told to compile for.
    """

    device: Device
    handle: Any
    features: frozenset[str]
    narrowed: tuple[tuple[str, str], ...] = ()
    fingerprint: str | None = None
    target: str | None = None

    @property
    def label(self) -> str:
        return label_of(self.handle)


def label(platform: str, version: str, name: str) -> str:
    return f"{name.strip()} ({platform.strip()} {version.strip()})"


def label_of(handle: Any) -> str:
    return label(handle.platform.name, handle.driver_version, handle.name)


def kind_of(cl: Any, handle: Any) -> str:
    return "cpu" if handle.type & cl.device_type.CPU else "gpu"


def objection(cl: Any, handle: Any) -> str | None:
    """Why the device is of no use, whatever a trial shows."""
    if not (handle.available and handle.compiler_available):
        return "is not available or has no compiler"
    if not handle.endian_little:
        return "is big-endian"
    if not handle.single_fp_config & cl.device_fp_config.INF_NAN:
        return "has no infinities and NaNs"
    return None


def claims(cl: Any, handle: Any) -> frozenset[str]:
    platform, floats = handle.platform.name, handle.single_fp_config
    found = {
        "calls_32": True,
        "calls_64": True,
        # Oclgrind divides on the host, and widens the vector comparisons of `division.cl` wrongly.
        "divide": floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT or platform == "Oclgrind",
        "subnormals": True,  # drivers that keep them often do not say so
        "float64": "cl_khr_fp64" in handle.extensions.split(),
        # Intel's CPU runtime offers it, and is many times slower with it.
        "dot": "cl_khr_integer_dot_product" in handle.extensions.split() and kind_of(cl, handle) == "gpu",
        "cpu": kind_of(cl, handle) == "cpu",  # a work-item may have large private arrays
        "oclgrind": platform == "Oclgrind",
    }
    features = {name for name, claimed in found.items() if claimed}
    if platform == POCL and kind_of(cl, handle) == "cpu":
        features |= {"pocl", "own_header", *host.instructions()}  # PoCL names only a generic target
        if host.is_x86_linux():
            features.add("direct")
    if platform == "NVIDIA CUDA":
        capability = (handle.compute_capability_major_nv, handle.compute_capability_minor_nv)
        features.add("nvidia")
        if capability >= (8, 0):
            features.add("mma")
        if capability == (9, 0):
            features.add("wgmma")
    return frozenset(features)


def build_options(features: frozenset[str]) -> list[str]:
    options = ["-w", *(f"-DHAS_{feature.upper()}" for feature in sorted(features))]
    if "divide" in features:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if "own_header" in features:
        options.append("-D_OPENCL_H_")  # PoCL then skips its own, and `codegen/builtins.cl` stands in
    if "oclgrind" in features:
        options.append("-Drestrict=")  # it cannot interpret what LLVM makes of that
    return options
