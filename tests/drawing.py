"""The testing kit's strategies, narrowed so that all the examples of a kernel test share their programs.

A zero offset is compiled out of a kernel, and each kind of stride is compiled in.
"""

from hypothesis import strategies as st
from truth import limits

from qarray.testing import qarrays, qtypes


def with_offset(storage):
    low, high = limits(storage)
    offsets = st.integers(low, high) | st.sampled_from([3, high // 2, high, low])
    return qtypes(storage=storage, offset=offsets.map(lambda offset: offset or 1))


def vectors(storage, size):
    return qarrays(shape=size, qtype=with_offset(storage), views=False)
