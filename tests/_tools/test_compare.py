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
    assert [row[0] for row in page.rows] == ["tensor", "w", HOSTILE, r"two\nlines\x1b[2J", "(matched)"]
    assert not page.tags & {"img", "b", "i"} and "gone, <i>extra</i>" in page.text
    assert "mathjax_ignore" in page.elements[0][1]["class"]
    assert len(repr(found).splitlines()) == 7 + (found["two\nlines\x1b[2J"].rmse == 0) and HOSTILE in repr(found)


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


@pytest.mark.parametrize("shape", [(300, 700), (9, 40, 30)])
@pytest.mark.parametrize("shift", [0, 1e9])
def test_the_worst_channel(shape, shift):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape) * rng.uniform(0.01, 1, shape[1:2] + (1,) * (len(shape) - 2)) + shift
    y = x + rng.normal(size=shape) / 100
    x[0, :5], x[1] = np.nan, shift  # a constant reference has no deviation to measure against
    y[0, :5] = 1e6
    others = (0, *range(2, len(shape)))
    errors = np.sqrt(np.nanmean((y - x) ** 2, others)) / np.nanstd(x - shift, others)
    found = qa.compare(x, y)
    assert found.worst_channel == (1, errors.argmax(), pytest.approx(errors.max())) and not found.constant_channels
    assert f"Worst channel: [:, {errors.argmax()}]" in repr(found)
    assert qa.compare(x, x).worst_channel is None


def test_channels_that_became_constant():
    table = np.random.default_rng(0).uniform(0, 1, (100, 4)) * [1e5, 1, 0, 1e4]
    found = qa.compare({"t": table, "u": table.T}, qa.quantize({"t": table, "u": table.T}))
    assert [x[:2] for x in found.constant_channels] == [(1, 1), (0, 1)] and found.sqnr_db > 45
    assert "2 channels became constant: t[:, 1], u[1]" in Page(found).text
    assert not qa.compare(table, qa.quantize(table, axis=1)).constant_channels


@pytest.mark.parametrize("suffix", ["_quantized", "_Q4", ".int8", "_QuantizeLinear_Output"])
def test_a_quantizers_names_are_matched(suffix):
    rng = np.random.default_rng(0)
    floats = {name: rng.normal(size=shape) for name, shape in {"w1": (8, 9), "w1_1": (8, 9), "w11": (8, 8)}.items()}
    for turn in (lambda x: x, np.transpose):
        model = {name + suffix: qa.quantize(turn(x)) for name, x in floats.items()}
        for found in (qa.compare(floats, model), qa.compare(floats, floats | model)):
            assert list(found) == list(floats) and not found.unmatched and "longer name: 3 tensors" in repr(found)
            for name, x in floats.items():
                assert_figures(found[name], x, qa.quantize(x))
        assert 40 < qa.compare(model, floats).sqnr_db < 60


def test_what_was_not_compared_is_not_lossless():
    bias, w = np.ones(3), np.eye(3)
    for other in ({"w2": qa.quantize(w)}, {"w_a": qa.quantize(w), "w_b": qa.quantize(w)}, {"w_a": qa.quantize(bias)}):
        found = qa.compare({"bias": bias, "w": w}, {"bias": bias} | other)
        assert found.unmatched == ("w", *other) and found["bias"].sqnr_db == math.inf
        assert np.isnan([found.sqnr_db, found.rmse, found.max_error, found.relative_rmse, found.bias]).all()
    assert math.isnan(qa.compare([np.nan], [1]).sqnr_db)


@pytest.mark.model
def test_a_real_pair_of_onnx_files():
    pytest.importorskip("onnx")
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    try:
        paths = [download("Xenova/all-MiniLM-L6-v2", f"onnx/model{x}.onnx") for x in ("", "_quantized")]
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    floats, model = map(qa.load, paths)
    found = qa.compare(floats, model)
    pairs = [(x, model[f"{name}_quantized"]) for name, x in floats.items() if name not in model]
    signal, noise = np.sum([[np.sum(x**2), np.sum((q.dequantize() - x) ** 2)] for x, q in pairs], 0)
    assert not found.unmatched and f"differ: 39, with {10 * np.log10(signal / noise):.1f} dB" in repr(found)
    assert_figures(found["onnx::MatMul_787"], floats["onnx::MatMul_787"], model["onnx::MatMul_787_quantized"])
