"""How many threads this process may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def allowed(root: Path = Path("/")) -> int:
    """The cores that it may run on, within its container's CPU quota and `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list is for nested regions
    return min(cores, (asked.isdecimal() and int(asked)) or cores, *_quotas(root))


def _quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up. The quota of each control group above this process's own holds too."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # version 2
                top, files = root / "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                top, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A container may see only the lower end of the path, mounted at the top.
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                with contextlib.suppress(OSError, ValueError):  # no quota reads "max", or -1
                    quota, period = map(int, " ".join((top / group / name).read_text() for name in files).split())
                    if quota > 0:
                        yield math.ceil(quota / period)
