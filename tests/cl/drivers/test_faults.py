"""Broken drivers and hostile surroundings, in real processes: the default device answers, and a named one explains."""

import ast
import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from children import ROOT, finish, python, script, source, start
from conftest import OPENCL, only_the_wheel

import qarray as qa
from qarray.cl.drivers import cures, installed

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not OPENCL, reason="about OpenCL on Linux")

BEST, NAMED = str(qa.devices()[0]), str([*OPENCL, "cpu"][0])
TIMEOUT = 150
PRODUCTS = """
    import warnings
    import numpy as np, qarray as qa

    codes = np.random.default_rng(0).integers(-128, 128, (200, 200), np.int8)
    square = codes.astype(int) @ codes

    def multiply():
        q = qa.QArray(codes, 1)
        with qa.trace() as ran:
            for _ in range(2):
                assert np.array_equal((q @ q).codes, square)
        return str(ran.events[-1].device)

    def observe(work, **options):
        '''The work's result or its RuntimeError, and the warnings.'''
        with warnings.catch_warnings(record=True) as warned, qa.options(**options):
            warnings.simplefilter("always")
            try:
                result = work()
            except RuntimeError as error:
                result = f"RuntimeError: {error}"
        return result, [str(warning.message) for warning in warned]

    def products():
        assert float(qa.quantize([1, 2], scale=1) @ qa.quantize([3, 4], scale=1)) == 11
        return multiply()
"""


def begin(*parts, **environment):
    return start("-c", source(PRODUCTS, *parts), **environment)


def result(child):
    printed, noise = finish(child, TIMEOUT)
    assert not noise
    return ast.literal_eval(printed)


def outcome(*setup, name=NAMED, **environment):
    """Products on the default device, then on a named one."""
    both = f"print((*observe(products), *observe(multiply, device={name!r})))"
    device, warned, named, warned_again = result(begin(*setup, both, **environment))
    assert not warned_again
    return SimpleNamespace(device=device, warned=warned, named=named)


def assert_explained(found, *words):
    assert found.device == "numpy" and len(found.warned) == 1
    assert found.named.startswith("RuntimeError: device")
    for word in words:
        assert word in found.warned[0] and word in found.named


def assert_works(found, device=BEST, name=NAMED):
    assert (found.device, found.warned, found.named) == (device, [], name)


@pytest.fixture
def one_driver():
    """For tests that compile from nothing. A GPU is never hidden."""
    return only_the_wheel() if BEST == "cpu" else {}


