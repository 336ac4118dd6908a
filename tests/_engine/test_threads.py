"""Arrays shared by threads behave as ndarrays do."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import OPENCL
from truth import assert_equal, untraced

import qarray as qa
from qarray._ir.buffer import Buffer

DEVICES = ["numpy", "auto", *OPENCL]


@pytest.fixture(autouse=True)
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def together(works, devices):
    with ThreadPoolExecutor(len(works)) as pool:
        list(pool.map(untraced, works, devices))


@pytest.mark.parametrize("writer", DEVICES)
def test_a_write_that_lands_while_weights_are_packed(writer, monkeypatch):
    """The worst order, made certain: the write comes after the packing, and before that is stored."""
    device = [*OPENCL, "numpy"][0]
    x, w = qa.QArray(np.ones((9, 200), np.uint8), 1, 3), qa.QArray(np.ones((200, 200), np.int8), 1)
    remember = Buffer.remember

    def overtaken(self, key, make, *rest):
        def made():
            result = make()
            if self is w._tensor.codes.buffer:
                together([lambda: w.__setitem__(7, w[7, 0] + 1)], [writer])
            return result

        return remember(self, key, made, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Buffer, "remember", overtaken)
        untraced(lambda: x @ w, device)
    assert_equal(untraced(lambda: x @ w, device).codes, np.full((9, 200), -2) @ w.codes.astype(int))


@pytest.mark.parametrize("writer", DEVICES)
def test_products_see_the_last_write(writer):
    device, x = [*OPENCL, "numpy"][0], qa.QArray(np.ones((9, 200), np.uint8), 1)
    w, bias = qa.QArray(np.ones((200, 200), np.int8), 1), qa.QArray(np.zeros(200, np.int32), 1)
    for turn in range(60):
        done = threading.Event()

        def multiply(done=done):
            while not done.is_set():
                qa.matmul(x, w, bias=bias)

        def write(turn=turn, done=done):
            try:
                for j in range(3):
                    w[j], bias[j] = turn, turn
            finally:
                done.set()

        together([multiply, write], [device, writer])
        found = untraced(lambda: qa.matmul(x, w, bias=bias), device)
        assert_equal(found.codes[0], 197 + 3 * turn + np.r_[[turn] * 3, [0] * 197])


@pytest.mark.parametrize("storage", ["int4", "int8"])
@pytest.mark.parametrize("how", ["slice", "indices", "mask"])
@pytest.mark.parametrize("devices", [["numpy"] * 4, (DEVICES * 2)[-4:]], ids=["host", "mixed"])
def test_neighbours_lose_no_write(storage, how, devices):
    q, rows = qa.QArray(np.zeros((4000, 4), np.int8), 1, storage=storage), np.arange(4000)

    def writer(column):
        def write():
            for value in np.arange(60) % 15 - 7.0:
                if how == "mask":
                    np.add(qa.QArray(np.int8(0), 1), value, out=q, where=np.arange(4) == column)
                else:
                    q[rows if how == "indices" else slice(None), column] = value
                assert (q[:, column].codes == value).all()

        return write

    together([writer(column) for column in range(4)], devices)
