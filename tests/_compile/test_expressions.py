"""Where a function's Python must run, its expressions on ndarrays are fused, and nothing else about it changes."""

import functools
import gc
import linecache
import threading
import traceback
import weakref

import numpy as np
import pytest
from conftest import OPENCL

import qarray as qa
from qarray import _devices
from qarray._compile import cost, expressions

pytestmark = pytest.mark.skipif("cpu" not in OPENCL, reason="only a CPU's kernels take them")
GAIN = 2.0


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(expressions, "_WORK_FIRST", 0)
    monkeypatch.setattr(expressions, "_KERNEL_WORK", 0)
    monkeypatch.setattr(cost, "_REPLAY", 0)


def drawn(seed=0, n=1000):
    return np.random.default_rng(seed).normal(size=n)


def launched(call):
    """Its result, and how many kernels it ran."""
    with qa.trace() as ran:
        found = call()
    assert {event.device for event in ran.events} <= {"cpu"}
    return found, len(ran.events)


def assert_alike(found, expected):
    for x, y in zip(found, expected, strict=True) if type(expected) is tuple else [(found, expected)]:
        assert type(x) is type(y)
        np.testing.assert_allclose(x, y, rtol=1e-12, atol=1e-12, strict=True)


def relax(u):
    for count in range(1, 99):  # noqa: B007
        old = u.copy()
        u[1:-1] = (u[:-2] + u[2:] + 9 * u[1:-1]) / 11
        if np.abs(u - old).max() < 0.1:
            break
    return u, count


def spectrum(x):
    return np.fft.rfft(np.exp(-x * x) * GAIN)


def noisy(x):
    return x * x + 1 + np.random.default_rng(1).normal(size=len(x))


def _shifted(x, by=1.0, *, times=3):
    x += by
    return np.tanh(x) * times, x[::2]


def _branching(x):
    return x * 2 + 1 if x[0] > x[0] - 1 else x


def with_helpers(x):
    y, view = _shifted(x) if float(x[0]) < 9 else None
    view[0] = 7
    return _branching(y), x


def with_a_closure(x):
    def inner(y):
        nonlocal total
        total += float(y[0])
        return y * total + x

    total = 1.0
    return inner(x), inner(x + 1), total


def with_a_comprehension(x):
    def inner():
        return [shared * x + 1 for shared in range(2)], shared

    shared = 7
    return np.array([np.fft.rfft(y * GAIN + 1) for y in inner()[0] for GAIN in (1.0, 5.0)]), inner()[1]


def _with_views(x):
    z = np.zeros(3)
    return np.sin(x) * 2 + 1, z, z[1:]


def with_shared_results(x):
    y, z, view = _with_views(x)
    view[0] = float(y[0])
    return z


def with_odd_syntax(x):
    match len(x) > 3:
        case -1 + 2j:
            return None
    if (y := x * 2 + 1)[0] > 99 or f"{(x * x).sum():.0f}" == "":
        return None
    return [*(v + 1 for v in y[:2])][1], max(*(y - x * 3)[:4])


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (relax, 6),
        (spectrum, 1),
        (noisy, 1),
        (with_helpers, 2),
        (with_a_closure, 2),
        (with_a_comprehension, 4),
        (with_shared_results, 1),
        (with_odd_syntax, 3),
    ],
)
def test_it_gives_the_eager_result_from_fused_kernels(function, least):
    compiled = qa.compile(function)
    for seed in range(3):
        found, count = launched(functools.partial(compiled, drawn(seed)))
        assert_alike(found, function(drawn(seed)))
        assert count >= least


class Base:
    def step(self, dt):
        self.log.append(dt)
        return self.u * dt + self.rate


class Model(Base):
    def __init__(self):
        self.u, self.rate, self.log, self.__hidden = drawn(), 0.5, [], 3

    def step(self, dt):
        self.u = self.u * self.rate + np.sin(self.u) * GAIN
        self.rate *= 0.9
        return super().step(dt) * self.__hidden + 1


def test_state_is_read_at_every_evaluation(monkeypatch):
    ours, theirs = Model(), Model()
    compiled = qa.compile(ours.step)
    for i in range(5):
        monkeypatch.setitem(globals(), "GAIN", i % 2 + 1.0)
        found, count = launched(functools.partial(compiled, 0.1 * i))
        assert_alike(found, theirs.step(0.1 * i))
        assert count
    assert ours.log == theirs.log


