"""A compiled function does what the eager one does, whatever it reads or changes."""

import concurrent.futures
import dataclasses
import enum
import functools
import gc
import pickle
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from truth import F32, assert_equal

import qarray as qa

pytestmark = pytest.mark.launches_nothing

# Each test runs its program in two of these worlds, one of which compiles `step`, and compares all that they hold.
WORLD = """
import collections, dataclasses, functools, itertools, math, random, types
import numpy as np

class Base:
    rate, calls, history = 2.0, 0, []
    def scaled(self, x): return x * self.rate

class Model(Base):
    def __init__(self, level):
        self.w, self.lr, self.n, self.training = make(level), 0.5, 0, True
        self.total, self.position = make(0), np.int64(0)
    def __call__(self, x): return super().scaled(x) + self.w if self.training else x
    @property
    def doubled(self): return self.w * 2

class Slotted:
    __slots__ = ("gain",)

@dataclasses.dataclass
class Config:
    lr: float
    def decayed(self, x): return x * self.lr + dt

def helper(x, shift=1, *, extra=[0]): return x + shift + extra[0]
def closure():
    level = 1
    def read(x): return x + level
    def set_to(value):
        nonlocal level
        level = value
    return read, set_to

model, config, slotted, settings = Model(1), Config(0.25), Slotted(), types.ModuleType("settings")
slotted.gain = settings.gain = dt = 2.0
table, log, count, space = {"w": make(3), "n": 1}, [], 0, types.SimpleNamespace(last=make(1))
buffer, (read, set_to), bound = make(4), closure(), functools.partial(helper, shift=make(1))
odd = [np.arange(4, dtype=np.uint32), np.arange(4, dtype=">f4"), np.ma.masked_array(np.ones(4, np.float32))]
batches, rng, dice = (make(i) for i in itertools.count()), np.random.default_rng(0), random.Random(0)
cached = functools.cache(lambda: make(7))
"""
READS = """
    x * model.w; model(x); x * model.lr; x + model.doubled; x + model.n; x * Base.rate; x + Base.calls; x * dt;
    x + table['w']; x * table['n']; config.decayed(x); x * given.lr; x * slotted.gain; x * settings.gain; helper(x);
    read(x); bound(x); x + buffer; x + space.last; x + count; x + len(log); x + buffer[model.position]; x + cached();
    x + odd[0][1].item(); x + float(odd[1][1]); x + float(odd[2][1]); x + next(batches); x + rng.integers(9).item();
    x + dice.randrange(9); x * math.floor(dt); x if model.training else -x; x + len(Base.history); x + model.total
"""
CHANGES = """
    model = Model(5); model.w[...] = x; model.w = x * 1; model.lr *= 2; model.n += 1; model.total += x; dt *= 2;
    model.total = model.total + x; model.training = not model.training; Base.rate += 1; Base.calls += 1; count += 1;
    Model.rate = 4.0; model.rate = 0.5; Base.history.append(1); table['w'] = x + 1; table['n'] += 1; given.lr *= 2;
    table['w'][1:] = x[:-1]; config.lr += 1; slotted.gain += 1; settings.gain += 1; log.append(x * 2); buffer[0] += 1;
    buffer -= x; set_to(count + 2); helper.__defaults__ = (3,); helper.__kwdefaults__['extra'][0] += 1; x[0] = 1;
    space.last = x - 1; model.position = (model.position + 1) % 4; odd[0][1] += 1; odd[1][1] += 1; odd[2][1] += 1;
    next(batches); rng.random(); dice.random(); bound.keywords['shift'][0] += 1; cached()[0] += 1;
    helper = lambda x: -x; Base.scaled = lambda self, x: x - 1; Model.__call__ = lambda self, x: x * 3
"""
READS, CHANGES = ([text.strip() for text in texts.split(";")] for texts in (READS, CHANGES))
STATE = """(vars(model), Base.calls, Base.history, dt, count, table, config, given, slotted.gain, settings.gain,
    log, buffer, space, odd, read(0), next(batches), rng.random(), dice.random(), cached())"""
