"""A plan made for one set of operands must serve, or decline, every other set with the same layouts."""

import gc
import weakref

import numpy as np
import pytest
from truth import F32, assert_equal, on_grid, random_codes, random_qarray, saturates, steps, untraced

import qarray as qa
from qarray._base.lru import LRU
from qarray._engine import planning
from qarray._engine.job import Job
from qarray._ir.view import View

GRID = qa.QType("uint8", 0.5, 100)
CALLS = {
    "named": lambda a, b, w, x: qa.add(a, b, qtype=GRID),
    "fitted": lambda a, b, w, x: a * b,
    "scaled": lambda a, b, w, x: a * float(x[0]),
    "picked": lambda a, b, w, x: np.maximum(a, b),
    "table": lambda a, b, w, x: np.exp(a),
    "plain": lambda a, b, w, x: a + x,
    "in place": lambda a, b, w, x: np.add(a, b, out=a),
    "overlapping": lambda a, b, w, x: np.add(a[:-1], b[1:], out=a[1:]),
    "quantize": lambda a, b, w, x: qa.quantize(x, "uint8"),
    "product": lambda a, b, w, x: a @ w,
    "layer": lambda a, b, w, x: qa.matmul(a, w, bias=x, activation="relu", qtype=GRID),
    "convolution": lambda a, b, w, x: qa.nn.conv2d(a[None, None], w[:, None, None, :2], x, padding=1, qtype=GRID),
    "integer rounding": lambda a, b, w, x: qa.matmul(a, w, bias=x, qtype=b.qtype, rounding="gemmlowp"),
    "clamped": lambda a, b, w, x: qa.matmul(a, w, activation=(-abs(x[0]), 9), qtype=b.qtype),
    "max pool": lambda a, b, w, x: qa.nn.max_pool2d(a[None, None], 2),
    "average pool": lambda a, b, w, x: qa.nn.avg_pool2d(a[None, None], 2, qtype=b.qtype),
    "softmax": lambda a, b, w, x: qa.nn.softmax(a[:, :1].T, qtype=qa.QType("uint8", 1 / 16)),
    "sum": lambda a, b, w, x: a.sum(0),
}


def unplanned(call, operands, patch):
    """On copies, on the reference, with no plan kept."""
    copies = {id(x): x.copy() if isinstance(x, np.ndarray) else on_grid(x.codes, x.qtype) for x in operands}

    def run():
        patch.setattr(planning, "cache", LRU(0))
        return call(*(copies[id(x)] for x in operands))

    return untraced(run)


@pytest.mark.parametrize("name", CALLS)
@saturates
def test_other_operands_get_their_own_answers(device, name):
    rng = np.random.default_rng(0)

    def fresh():
        a, b = (random_qarray(rng, "uint8", (5, 24)) for _ in range(2))
        return [a, b, random_qarray(rng, "int8", (24, 24), 1, offset=False), rng.normal(size=24).astype(F32)]

    operands = fresh()
    for change in ["none", "none", "none", 0, 1, 2, 3, "codes", "codes", "weights", "alias", "none", 1, "none"]:
        if change == "codes":
            operands[:3] = (on_grid(random_codes(rng, q.qtype.storage, q.shape), q.qtype) for q in operands[:3])
        elif change == "weights":
            operands[2][3:9] = 1
        elif change == "alias":
            operands[1] = operands[0]
        elif change != "none":
            operands[change] = fresh()[change]
        with pytest.MonkeyPatch.context() as patch:
            expected = unplanned(CALLS[name], operands, patch)
        found = CALLS[name](*operands)
        assert_equal(np.asarray(found), untraced(lambda expected=expected: np.asarray(expected)))