@pytest.fixture(scope="session")
def faulty_driver(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("no gcc")
    library = tmp_path_factory.mktemp("driver") / "libfaulty.so"
    command = ["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/fixtures/faulty_driver.c"]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return library


@pytest.fixture
def faulty(untried, faulty_driver, tmp_path):
    """With only the faulty driver."""
    return untried | {"OCL_ICD_VENDORS": faulty_driver, "OCL_ICD_FILENAMES": None, "BUILDS": tmp_path / "builds"}


def builds(environment):
    return len(environment["BUILDS"].read_text())


def test_without_pyopencl(tmp_path):
    saved = tmp_path / "saved"
    saved.write_bytes(pickle.dumps(qa.QArray(np.full((200, 200), 2, np.int8), 1).to_device(BEST)))
    load = f"import pickle; assert pickle.load(open({str(saved)!r}, 'rb'))[5, 5] == 2"
    found = outcome("import sys; sys.modules['pyopencl'] = None", load)
    assert_explained(found, "pyopencl cannot be imported", "apt install pocl-opencl-icd")


def test_without_a_driver(untried, tmp_path):
    found = outcome(**untried, OCL_ICD_VENDORS=tmp_path / "missing.so", OCL_ICD_FILENAMES=None)
    assert_explained(found, "no OpenCL driver is installed", "apt install pocl-opencl-icd")


def test_without_a_linker_whatever_the_drivers(untried):
    found = outcome(**untried, PATH="")
    if found.device == "numpy":
        assert_explained(found, "`ld`", "install binutils")
    else:  # a GPU, or a PoCL that finds its own linker
        assert not found.warned and (found.named == NAMED or "install binutils" in found.named)


def test_a_missing_then_broken_then_mended_linker(wheel, tmp_path):
    """Each change must overturn the verdict before it."""
    linker = tmp_path / "ld"
    assert_explained(outcome(name="cpu", **wheel, PATH=tmp_path), "`ld`, which is not on PATH", "install binutils")
    linker.symlink_to(shutil.which("ld"))
    assert_works(outcome(name="cpu", **wheel, PATH=tmp_path), "cpu", "cpu")
    linker.unlink()
    linker.write_text("#!/bin/sh\necho out of order >&2\nexit 1\n")
    linker.chmod(0o755)
    assert_explained(outcome(name="cpu", **wheel, PATH=tmp_path), "out of order", "reinstall binutils")
    assert "out of order" in python("-m", "qarray", "info", **wheel, PATH=tmp_path)


def test_pocl_that_cannot_build(wheel):
    found = outcome(name="cpu", **wheel, POCL_EXTRA_BUILD_FLAGS="-Dtrial=+")
    assert_explained(found, "failed while building", cures.APT)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("abort load", ["libfaulty.so crashed with SIGABRT while starting", "last words", "update or remove"]),
        ("segfault list", ["libfaulty.so crashed with SIGSEGV while starting"]),
        ("hang load", ["libfaulty.so hung", "while starting"]),
        ("refuse open", ["Lemon", "failed while opening", "another program"]),
        ("abort build", ["Lemon (Faulty 1.0) crashed with SIGABRT while building", "update or remove"]),
        ("refuse build", ["does not know this CPU", cures.APT]),
        ("segfault launch", ["crashed with SIGSEGV while running"]),
        ("hang launch", ["hung", "while running"]),
        ("none", ["wrong answer"]),
    ],
)
def test_a_faulty_driver(faulty, fault, words):
    impatient = "import qarray.cl.drivers.trial; qarray.cl.drivers.trial.PATIENCE = 2" if "hang" in fault else ""
    assert_explained(outcome(impatient, name="gpu", **faulty, FAULT=fault), *words)


@pytest.mark.parametrize("fault", ["abort load", "segfault launch"])
def test_a_faulty_driver_does_not_cost_the_others(untried, faulty_driver, tmp_path, fault):
    for number, library in enumerate([faulty_driver, *installed.libraries(installed.extension())]):
        (tmp_path / f"{number}.icd").write_text(f"{library}\n")
    listing = """
        import os
        print((observe(products), [(d.name, d.driver) for d in qa.devices()], observe(multiply, device="gpu:9")[0]))
        assert os.path.isdir(os.environ["OCL_ICD_VENDORS"]), "the user's environment was changed"
    """
    (device, warned), devices, error = result(begin(listing, **untried, OCL_ICD_VENDORS=tmp_path, FAULT=fault))
    assert device == BEST
    assert ["on the CPU" in text and "crashed" in text for text in warned] == [True] * (BEST == "cpu")
    assert sorted(devices) == sorted((device.name, device.driver) for device in qa.devices())
    assert "crashed" in error


def test_a_fault_is_remembered_but_not_for_ever(faulty):
    def reason(fault, retry=False):
        look = f"from qarray.cl import discovery; print(discovery.survey({retry}).passed_over)"
        return python("-c", look, **faulty, FAULT=fault)

    assert "opening" in reason("refuse open")  # busy, which is not held against it
    assert "SIGABRT" in reason("abort build")
    tried = builds(faulty)
    assert "SIGABRT" in reason("segfault build") and builds(faulty) == tried
    assert "SIGSEGV" in reason("segfault build", retry=True)
    (verdict,) = [path for path in faulty["XDG_CACHE_HOME"].glob("qarray/*") if b"SIGSEGV" in path.read_bytes()]
    os.utime(verdict, (0, 0))
    assert "SIGABRT" in reason("abort build")
    verdict.write_text(verdict.read_text()[:20])
    assert "SIGSEGV" in reason("segfault build")