MAKERS = {"ndarray": lambda x: x, "QArray": lambda x: qa.quantize(x, "float32")}


def history(inside, outside, wrap, kind):
    """`inside` are the lines of the function, and one of `outside` runs after every second call."""
    world = {"make": lambda level: MAKERS[kind](np.arange(4, dtype=F32) % 3 + level), "__name__": "world"}
    body = "".join(f"    {'x = ' * (line in READS)}{line}\n" for line in inside)
    sys.modules["world"] = types.ModuleType("world")
    try:
        exec(f"{WORLD}\ndef step(x, given):\n    global model, dt, count, buffer, helper\n{body}    return x", world)
    finally:
        del sys.modules["world"]
    step, found = wrap(world["step"]), []
    world["given"] = world["Config"](1.0)
    for line in [*outside, "pass"]:
        for level in range(2):
            world["x"] = world["make"](level)
            found.append(repr((step(world["x"], world["given"]), world["x"])))
        exec(line, world)
    return found, repr(eval(STATE, world))


def check(inside, outside, kind):
    assert history(inside, outside, qa.compile, kind) == history(inside, outside, lambda f: f, kind)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("read", READS)
def test_whatever_changes_between_calls_is_seen(host, read, kind):
    check([read], CHANGES, kind)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_a_call_changes_is_changed_once(host, change, kind):
    check(["x * model.w", change, "x + table['w']"], ["pass"], kind)


def test_most_of_those_reads_need_no_python(host):
    skipped = []

    def noting(step):
        return lambda *args: skipped.append(not qa.compile(step).explain(*args).runs_python) or 0

    needed = {read for read in READS if history([read], [], noting, "QArray") and not skipped[-1]}
    causes = ("next(", "rng.", "dice.", "odd[", "cached(", "history", "config.decayed")
    assert needed <= {read for read in READS if any(cause in read for cause in causes)}


@settings(max_examples=8 * settings.default.max_examples)
@given(
    st.lists(st.sampled_from(READS) | st.sampled_from(CHANGES), min_size=2, max_size=5),
    st.lists(st.sampled_from(CHANGES), max_size=3),
    st.sampled_from(list(MAKERS)),
)
def test_drawn_programs_with_state(host, inside, outside, kind):
    check(inside, outside, kind)


class Kind(enum.Enum):
    RELU = 1


@dataclasses.dataclass
class Pair:
    first: object
    second: object


class Layer:
    def __init__(self):
        self.w, self.kind, self.steps, self.lock = np.eye(3), Kind.RELU, np.zeros(1), threading.Lock()

    def __call__(self, x):
        self.steps += 1
        return Pair(np.maximum(x @ self.w, 0) if self.kind is Kind.RELU else x, self.helper(x))

    @staticmethod
    def helper(x):
        return np.linalg.norm(x) * np.pi


def test_objects_that_only_hold_arrays_need_no_python(host, runs):
    layer, x = Layer(), np.float64([1, -2, 2])
    compiled = qa.compile(layer, strict=True)
    for gain in (1, 2, 3):
        layer.w = np.eye(3) * gain
        assert compiled(x).first.tolist() == [gain, 0, 2 * gain]
    assert len(runs) == 1 and layer.steps == 3 and not compiled.explain(x).runs_python


def test_nothing_of_the_users_is_changed_during_a_trace(host, monkeypatch):
    from qarray._compile.recorder import Recorder

    layer, seen, record = Layer(), [], Recorder.__call__

    def from_another_thread(*args):
        seen.append(type(layer.w))
        layer.w = np.eye(3) * 5
        return record(*args)

    monkeypatch.setattr(Recorder, "__call__", from_another_thread)
    compiled = qa.compile(lambda x: x @ layer.w, strict=True)
    compiled(np.ones(3))
    assert set(seen) == {np.ndarray} and compiled(np.ones(3))[0] == 5


def test_a_thread_pool_inside(device):
    inner = qa.compile(lambda q: q * q + 1)

    def outer(q):
        y = q * q - q
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            pool.submit(q.fill, 7).result(timeout=60)
            return list(pool.map(qa.options(device=device)(inner), [y, y + y], timeout=60))

    found = qa.compile(outer)(qa.quantize([2, 3], "float32"))
    assert_equal(np.array(found), [[5, 37], [17, 145]])


