"""Kernels that are called directly: every group runs once, whatever the calling thread's state."""

import numpy as np
import pytest
from children import script
from conftest import OPENCL
from truth import F32, assert_equal, random_qarray, steps, values

from qarray import _devices
from qarray.cl.drivers import host

DIRECT = [name for name in OPENCL if "direct" in _devices.named(name).features]
pytestmark = pytest.mark.skipif(not DIRECT, reason="needs PoCL on x86-64 Linux")

START = """
    import ctypes, os, threading, time
    import numpy as np, qarray as qa
    from qarray import _devices
    from qarray.cl.runtime import queue, team

    backend = _devices.named(os.environ["QARRAY_DEVICE"])
    backend._enqueue = None  # so that any use of the queue fails
"""


@pytest.mark.parametrize("members", [1, 2, 7])
def test_every_group_runs_once(members):
    """A group that ran twice or not at all would leave another count. Pauses let the members fall asleep."""
    counting = f"""
        os.sched_getaffinity = lambda _: range({members})
        backend._units = {members}
        backend.tuning = backend.tuning._replace(span=16)
        one, rng = qa.QArray([1], 1), np.random.default_rng(0)
        counts = [qa.zeros(16 * groups, qa.QType("int32", 1)) for groups in (1, 2, 3, 7, 8, 61, 70000)]
        for turn in range(3000):
            for count in counts[: 7 if turn < 5 else 6]:
                count += one
            if turn % 50 == 0:
                time.sleep(rng.uniform(0, 0.002))
        print(queue._teams[0].size, *(np.unique(count.codes) for count in counts))
    """
    found = script(START, counting, QARRAY_DEVICE=DIRECT[0], POCL_AFFINITY=0 if members > 2 else None)
    assert found.split() == [str(members), *["[3000]"] * 6, "[5]"]


def test_a_caller_that_flushes_subnormals_and_has_little_stack():
    calling = """
        tiny, w = qa.quantize(np.full(99999, 3e-40, np.float32), "float32"), qa.QArray(np.ones((700, 700), np.int8), 1)
        work = lambda: ((tiny + tiny).codes.view(np.int32), (w @ w).codes)
        expected, libm, state = work(), ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()

        def flushing():
            libm.fegetenv(state)
            state[7] |= 0x8040  # MXCSR's bits for flushing
            libm.fesetenv(state)
            same = all(np.array_equal(*pair) for pair in zip(work(), expected))
            print(same, expected[0].all(), not np.float32(1e-30) * np.float32(1e-10))

        threading.stack_size(1 << 16)
        threading.Thread(target=flushing).start()
    """
    assert script(START, calling, QARRAY_DEVICE=DIRECT[0]).split() == ["True"] * 3


@pytest.mark.skipif("amx" not in host.instructions(), reason="needs AMX")
def test_a_caller_keeps_its_own_tile_shapes():
    """llama.cpp configures AMX once in each thread, and dies of SIGILL if it later finds the tiles released."""
    calling = """
        import mmap, struct
        code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        code.write(bytes.fromhex("c4e2784907c3 c4e2794907c3"))  # ldtilecfg (%rdi); ret; sttilecfg (%rdi); ret
        start = ctypes.addressof(ctypes.c_char.from_buffer(code))
        load, store = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(start + at) for at in (0, 6))
        qa.set_options(variant="amx")
        w, found = qa.QArray(np.ones((40, 40), np.int8), 1), ctypes.create_string_buffer(64)
        for shapes in (struct.pack("B15xH30xB15x", 1, 32, 5), bytes(64)):  # one tile of 5 rows of 32 bytes; none
            load(shapes)
            is_right = ((w @ w).codes == 40).all()
            store(found)
            print(is_right, found.raw == shapes)
    """
    assert script(START, calling, QARRAY_DEVICE=DIRECT[0]).split() == ["True"] * 4


def test_idle_members_sleep():
    resting = """
        q = qa.QArray(np.ones(1 << 20, np.int8), 1)
        before = set(os.listdir("/proc/self/task"))
        q + q
        def states():
            found = []
            for thread in set(os.listdir("/proc/self/task")) - before:
                try:
                    found.append(open(f"/proc/self/task/{thread}/stat").read().rpartition(") ")[2][0])
                except OSError:  # a compiler's, which has ended
                    pass
            return found
        while "R" in states():
            time.sleep(0.05)
        print(len(states()) >= queue._teams[0].size or queue._teams[0].size == 1)
    """
    assert script(START, resting, QARRAY_DEVICE=DIRECT[0]).strip() == "True"


@pytest.mark.parametrize("lacking", [(), ("direct",)], ids=["directly", "queued"])
def test_both_ways_give_the_same(opencl, without, lacking):
    backend, rng = without(*lacking), np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (301, 320)), random_qarray(rng, "int8", (320, 700), offset=False)
    found = a @ b
    assert bool(backend._in_flight) == ("direct" not in backend.features)
    assert_equal(found.codes, steps(a).astype(float) @ steps(b))
    assert_equal(b.sum(0), steps(b).sum(0).astype(F32) * b.scale)
    x = rng.normal(size=(320, 700)).astype(F32)
    assert_equal(b + x, values(b) + x)


def test_with_no_cache_the_queue_is_used():
    adding = "import numpy as np, qarray as qa; q = qa.QArray(np.ones(99999, np.int8), 1); print(q.sum())"
    assert script(adding, QARRAY_DEVICE=DIRECT[0], POCL_KERNEL_CACHE=0).strip() == "99999.0"
