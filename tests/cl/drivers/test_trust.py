"""A driver earns trust by results: one that miscomputes is narrowed or passed over, and its cache is checked."""

import ast
import os
import re
import sys
from pathlib import Path

import pytest
from children import finish, python, script, source, start
from conftest import OPENCL

from qarray.cl.drivers import cures, host, installed

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not OPENCL, reason="about OpenCL on Linux")

# Macros after the built-in functions' declarations stand for a driver's faults, in the trial and in every kernel.
# PoCL gives each function the prefix _cl_.
WITH_FAULT = """
    import warnings
    import numpy as np, qarray as qa
    from qarray.cl.codegen import writer
    from qarray.cl import discovery

    read = writer.kernel_file
    writer.kernel_file = lambda name: read(name) + ({fault!r} if name == {file!r} else "")
    q = qa.QArray(np.random.default_rng(0).integers(1, 30000, 40000, np.int16), 1e-4)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        x = q.codes * np.float32(1e-4)
        with qa.trace() as ran:
            found = qa.fuse(lambda q, x: {formula})(q, x)
    with qa.options(device="numpy"):
        np.testing.assert_allclose(found, qa.fuse(lambda q, x: {formula})(q, x), rtol={tolerance})
    narrowed = dict(pair for hardware in discovery.survey().usable for pair in hardware.narrowed)
    print((str(ran.events[-1].device), narrowed, [str(warning.message) for warning in warned]))
"""


def with_fault(environment, fault, formula="np.sqrt(q) / x", tolerance=0, file="codegen/builtins.cl"):
    return ast.literal_eval(script(WITH_FAULT.format(**locals()), **environment))


def test_wide_vectors_that_are_miscomputed(wheel):
    fault = (
        "#define _cl_vload_half8(i, p) (_cl_vload_half8(i, p).s01234576)\n#define _cl_vload_half16(i, p) (float16)1\n"
    )
    device, narrowed, warned = with_fault(wheel, fault)
    assert (device, list(narrowed), warned) == ("cpu", ["calls_64", "calls_32"], [])
    assert "wrong answer for float16" in narrowed["calls_32"]


def test_a_wide_function_that_is_miscomputed(wheel):
    fault = "#define _cl_asinh(x) (_cl_asinh(x) + (sizeof(x) > 16))\n"
    assert with_fault(wheel, fault, "np.arcsinh(q) * x", 2e-6) == ("cpu", {}, [])


def test_a_function_that_is_always_wrong_is_left_to_numpy(wheel):
    device, _, (warning,) = with_fault(wheel, "#define _cl_asinh(x) (_cl_asinh(x) * 1.001f)\n", "np.arcsinh(q) * x")
    assert device == "numpy" and "wrong answer for asinh of float32" in warning


def test_conversions_that_are_miscomputed(wheel):
    fault = "#define __builtin_convertvector(x, T) (__builtin_convertvector(x, T) + (T)(sizeof(T) > 32))\n"
    device, _, (warning,) = with_fault(wheel, fault)
    assert device == "numpy" and "wrong answer for converting" in warning and cures.APT in warning


def test_a_broken_promise_on_square_roots(wheel):
    fault = "#define _cl_sqrt(x) (_cl_sqrt(x) * (1 + (sizeof((x).s0) == 4) * 0x1p-22f))\n"
    device, narrowed, warned = with_fault(wheel, fault)
    assert (device, list(narrowed), warned) == ("cpu", ["divide"], [])


@pytest.mark.skipif("avx2" not in host.instructions(), reason="needs AVX2")
def test_an_instruction_that_the_cpu_lacks(wheel):
    fault = "#define add_dots(sums, word, columns) (__builtin_trap(), sums)\n"
    step = "gemm/vnni.cl" if "vnni" in host.instructions() else "gemm/avx2.cl"
    device, narrowed, warned = with_fault(wheel, fault, file=step)
    assert (device, warned) == ("cpu", [])
    assert "SIGILL while running a kernel, in the check of a product" in narrowed[Path(step).stem]


@pytest.mark.skipif("amx" not in host.instructions(), reason="needs AMX")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("#define end_tiles(earlier) __builtin_trap()\n", "SIGILL while running a kernel"),
        ("#define multiply(height, a, pitch, b, ...) multiply(height, a, pitch, b + 1, __VA_ARGS__)\n", "wrong answer"),
    ],
)
def test_tiles_that_do_not_work(wheel, fault, cause):
    device, narrowed, warned = with_fault(wheel, fault, file="gemm/amx.cl")
    assert (device, list(narrowed), warned) == ("cpu", ["amx"], [])
    assert cause in narrowed["amx"]


def test_flushed_subnormals(wheel):
    shown = python("-m", "qarray", "info", **wheel, POCL_EXTRA_BUILD_FLAGS="-cl-denorms-are-zero")
    assert "subnormal floats flushed" in shown and "corrected in the kernel" in shown and "passed over" not in shown


