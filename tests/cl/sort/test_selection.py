import numpy as np
import pytest
from guards import Guards
from truth import F32, assert_equal, random_qarray, values

import qarray as qa

# One part, several parts, and merges of ragged runs.
SIZES = [
    (5, 1, 1),
    (70, 33, 5),
    (3, 1000, 10),
    (2, 9001, 128),
    (1, 200_003, 7),
    (3, 700, 129),
    (2, 13003, 1500),
    (2, 9003, 9003),
]


def assert_ranks(x, real, k):
    assert_equal(qa.topk(x, k).indices, np.argsort(-real, kind="stable")[..., :k])


def assert_ranks_every_size(make):
    rng = np.random.default_rng(0)
    for rows, n, k in SIZES:
        assert_ranks(*make(rng, (rows, n)), k)


def few_values(rng, shape):
    return (q := random_qarray(rng, "int8", shape)), values(q)


def floats(rng, shape):
    return (x := rng.normal(size=shape).astype(F32)), x


@pytest.mark.parametrize("make", [few_values, floats])
def test_every_size(device, make):
    assert_ranks_every_size(make)


def test_every_size_by_work_groups(gpu_sizes):
    assert_ranks_every_size(floats)


def test_more_keys_reach_the_first_bound_than_there_is_room_for(gpu_sizes):
    """A few work-items have all the large values, so the others' greatest are a poor bound."""
    x = np.random.default_rng(0).random((2, 1 << 16), F32)
    x.reshape(2, -1, 256, 4)[:, :, :99] += 1
    assert_ranks(x, x, 100)


def test_rising_and_equal_values(device):
    for x in (np.arange(40000, dtype=F32).reshape(2, -1), np.zeros((2, 20000), F32)):
        assert_ranks(x, x, 20)


def test_nothing_is_written_past_the_result(opencl, monkeypatch):
    guards = Guards(opencl, monkeypatch)
    assert_ranks_every_size(floats)
    assert guards.are_whole()


@pytest.mark.parametrize("storage", ["int16", "float16", "bfloat16"])
def test_a_gpu_sorts_any_storage(opencl, storage):
    if not opencl.startswith("gpu"):
        pytest.skip("a CPU leaves it to NumPy")
    x = np.random.default_rng(0).normal(size=(300, 7, 3))
    x[5, 2] = np.nan if "float" in storage else 0
    q = qa.quantize(x, storage)
    for axis in (0, -1, None):
        with qa.trace() as ran:
            found, order = np.sort(q, axis), np.argsort(q, axis)
        assert {event.device for event in ran.events} == {opencl}
        assert_equal(np.asarray(found), np.sort(np.asarray(q), axis))
        assert_equal(order, np.argsort(np.asarray(q), axis, kind="stable"))
