"""What cannot be traced runs plainly, with one warning, and is never a wrong answer."""

import functools
import math
import random
import types

import numpy as np
import pytest
from truth import F32, assert_equal

import qarray as qa
from qarray._compile import recorder

pytestmark = pytest.mark.launches_nothing


def branch(x, t):
    return x if x.sum() > 0 else -x


def branch_on_a_float(x, t):
    return x if t > 0 else -x


def no_kernel(x, t):
    return np.cumsum(x)


def plain_zeros(x, t):
    y = np.zeros(3)
    y[...] = x
    return y


def in_place_on_plain_zeros(x, t):
    y = np.zeros(3)
    y += x
    return y


def math_module(x, t):
    return x * math.exp(t)


def mask(x, t):
    return x[x > 0]


def scatter(x, t):
    x[[0, 0]] += 1
    return x


def swallowed(x, t):
    try:
        return x * float(x[0])
    except Exception:
        return x


def text(x, t):
    return x * len(f"{t}")


def foreign(x, t):
    return x * np.float32(math.fsum(memoryview(x)))


def after_a_write(x, t):
    x += 1
    return np.asarray(x) * 2


def stale_view(x, t):
    row = x.reshape(3, 1)[x.argmax()]
    x *= 2
    return row + 0


CASES = [branch, branch_on_a_float, no_kernel, plain_zeros, in_place_on_plain_zeros, math_module, mask, scatter]
CASES += [swallowed, text, foreign, after_a_write, stale_view]


@pytest.mark.parametrize("function", CASES)
def test_it_runs_plainly_and_names_the_line(host, function):
    compiled, first = qa.compile(function), function.__code__.co_firstlineno
    with pytest.warns(qa.CompileWarning, match=f"line ({first + 1}|{first + 2}|{first + 3}):") as warned:
        for t in (1.0, -2.25, 3.0):
            ours, theirs = (np.array([1, -2, 4], F32) * F32(t) for _ in range(2))
            assert_equal(compiled(ours, t), function(theirs, t))
            assert_equal(ours, theirs)
    assert len(warned) == 1 and __file__ in str(warned[0].message)
    for refuse in (qa.compile(function, strict=True), compiled.explain):
        with pytest.raises(TypeError):
            refuse(ours := np.ones(3, F32), 1.0)
        assert_equal(ours, np.ones(3))


@pytest.mark.parametrize("source", ["global", "generator", "python", "fresh"])
def test_random_numbers_are_new_in_each_call(host, source):
    rng = np.random.default_rng(0)
    draws = {"global": lambda: np.random.rand(), "generator": rng.random, "python": lambda: random.random()}  # noqa: NPY002
    draw = draws.get(source, lambda: np.random.default_rng().random())
    compiled = qa.compile(lambda x: x + draw())
    with pytest.warns(qa.CompileWarning, match="random"):
        found = [compiled(np.zeros(1))[0] for _ in range(3)]
    assert len(set(found)) == 3 and (source != "generator" or found == np.random.default_rng(0).random(3).tolist())


def test_state_that_is_kept_outside_stays_right(host):
    state, log, total = types.SimpleNamespace(last=None), [], np.zeros(2)

    def appends(x):
        log.append(x + 1)

    def sets(x):
        state.last = x + 1

    def rebinds(x):
        nonlocal total
        total = total + x

    def replaces(x, cache):
        cache["sum"] = cache["sum"] + x

    cache = {"sum": np.zeros(2)}
    for function, more in [(appends, ()), (sets, ()), (rebinds, ()), (replaces, (cache,))]:
        compiled = qa.compile(function)
        with pytest.warns(qa.CompileWarning):
            for n in (1, 2):
                compiled(np.full(2, n, float), *more)
    assert_equal(np.stack([*log, state.last, total, cache["sum"]])[:, 0], [2, 3, 3, 3, 3])


def test_isinstance_takes_the_plain_branch(host):
    def kinds(*args):
        return [[isinstance(x, kind) for kind in (qa.QArray, np.ndarray, float, np.integer)] for x in args]

    given = qa.quantize([1.0]), np.ones(1), 0.5, np.int64(1)
    assert qa.compile(kinds, strict=True)(*given) == kinds(*given)


def test_errors_are_the_plain_ones(host):
    x = np.ones(3)
    with pytest.raises(ValueError, match="broadcast"):
        qa.compile(lambda x: x + x[:2])(x)
    divided, indexed = qa.compile(lambda x, t: x * (1 / t)), qa.compile(lambda x, i: x[i])
    assert divided(x, 2.0)[0] == 0.5 and indexed(x, np.int64(-3)) == 1 and indexed(x, np.array([2]))[0] == 1
    with pytest.raises(ZeroDivisionError):
        divided(x, 0.0)
    for index in (np.int64(3), np.array([-4])):
        with pytest.raises(IndexError, match="out of bounds"):
            indexed(x, index)
    with pytest.raises(IndexError, match="out of bounds"):
        qa.compile(lambda x, i: x[i * 2])(x, np.array([2]))
    with pytest.raises(TypeError, match="decorates a function"):
        qa.compile("int8")


@pytest.mark.parametrize("x", [np.ones(2, complex), np.ones(2, ">f4"), np.ma.masked_array([1.0, 2.0], [0, 1])], ids=str)
def test_arrays_of_other_kinds(host, x):
    with pytest.warns(qa.CompileWarning):
        assert repr(qa.compile(lambda x: x + 1)(x)) == repr(x + 1)


def test_a_trace_has_a_limit(host, monkeypatch):
    def long(x):
        for _ in range(11):
            x = x + 1
        return x

    monkeypatch.setattr(recorder, "MOST_OPERATIONS", 10)
    with pytest.warns(qa.CompileWarning, match="more than 10 operations"):
        assert qa.compile(long)(np.zeros(1)) == 11


def test_a_position_that_the_function_advances(host):
    class Cache:
        def __init__(self):
            self.rows, self.position = np.zeros(4), 0

        @qa.compile
        def add(self, x):
            self.rows[self.position] = x
            self.position += 1
            counts["traced"] += 1

    cache, counts = Cache(), {"traced": 0}
    with pytest.warns(qa.CompileWarning, match="'position', which it also changes"):
        for x in (1.0, 2.0, 3.0):
            cache.add(x)
    assert cache.rows.tolist() == [1, 2, 3, 0] and cache.position == 3


def test_no_stand_in_stays_in_a_cache(host):
    w = np.ones(2)
    doubled = functools.lru_cache(lambda: w * 2)
    with pytest.warns(qa.CompileWarning, match="cache"):
        assert qa.compile(lambda x: x + doubled())(w)[0] == 3
    assert type(doubled()) is np.ndarray
