"""RangeWarning: when it comes, what it says, and when it stays away."""

import warnings

import numpy as np
import pytest
from truth import F32, assert_equal

import qarray as qa


def caught(action):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        action()
        qa.synchronize()
    assert all(w.category is qa.RangeWarning for w in found)
    return [str(w.message) for w in found]


def ramp(size=1000, **options):
    return qa.quantize(np.linspace(-1, 1, size), elastic=False, **options)


@pytest.mark.parametrize("shape", [(3,), (37, 141), (1031, 1033)])
def test_the_counts_are_exact(device, shape):
    rng = np.random.default_rng(0)
    x, q = rng.normal(0, 60, shape).astype(F32), qa.zeros(shape, qa.QType("int8", 1))
    x[rng.random(shape) < 0.01], x.flat[:2], x.flat[-1] = np.nan, (np.inf, 999), -np.inf
    wild, beyond = np.count_nonzero(~np.isfinite(x)), np.count_nonzero(np.isfinite(x) & ((x > 128) | (x < -129)))
    invalid, over = caught(lambda: q.__setitem__(..., x))
    assert f"assignment turned NaN or infinity into a finite int8 code for {wild:,} of {x.size:,} values" in invalid
    assert f"assignment saturated {beyond:,} of {x.size:,} values" in over and "elastic" in over
    assert_equal(q.codes, np.nan_to_num(x).clip(-128, 127).round().astype(np.int8))


def test_in_place_work(device):
    assert "multiply saturated" in caught(lambda: ramp().__imul__(2))[0]
    assert "lost most of the precision" in caught(lambda: ramp().__imul__(0.01))[0]
    assert "add changed none" in caught(lambda: ramp().__iadd__(0.001))[0]
    assert not caught(lambda: ramp().__imul__(0.5).__iadd__(0.25))
    with qa.options(result="int8"):
        assert "divide turned NaN or infinity" in caught(lambda: qa.quantize([1, 2]) / qa.quantize([0, 1]))[0]


def fitted_root(q):
    with qa.options(result="int8"):
        return np.sqrt(q) + 1


LOSSES = {
    "index array": lambda q: q.__setitem__([1, 2], 5),
    "mask": lambda q: q.__setitem__(q < 0, np.nan),
    "onto zeros": lambda q: qa.quantize(np.zeros((4, 2)), axis=0, elastic=False).__setitem__(0, [0.3, -0.2]),
    "out": lambda q: np.exp(q, out=q),
    "where": lambda q: np.add(q, 1, out=q, where=q > 0),
    "product": lambda q: np.matmul(q[:900].reshape(30, 30), q[:30], out=q[:30]),
    "reduction": lambda q: q.reshape(10, 100).sum(1, out=q[:10]),
    "fallback": lambda q: np.cumsum(q, out=q),
    "scatter": lambda q: np.add.at(ramp(50_000), [3, 3], -1),
    "logarithm": lambda q: qa.fuse(np.log, qtype="int8")(q),
    "another array's larger values": lambda q: np.maximum(q, q * 5, out=q),
    "compiled write": qa.compile(lambda q: q.__imul__(3), strict=True),
    "compiled result": qa.compile(fitted_root, strict=True),
}
QUIET = {
    "maximum": lambda q: np.maximum(q, 0, out=q),
    "maximum that leaves nothing": lambda q: np.maximum(-abs(q) - 0.5, 0, out=q),
    "clip": lambda q: np.clip(q, -0.001, 0.001, out=q),
    "named grid": lambda q: qa.add(q, 100, qtype=q.qtype),
    "named out": lambda q: qa.multiply(q, 100, out=q),
    "named product": lambda q: qa.matmul(q[:900].reshape(30, 30), q[:30], out=q[:30]),
    "quantize": lambda q: qa.quantize([1e9, np.nan], q.qtype),
    "zeros": lambda q: q.__setitem__(..., 0),
    "small beside large": lambda q: q.__setitem__(np.s_[500:503], 0.003),
    "small beside large, by index": lambda q: q.__setitem__([500, 501], 0.003),
    "half a step beyond": lambda q: q.__setitem__(0, 1.005),
    "masked out": lambda q: np.divide(q * 0.5, abs(q), out=q, where=q != 0),
    "missing": lambda q: ramp(missing=True).__setitem__(3, np.nan),
    "floats": lambda q: qa.quantize(q, "float16").__itruediv__(0),
    "beyond a run-time length": lambda q: qa.compile(lambda q, n: q[:n].__iadd__(1.5), strict=True)(q, np.int64(129)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_warns(host, name):
    assert len(caught(lambda: LOSSES[name](ramp()))) == 1


@pytest.mark.parametrize("name", QUIET)
def test_a_good_result_is_quiet(host, name):
    assert not caught(lambda: QUIET[name](ramp()))


def test_a_compiled_function_names_its_own_line(device):
    @qa.compile(strict=True)
    def grow(q, factor):
        q *= factor

    assert not caught(lambda: grow(ramp(), 0.9))
    for _ in range(2):
        with pytest.warns(qa.RangeWarning, match="multiply saturated") as found:
            grow(ramp(), 2.0)
            qa.synchronize()
        assert [(w.filename, w.lineno) for w in found] == [(__file__, grow.__wrapped__.__code__.co_firstlineno + 2)]


@pytest.mark.parametrize(("kind", "factor"), [("over", 2), ("under", 0.01), ("invalid", np.nan)])
def test_it_follows_errstate(device, kind, factor):
    with np.errstate(**{kind: "ignore"}):
        assert not caught(lambda: ramp().__imul__(factor))
    with np.errstate(**{kind: "raise"}), pytest.raises(FloatingPointError, match="multiply"):
        ramp().__imul__(factor)
    calls = []
    with np.errstate(**{kind: "call"}, call=lambda *args: calls.append(args)):
        assert not caught(lambda: ramp().__imul__(factor))
    assert len(calls) == 1


def test_a_loop_warns_once(host):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("default")
        q = ramp()
        for _ in range(5):
            q *= 1.5
    assert [w.filename for w in found] == [__file__] and issubclass(qa.RangeWarning, RuntimeWarning)


def test_with_work_groups(gpu_sizes):
    test_the_counts_are_exact(None, (37, 141))
    assert "lost most of the precision" in caught(lambda: ramp().__imul__(0.01))[0]
    assert not caught(lambda: ramp().__imul__(0.5))


@pytest.mark.parametrize("wrap", [lambda f: f, qa.compile], ids=["plain", "compiled"])
def test_an_elastic_increment_that_changes_nothing(device, wrap):
    def add(q, x):
        q += x

    q, add = qa.quantize([1, 2, 127], "int8", elastic=True), wrap(add)
    (message,) = caught(lambda: add(q, np.full(3, 0.25, F32)))
    assert "changed none of 3 values" in message
    assert not caught(lambda: add(q, 300.0)) and not caught(lambda: add(q, 0.0))
    np.testing.assert_allclose(q, [301, 302, 427], atol=2)


def test_a_stencil_that_keeps_changing_nothing(device):
    q, small = qa.quantize(np.linspace(-1, 1, 100)), np.full(98, 1e-3, F32)
    assert [len(caught(lambda: q[1:-1].__iadd__(small))) for _ in range(4)] == [0, 0, 0, 1]
