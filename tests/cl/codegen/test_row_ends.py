"""The last, partial vector of a row, which a CPU loads whole and stores in pieces."""

import sys

import numpy as np
import pytest
from children import script
from conftest import OPENCL
from truth import assert_equal, random_qarray, steps, values

import qarray as qa

BESIDE_A_FORBIDDEN_PAGE = """
import ctypes, mmap
import numpy as np, qarray as qa
memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + 2 * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
qa.set_options(device={device!r})
for dtype in (np.float16, np.float32):
    floats = memory[: 2 * mmap.PAGESIZE].view(dtype)
    floats[:] = np.arange(floats.size) % 100
    for n in range(1000, 1017):
        assert (qa.quantize(floats[-n:], "int8", scale=1).codes == floats[-n:]).all()
print("read")
"""


@pytest.mark.parametrize("storage", ["uint8", "int16", "int32", "int4"])
def test_rows_of_every_length_leave_their_neighbours(opencl, storage):
    rng = np.random.default_rng(0)
    source = random_qarray(rng, storage, (130, 41))
    for n in range(8, 34):
        target = qa.zeros((130, 40), source.qtype)
        expected = target.codes.copy()
        target[:, 2 : n + 2], expected[:, 2 : n + 2] = source[:, 1 : n + 1], source.codes[:, 1 : n + 1]
        assert_equal(target.codes, expected)
        assert_equal(source[:, :n].argmin(1), steps(source)[:, :n].argmin(1))
        assert_equal(source[:, :n].dequantize(), values(source)[:, :n])


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("name", [name for name in OPENCL if name.startswith("cpu")])
def test_an_array_may_end_where_memory_does(name):
    assert "read" in script(BESIDE_A_FORBIDDEN_PAGE.format(device=str(name)))


@pytest.mark.parametrize("count", [2**22, 2**22 + 1, 2**23, 2**23 + 2**16])
def test_sums_and_positions_on_either_side_of_32_bits(device, count):
    for dtype, usual, last in ((np.uint8, 255, 254), (np.int8, -127, -128)):
        codes = np.full(count, usual, dtype)
        codes[-1] = last
        q = qa.QArray(codes, 1)
        assert (q.sum(), q.argmin(), q.argmax()) == (np.float32(usual * (count - 1) + last), count - 1, 0)