LOOPS = {
    "fitted product": lambda x, w, n: qa.quantize(x, "uint8") @ w,
    "named grids": lambda x, w, n: qa.quantize(x, "uint8", scale=n, offset=3) @ w,
    "layer": lambda x, w, n: qa.matmul(
        qa.quantize(x), w, bias=x[0], activation=(-n, n), qtype=qa.QType("int8", n / 99, 1), rounding="single"
    ),
    "numbers": lambda x, w, n: np.exp(qa.quantize(x) * n) + n,
    "norm": lambda x, w, n: qa.nn.layer_norm(qa.quantize(x), 24, x[0], eps=n),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_new_values_are_not_planned_again(device, loop):
    rng = np.random.default_rng(0)
    w, counts, results = random_qarray(rng, "int8", (24, 24), 1, offset=False), [], set()
    planning.forget()
    for _ in range(6):
        before = planning.made
        results.add(loop(rng.normal(size=(5, 24)).astype(F32), w, rng.uniform(0.1, 2)).dequantize().tobytes())
        counts.append(planning.made - before)
    assert counts[0] > 0 and counts[1:] == [0] * 5 and len(results) == 6


@pytest.mark.launches_nothing
def test_planning_cannot_read_values(device):
    with pytest.raises(RuntimeError, match="only on layouts"):
        planning.planned(lambda x: x.grid.scale.read(), qa.QArray(np.int8([1]), 2)._tensor)


def test_planning_again_finds_what_a_key_leaves_out(device, monkeypatch):
    hidden, x = [1], qa.QArray(np.int8([1]), 2)._tensor

    def work(x):
        return Job.on("fill", [x]).full((3,), View.of(hidden[0], np.dtype(F32)))

    monkeypatch.setattr(planning, "REPLANS", True)
    monkeypatch.setattr(planning.shortcuts, "HOT", 16)
    assert [planning.planned(work, x).read().tolist() for _ in range(2)] == [[1] * 3] * 2
    hidden[0] = 2
    with pytest.raises(AssertionError, match="not in its key"):
        planning.planned(work, x)


def test_the_least_recently_used_plan_goes_first():
    cache = LRU(160)
    for key in range(16):
        cache.put(key, key, 10)
    assert cache.get(0) == 0
    cache.put(16, 16, 10)
    assert [cache.get(key) for key in (0, 1, 2, 16)] == [0, None, 2, 16] and len(cache) == 16


def test_plans_keep_no_array_alive(device):
    rng = np.random.default_rng(0)
    a, w = random_qarray(rng, "uint8", (5, 24)), random_qarray(rng, "int8", (24, 24), 1, offset=False)
    results = [a @ w for _ in range(3)]
    assert_equal(results[-1].codes, steps(a) @ steps(w))
    buffers = [weakref.ref(q._tensor.codes.buffer) for q in (a, w, *results)]
    del a, w, results
    gc.collect()
    assert [buffer() for buffer in buffers] == [None] * 5


def test_a_plan_does_not_let_bad_arguments_through(host):
    x, w = qa.quantize(np.ones((1, 1, 3, 3))), qa.quantize(np.ones((1, 1, 1, 1)))
    qa.nn.conv2d(x, w, stride=(1, 1))
    with pytest.raises(TypeError, match="stride must be an integer"):
        qa.nn.conv2d(x, w, stride=(1, 1.0))
    assert qa.nn.conv2d(x, w, stride=[2, 2]).shape == (1, 1, 2, 2)


@pytest.mark.parametrize("call", [lambda q, grid: q.requantize(grid), lambda q, grid: qa.add(q, 0, qtype=grid)])
def test_a_named_grid_is_not_mistaken_for_that_of_an_operand(host, call):
    fine, coarse = qa.QType("int8", 0.125), qa.QType("int8", 0.5)
    for own in (fine, coarse, fine):
        result = call(qa.quantize([1, 2, 3], own), fine)
        assert result.qtype == fine and result.tolist() == [1, 2, 3]


def test_the_grid_of_out_is_checked_every_time(host):
    q = qa.quantize([1, 2, 3])
    qa.add(q, q, qtype=GRID, out=qa.empty(3, GRID))
    with pytest.raises(ValueError, match="they must agree"):
        qa.add(q, q, qtype=GRID, out=qa.empty(3, qa.QType("uint8", 0.25, 100)))


def test_a_small_view_does_not_get_its_large_buffer_copied(host):
    w, large = qa.QArray(np.eye(4, dtype=np.int8), 1), qa.QArray(np.ones(1 << 20, np.int8), 1)
    for bias in (large[:4].copy(), large[:4], large[:4]):
        assert_equal(qa.matmul(w, w, bias=bias).codes, np.eye(4) + 1)
    assert not large._tensor.codes.buffer.derived
