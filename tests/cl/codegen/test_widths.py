"""No kernel hands the driver's library a vector wider than the compiler's own target."""

import glob
import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import OPENCL
from truth import F32, random_qarray, values

import qarray as qa
from qarray import _devices
from qarray._engine import planning
from qarray._ir.operations import UFUNCS
from qarray._tools.selftest.families import FAMILIES, products
from qarray.cl.codegen import writer
from qarray.cl.codegen.outline import outlined
from qarray.cl.drivers import conformance
from qarray.cl.gemm.family import dense
from qarray.cl.runtime.lowering import Lowering

CLANG = shutil.which("clang") or max(glob.glob("/usr/bin/clang-[0-9]*"), default=None)
# Clang's flags, the features of such a CPU, and the bytes in its vector registers.
TARGETS = {
    "AVX2 on a CPU that has more": ("--target=x86_64-linux-gnu -march=znver3", "avx2 vnni avx512_vnni divide", 32),
    "SSE2": ("--target=x86_64-linux-gnu -march=x86-64", "divide", 16),
    "Arm": ("--target=aarch64-linux-gnu", "neon", 16),
}
needs_clang = pytest.mark.skipif(not CLANG or not OPENCL, reason="needs Clang and a device")


def every_function(q, x):
    for ufunc in UFUNCS:
        x = x + ufunc(*(x, q)[: ufunc.nin])
    return x


@pytest.fixture(scope="module")
def sources():
    """Of every family of kernels, as a CPU plans them. Nothing is compiled or run."""
    from qarray.cl import tuning

    backend, found = _devices.named(OPENCL[0]), {}

    needs = {variant.name: variant.needs for variant in dense(frozenset({"avx2", "vnni", "neon"}))}

    def note(_, op, variant, launch, *rest):
        source = (outlined(launch.program) if launch.group == 1 else launch.program).source
        found[source] = needs.get(variant, set())
        found[source] |= {"avx2", "vnni"} if "add_dots" in source and variant not in needs else set()

    with pytest.MonkeyPatch.context() as patch, qa.options(device=OPENCL[0]), np.errstate(all="ignore"):
        patch.setattr(Lowering, "run", note)
        patch.setattr(backend, "_fault", lambda *_: None)
        patch.setattr(backend, "tuning", tuning.CPU)
        patch.setattr(backend, "features", {"pocl", "cpu", "avx2", "vnni", "neon"})
        patch.setattr("qarray._engine.conversion._is_infinite", lambda scale: False)  # no kernel has made it
        planning.forget()
        rng = np.random.default_rng(0)
        for variant, family in [
            *((None, f) for f in FAMILIES.values()),
            *((v.name, products) for v in dense(backend.features)),
        ]:
            with qa.options(variant=variant):
                for case in list(family(rng))[: 1 if variant else None]:
                    case.call()
        for dtype in (np.float16, F32, np.float64):
            qa.fuse(every_function)(random_qarray(rng, "int8", 99), np.ones(99, dtype))
        qa.lowp.output_stage(np.ones((3, 99), np.float16), np.ones(99, np.float16))
    planning.forget()
    return found


def widest_call(source, flags, features):
    """In bytes, by the library's own declarations in Clang's output: there, `Dv16_f` is a float16."""
    macros = [f"-DHAS_{name.upper()}" for name in ("pocl", "float64", "calls_32", "calls_64", *features.split())]
    command = [
        CLANG,
        "-xcl",
        "-cl-std=CL1.2",
        "-Xclang",
        "-cl-ext=+cl_khr_fp64,+cl_khr_fp16",
        "-S",
        "-emit-llvm",
        "-O0",
        "-w",
        *flags.split(),
        *macros,
        "-o-",
        "-",
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sizes = {"c": 1, "h": 1, "s": 2, "t": 2, "i": 4, "j": 4, "f": 4, "l": 8, "m": 8, "d": 8}
    widths = [0]
    for name in re.findall(r"^declare [^@]*@(_Z\w+)", done.stdout, re.MULTILINE):
        widths += [int(lanes) * sizes[kind] for lanes, kind in re.findall(r"Dv(\d+)_(\w)", name)]
        # These return a vector, which the name does not show as one.
        widths += [4 * int(lanes) for lanes in re.findall(r"(?:vload|vload_half|convert_[a-z]+)(\d+)", name)]
    return max(widths)


@needs_clang
@pytest.mark.parametrize("target", TARGETS)
def test_no_call_is_wider_than_the_target(sources, target):
    flags, features, register = TARGETS[target]
    chosen = [source for source, needs in sources.items() if needs <= {*features.split()}]
    kernels = {name for source in chosen for name in re.findall(r"^kernel void (\w+)", source, re.MULTILINE)}
    assert kernels >= {"map", "reduce", "sort", "pack", "matmul", "float_matmul", "depthwise", "attend", "join_parts"}
    assert max(widest_call(source, flags, features) for source in chosen) == register


@needs_clang
@pytest.mark.parametrize("call", ["sqrt(*x)", "vload16(0, (global float *)x)"])
def test_a_wide_call_is_noticed(call):
    assert widest_call(f"kernel void f(global float16 *x) {{ *x = {call}; }}", *TARGETS["SSE2"][:2]) == 64


@pytest.mark.parametrize("withheld", [["calls_64"], ["calls_64", "calls_32"]], ids=["32 bytes", "16 bytes"])
def test_calls_in_pieces_keep_their_lanes(without, withheld):
    without(*withheld)
    rng = np.random.default_rng(0)
    q = random_qarray(rng, "int16", 1001)
    for dtype, tolerance in ((F32, 2e-6), (np.float64, 1e-13)):
        x = rng.uniform(1, 9, 1001).astype(dtype)
        formula = lambda q, x: np.hypot(q, np.sqrt(x)) + np.log(x)  # noqa: E731
        np.testing.assert_allclose(qa.fuse(formula)(q, x), formula(values(q), x), rtol=tolerance)
    halves = rng.normal(size=(3, 99)).astype(np.float16)
    assert np.array_equal(qa.lowp.output_stage(halves, halves[0]), halves + halves[0])


def test_the_trial_covers_every_function_that_kernels_may_call():
    declared = writer.kernel_file("codegen/builtins.cl").partition("#define DECLARE_MATH")[2].partition("#define")[0]
    for dtype in map(np.dtype, ("float32", "float64")):
        tried = {check.name.split()[0] for check in conformance.functions(conformance.every_call(dtype))}
        assert tried | {"sqrt"} == {*re.findall(r"PURE (\w+)\(", declared), "fmod"}  # PoCL has remainder.cl for that
