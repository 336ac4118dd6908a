"""Drawn programs, compiled, against plain NumPy."""

import numpy as np
from drawn_programs import arguments, programs
from hypothesis import given, note, settings
from truth import assert_equal

import qarray as qa


def check(source, layout):
    note(source)
    scope, rng = {"np": np}, np.random.default_rng(1)
    exec(source, scope)
    compiled = qa.compile(scope["program"], strict=True)
    for _ in range(3):
        ours, theirs = arguments(rng, *layout)
        for found, expected in zip([*compiled(*ours), *ours[:3]], [*scope["program"](*theirs), *theirs[:3]], strict=True):
            assert_equal(np.asarray(found), np.asarray(expected))


@given(programs())
def test_on_each_device(device, program):
    check(*program)


@settings(max_examples=25 * settings.default.max_examples)
@given(programs(most_lines=16))
def test_many_on_the_reference(host, program):
    check(*program)
