"""A plan made for one set of operands must serve, or decline, every other set with the same layouts."""

import gc
import weakref

import numpy as np
import pytest
from truth import F32, assert_equal, on_grid, random_codes, random_qarray, steps, untraced

import qarray as qa
from qarray._engine import job, planning
from qarray._ir import recording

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
    "sum": lambda a, b, w, x: a.sum(0),
}


def unplanned(call, operands):
    """On copies, on the reference, with nothing recorded."""
    copies = {id(x): x.copy() if isinstance(x, np.ndarray) else on_grid(x.codes, x.qtype) for x in operands}

    def run():
        recording.active.set(recording.Recorder([]))
        return call(*(copies[id(x)] for x in operands))

    return untraced(run)


@pytest.mark.parametrize("name", CALLS)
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
        expected, found = unplanned(CALLS[name], operands), CALLS[name](*operands)
        assert_equal(np.asarray(found), untraced(lambda expected=expected: np.asarray(expected)))


def test_a_repeated_call_is_not_planned_again(device, monkeypatch):
    rng, jobs = np.random.default_rng(0), []
    monkeypatch.setattr(job.Job, "on", lambda *args, on=job.Job.on: jobs.append(args) or on(*args))
    planning.forget()
    w, grid = random_qarray(rng, "int8", (24, 24), 1, offset=False), qa.QType("uint8", 0.1, 7)
    results = [on_grid(random_codes(rng, "uint8", (5, 24)), grid) @ w for _ in range(6)]
    assert len(jobs) == (1 if device == "numpy" else 2)  # the first call also moves the weights
    assert len({result.codes.tobytes() for result in results}) == 6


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
    with pytest.raises(ValueError, match="writing never changes a grid"):
        qa.add(q, q, qtype=GRID, out=qa.empty(3, qa.QType("uint8", 0.25, 100)))


def test_a_small_view_does_not_get_its_large_buffer_copied(host):
    w, large = qa.QArray(np.eye(4, dtype=np.int8), 1), qa.QArray(np.ones(1 << 20, np.int8), 1)
    for bias in (large[:4].copy(), large[:4], large[:4]):
        assert_equal(qa.matmul(w, w, bias=bias).codes, np.eye(4) + 1)
    assert not large._tensor.codes.buffer.derived
