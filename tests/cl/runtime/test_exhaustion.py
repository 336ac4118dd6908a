"""Running out of memory, Ctrl-C, and a kernel that will not build: arrays stay whole and the library usable."""

import ast
import sys

import pytest
from children import script
from conftest import OPENCL

pytestmark = pytest.mark.skipif(not OPENCL or sys.platform != "linux", reason="needs OpenCL, on Linux")

START = f"""
    import os, signal, warnings
    import numpy as np, qarray as qa
    from qarray import _devices

    name = {str(OPENCL[0]) if OPENCL else None!r}
    qa.set_options(device=name)
    backend, grid = _devices.named(name), qa.QType("uint8", 1, 3)
    codes = np.random.default_rng(0).integers(3, 100, (600, 400), np.uint8)
    q = qa.QArray(codes, 1, 3).to_device(name)

    def assert_usable():
        assert np.array_equal(q.codes, codes)
        assert np.array_equal(qa.add(q, q, qtype=grid).codes, 2 * codes - 3)

    assert_usable()
"""


def test_more_than_one_allocation_may_hold():
    asking = """
        largest = backend._pool.largest
        try:
            qa.add(np.broadcast_to(q[0, :1], largest + 1), 1, qtype=grid)
        except MemoryError as error:
            print(f"{largest + 1:,}" in str(error) and f"{largest:,}" in str(error))
        assert_usable()
    """
    assert script(START, asking).split() == ["True"]


def test_running_out_frees_the_pool_and_retries_before_it_raises():
    """A CPU device's memory is the process's, so that is limited. A GPU's is really filled."""
    filling = """
        import resource
        unit = 1 << 26 if backend.shares_host else 1 << 30
        if backend.shares_host:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 16 * unit, resource.RLIM_INFINITY))
        backend._pool._most_kept = 1000 * unit  # so that only a failure empties it
        held = []
        try:
            while len(held) < 1000:
                held.append(qa.empty(unit, grid))
        except MemoryError as error:
            print(len(held) > 4, f"{unit:,}" in str(error))
        del held[-3:]
        held += [qa.empty(unit, grid) for _ in range(3)]
        del held[-3:]
        assert backend._pool._kept_bytes >= 3 * unit
        larger = qa.empty(2 * unit, grid)
        print(backend._pool._kept_bytes - 2 * unit)
        del held, larger
        assert_usable()
    """
    assert script(START, filling).split() == ["True", "True", "0"]


def test_a_retry_drops_derived_data_and_takes_little_memory():
    retrying = """
        import tracemalloc
        buffer, many = q._tensor.codes.buffer, [[] for _ in range(200000)]
        buffer.derived = {"packed": None}
        tracemalloc.start()
        print(backend._pool.retried(MemoryError(), lambda: buffer.derived, "it"), tracemalloc.get_traced_memory()[1])
    """
    derived, peak = script(START, retrying).split()
    assert derived == "{}" and int(peak) < 200000


@pytest.mark.parametrize("where", ["name", "'numpy'"])
def test_ctrl_c_at_every_step(where):
    """A real SIGINT, sent at the first, second, third... write of an operation that takes several."""
    interrupting = f"""
        from qarray._ir.buffer import Buffer
        qa.set_options(device={where})
        left = [-1]

        def interrupting(method):
            def counted(*args):
                left[0] -= 1
                if left[0] == 0:
                    os.kill(os.getpid(), signal.SIGINT)
                return method(*args)
            return counted

        Buffer.on, Buffer.write = interrupting(Buffer.on), interrupting(Buffer.write)
        w = qa.QArray(np.eye(600, dtype=np.int8), 1)
        interrupted = 0
        for count in range(1, 200):
            out = qa.QArray(np.zeros((400, 600), np.uint8), 1, 3)
            left[0] = count
            try:
                q.T @ w
                qa.matmul(q.T, w, out=out)
            except KeyboardInterrupt:
                interrupted += 1
            else:
                break
            finally:
                left[0] = -1
            assert not out.codes.any() or np.array_equal(out.codes, codes.T), count
        assert np.array_equal(out.codes, codes.T)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert_usable()
        print(interrupted)
    """
    assert int(script(START, "signal.signal(signal.SIGINT, signal.default_int_handler)", interrupting)) >= 4


def test_a_portable_kernel_that_does_not_build():
    breaking = """
        from qarray.cl.codegen import writer
        read = writer.kernel_file
        writer.kernel_file = lambda file: "#error broken" if file == "reduce/folds.cl" else read(file)
        with qa.options(device="auto"), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for _ in range(3):
                assert np.array_equal(q.sum(0), (codes - 3).sum(0)) and q.max() == codes.max() - 3
        try:
            q.sum(0)
        except RuntimeError as error:
            print(([str(warning.message) for warning in warned], str(error)))
        assert_usable()
    """
    (warning,), error = ast.literal_eval(script(START, breaking))
    assert "newer driver" in warning and "NumPy" in warning and "could not build the reduce kernel" in error


@pytest.mark.parametrize("code", ["OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "MEM_OBJECT_ALLOCATION_FAILURE"])
def test_a_launch_that_runs_out_is_retried_without_packed_weights(code):
    failing = f"""
        import pyopencl as cl
        from qarray._engine import planning

        backend.features -= {{"direct"}}
        backend.programs.built.clear()
        planning.forget()
        w = qa.QArray(codes.T.astype(np.int8), 1)
        expected = (codes - 3.0) @ codes.T
        assert np.array_equal((q @ w).codes, expected) and w._tensor.codes.buffer.derived
        record = cl._cl._ErrorRecord(msg="", code=cl.status_code.{code}, routine="clEnqueueNDRangeKernel")
        failures, built = [0], backend.programs.kernel

        def kernel(*description):
            def launch(*args):
                failures[0] -= 1
                if failures[0] >= 0:
                    raise (cl.MemoryError if record.code() == -4 else cl.RuntimeError)(record)
                built(*description)(*args)
            return launch

        backend.programs.kernel = kernel
        planning.forget()
        failures[0] = 1
        assert_usable()
        assert not w._tensor.codes.buffer.derived
        failures[0] = 2
        try:
            qa.add(q, q, qtype=grid)
        except MemoryError as error:
            print("no room" in str(error))
        assert np.array_equal((q @ w).codes, expected)
    """
    assert script(START, failing).strip() == "True"
