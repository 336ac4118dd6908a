"""What has no place in a whole plan splits the work, and never changes the answer."""

import math

import numpy as np
import pytest
from pages import Page
from truth import F32, UNUSUAL, assert_equal

import qarray as qa
from qarray._compile import recorder

pytestmark = pytest.mark.launches_nothing


def branch(x, t):
    return x if x.sum() > 0 else -x


def branch_on_a_float(x, t):
    return x if t > 0 else -x


def no_kernel(x, t):
    return np.cumprod(x)


def plain_zeros(x, t):
    y = np.zeros(3)
    y[...] = x
    return y


def in_place_on_plain_zeros(x, t):
    y = np.zeros(3)
    y += x
    return y


def one_element_of_plain_zeros(x, t):
    y = np.zeros(3)
    y[1] = x.max()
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


CASES = [branch, branch_on_a_float, no_kernel, math_module, mask, scatter]
CASES += [swallowed, text, foreign, stale_view]


@pytest.mark.parametrize("make", [np.array, lambda x: qa.quantize(x, "float32")], ids=["ndarray", "QArray"])
@pytest.mark.parametrize("function", CASES)
def test_it_gives_the_eager_result(host, function, make):
    if function is foreign and make is not np.array:
        pytest.skip("a QArray has no memory to view")
    compiled = qa.compile(function)
    for t in (1.0, -2.25, 3.0):
        ours, theirs = (make(np.array([1, -2, 4], F32) * F32(t)) for _ in range(2))
        assert repr((compiled(ours, t), ours)) == repr((function(theirs, t), theirs))
    assert compiled.explain(ours, 1.0).runs_python and repr(ours) == repr(theirs)


@pytest.mark.parametrize("function", [x for x in CASES if x not in (swallowed, foreign)])
def test_strict_names_the_line(host, function):
    first = function.__code__.co_firstlineno
    with pytest.raises(TypeError, match=f"test_splits.py, line ({first + 1}|{first + 2}|{first + 3}):"):
        qa.compile(function, strict=True)(ours := np.ones(3, F32), 1.0)
    assert_equal(ours, np.ones(3))


@pytest.mark.parametrize("make", [np.array, qa.quantize], ids=["ndarray", "QArray"])
@pytest.mark.parametrize("function", [plain_zeros, in_place_on_plain_zeros, one_element_of_plain_zeros, after_a_write])
def test_arrays_that_it_makes_split_nothing(device, function, make):
    ours, theirs = (make(F32([1, -2, 4])) for _ in range(2))
    for _ in range(2):
        assert repr((qa.compile(function, strict=True)(ours, 1.0), ours)) == repr((function(theirs, 1.0), theirs))


def test_a_write_to_a_copy_is_refused_as_in_the_eager_call(host):
    with pytest.raises(ValueError, match="read-only"):
        qa.compile(lambda q: np.asarray(q).fill(0))(qa.quantize([1.0]))
    with pytest.raises(ValueError, match="read-only"):
        qa.compile(lambda q: q.astype(F32, copy=False).fill(0))(qa.quantize([1.0]))


def smooth(a, b):
    total = np.zeros(a.shape, F32)
    b[1:-1] = (a[:-2] + a[1:-1] * 2 + a[2:]) / 4
    if np.mean(abs(b - a) ** 2) > 0:
        total[...] = np.exp(-b * b) + 1
    return np.fft.rfft(total), np.maximum(b * 2 - a, 0.5)


def test_the_work_between_splits_is_fused(device):
    x = np.random.default_rng(0).normal(size=999).astype(F32)
    ours, theirs = ([qa.quantize(x, "float32") for _ in "ab"] for _ in range(2))
    compiled = qa.compile(smooth)
    with qa.trace() as ran:
        found = compiled(*ours)
    assert [event.op for event in ran.events if event.op != "dequantize"] == ["smooth"] * (len(ran.events) - 1)
    assert len(ran.events) <= 6 and type(found[1]) is qa.QArray
    for pair in zip((*found, *ours), (*smooth(*theirs), *theirs)):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-4)
    explanation = compiled.explain(*ours)
    lines = [int(split.line.rpartition(":")[2]) - smooth.__code__.co_firstlineno for split in explanation.splits]
    assert lines == [2, 3, 4] and "np.mean" in str(explanation) and "a branch" in Page(explanation).text
    assert qa.compile(lambda q: np.fft.rfft(q * q + 1)).explain(ours[0]).splits[0].cause == "np.fft.rfft"


@pytest.mark.runs_python
def test_strict_finds_a_step_with_no_kernel_whatever_else_the_function_does(host):
    log = []
    assert qa.compile(lambda q: log.append(1) or q * 2, strict=True)(qa.quantize([1]))[0] == 2
    with pytest.raises(TypeError, match="cumprod"):
        qa.compile(lambda q: print(end="") or np.cumprod(q), strict=True)(qa.quantize([1]))
    assert log == [1]


def test_a_fault_of_the_trace_warns(host):
    with pytest.warns(qa.CompileWarning, match="TypeError"):
        assert qa.compile(lambda x: x * len({x.sum()}))(np.ones(1)) == 1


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
    assert repr(qa.compile(lambda x: x + 1)(x)) == repr(x + 1)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_queued_work_meets_an_unusual_array(host, rng, kind):
    def function(q, x):
        return np.exp(q) * x + 1

    q, x = qa.quantize(rng.normal(size=(300, 300))), UNUSUAL[kind](rng.integers(9, size=(300, 300)))
    found, expected = qa.compile(function)(q, x), function(q, x)
    assert (type(found), found.dtype) == (type(expected), expected.dtype)
    np.testing.assert_allclose(found, expected, 1e-5)


def test_a_loop_of_any_length(host, monkeypatch):
    def long(x):
        for _ in range(11):
            x = x + 1
        return x

    monkeypatch.setattr(recorder, "MOST_OPERATIONS", 10)
    assert qa.compile(long)(np.zeros(1)) == 11
    assert "more than 10 operations" in str(qa.compile(long).explain(np.zeros(1)))
