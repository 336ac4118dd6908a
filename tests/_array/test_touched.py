"""Indexing and scattered writes give NumPy's values, in memory that follows what they touch."""

import tracemalloc

import numpy as np
import pytest
import truth
from truth import assert_equal, saturates

import qarray as qa
from qarray._engine import masking

GRIDS = [("uint8", {}), ("int4", {}), ("int16", {"axis": 0}), ("uint4", {"axis": 1, "block_size": 16}), ("float16", {})]
X = np.random.default_rng(0).normal(size=(77, 77))
FEW = np.random.default_rng(1).random(X.shape) < 0.05


def values(q):
    return q.codes.astype(np.float32) if q.qtype.storage == "float16" else truth.values(q)


def rounded(x, like):
    return values(qa.quantize(x, like.qtype))


@pytest.mark.parametrize(("storage", "layout"), GRIDS)
@saturates
def test_a_large_mask(device, monkeypatch, storage, layout, rng):
    monkeypatch.setattr(masking._devices, "TINY", 50)
    q = qa.quantize(X[:20], storage, **layout)
    for view in (q, q.T, q[::-1, 3:]):
        x = values(view)
        for mask in (x > 0.3, x > 9, x == x.max()):
            assert view[mask].qtype.storage == storage
            assert_equal(values(view[mask]), x[mask])
    x, mask = values(q), X[20:40] > 0
    for new in (0.5, rng.normal(size=mask.sum()), q[~mask][:1]):
        q[mask], x[mask] = new, np.asarray(new)
        assert_equal(values(q), rounded(x, q))
    with pytest.raises(ValueError, match="cannot broadcast value"):
        q[mask] = [1, 2]


WRITES = {
    "put": lambda a: np.put(a, [3, -1, 3, 500], [1, -1, 0.5]),
    "put wrap": lambda a: a.put([[10**6, -(10**6)]], 1, mode="wrap"),
    "put clip": lambda a: np.put(a, [10**6, -5], [1, -1], mode="clip"),
    "at": lambda a: np.add.at(a, ([1, 1, 1, 5], [2, 2, 2, -1]), 0.3),
    "at rows": lambda a: np.maximum.at(a, [4, 4, 0], X[:3]),
    "at with broadcast values": lambda a: np.add.at(a, [1, 1], np.float32(X[0])),
    "at unary": lambda a: np.negative.at(a, (slice(2, 4), [1, 1, 7])),
    "at mask": lambda a: np.multiply.at(a, FEW, 0.5),
    "diagonal": lambda a: np.fill_diagonal(a, [1, -1]),
    "tall diagonal": lambda a: np.fill_diagonal(a[:, :60], 1, wrap=True),
    "along": lambda a: np.put_along_axis(a, np.argsort(X, 1)[:, :2], [1, -1], 1),
    "place": lambda a: np.place(a, FEW, [1, -1, 0.5]),
    "putmask": lambda a: np.putmask(a.T, FEW, np.float32([1, -1, 0.5])),
}


@pytest.mark.parametrize(("storage", "layout"), GRIDS)
@pytest.mark.parametrize("write", WRITES)
@saturates
def test_scattered_writes(storage, layout, write):
    q = qa.quantize(X, storage, **layout)
    x = values(q)
    WRITES[write](q), WRITES[write](x)
    assert_equal(values(q), rounded(x, q))


def test_a_bad_index_changes_nothing():
    q = qa.quantize(X)
    before = q.codes
    for write in (lambda: np.put(q, [0, q.size], 1), lambda: np.add.at(q, ([0, 77], [0, 0]), 1)):
        with pytest.raises(IndexError, match="out of bounds"):
            write()
    assert_equal(q.codes, before)


def peak(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("storage", ["int8", "int4"])
@saturates
def test_memory_follows_what_is_touched(storage):
    with qa.options(device="numpy"):
        q = qa.zeros((3000, 3000), qa.QType(storage, 1))
        for name in ("put", "at", "diagonal"):
            assert peak(lambda: WRITES[name](q)) < 10**6  # noqa: B023
        mask = np.zeros(q.shape, bool)
        mask[:, ::2] = True
        assert peak(lambda: q[mask]) < 3 * q.size
        if storage == "int8":
            assert peak(lambda: q.__setitem__(mask, 0)) < 3 * q.size


def test_the_calibrator_takes_a_batch_in_bounded_memory(rng):
    batch = rng.normal(size=(3, 2_000_000))
    for qtype in ("int8", qa.QType("uint8", axis=0)):
        whole, parts = qa.Calibrator(qtype, "mse"), qa.Calibrator(qtype, "mse")
        assert peak(lambda: whole.update(batch)) < batch.nbytes // 3  # noqa: B023
        for part in np.split(batch, 40, axis=1):
            parts.update(part)
        assert whole.qtype == parts.qtype


@pytest.mark.parametrize("write", [np.place, np.putmask])
def test_float64_values_are_refused_as_by_an_ndarray(write):
    for array in (np.float32(X), qa.quantize(X)):
        with pytest.raises(TypeError, match="Cannot cast"):
            write(array, FEW, X)
