"""A short run of `tests/long/sizes.py bounded`: new shapes and scales leave nothing behind."""

import sys

import pytest
from conftest import OPENCL
from long.sizes import MB, Usage, churn, unbounded


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", OPENCL[:1])
def test_memory_the_queue_and_programs_stay_bounded(name):
    assert unbounded(list(churn(name, 4000)), 32 * MB) == []


def test_steady_growth_is_noticed():
    leaking = [Usage(400 * n, 10 * MB * n, 400 * n, n) for n in range(1, 11)]
    assert unbounded(leaking, 32 * MB) == ["resident", "queued", "programs"]