def test_what_was_queued_reads_the_values_of_its_time(device):
    def function(q, shared, codes, kept):
        kept.append(q / 2 + 1)
        y, z = q * q + q, shared / 4 + 1
        codes[:] = 0
        q[1:] = q[:-1] * 2 + y[1:]
        with np.errstate(all="ignore"), qa.options(result="int8"):
            kept.append(y / 3)
        return y, z, random.random() * 0

    found = []
    for call in (function, qa.compile(function)):
        codes, q, kept = np.int8([4, 8]), qa.quantize([1, 2, 3], "float32"), []
        found.append((call(q, qa.QArray(codes, 1, copy=False), codes, kept), q, kept))
    assert repr(found[0]) == repr(found[1]) and {type(x) for x in kept} == {qa.QArray}


def test_an_error_half_way(device):
    def function(w, x, i, kept):
        kept[0] = x * 2 + 1
        w[:] = x[i + 1]

    def without_state(w, x, i):
        w[:] = x[i + 1]

    w, x, kept = np.zeros(2, F32), qa.quantize([1, 2, 3], "float32"), [None]
    for compiled in (functools.partial(qa.compile(function), kept=kept), qa.compile(without_state)):
        with pytest.raises(IndexError):
            compiled(w, x, np.array([0, 9]))
    assert not w.any() and type(kept[0]) is qa.QArray and kept[0].tolist() == [3, 5, 7]


def test_floating_point_faults_raise_if_numpy_is_told_to(host):
    compiled = qa.compile(lambda x: 1 / x)
    compiled(np.ones(2))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compiled(np.zeros(2))


def test_a_compiled_method_keeps_no_object_alive(host):
    class Model:
        def __init__(self):
            self.w, self.n = np.ones(3), 0

        @qa.compile
        def apply(self, x):
            return x * self.w

        @qa.compile
        def count(self, q):
            self.n = self.n + 1
            return q / 2 + q

    models = [Model() for _ in range(200)]
    for model in models:
        model.apply(np.ones(3)), model.count(qa.quantize([1.0]))
    alive = [weakref.ref(x) for model in models for x in (model, model.w)]
    del models, model
    gc.collect()
    assert not any(ref() is not None for ref in alive)


def test_a_long_loop_does_each_step_at_most_twice(host):
    def loop(q, out):
        for i in range(int(out.sum()) + 300):
            q = q * 0.5 + 1
            out[i] = q
        return q

    out = qa.zeros((300, 2), "float32")
    compiled, q = qa.compile(loop), qa.quantize([0.0, 4], "float32")
    assert compiled.explain(q, out).launches < 300 * 6
    assert compiled(q, out).tolist() == out[-1].tolist() == [2, 2] and out[0].tolist() == [1, 3]


def test_filling_an_elastic_array_by_rows_seldom_looks_at_it_all(host, monkeypatch):
    from qarray._engine import elastic

    def put(q, i, row):
        q[i] = row

    looks, widen, compiled = [], elastic._widen, qa.compile(put, strict=True)
    monkeypatch.setattr(elastic, "_widen", lambda *args: looks.append(widen(*args)))
    q, x = qa.zeros((2000, 16), "int16"), np.random.default_rng(0).normal(size=(2000, 16)).astype(F32)
    for i, row in enumerate(x):
        compiled(q, np.int64(i), row)
    assert 0 < len(looks) < 10 and abs(q - x).max() < 1e-3


def test_an_object_that_is_reached_twice_is_one_object(host):
    class Step:
        def __init__(self, gain, owner):
            self.gain, self.owner = np.full(1, gain), owner

    class Chain:
        def __call__(self, x):
            for step in self.steps:
                x = x * step.gain + (step is step.owner.last)
            return x

    chain = Chain()
    chain.steps, compiled = [Step(2.0, chain), Step(3.0, chain)], qa.compile(chain, strict=True)
    for last in (*chain.steps, Step(3.0, chain)):
        chain.last = last
        assert compiled(np.ones(1)) == chain(np.ones(1))


