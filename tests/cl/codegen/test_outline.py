"""PoCL compiles a kernel's body once."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from truth import assert_equal, random_qarray, steps

from qarray import _devices


def test_the_launchers_hold_no_copy_of_the_body(opencl):
    if "direct" not in _devices.named(opencl).features or not shutil.which("nm"):
        pytest.skip("needs PoCL on x86-64 Linux, and nm")
    q = random_qarray(np.random.default_rng(0), "int8", (70, 70))
    assert_equal((q @ q).codes, steps(q) @ steps(q))
    loaded = re.findall(r" (/.*/matmul_\w+\.so)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    listed = subprocess.run(["nm", "-S", loaded[0]], capture_output=True, text=True, check=True).stdout
    sizes = {name: int(size, 16) for size, name in re.findall(r"^\w+ (\w+) [tT] (\w+)$", listed, re.MULTILINE)}
    launchers = [size for name, size in sizes.items() if name.startswith("_pocl_kernel_")]
    assert launchers and max(launchers) < sizes["one_group"]
