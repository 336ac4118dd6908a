"""The bundled driver's target, and the number of threads."""

import os
import sys

import pytest
from children import script
from conftest import OPENCL

from qarray.cl import discovery
from qarray.cl.drivers import bundled, folders, host, installed, threads

AVX2 = "SSSE3 SSE41 AVX F16C FMA3 AVX2"


@pytest.mark.parametrize(
    ("present", "target"),
    [
        (f"{AVX2} AVX512F AVX512CD AVX512BW AVX512DQ AVX512VL", "skylake-avx512"),
        (f"{AVX2} AVX512F AVX512CD", "haswell"),
        ("SSSE3 SSE41 AVX AVX2", "sandybridge"),  # a virtual machine that hides FMA
        ("SSSE3 SSE41", "penryn"),
        ("", "x86-64"),
    ],
)
def test_the_target_needs_only_what_the_cpu_has(present, target):
    assert bundled.target_for({"AVX512BW": False} | dict.fromkeys(present.split(), True)) == target


def test_the_bundled_driver_compiles_for_this_cpu(wheel):
    """Whatever its LLVM takes the CPU for, the compiler's own macros must agree with the CPU."""
    asking = """
        import numpy as np, pyopencl as cl
        from qarray.cl import discovery

        (found,) = discovery.survey().usable
        context = cl.Context([found.handle])
        queue, out, widest = cl.CommandQueue(context), cl.Buffer(context, 1, 4), np.zeros(1, np.int32)
        source = "#if __AVX512BW__\\n#define N 64\\n#elif __AVX2__\\n#define N 32\\n#else\\n#define N 16\\n#endif\\n"
        source += f"kernel void {found.target.replace('-', '_')}(global int *x) {{ *x = N; }}"
        cl.Program(context, source).build(cache_dir=False).all_kernels()[0](queue, (1,), (1,), out)
        cl.enqueue_copy(queue, widest, out)
        print(widest[0], len(found.narrowed))
    """
    has = host.instruction_sets()
    assert script(asking, **wheel).split() == [str(64 if has["AVX512BW"] else 32 if has["AVX2"] else 16), "0"]


@pytest.mark.skipif(not OPENCL, reason="needs a driver")
def test_no_other_driver_is_touched():
    for found in discovery.survey().usable:
        is_ours = found.handle.driver_version == "3.0-rc2"
        assert (found.target is not None) == is_ours
        assert bundled.is_bundled(found.handle.int_ptr, "3.0-rc2") == is_ours


@pytest.mark.parametrize(
    ("groups", "files", "asked", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, None, 2),
        ("0::/", {"cpu.max": "150000 100000"}, None, 2),
        ("0::/", {"cpu.max": "10000 100000"}, None, 1),
        ("0::/", {"cpu.max": "max 100000"}, None, 64),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, None, 3),
        ("2:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, None, 4),
        ("3:cpuset:/\n2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 64),
        ("0::/", {"cpu.max": "800000 100000"}, "5,2", 5),
        ("0::/", {}, "99", 64),
        ("0::/", {}, "0", 64),
        ("0::/", {}, "many", 64),
    ],
)
def test_threads_keep_to_each_limit(tmp_path, monkeypatch, groups, files, asked, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": x for name, x in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked or "")
    assert threads.allowed(tmp_path) == expected


@pytest.mark.parametrize("first", ["", "import pyopencl; [p.get_devices() for p in pyopencl.get_platforms()]"])
def test_one_thread_is_neither_joined_nor_pinned(wheel, first):
    adding = """
        import os, numpy as np, qarray as qa
        from qarray.cl.runtime import queue

        cores = os.sched_getaffinity(0)
        total = int(qa.QArray(np.ones(1 << 20, np.int8), 1).sum())
        is_free = all(os.sched_getaffinity(int(task)) == cores for task in os.listdir("/proc/self/task"))
        print(total, queue._teams[0].size, is_free, "POCL_MAX_PTHREAD_COUNT" in os.environ)
    """
    assert script(first, adding, **wheel, OMP_NUM_THREADS=1).split() == ["1048576", "1", "True", "False"]


def test_pocl_is_told_what_direct_calls_need(monkeypatch):
    for name in ("POCL_CPU_JIT", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    told = {"POCL_CPU_JIT": "0", "POCL_MAX_PTHREAD_COUNT": "1", "POCL_CACHE_DIR": folders.pocl()}
    assert installed.pocl_settings() == told
    monkeypatch.setenv("POCL_CPU_JIT", "1"), monkeypatch.setenv("POCL_CPU_MAX_CU_COUNT", "3")
    assert installed.pocl_settings().keys() == {"POCL_CACHE_DIR"}


def test_pocls_cache_on_windows(monkeypatch, tmp_path):
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        found = folders.pocl_default()
    assert found == str(tmp_path / "pocl")
