import platform
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from children import python, script, start
from conftest import OPENCL
from truth import assert_equal, random_qarray, steps, untraced

import qarray as qa
from qarray import _devices

needs_opencl = pytest.mark.skipif(not OPENCL, reason="no OpenCL device")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no driver wheel")
def test_installing_brings_a_driver():
    assert len(qa.devices()) > 1 and qa.devices()[-1] == "numpy"


@needs_opencl
def test_auto_keeps_tiny_work_on_the_host_with_the_same_codes():
    x = np.random.default_rng(0).normal(size=100)
    with qa.options(device="auto"), qa.trace() as ran:
        tiny, large = qa.quantize(x), qa.quantize(np.tile(x, 1000))
    assert (tiny.device, large.device) == ("numpy", qa.devices()[0])
    assert (ran.events[0].device, ran.events[-1].device) == ("numpy", qa.devices()[0])
    assert_equal(large.codes[:100], tiny.codes)


@pytest.mark.parametrize("name", ["numpy", *OPENCL])
def test_arrays_stay_on_their_device(name):
    with qa.options(device="auto"):
        q = qa.QArray(np.ones((200, 200), np.int8), 1).to_device(name)
        with qa.trace() as ran:
            result = q @ q + q
    assert q.device == result.device == name == ran.events[-1].device
    assert all(event.seconds > 0 for event in ran.events)


def test_views_share_writes_across_devices():
    q = qa.QArray(np.zeros((8, 70000), np.int8), 1)
    order = [*OPENCL, "numpy", *OPENCL[::-1]]
    for i, name in enumerate(order):
        with qa.options(device=name):
            q[i:] += 1
    assert_equal(q.codes.T, np.broadcast_to(np.minimum(np.arange(1, 9), len(order)), (70000, 8)))


def test_options_are_local_to_the_thread():
    seen = []
    q = qa.quantize([1, 2])
    with qa.options(result="int8"), qa.options(device="numpy"):
        thread = threading.Thread(target=lambda: seen.append((q + q).qtype.storage))
        thread.start()
        thread.join()
        seen.append((q + q).qtype.storage)
    assert [*seen, (q + q).qtype.storage] == ["int16", "int8", "int16"]


def test_process_defaults():
    shown = script(
        """
        import numpy as np, qarray as qa, sys
        qa.set_options(result="int32")
        q = qa.quantize(np.ones(10**6))
        print(q.device, (q + q).qtype.storage, "pyopencl" in sys.modules)
        """,
        QARRAY_DEVICE="numpy",
    )
    assert shown.split() == ["numpy", "int32", "False"]


@pytest.mark.parametrize(("name", "cause"), [("gpu:9", "'gpu:9' is not available"), ("cuda", "got 'cuda'")])
def test_info_fails_with_a_default_device_that_is_missing(name, cause):
    with start("-m", "qarray", "info", QARRAY_DEVICE=name) as child:
        printed, noise = child.communicate()
    assert child.returncode == 1 and "numpy: the reference" in printed and cause in noise


@pytest.mark.launches_nothing
def test_a_named_device_or_variant_that_is_missing_raises(opencl):
    q = qa.QArray(np.int8([1]), 1)
    with qa.options(device="gpu:9"), pytest.raises(RuntimeError, match="'gpu:9' is not available"):
        q + q
    missing = "avx2" if opencl.startswith("gpu") else "mma"
    with qa.options(variant=missing), pytest.raises(ValueError, match=f"variant '{missing}' does not run"):
        q @ q


def test_new_sizes_and_scales_compile_nothing(opencl):
    rng = np.random.default_rng(0)

    def work(n):
        a, b = random_qarray(rng, "uint8", (n, n + 2)), random_qarray(rng, "int8", (n + 2, n), offset=False)
        (a @ b + float(n)).dequantize()

    work(25)
    known = len(_devices.named(opencl).programs.built)
    for n in (27, 29, 31):  # all of one class of shape
        work(n)
    assert len(_devices.named(opencl).programs.built) == known


@pytest.mark.parametrize("name", OPENCL)
def test_threads_share_arrays(name):
    rng = np.random.default_rng(0)
    weights = random_qarray(rng, "int8", (90, 70))
    inputs = [random_qarray(rng, "uint8", (50, 90)) for _ in range(64)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: untraced(lambda: (x @ weights).codes, name), inputs))
    for x, codes in zip(inputs, found):
        assert_equal(codes, steps(x) @ steps(weights))


def test_small_examples_never_wait_for_a_driver():
    """Loading one and compiling would pass Hypothesis's deadline."""
    shown = script("""
        import sys, numpy as np, qarray as qa
        for n in range(100):
            q = qa.quantize(np.arange(n * 5.0).reshape(n, 5), "uint8")
            np.asarray(q @ q.T + 1)
        print("pyopencl" in sys.modules)
    """)
    assert shown.strip() == "False"


def test_info(tmp_path):
    shown = python("-m", "qarray", "info", QARRAY_TUNING=tmp_path / "absent.json")
    assert all(f"\n{device}: " in shown for device in qa.devices())
    products = re.findall(r"product: (\w+) \(of (\w+)", shown)
    assert len(products) == len(qa.devices()) - 1 and all(used == best for used, best in products)


def test_kernels_that_count_in_64_bits(opencl, monkeypatch):
    """As arrays of over 2**31 elements get."""
    monkeypatch.setattr("qarray.cl.codegen.geometry._NARROW", 0)
    rng = np.random.default_rng(0)
    # Plans are cached by shape, and no other test has this one.
    a = random_qarray(rng, "int8", (43, 59), offset=False)
    assert_equal((a @ a.T).codes, steps(a) @ steps(a).T)
    assert_equal(a.max(0).codes, a.codes.max(0))
    assert any(
        "#define WIDE 1" in program.source
        for program, _ in _devices.named(opencl).programs.built
        if program.kernel in ("matmul", "streamed")
    )


def test_to_device_takes_the_array_apis_stream():
    q = qa.QArray([1, 2], 1)
    assert q.to_device("numpy", stream=None).tolist() == [1, 2]
    with pytest.raises(ValueError, match="stream must be None"):
        q.to_device("numpy", stream=1)