def test_later_runs_start_no_child():
    counting = """
        import sys, qarray as qa
        started = []
        sys.addaudithook(lambda event, args: started.append(args[1][1:4]) if event == "subprocess.Popen" else None)
        print(len(qa.devices()) > 1, [args for args in started if "-S" in args])
    """
    script(counting)
    assert script(counting).strip() == "True []"


SUM = "import numpy as np, qarray as qa; print(qa.QArray(np.ones((300, 99), 'i1'), 1).max(0).codes.sum())"


def test_a_damaged_kernel_cache_heals(wheel, tmp_path):
    environment = wheel | {"POCL_CACHE_DIR": tmp_path / "kernels", "QARRAY_DEVICE": "cpu"}

    def run():
        assert finish(start("-c", SUM, **environment)) == ("99\n", "")
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "kernels").rglob("*.so")}

    assert run() == run() != {}
    for pattern, kept in [("program.bc", 500), ("*.so", 1000), ("*", 0)]:
        for path in filter(Path.is_file, tmp_path.rglob(pattern)):
            os.truncate(path, kept)
        run()
    assert run() == run()


def test_a_process_that_dies_while_compiling(wheel, tmp_path):
    """It dies as PoCL would if it had written half of its files."""
    dying = """
        import glob, os, pyopencl
        def die(*_):
            for path in glob.glob(os.environ["POCL_CACHE_DIR"] + "/*/*/program.bc"):
                os.truncate(path, 500)
            os._exit(0)
        pyopencl.Kernel = die
    """
    environment = wheel | {"POCL_CACHE_DIR": tmp_path / "kernels", "QARRAY_DEVICE": "cpu"}
    assert script(dying, SUM, **environment) == "" and list(tmp_path.rglob("program.bc"))
    assert finish(start("-c", SUM, **environment)) == ("99\n", "")


@pytest.mark.parametrize("variable", ["CONDA_PREFIX", "HOMEBREW_PREFIX"])
def test_drivers_are_found_in_a_prefix(monkeypatch, tmp_path, variable):
    vendors = tmp_path / "etc/OpenCL/vendors"
    vendors.mkdir(parents=True)
    (tmp_path / "lib").mkdir()
    pocl, intel = tmp_path / "lib/libpocl.so.2.15.0", tmp_path / "lib/libintelocl.so"
    pocl.touch(), intel.touch()
    (vendors / "pocl.icd").write_text(f"{pocl}\r\n")
    (vendors / "intel-cpu.icd").write_text("/opt/placeholder/lib/libintelocl.so")
    (vendors / "intel-fpga_emu.icd").write_text("/opt/placeholder/lib/libintelocl_emu.so")
    monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "elsewhere"))
    found = installed.libraries(installed.extension())
    assert found[:2] == [str(intel), str(pocl)] and not any(re.search(r"_emu|libpocl\.so", name) for name in found[2:])
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "lib"))
    assert str(intel) not in installed.libraries(installed.extension())


SELFTEST = """
    import sys
    from qarray import __main__
    from qarray._tools import selftest as _selftest

    _selftest.FAMILIES, _selftest.dense = dict.fromkeys(["depthwise"]), lambda _: []
    _selftest._CHILD = {before!r} + _selftest._CHILD
    sys.argv[1:] = ["selftest", "--device", {device!r}, "--limit", {limit!r}]
    try:
        __main__.main()
    except SystemExit as exit:
        print("exit", exit.code)
"""
UNCHECKED = "from qarray.cl.backend import OpenCL; OpenCL._fault = lambda *_: None\n"
WRONG = """from qarray.cl.codegen import writer
read = writer.kernel_file
writer.kernel_file = lambda name: read(name).replace("sum +=", "sum -=")
"""


@pytest.mark.parametrize(
    ("before", "limit", "words"),
    [
        ("", "300", r"depthwise +ok.*\n(.|\n)*1 of 1 passed\n$"),
        (WRONG, "300", r"depthwise +FAILED.*gave a wrong product(.|\n)*0 of 1 passed\nexit 1"),
        (UNCHECKED + WRONG, "300", r"depthwise +FAILED.*3 x 3: \d+ of \d+ wrong"),
        ("import os; os.abort()\n", "300", r"FAILED.*starting: crashed with SIGABRT"),
        ("import signal; signal.pause()\n", "0.5", r"FAILED.*passed its limit of 0.5 s"),
    ],
    ids=["sound", "wrong", "wrong past its check", "crash", "hang"],
)
def test_selftest(before, limit, words):
    report = python("-c", source(SELFTEST.format(before=before, device=str(OPENCL[0]), limit=limit)))
    assert re.search(words, report) and "pyopencl" in report and "driver:" in report, report


@pytest.mark.parametrize(("device", "words"), [("gpu:9", "no gpu:9 device"), ("numpy", "reference"), ("x", "must be")])
def test_selftest_of_no_device(device, words):
    assert words in script(SELFTEST.format(before="", device=device, limit="9")).partition("exit error:")[2]