def test_threads_and_processes_share_one_trial(faulty):
    threads = """
        from concurrent.futures import ThreadPoolExecutor
        from qarray.cl import discovery
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda _: discovery.survey(), range(8)))
        print(all(survey is found[0] for survey in found) and len(found[0].passed_over))
    """
    children = [begin(threads, **faulty, FAULT="abort launch") for _ in range(3)]
    assert [result(child) for child in children] == [1] * 3
    # One trial: the checks and an empty kernel, each at up to three widths.
    assert 2 <= builds(faulty) <= 6


def test_a_frozen_program_is_not_run_again(wheel, tmp_path):
    program = tmp_path / "python-app"
    program.write_text(f"#!/bin/sh\n: > '{tmp_path}/ran'\n")
    program.chmod(0o755)
    frozen = f"import sys; sys.frozen, sys.executable = True, {str(program)!r}"
    assert_works(outcome(frozen, name="cpu", **wheel), "cpu", "cpu")
    assert_explained(outcome(frozen, name="cpu", **wheel, PATH=""), "install binutils")
    assert not (tmp_path / "ran").exists()


def test_an_unwritable_home(one_driver, tmp_path):
    """Not even root can make a folder inside a file."""
    home = tmp_path / "home"
    home.touch()
    found = outcome(name=BEST, **one_driver, HOME=home, XDG_CACHE_HOME=None, POCL_CACHE_DIR=None, TMPDIR=tmp_path)
    assert_works(found, name=BEST)
    stand_ins = list(tmp_path.glob("qarray-*"))
    assert stand_ins and all(folder.stat().st_mode & 0o077 == 0 for folder in stand_ins)


def test_a_stand_in_that_others_can_write_is_not_used(wheel, tmp_path):
    (tmp_path / "file").touch()
    planted = tmp_path / f"qarray-{os.getuid()}-pocl"
    planted.mkdir()
    planted.chmod(0o777)
    found = outcome(name="cpu", **wheel | {"POCL_CACHE_DIR": tmp_path / "file/cache"}, TMPDIR=tmp_path)
    assert_explained(found, "unwritable", "set POCL_CACHE_DIR")
    assert not list(planted.iterdir())


def test_a_corrupt_cache_of_pyopencl(wheel):
    python("-c", "import pyopencl.invoker", **wheel, PYOPENCL_NO_CACHE=None)
    (database,) = wheel["XDG_CACHE_HOME"].glob("pytools/*.sqlite")
    database.write_bytes(b"not a database" * 100)
    assert_works(outcome(name="cpu", **wheel), "cpu", "cpu")


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="no Oclgrind")
def test_oclgrind_is_a_device():
    listing = "from qarray.cl import discovery; print([sorted(found.features) for found in discovery.survey().usable])"
    command = ["oclgrind", sys.executable, "-c", listing]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    (features,) = ast.literal_eval(done.stdout)
    assert "oclgrind" in features


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("#error broken\n", "could not build"),
        ("#define epilogue(a, r, c, n, x) epilogue(a, r, c, n, x + 1)\n", "wrong product"),
    ],
    ids=["build", "check"],
)
def test_a_tuned_variant_that_fails(sabotage, cause):
    """Naming the device still allows its other variants. Naming the variant does not."""
    breaking = f"""
        import dataclasses
        from qarray import _devices
        from qarray.cl.codegen import writer
        from qarray.cl.gemm.family import GEMM

        portable, read = GEMM.variants[-1], writer.kernel_file
        needs = _devices.named({BEST!r}).features
        dot = dataclasses.replace(portable, name="dot", files=("sabotage", *portable.files), needs=needs)
        GEMM.variants[:] = dot, portable
        writer.kernel_file = lambda file: {sabotage!r} if file == "sabotage" else read(file)
        print((observe(products), observe(multiply, device={BEST!r}), observe(multiply, variant="dot")[0]))
    """
    (device, warned), named, forced = ast.literal_eval(finish(begin(breaking), TIMEOUT)[0])
    assert device == BEST and len(warned) == 1 and cause in warned[0] and "newer driver" in warned[0]
    assert named == (BEST, [])
    assert forced.startswith("RuntimeError") and cause in forced


