"""Drawn programs, compiled, against plain NumPy."""

import numpy as np
import pytest
from drawn_programs import ARGUMENTS, arguments, programs
from hypothesis import given, settings
from truth import assert_equal

import qarray as qa
from qarray._ir.buffer import Buffer
from qarray._reference import NUMPY


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """The reference's new memory holds what no program computes, so that reading it shows."""
    allocator = lambda n: lambda _: Buffer(n, np.full(n, 0x7F, np.uint8), None, None, NUMPY)  # noqa: E731
    monkeypatch.setattr(NUMPY, "allocator", allocator)


def check(source, layout):
    scope, rng = {"np": np}, np.random.default_rng(1)
    exec(source, scope)
    compiled = qa.compile(scope["program"], strict=True)
    for _ in range(3):
        ours, theirs = arguments(rng, *layout)
        for found, expected in zip(
            [*compiled(*ours), *ours[:3]], [*scope["program"](*theirs), *theirs[:3]], strict=True
        ):
            assert_equal(np.asarray(found), np.asarray(expected))


@given(programs())
def test_on_each_device(device, program):
    check(*program)


@settings(max_examples=25 * settings.default.max_examples)
@given(programs(most_lines=16))
def test_many_on_the_reference(host, program):
    check(*program)


REWRITTEN = [
    "v = c.copy(); v[v > t] = 1; c[...] = v; return [v * 1]",
    "v = c + c; w = v.copy() * 2; row = v[i, ...]; v[...] = b; return [row * 1, np.maximum(w, v)]",
]


@pytest.mark.parametrize("body", REWRITTEN)
def test_readers_of_an_intermediate_that_is_written_again(device, body):
    check(f"def program({ARGUMENTS}): {body}", ((37, 19), ("ndarray",) * 3, False))
