"""The pictures hold the right numbers."""

import numpy as np
import pytest
from children import script
from pages import HOSTILE
from remote import Remote

import qarray as qa
from qarray import plot

Figure = pytest.importorskip("matplotlib.figure").Figure
pytestmark = pytest.mark.usefixtures("host")

X = np.random.default_rng(0).normal(size=(24, 100)).astype(np.float32) * np.arange(1, 25, dtype=np.float32)[:, None]
PICTURES = {
    "values": lambda x, **more: plot.values(x, qa.quantize(x), **more),
    "error_map": lambda x, **more: plot.error_map(x, qa.quantize(x), **more),
    "ranges": plot.ranges,
    "error_by_bits": plot.error_by_bits,
    "error_by_block_size": plot.error_by_block_size,
    "error_by_tensor": lambda x, **more: plot.error_by_tensor(qa.compare({HOSTILE: x}, {HOSTILE: x + 1}), **more),
}


def axes():
    return Figure(figsize=(3, 2)).subplots()


def drawn(ax, label):
    return next(artist for artist in ax.get_children() if str(artist.get_label()).startswith(label))


def sqnr(x, *args, **kwargs):
    error = qa.quantize(x, *args, **kwargs).dequantize() - x.astype(float)
    return 10 * np.log10(np.sum(x.astype(float) ** 2) / np.sum(error**2))


@pytest.mark.parametrize("name", plot.__all__)
def test_it_draws_on_the_axes_given_and_text_stays_text(name):
    ax = axes()
    assert PICTURES[name](X, title=HOSTILE, ax=ax) is ax
    ax.figure.draw_without_rendering()  # as mathematics, HOSTILE would not parse
    assert ax.has_data() and ax.get_title().replace(r"\$", "$") == HOSTILE
    with pytest.raises(TypeError, match="ax must be one matplotlib Axes"):
        PICTURES[name](X, ax=[ax])
    with pytest.raises(ValueError, match="nothing to plot"):
        PICTURES[name](X[:0], ax=ax)


@pytest.mark.parametrize("name", sorted(set(plot.__all__) - {"error_by_tensor"}))
def test_zeros(name):
    assert PICTURES[name](np.zeros(1), ax=axes()).has_data()


def test_it_makes_its_own_axes():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = plot.values(qa.quantize(X, "int32"), log=True)
    assert ax.figure is pyplot.gcf() and ax.get_yscale() == "log"
    pyplot.close(ax.figure)


def test_values():
    x = np.array([-0.6, 0.1, 0.1, 0.2, 1.1, 9, np.nan, 0])
    ax = plot.values(x, qa.quantize(x, "uint4", scale=0.5, offset=3), ax=axes())
    assert drawn(ax, "codes").get_xydata().tolist() == [[-0.5, 1 / 8], [0, 5 / 8], [1, 1 / 8], [6, 1 / 8]]
    density, edges, _ = drawn(ax, "reference").get_data()
    assert (density * np.diff(edges) / 0.5).sum() == pytest.approx(7 / 8) and edges[-1] == pytest.approx(9)
    assert drawn(ax, "limits: 12.5% clipped").get_xdata()[0] == -1.5

    q = qa.quantize(X, "int8", axis=1, block_size=32)
    shares, edges, _ = drawn(plot.values(X, q, ax=axes()), "codes").get_data()
    assert edges[0] == -128.5 and np.allclose(shares, np.histogram(q.codes, edges)[0] / q.size)


def test_error_map():
    q = qa.quantize(X, "int4", axis=0)
    image = plot.error_map(X.reshape(24, 4, 25), q.reshape(24, 4, 25), ax=axes()).images[0]
    assert np.allclose(image.get_array(), np.abs(q.dequantize() - X).reshape(24, 4, 25).max(1))
    image = plot.error_map(X.reshape(24, 4, 25), q.reshape(24, 4, 25), axes=(2, 1), ax=axes()).images[0]
    assert np.allclose(image.get_array(), np.abs(q.dequantize() - X).reshape(24, 4, 25).max(0).T)


@pytest.mark.parametrize("options", [{}, {"include_zero": False, "missing": True}])
def test_values_far_from_zero_fill_the_picture(options):
    x = np.linspace(95_000, 105_000, 999)
    low, high = plot.values(x, qa.quantize(x, "int16", **options), ax=axes()).get_xlim()
    assert 93_000 < low <= 95_000 and 105_000 <= high < 107_000


@pytest.mark.parametrize("order", "CF")
def test_a_cell_shows_its_worst_error(order):
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (9, 384, 640))
    q = qa.QArray(np.zeros(x.shape, np.int8), 1).copy(order)
    image = plot.error_map(x, q, vmax=2, ax=axes()).images[0]
    assert np.array_equal(image.get_array(), np.abs(x).reshape(9, 128, 3, 128, 5).max((0, 2, 4)))
    assert image.get_clim() == (0, 2)


@pytest.mark.parametrize("axis, each", [(0, 1), (-1, 3)])
def test_ranges(axis, each):
    x = np.random.default_rng(0).normal(size=(50, 3000))
    q = qa.quantize(x, axis=0)
    x[3, 4], x[5, 6] = np.nan, np.inf
    for array in (x, q):
        high, _, low = drawn(plot.ranges(array, axis, ax=axes()), "each").get_data()
        groups = np.ma.masked_invalid(np.moveaxis(np.asarray(array), axis, 0).reshape(len(high), -1))
        assert len(high) * each == x.shape[axis]
        assert np.array_equal(low, groups.min(1)) and np.array_equal(high, groups.max(1))


