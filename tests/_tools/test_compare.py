"""compare, against the definitions in float64."""

import math
import tracemalloc

import numpy as np
import pytest
import truth
from pages import HOSTILE, Page
from remote import Remote

import qarray as qa

pytestmark = pytest.mark.usefixtures("host")


def assert_figures(found, reference, values):
    reference = np.asarray(reference, np.float64)
    error = np.asarray(values, np.float64) - reference
    assert found.max_error == np.abs(error).max() and found.size == error.size
    assert found.rmse == pytest.approx(np.sqrt(np.mean(error**2)))
    assert found.sqnr_db == pytest.approx(10 * np.log10(np.sum(reference**2) / np.sum(error**2)))
    assert found.bias == pytest.approx(error.mean(), abs=1e-12)
    assert found.relative_rmse == pytest.approx(found.rmse / reference.std() if reference.std() else math.inf)


def test_data_far_from_zero_keeps_its_deviation_over_many_pieces():
    x = 1e9 + np.linspace(0, 3, 300_000)
    assert_figures(qa.compare(x, x + 0.25), x, x + 0.25)
    assert qa.compare([5, 5], [5, 5]).relative_rmse == 0


def test_by_hand():
    x = [0.25, -1, 127.5, 128, -200]
    found = qa.compare(x, qa.quantize(x, "int8", scale=1))
    assert (found.max_error, found.clipped, found.bits_per_value) == (72, 2, 8)
    assert found.rmse == pytest.approx(math.sqrt((0.25**2 + 0.5**2 + 1 + 72**2) / 5))
    cells = ["int8", "5", "8.00", "72", "14.1", "32.2", "0.268", "11.5", "2 (40%)"]
    assert Page(found).rows[1] == cells and repr(found).splitlines()[1].split() == " ".join(cells).split()


@pytest.mark.parametrize("storage", ["uint4", "int4", "uint8", "int16", "uint16", "int32"])
@pytest.mark.parametrize("grid", [{}, {"axis": 2}, {"axis": 1, "block_size": 7}], ids=str)
def test_every_grid_and_view(storage, grid):
    x = np.random.default_rng(0).normal(size=(2, 300, 230))  # several pieces, cut inside blocks
    fitted = qa.quantize(x, storage, **grid)
    assert qa.compare(x, fitted).clipped == 0
    x *= 1.5
    q = qa.quantize(x, fitted.qtype)
    scale, offset = truth.parameters(q.qtype, q.shape)
    bits = int(storage.strip("uint"))
    low = 0 if storage[0] == "u" else -(2 ** (bits - 1))
    unbounded = np.rint(x / scale) + offset
    outside = (unbounded < low) | (unbounded >= low + 2**bits)
    assert outside.any() or storage == "int32"
    for view in (lambda a: a, lambda a: a.transpose(2, 0, 1), lambda a: a[::-1, 3::2], lambda a: a[1, 2, 3, ...]):
        found = qa.compare(view(x), view(q))
        assert_figures(found, view(x), view(q).dequantize())
        assert found.clipped == pytest.approx(view(outside).sum(), abs=2 * (bits == 16))  # float32's slack, at ties


def test_a_view_with_wide_gaps():
    x = np.random.default_rng(0).normal(size=(301, 1000))
    q = qa.quantize(x, "uint4", axis=0, block_size=2)
    assert_figures(qa.compare(x[::-1, 5:8], q[::-1, 5:8]), x[::-1, 5:8], q.dequantize()[::-1, 5:8])


def test_either_side_may_be_plain_or_quantized():
    x = np.random.default_rng(0).normal(size=50)
    fine, coarse = qa.quantize(x, "int16"), qa.quantize(x, "int4")
    for reference, q in (
        (fine, coarse),
        (x, x.astype(np.float16)),
        (coarse, x),
        (np.uint8([0, 9]), np.uint8([255, 1])),
    ):
        assert_figures(qa.compare(reference, q), reference, q)


def test_nothing_to_divide_by():
    for x in (np.zeros((0, 3)), np.zeros(3), np.ones(3)):
        found = qa.compare(x, qa.quantize(x, scale=1))
        assert (found.max_error, found.rmse, found.sqnr_db, found.clipped) == (0, 0, math.inf, 0)
        assert Page(found).rows[1][7] == "inf"
    assert qa.compare([0], [1]).sqnr_db == -math.inf


def test_values_that_are_not_finite():
    x = [np.nan, -np.inf, 1.25]
    found = qa.compare(x, qa.quantize(x, scale=1))
    assert (found.max_error, found.rmse, found.clipped, found.skipped) == (0.25, 0.25, 1, 2)
    assert "left out: 2" in repr(found) and "left out: 2" in Page(found).text
    broken = qa.compare([1, 2], [np.nan, 2])
    assert np.isnan([broken.max_error, broken.rmse, broken.sqnr_db]).all()


def test_dicts():
    rng = np.random.default_rng(0)
    floats = {"w": rng.normal(size=(4, 5)), HOSTILE: rng.normal(size=9), "two\nlines\x1b[2J": np.ones(2)}
    model = {name: qa.quantize(x) for name, x in reversed(floats.items())} | {"<i>extra</i>": np.ones(1)}
    found = qa.compare(floats | {"gone": 1}, model)
    assert list(found) == list(floats) and found.unmatched == ("gone", "<i>extra</i>")
    assert_figures(found["w"], floats["w"], model["w"])
    assert_figures(
        found, *(np.concatenate([np.asarray(side[name]).ravel() for name in floats]) for side in (floats, model))
    )
    page = Page(found)
    assert [row[0] for row in page.rows] == ["tensor", "w", HOSTILE, r"two\nlines\x1b[2J", "(all)"]
    assert not page.tags & {"img", "b", "i"} and "gone, <i>extra</i>" in page.text
    assert "mathjax_ignore" in page.elements[0][1]["class"]
    assert len(repr(found).splitlines()) == 6 and HOSTILE in repr(found)


def test_a_table_of_many_tensors_is_cut():
    tensors = {f"t{i}": np.ones(1) for i in range(600)}
    page = Page(qa.compare(tensors, tensors | dict.fromkeys(range(9))))
    assert len(page.rows) == 502 and page.rows[-1][2] == "600"
    assert "first 500 of 600" in page.text and "3, 4 and 4 more" in page.text


def test_memory_is_bounded_and_nothing_moves():
    memory = Remote()
    q = memory.array((2048, 2048), "int8", (1, 32)).T
    tracemalloc.start()
    try:
        found = qa.compare(np.broadcast_to(47.0, q.shape), q)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.rmse == pytest.approx(63 * 0.7470588 - 47, rel=1e-3) and peak < q.size
    assert sum(memory.downloads) == q.nbytes and memory.holds_everything()


@pytest.mark.parametrize(
    "reference, q, error, message",
    [
        ([1, 2], [[1, 2]], ValueError, r"reference has shape \(2,\), but q has shape \(1, 2\)"),
        ({"w": [1]}, {"w": [1, 2]}, ValueError, r"reference\['w'\] has shape"),
        ({"a": [1]}, {"b": [1]}, ValueError, r"share no name.*'a'.*'b'"),
        ({"a": [1]}, [1], TypeError, "two arrays or two dicts"),
        ({"a": [1]}, {"a": ["one"]}, TypeError, r"q\['a'\] must hold real numbers"),
        ([1j], [1], TypeError, "reference must hold real numbers"),
    ],
)
def test_bad_input(reference, q, error, message):
    with pytest.raises(error, match=message):
        qa.compare(reference, q)
