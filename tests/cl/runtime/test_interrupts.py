"""Ctrl-C ends long work, and is never lost. What would otherwise take hours is interrupted, so nothing is timed."""

import signal
import sys
import time

import pytest
from children import finish, script, source, start
from conftest import OPENCL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals")

START = """
    import os, signal, threading
    import numpy as np, qarray as qa
    from qarray import _devices

    signal.signal(signal.SIGINT, signal.default_int_handler)
    name = os.environ["QARRAY_DEVICE"]

    def interrupted(work, when=lambda: None):
        '''The signal comes half a second after `when` returns.'''
        threading.Thread(target=lambda: (when(), threading.Event().wait(0.5), os.kill(os.getpid(), 2))).start()
        try:
            work()
            qa.synchronize()
        except KeyboardInterrupt:
            return True
"""
ENDLESS = """
    ones = qa.QArray(np.ones(1 << 16, np.int8), 1)
    endless = lambda n: np.broadcast_to(ones, (n, n, 1 << 16)).max()
    assert endless(9) == 1
"""


@pytest.mark.parametrize("name", ["numpy", *OPENCL[:1]])
def test_long_work(name):
    stopping = "print(interrupted(lambda: endless(1 << 14 if name != 'gpu' else 1 << 16)), endless(9))"
    assert script(START, ENDLESS, stopping, QARRAY_DEVICE=name).split() == ["True", "1.0"]


@pytest.mark.parametrize("name", ["numpy", *OPENCL[:1]])
def test_a_long_write_leaves_its_target_as_it_was(name):
    writing = """
        row = qa.QArray(np.ones((2, 8192), np.int8), 1)[0]
        w = qa.QArray(np.ones((8192, 8192), np.int8), 1)
        out = qa.QArray(np.full((1 << {"gpu": 19, "numpy": 13}.get(name, 16), 8192), 7, np.int8), 1)
        begun, store = threading.Event(), qa._engine.job.Job._launch
        with qa.options(variant=None if name == "numpy" else "portable"):
            qa.matmul(np.broadcast_to(row, (99, 8192)), w, out=out[:99].copy())
            qa._engine.job.Job._launch = lambda *args: (begun.set(), store(*args))
            print(interrupted(lambda: qa.matmul(np.broadcast_to(row, out.shape), w, out=out), begun.wait))
        print(out.min(), out.max())
    """
    assert script(START, writing, QARRAY_DEVICE=name).split() == ["True", "7.0", "7.0"]


STUCK = """
    from qarray.cl.runtime import kernel_cache
    q, release, compiling = qa.QArray(np.ones(99999, np.int8), 1), threading.Event(), threading.Event()
    build = kernel_cache.kernel
    kernel_cache.kernel = lambda *args: (compiling.set(), release.wait(), build(*args))[2]
"""


@pytest.mark.parametrize("name", OPENCL[:1])
def test_a_compiler_that_does_not_return(name):
    waiting = """
        print(interrupted(lambda: np.add(q, q, out=q), compiling.wait), (q.codes == 1).all())
        release.set()
        q += q
        print((q.codes == 2).all())
    """
    assert script(START, STUCK, waiting, QARRAY_DEVICE=name).split() == ["True"] * 3


@pytest.mark.parametrize("name", OPENCL[:1])
@pytest.mark.parametrize("work", ["endless(1 << 14 if name != 'gpu' else 1 << 16)", "q + q"])
def test_an_interrupted_program_ends(name, work):
    setup = source(START, ENDLESS, STUCK if "q" in work else "")
    child = start("-c", source(setup, "print(flush=True)", work), QARRAY_DEVICE=name)
    child.stdout.readline()
    time.sleep(0.5)
    child.send_signal(signal.SIGINT)
    with pytest.raises(AssertionError, match="KeyboardInterrupt"):
        finish(child, 120)
    assert child.returncode == -signal.SIGINT


@pytest.mark.parametrize("name", OPENCL[:1])
def test_an_interrupted_compiler_does_not_return_into_the_shutdown(name):
    """The compilation is a new one, the signal comes as it starts, and the shutdown would outlast it."""
    ending = """
        import sys, time
        from qarray.cl.runtime import kernel_cache

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(2)

        sys.modules["slow"], q = Slow(), qa.QArray(np.ones(99999, np.int8), 1)
        build = kernel_cache.kernel

        def interrupting(context, hardware, program, *rest):
            threading.Timer(0.02, os.kill, (os.getpid(), 2)).start()
            unique = f"{program.source} typedef int t{time.time_ns()};"
            return build(context, hardware, program._replace(source=unique), *rest)

        kernel_cache.kernel = interrupting
        q + q
        time.sleep(60)
    """
    child = start("-c", source(START, ending), QARRAY_DEVICE=name)
    with pytest.raises(AssertionError, match="KeyboardInterrupt"):
        finish(child, 120)
    assert child.returncode == -signal.SIGINT


@pytest.mark.parametrize("name", ["auto", *OPENCL[:1]])
def test_no_interrupt_is_swallowed(name):
    """An exception raised in a finalizer is only reported, to `sys.unraisablehook`."""
    looping = """
        import random, sys
        q, swallowed = qa.QArray(np.ones(99, np.int8), 1), []
        sys.unraisablehook = lambda report: swallowed.append(repr(report.object))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        q + q
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                while not swallowed:
                    q + q
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        other = threading.Thread(target=lambda: print(swallowed, (q + q).dequantize().sum().round()))
        other.start()
        other.join()
    """
    assert script(START, looping, QARRAY_DEVICE=name).split() == ["[]", "198.0"]
