"""The import, and a first product with nothing in any cache, each in a new process."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from checks import require
from rows import QARRAY, Row, Setup

import qarray as qa

# An installed package has its bytecode, which a checkout may lack.
BYTECODE = "import compileall, qarray; compileall.compile_dir(qarray.__path__[0], quiet=2); qarray.devices()"

IMPORT = """
import time, numpy
began = time.perf_counter()
import qarray
print(time.perf_counter() - began)
"""

# The clock covers finding the device, building and checking the kernels, and reading the result.
PRODUCT = """
import sys, time, numpy as np, qarray as qa
a, b = np.random.default_rng(0).integers(0, 256, (2, 512, 512), np.uint8)
began = time.perf_counter()
qa.set_options(device=sys.argv[1], variant=sys.argv[2] or None)
codes = (qa.QArray(a, 1.0, 121) @ qa.QArray(b, 1.0, 131)).codes
print(time.perf_counter() - began, np.count_nonzero(codes != (a - 121.0) @ (b - 131.0)))
"""
CACHES = ("POCL_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH")


def printed(code: str, *arguments: str) -> list[float]:
    """The numbers printed by a new interpreter that has this qarray and empty caches."""
    path = os.pathsep.join(filter(None, [str(Path(qa.__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | dict.fromkeys(CACHES, empty) | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code, *arguments]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    return [float(word) for word in done.stdout.split()]


def measure(setup: Setup) -> Iterator[Row]:
    printed(BYTECODE)
    imports = [printed(IMPORT)[0] for _ in range(setup.size(5, 1))]
    yield Row("import qarray, after NumPy", "", statistics.median(imports), 0.1, "s")

    work, times = "first product, 512³, cold caches", []
    for _ in range(1 if setup.quick or setup.device.kind == "gpu" else 3):
        seconds, wrong = printed(PRODUCT, setup.device, setup.variant or "")
        require(QARRAY, work, wrong == 0, f"{wrong:.0f} sums differ")
        times.append(seconds)
    yield Row(work, "", statistics.median(times), 3, "s")
