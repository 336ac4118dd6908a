import functools

import numpy as np
import pytest
import truth
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, saturates, steps, values

import qarray as qa


@pytest.mark.parametrize("key", [np.s_[:, :], np.s_[1:, 3:-2], np.s_[::-1, ::3]], ids=["whole", "odd start", "strided"])
@saturates
def test_writing_nibbles_leaves_their_neighbours(device, key):
    check_writing(key)


@saturates
def test_writing_nibbles_with_work_groups(gpu_sizes):
    check_writing(np.s_[1:, 3:-2])


def check_writing(key):
    rng = np.random.default_rng(0)
    q = random_qarray(rng, "int4", (700, 101), 0)
    codes, view = q.codes.copy(), q[key]
    codes[key] = np.clip(2 * steps(view) + view.offset[:, None], -8, 7)
    view += view
    assert_equal(q.codes, codes)


def test_arithmetic_widens(device):
    q = random_qarray(np.random.default_rng(1), "uint4", (5, 33))
    assert (q * q).qtype.storage == "int32" and (-q).qtype.storage == "uint4"
    assert_within_half_a_step(q * q, values(q) ** 2)
    assert_equal(values(-q.T), -values(q).T)
    assert_equal(values(q[[4, 0], ::2]), values(q)[[4, 0], ::2])


def test_integer_products_of_nibbles_are_exact(device):
    rng = np.random.default_rng(2)
    a, b = random_qarray(rng, "uint4", (9, 37)), random_qarray(rng, "int4", (37, 21), 1)
    assert_equal((a @ b).codes, steps(a) @ steps(b))
    x, w = random_qarray(rng, "uint4", (1, 3, 5, 5)), random_qarray(rng, "int4", (2, 3, 3, 3))
    assert_equal(qa.nn.conv2d(x, w).codes, truth.convolution(steps(x), steps(w)))
    assert_equal(qa.nn.max_pool2d(x, 2).codes, truth.windows(x.codes, (2, 2), (2, 2)).max((4, 5)))


@pytest.mark.parametrize(
    ("storage", "axis", "block_size", "rows", "columns"),
    [("int4", 0, 32, 13, 1), ("uint4", 1, 32, 1, 13), ("int4", 1, 5, 13, 1), ("int8", 0, None, 1, 13)],
)
def test_floats_times_weights(device, storage, axis, block_size, rows, columns):
    rng = np.random.default_rng(3)
    w = random_qarray(rng, storage, (300, 75), axis, block_size, offset=storage == "uint4")
    x, y = rng.normal(size=(rows, 300)).astype(F32), rng.normal(size=(75, columns)).astype(F32)
    with qa.trace() as ran:
        pairs = [(x @ w, x.astype(float) @ values(w)), (w @ y, values(w) @ y.astype(float))]
    assert {event.op for event in ran.events} - {"pack_left"} == {"matmul"}
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=5e-6 * np.abs(expected).max())


@functools.cache
def large_matrix():
    return random_qarray(np.random.default_rng(4), "int4", (4096, 4096), 0, 32)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_int4_matrix_stays_small(device, transposed, monkeypatch):
    rng, floats = np.random.default_rng(4), 4096 * 4096 * 4
    w = large_matrix().to_device(device)
    assert w.nbytes <= 0.17 * floats and w._tensor.codes.buffer.nbytes == w.size // 2
    w, x = w.T if transposed else w, rng.normal(size=(8, 4096)).astype(F32)
    x @ w
    with truth.peak_memory(device, monkeypatch) as peak:
        results = x @ w, x[0] @ w
    assert results[0].nbytes <= peak[0] < 0.1 * floats
    expected = x @ values(w[:, :40])
    for found, wanted in zip(results, (expected, expected[0])):
        np.testing.assert_allclose(found[..., :40], wanted, atol=1e-5 * np.abs(expected).max())