@pytest.mark.parametrize("name", ["auto", NAMED])
def test_workers_forked_after_the_device_was_used(name):
    forking = f"""
        import multiprocessing

        def inherited():
            assert np.array_equal(finished.codes, square) and np.array_equal(queued[-1].codes, square)
            assert np.array_equal((q @ q).codes, square)
            return products()

        def worker(sent):
            assert np.array_equal(sent.codes, square)
            return observe(inherited), observe(multiply, device={NAMED!r})[0], q @ q

        with qa.options(device={name!r}):
            q = qa.QArray(codes, 1)
            finished = q @ q
            qa.synchronize()
            queued = [q @ q for _ in range(50)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            default, named, returned = pool.apply_async(worker, [finished]).get({TIMEOUT // 2})
        assert np.array_equal(returned.codes, square) and np.array_equal(queued[-1].codes, square)
        print((default, named, observe(multiply, device={name!r})))
    """
    (device, warned), named, parent = ast.literal_eval(finish(begin(forking), TIMEOUT)[0])
    assert device == "numpy" and len(warned) == 1 and "spawn" in warned[0]
    assert named.startswith("RuntimeError") and "spawn" in named
    assert parent == (BEST if name == "auto" else name, [])


@pytest.mark.parametrize("name", ["auto", NAMED])
def test_eight_threads_share_arrays_from_the_first_use(name):
    sharing = f"""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-5)
        weights, together = qa.QArray(codes, 1), threading.Barrier(8)
        inputs = [qa.QArray(np.roll(codes, shift, 0), 1) for shift in range(16)]

        def work(thread):
            together.wait()
            with qa.options(device={name!r}):
                made = [(shift % 16, inputs[shift % 16] @ weights) for shift in range(thread, thread + 24)]
            assert all(np.array_equal(q.codes, np.roll(square, shift, 0)) for shift, q in made)
            return {{str(q.device) for _, q in made}}

        with ThreadPoolExecutor(8) as pool:
            print(set().union(*pool.map(work, range(8))))
    """
    assert result(begin(sharing)) == {BEST if name == "auto" else name}


def test_four_processes_share_a_cold_cache(one_driver, tmp_path):
    cold = {"XDG_CACHE_HOME": tmp_path, "POCL_CACHE_DIR": None, "CUDA_CACHE_PATH": tmp_path / "cuda"}
    work = ["print(observe(products))", f"print(observe(multiply, device={BEST!r}))"] * 2
    children = [begin(line, **one_driver, **cold) for line in work]
    assert [result(child) for child in children] == [(BEST, [])] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("name", OPENCL)
def test_a_forked_child_has_its_own_copy_of_a_result(name):
    """A GPU's results lie in pinned memory, which a fork would share."""
    script(f"""
        import os, warnings, numpy as np, qarray as qa
        warnings.simplefilter("ignore")
        qa.set_options(device={str(name)!r})
        q, (reading, writing) = qa.quantize(np.ones(1 << 20, int)), os.pipe()
        x = q.dequantize()
        if not (child := os.fork()):
            os.read(reading, 1)
            is_as_it_was, x[0] = (x == 1).all(), 5
            os._exit(not is_as_it_was)
        x[1] = 7
        os.write(writing, b"x")
        assert os.waitpid(child, 0)[1] == 0 and x[:3].tolist() == [1, 7, 1]
    """)