def test_effects_and_errors_come_in_their_order_and_at_their_line():
    def note(log, x):
        log.append(1)
        return x

    def unbound(x, log):
        y = x * 2 + 1
        if not len(y):
            late = 0
        return note(log, x) * y + late

    def mismatched(x, log):
        y = x * 2 + 1
        return note(log, x) * y[1:] + 1

    for function, error in ((unbound, UnboundLocalError), (mismatched, ValueError)):
        places = []
        for called in (function, qa.compile(function)):
            with pytest.raises(error) as caught:
                called(drawn(), log := [])
            last = traceback.extract_tb(caught.tb)[-1]
            places.append((last.filename, last.lineno, last.name, str(caught.value), log))
        assert places[0] == places[1]


def test_locals_keep_their_order():
    def function(b, a=1):
        c = b * 2 + 1
        return list(locals()), float(c[0])

    assert qa.compile(function)(drawn()) == function(drawn())


def test_errstate_is_obeyed_inside_the_function():
    def function(x):
        float(x[0])
        with np.errstate(divide="raise"):
            return x / (x * 0) + 1

    with pytest.raises(FloatingPointError):
        qa.compile(function)(drawn())


def defined(text, name, shown=None):
    """As a notebook's cell is, whose statements are compiled one at a time."""
    linecache.cache[name] = (len(text), None, (shown or text).splitlines(True), name)
    exec(compile(text.replace("import numpy as np", ""), name, "exec"), scope := {"np": np})
    return scope["f"]


def test_source_counts_only_if_it_is_what_runs():
    text = "import numpy as np\nf = lambda x: np.fft.rfft(np.sin(x) * 2)\n"
    for i, (shown, launches) in enumerate([(text, 1), (text.replace("2", "3"), 0), ("def (", 0), ("\n", 0)]):
        found, count = launched(functools.partial(qa.compile(defined(text, f"<cell {i}>", shown)), drawn()))
        assert_alike(found, np.fft.rfft(np.sin(drawn()) * 2))
        assert count == launches


def test_only_work_that_is_large_and_recurs_waits_for_a_kernel(monkeypatch):
    monkeypatch.undo()
    compiled, small, large = qa.compile(spectrum), drawn(), drawn(n=1 << 20)
    assert not any(launched(lambda: compiled(small))[1] for _ in range(300))
    counts = [launched(lambda: compiled(large))[1] for _ in range(10)]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 1)


def test_a_short_run_waits_for_few_kernels(monkeypatch):
    def function(x):
        float(x[0])
        return x * 2 + 1, x * 3 - 1, x / 4 + 1, x / 5 - 1, x * x + x, x * x - x

    monkeypatch.undo()
    compiled, x = qa.compile(function), drawn(n=1 << 20)
    counts = [launched(lambda: compiled(x))[1] for _ in range(20)]
    assert counts[-1] == 4
    monkeypatch.setattr(compiled._function.budget, "_work", 1 << 40)
    assert launched(lambda: compiled(x))[1] == 6


def test_single_steps_and_products_stay_numpys():
    def function(x):
        return float(x[0, 0]), np.exp(x), x @ x + 1

    assert not launched(lambda: qa.compile(function)(drawn(n=(300, 300))))[1]


def test_explain_lists_them():
    explanation = qa.compile(relax).explain(drawn())
    lines = {int(split.line.rpartition(":")[2]) - relax.__code__.co_firstlineno for split in explanation.splits}
    assert lines == {3, 4} and explanation.device == "cpu" and "on ndarrays" in str(explanation)


def test_nothing_outlives_the_function_or_a_call():
    arrays = []

    def function(x):
        def inner(y):
            return y * local + 1

        local = x + float(x[0])
        arrays.append(weakref.ref(local))
        return inner(x), (x * i + 1 for i in range(3))

    compiled = qa.compile(function)
    (_, later), count = launched(lambda: compiled(drawn()))
    gc.collect()
    assert count and arrays[0]() is None
    rewritten, compiled = weakref.ref(compiled._function), None
    gc.collect()
    assert rewritten() is None
    assert_alike(list(later)[2], drawn() * 2 + 1)


def _halved(x, depth):
    return _halved(x * 2 + 1, depth - 1) + _halved(x - 1, depth - 1) if depth and x[0] < 1e9 else x


def test_recursion_rewrites_a_function_once():
    compiled = qa.compile(_halved)
    assert_alike(compiled(drawn(), 4), _halved(drawn(), 4))
    assert len(compiled._function._callees) == 1


def test_a_forked_child_leaves_its_parents_plans(monkeypatch):
    compiled = qa.compile(spectrum)
    assert launched(lambda: compiled(drawn()))[1]
    monkeypatch.setattr(_devices, "_forked", True)
    found, count = launched(lambda: compiled(drawn()))
    assert_alike(found, spectrum(drawn()))
    assert not count


def test_threads_share_one_function():
    compiled, found = qa.compile(relax), {}
    threads = [threading.Thread(target=lambda i=i: found.update({i: compiled(drawn(i))})) for i in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    for i in range(4):
        assert_alike(found[i], relax(drawn(i)))
