import numpy as np
import pytest
from guards import Guards
from truth import assert_equal, random_qarray, values

import qarray as qa

# Around the ends of a vector, of the short rows, of one set of counters, and of one part.
LENGTHS = [1, 2, 15, 16, 17, 48, 49, 255, 1023, 1027, 2049, 65536, 65537, 140001]


def assert_sorts(q, axis=-1):
    with qa.trace() as ran:
        found = np.sort(q, axis)
    assert {event.device for event in ran.events} == {found.device} and "sort" in {event.op for event in ran.events}
    assert found.qtype == q.qtype and found.flags.c_contiguous
    assert_equal(found.codes, np.sort(q.codes, axis))


def assert_sorts_every_length(storage):
    rng = np.random.default_rng(0)
    for n in LENGTHS:
        q = random_qarray(rng, storage, (3 if n > 2000 else 131, n))
        q[0], q[1, ::3] = values(q).max(), values(q).min()
        assert_sorts(q[1:])
        assert_sorts(q[0])


@pytest.mark.parametrize("storage", ["uint8", "int8"])
def test_rows_of_every_length(device, storage):
    assert_sorts_every_length(storage)


def test_rows_by_work_groups(gpu_sizes):
    assert_sorts_every_length("int8")


@pytest.mark.parametrize("storage", ["int8", "int4", "uint4"])
def test_any_axis_of_any_view(device, storage):
    q = random_qarray(np.random.default_rng(1), storage, (7, 53, 67), 0)
    for view in (q, q[::-1, 3:, ::2], np.broadcast_to(q[:, :1], q.shape)):
        assert_sorts(view, 1)
        assert_sorts(view, 2)
    assert_sorts(q[3].T, None)


def test_nothing_is_written_past_the_result(opencl, monkeypatch):
    guards = Guards(opencl, monkeypatch)
    for n in (17, 77, 65539):
        assert_sorts(random_qarray(np.random.default_rng(n), "uint8", (3, n)))
    assert guards.are_whole()


@pytest.mark.parametrize("bad", [{"kind": "bogo"}, {"kind": "stable", "stable": True}, {"order": "a"}])
def test_bad_arguments_raise_as_in_numpy(bad):
    with pytest.raises(ValueError):
        np.sort(qa.quantize([3, 1, 2]), **bad)
