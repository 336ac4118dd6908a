"""The host's part of `hopper.cl`."""

from __future__ import annotations

import re

LOCAL_BYTES = 228 * 1024  # of a multiprocessor, which keeps 1,024 for each resident group


def for_sm_90a(binary: bytes) -> bytes:
    """NVIDIA's OpenCL compiler knows neither sm_90a nor more than 48 KB of local memory, but its loader does.

    So the kernel hides such instructions in comments and declares a small array; this lifts both disguises.
    """
    ptx = re.sub(rb"\.target\s+sm_90\b", b".target sm_90a", binary)
    ptx = re.sub(rb"/\*sm_90a(.*?)\*/", rb"\1", ptx, flags=re.DOTALL)
    wanted = re.search(rb"/\*local_bytes (\d+) replaces (\d+), resident (\d+)\*/", ptx)
    if wanted is None:
        raise RuntimeError("the driver's PTX lacks the kernel's request for local memory")
    ptx = re.sub(rb"(\.reqntid[^\n]*\n)", rb"\1.minnctapersm %s\n" % wanted[3], ptx)
    return ptx.replace(b"[%s]" % wanted[2], b"[%s]" % wanted[1])