def test_the_curves_are_what_quantize_gives():
    ax = plot.error_by_bits(X, [2, 3, 4, 8, 16], ax=axes())
    for label, grid in {"per tensor": {}, "per channel": {"axis": 0}, "blocks": {"axis": 1, "block_size": 32}}.items():
        expected = [sqnr(X, storage, **grid) for storage in ("int2", "int3", "int4", "int8", "int16")]
        assert drawn(ax, label).get_ydata() == pytest.approx(expected, abs=0.01)
    ax = plot.error_by_block_size(X, [16, 5], axis=0, ax=axes())
    arrays = [qa.quantize(X, "int4", axis=0, block_size=n) for n in (5, 16)]
    assert drawn(ax, "4-bit").get_ydata() == pytest.approx([sqnr(X, q.qtype) for q in arrays], abs=0.01)
    assert [text.get_text() for text in ax.texts] == [f"{8 * q.nbytes / q.size:.3g}" for q in arrays]


@pytest.mark.parametrize("shape", [(1100, 1024), (1100 * 1024,)])
def test_a_sampled_curve_is_close(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    ax = plot.error_by_bits(x, 8, ax=axes())
    assert "a sample of" in ax.get_xlabel()
    assert drawn(ax, "blocks").get_ydata()[0] == pytest.approx(sqnr(x, axis=-1, block_size=32), abs=0.1)


def test_large_arrays_are_sampled():
    memory = Remote()
    q = memory.array((1 << 15, 1 << 15), "int8", (1, 32))
    reference = np.broadcast_to(np.float32(47), q.shape)
    for picture in (plot.values, plot.error_map):
        assert "a sample of" in picture(reference, q, ax=axes()).get_xlabel()
    assert sum(memory.downloads) < q.nbytes / 20 and memory.holds_everything()


def test_error_by_tensor():
    found = qa.compare(dict.fromkeys(range(50), np.ones(1)), {i: [1 + i / 100] for i in range(50)})
    ax = plot.error_by_tensor(found, ax=axes())
    assert [label.get_text() for label in ax.get_yticklabels()] == [str(i) for i in range(49, 9, -1)]
    assert ax.patches[-1].get_width() == pytest.approx(20) and "40 of 50" in ax.get_xlabel()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: plot.values(X), TypeError, "q must be a QArray"),
        (lambda: plot.error_map(X, X.T), ValueError, "reference has shape"),
        (lambda: plot.ranges(X, 2), np.exceptions.AxisError, "axis 2"),
        (lambda: plot.ranges([np.nan]), ValueError, "no finite value"),
        (lambda: plot.error_by_bits(X, [1]), ValueError, "bits must be at least 2"),
        (lambda: plot.error_by_bits([1, np.nan]), ValueError, "holds NaN"),
        (lambda: plot.error_by_block_size(X, []), ValueError, "block_sizes must hold"),
        (lambda: plot.error_by_tensor({"w": X}), TypeError, "results of compare"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_matplotlib_is_optional():
    shown = script("""
        import sys, qarray as qa, qarray.plot
        assert qa.plot is qarray.plot and "matplotlib" not in sys.modules
        sys.modules["matplotlib"] = None
        try:
            qa.plot.ranges([1, 2])
        except ImportError as error:
            print(error)
    """)
    assert "needs matplotlib" in shown and 'pip install ".[plot]"' in shown


@pytest.mark.parametrize(
    ("order", "options", "channel"),
    [
        ((0, 1, 2, 3), {}, 0),
        ((0, 1, 2, 3), {"axis": 1}, 0),
        ((0, 2, 3, 1), {}, 0),
        ((2, 3, 1, 0), {}, 3),
        ((2, 3, 1, 0), {"axis": 2}, 3),
        ((1, 0, 2, 3), {"axis": 0, "channel_axis": 1}, 1),
    ],
)
def test_a_filters_channel_is_a_whole_output(order, options, channel):
    w = np.random.default_rng(0).standard_t(3, (64, 64, 3, 3)).astype(np.float32).transpose(order)
    axis = options.get("axis", -1)
    lines = w.reshape(64, -1) if w.shape[axis] == 3 else w
    for ax in (
        f(w, bits=4, block_sizes=32, ax=axes(), **options) for f in (plot.error_by_bits, plot.error_by_block_size)
    ):
        found = drawn(ax, f"per channel (axis {channel})").get_ydata()[0]
        assert found == pytest.approx(sqnr(w, "int4", axis=channel), abs=0.01)
        assert ax.lines[0].get_ydata()[0] == pytest.approx(sqnr(lines, "int4", axis=axis, block_size=32), abs=0.01)


def test_blocks_are_labelled_as_what_they_are():
    assert drawn(plot.error_by_bits(X, axis=0, ax=axes()), "blocks of 24 along axis 0")
    q = qa.quantize(X, "int3", axis=1, block_size=20)
    assert plot.error_by_block_size(X, 20, bits=3, ax=axes()).texts[0].get_text() == f"{8 * q.nbytes / q.size:.3g}"


@pytest.mark.parametrize("storage", ["float8_e4m3fn", "float8_e5m2", "nf4", "mxfp4", "bfloat16"])
def test_floats_and_tables_are_drawn_in_their_real_shape(storage):
    x = np.random.default_rng(0).normal(0, 0.02, (400, 512))
    q = qa.quantize(x, storage)
    density, edges, _ = drawn(plot.values(x, q, ax=axes()), q.qtype.storage).get_data()
    assert abs(density * np.diff(edges) - np.histogram(x, edges)[0] / x.size).sum() < 0.12


def test_broken_and_unmatched_tensors_are_not_hidden():
    found = qa.compare({"a": [1], "b": [1], "c": [1]}, {"a": [1.1], "b": [np.nan]})
    ax = plot.error_by_tensor(found, ax=axes())
    assert [text.get_text() for text in ax.texts] == ["nan", "20.0"] and "1 name unmatched" in ax.get_xlabel()