def test_a_wrapper_with_numpys_name_is_not_trusted(host):
    arange = functools.cache(np.arange)
    compiled = qa.compile(lambda x: x + arange(2))
    compiled(np.zeros(2))
    arange(2)[0] = 5
    assert compiled(np.zeros(2))[0] == 5


def test_a_class_of_no_module_is_read_again(host):
    names = {}
    exec("class Gain:\n    value = 1.0\ngain = Gain()\ndef scaled(x): return x * gain.value", names)
    compiled = qa.compile(names["scaled"], strict=True)
    for value in (1.0, 2.0, 3.0):
        names["Gain"].value = value
        assert np.all(compiled(np.ones(40_000, F32)) == value)


class Solver:
    def __init__(self, make):
        self.u, self.old, self.time, self.n = make(F32([0, 4, 8, 0])), make(np.zeros(4, F32)), 0.0, 0
        self.rows = np.zeros((9, 4), F32)

    @property
    def gain(self):
        return self._gain

    @gain.setter
    def gain(self, value):
        self._gain = value * 2

    def step(self, dt):
        self.u, self.old = self.u * 0.5 + self.old * self.time, self.u
        self.rows[self.n] = self.u
        self.time += dt
        self.n += 1
        self.gain, self.parts = dt, [self.u[1:], np.ones(2)]
        return self.u


@pytest.mark.parametrize("kind", MAKERS)
def test_assignments_to_attributes_are_replayed(device, runs, kind):
    ours, theirs = Solver(MAKERS[kind]), Solver(MAKERS[kind])
    step = qa.compile(ours.step, strict=True)
    for dt in (0.5, 1.0, 0.25, 2.0, 0.5, 1.0):
        assert step(dt) is ours.u and theirs.step(dt) is theirs.u
        assert repr(vars(ours)) == repr(vars(theirs)) and np.shares_memory(ours.u, ours.parts[0])
    assert len(runs) <= 3


def test_state_that_is_kept_in_two_places_stays_one(host):
    class Buffers:
        def reset(self, x):
            self.whole = np.zeros(3)
            self.tail = self.whole[1:]

        def listed(self, x):
            self.items = [x + 1]
            return self.items

    state = Buffers()
    reset, listed = qa.compile(state.reset), qa.compile(state.listed)
    for _ in range(3):
        reset(np.ones(1))
        assert np.shares_memory(state.whole, state.tail) and listed(np.ones(1)) is state.items


def relu(x):
    return np.maximum(x, 0)


def test_what_is_the_same_stays_the_same(host):
    class Dense:
        activation = None

        def __call__(self, x, p, q):
            return x + (p is q) + 2 * (self.activation is relu)

    layer, items = Dense(), [1]
    layer.activation, compiled = relu, qa.compile(layer, strict=True)
    assert [compiled(np.zeros(1), items, other)[0] for other in (items, [1])] == [3, 2]


def test_shared_nodes_are_looked_at_once(host):
    node = [2.0]
    for _ in range(40):
        node = [node, [node]]
    assert qa.compile(lambda x, node: x * len(node), strict=True)(np.ones(1), node) == 2


def test_attributes_of_enums_and_in_format_strings(host):
    class Gain(enum.Enum):
        A = 1

    class Tag:
        pass

    tag, compiled = Tag(), qa.compile(lambda x, tag: (x * Gain.A.gain, "{0.k}".format(tag)), strict=True)  # noqa: UP030, UP032
    for n in (1, 2):
        Gain.A.gain = tag.k = n
        assert compiled(np.ones(1), tag) == (n, str(n))


def test_a_queued_result_pickles(host):
    assert pickle.loads(qa.compile(lambda q: pickle.dumps(q / 2))(qa.quantize([3]))).tolist() == [1.5]


def test_nan_as_an_integer_raises(host):
    with pytest.raises(ValueError, match="NaN"):
        qa.compile(lambda x, n: n.__setitem__(0, x.max()))(np.full(2, np.nan), np.zeros(3, int))
