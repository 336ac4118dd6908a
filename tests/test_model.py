"""A state machine of views, writes, operations and copies, beside a model made of plain ndarrays."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import truth
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from truth import F32, assert_equal, assert_within_half_a_step, saturates, seeds

import qarray as qa

SIDE = 6


class Pair(NamedTuple):
    """A QArray and its model. The model's arrays share memory wherever the QArray should."""

    q: qa.QArray
    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray

    @staticmethod
    def of(q):
        return Pair(q, q.codes.astype(int), *(x.copy() for x in truth.parameters(q.qtype, q.shape)))

    def values(self):
        return (self.codes - self.offset).astype(F32) * self.scale

    def viewed(self, view):
        return Pair(*map(view, self))

    def write(self, real, rounding, key=...):
        with np.errstate(all="ignore"):
            t = np.broadcast_to(real, self.codes[key].shape) / self.scale[key]
        storage = self.q.qtype.storage
        found = [truth.code(x, int(z), storage, rounding) for x, z in zip(t.flat, self.offset[key].flat)]
        self.codes[key] = np.reshape(found, t.shape)


def machine(storage, layout):
    class Machine(RuleBasedStateMachine):
        @initialize(rng=seeds)
        def start(self, rng):
            self.pairs = [Pair.of(truth.random_qarray(rng, storage, (SIDE, SIDE), *layout))]

        def pick(self, data):
            return data.draw(st.sampled_from(self.pairs[::-1]))

        def window(self, data, shape):
            """A view of that shape, anywhere in the first array and either way up."""
            key = []
            for n in shape:
                step = data.draw(st.sampled_from([1, -1, 2] if 2 * n <= SIDE else [1, -1]))
                start = data.draw(st.integers(0, SIDE - n * abs(step)))
                key.append((slice(start, start + n * abs(step)), slice(None, None, step)))
            whole = self.pairs[0].viewed(data.draw(st.sampled_from([np.transpose, lambda x: x])))
            whole = whole.viewed(lambda x: x[(*[0] * (2 - len(shape)), ...)])
            for part in zip(*key):
                whole = whole.viewed(lambda x, part=part: x[part])
            return whole

        @rule(data=st.data())
        def view(self, data):
            pair = self.pick(data)
            key = data.draw(hnp.basic_indices(pair.q.shape, min_dims=1))
            view = data.draw(st.sampled_from([lambda x: x[key], np.transpose, np.flip]))
            self.pairs.append(pair.viewed(view))

        @rule(data=st.data())
        def assign_overlapping(self, data):
            target = self.pick(data)
            source = self.window(data, target.q.shape)
            target.q[...] = source.q
            target.write(source.values(), "half_even")

        @rule(data=st.data(), ufunc=st.sampled_from([np.add, np.multiply]))
        def update_in_place(self, data, ufunc):
            target = self.pick(data)
            other = self.window(data, target.q.shape)
            ufunc(target.q, other.q, out=target.q)
            target.write(ufunc(target.values(), other.values()), "acl")

        @rule(data=st.data(), rng=seeds)
        def assign_by_mask(self, data, rng):
            target = self.pick(data)
            mask = rng.random(target.q.shape) < 0.5
            real = rng.normal(0, 3, mask.sum()).astype(F32)
            target.q[mask] = real
            target.write(real, "half_even", mask)

        @rule(data=st.data())
        def operate(self, data):
            a = self.pick(data)
            b = self.window(data, a.q.shape)
            assert_within_half_a_step(a.q - b.q, a.values() - b.values())
            np.testing.assert_allclose(a.q.sum(), a.values().sum(dtype=float), atol=1e-3)

        @rule(data=st.data(), how=st.sampled_from([copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))]))
        def duplicate(self, data, how):
            pair = self.pick(data)
            self.pairs.append(Pair(how(pair.q), *(x.copy() for x in pair[1:])))

        @invariant()
        def agrees(self):
            for pair in self.pairs:
                assert_equal(pair.q.codes, pair.codes)
                assert_equal(truth.values(pair.q), pair.values())

    return Machine


@pytest.mark.parametrize(
    ("storage", "layout"), [("uint8", ()), ("int16", (0,)), ("int4", (1, 4))], ids=["tensor", "axis", "blocks"]
)
@saturates
def test_against_the_model(device, storage, layout):
    # Each new mix of strides compiles a kernel, so the quick profile gives OpenCL fewer runs.
    runs = settings().max_examples * 5 if device == "numpy" else settings().max_examples // 6
    run_state_machine_as_test(machine(storage, layout), settings=settings(max_examples=runs, stateful_step_count=10))
