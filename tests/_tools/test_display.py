"""The HTML of arrays and traces."""

import copy
import math
import pickle
import re

import numpy as np
import pytest
from pages import HOSTILE, Page
from remote import Remote

import qarray as qa
from qarray._array import wrap
from qarray._base.tracing import Event
from qarray._engine.tensor import Tensor
from qarray._ir.buffer import Buffer
from qarray._ir.view import View
from qarray._tools.display.trace import Trace

STORAGES = ["uint4", "int4", "uint8", "int8", "uint16", "int16", "int32"]
GRIDS = [{}, {"axis": 0}, {"axis": 1, "block_size": 4}]


def bars(page):
    """The first code, the last code, the count and the height of each bar."""
    found = []
    for _, attributes in page.elements:
        if attributes.get("title", "").startswith("code"):
            *codes, count = map(int, re.findall(r"-?\d+", attributes["title"].replace(",", "")))
            found.append((codes[0], codes[-1], count, int(re.search(r"height:(\d+)", attributes["style"])[1])))
    return found


def test_facts(host):
    codes = np.zeros((100, 64), np.uint8)
    lines = Page(qa.QArray(codes, np.linspace(0.5, 2, 100), np.arange(100), axis=0)).text.splitlines()
    assert lines[:9] == [
        "QArray uint8, shape (100, 64)",
        "grid per index of axis 0, 100 scales, fixed",
        "scale 0.5 to 2",
        "offset 0 to 99",
        "values -198 to 0",
        "limits -198 to 312",
        "at limits 6,336 of 6,400 codes, not counting zeros; values may have been clipped",
        "bytes 6.9 kB, saving 18.7 kB (73%) on float32",
        "device numpy",
    ]
    assert "blocks of 32 along axis 1, 200 scales" in Page(qa.quantize(codes, "int4", axis=1, block_size=32)).text
    assert "8 B, the same as float32" in Page(qa.QArray([1, 2], 1)).text
    assert "16 B, 8 B more than float32" in Page(qa.QArray([1, 2], [1, 2], axis=0)).text


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_histogram_and_values(host, storage, grid):
    q = qa.quantize(np.random.default_rng(0).normal(size=(21, 30)), storage, **grid)
    for view in (q, q.T, q[::-2, 1::3], q[3], q[:4, 5:16], q[2, 7, ...], np.broadcast_to(q[:1], (9, 30))):
        page, codes = Page(view), view.codes
        found = bars(page)
        assert sum(bar[2] for bar in found) == view.size and "sample" not in page.text
        for first, last, count, height in found:
            assert count == ((codes >= first) & (codes <= last)).sum() and (height > 0) == (count > 0)
        assert max(found, key=lambda bar: bar[2])[3] == max(bar[3] for bar in found)
        assert page.pre == np.array2string(view.dequantize(), max_line_width=110, threshold=100)


def test_extreme_and_constant_accumulators(host):
    found = bars(Page(qa.QArray(np.int32([-(2**31), 2**31 - 1]), 1e38)))
    assert (found[0][0], found[-1][1]) == (-(2**31), 2**31 - 1)
    assert [bar[:3] for bar in bars(Page(qa.QArray([7, 7], 1)))] == [(7, 7, 2)]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 0)])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_empty(host, shape, grid):
    page = Page(qa.quantize(np.ones(shape), "int4", **grid))
    assert f"QArray int4, shape {shape}" in page.text and not bars(page)


def test_many_axes_show_their_first_matrix(host):
    q = qa.quantize(np.random.default_rng(0).normal(size=(3, 2, 9, 9)), axis=1)
    page = Page(q)
    assert "Values at [0, 0]" in page.text
    assert page.pre == np.array2string(q[0, 0].dequantize(), max_line_width=110, threshold=0)


@pytest.mark.parametrize("storage", ["uint8", "uint4"])
def test_a_sample_is_fair_and_says_so(host, storage):
    codes = np.zeros((2048, 2048), np.uint8)
    codes[1024:, 1024:] = 15
    q = qa.QArray(codes, 1, storage=storage)
    for view in (q, q.T, q[::-1, ::2]):
        page = Page(view)
        counts = [bar[2] for bar in bars(page) if bar[2]]
        assert f"a sample of {sum(counts):,} codes" in page.text
        assert counts[1] / sum(counts) == pytest.approx(0.25, abs=0.08)
    assert q._repr_html_() == q._repr_html_()
    assert "all 200 codes" in Page(q[:2000:10, 0]).text


@pytest.mark.parametrize("storage, blocks", [("int8", ()), ("int32", (1, 0)), ("int4", (1, 32))])
def test_a_huge_array_is_neither_read_nor_moved(storage, blocks):
    memory = Remote()
    q = memory.array((1 << 16, 1 << 15), storage, blocks)
    assert q.nbytes >= 1 << 30
    for view in (q, q.T, q[:, 5], q[::-3, 64:]):
        memory.downloads.clear()
        with qa.trace() as ran:
            text = Page(view).text
            assert f"shape={view.shape}" in repr(view)  # a notebook asks for both
        assert "a sample of" in text and "scale 0.74706" in text
        assert 0 < sum(memory.downloads) < 1 << 20 and len(memory.downloads) < 1000
        assert not ran.events and memory.holds_everything()
    assert ("0.74706 in a sample" in text) == (storage == "int4")


@pytest.mark.launches_nothing
def test_a_mapped_file_stays_on_disk(opencl, tmp_path, monkeypatch):
    mapped = np.memmap(tmp_path / "codes", np.uint8, "w+", shape=1 << 30)
    codes = View(Buffer(mapped.size, mapped), mapped.dtype, (1 << 15, 1 << 15), (1 << 15, 1))
    q = wrap(Tensor(codes, qa.QArray(np.uint8(0), 0.5)._tensor.grid))
    sizes, read = [], Buffer.read
    monkeypatch.setattr(Buffer, "read", lambda self, start, stop: sizes.append(stop - start) or read(self, start, stop))
    assert "1.07 GB, saving 3.22 GB" in Page(q).text
    assert 0 < sum(sizes) < 1 << 20 and len(sizes) < 1000 and q.device == "numpy"


def test_an_array_on_a_device(opencl):
    codes = np.arange(64 * 64).reshape(64, 64).astype(np.uint8)
    q = qa.QArray(codes, 0.5).to_device(opencl)
    with qa.trace() as ran:
        page = Page(q)
    assert f"device {q.device} ({q.device.name})" in page.text and q.device == opencl and not ran.events
    assert {bar[2] for bar in bars(page)} == {128}


def test_no_theme_is_assumed(host):
    page = Page(qa.quantize([1, 2, 3]))
    styles = [attributes.get("style", "") for _, attributes in page.elements if "title" not in attributes]
    assert styles and not any("color" in style or "background" in style for style in styles)
    assert not page.tags & {"style", "script", "svg"}  # Jupyter strips these until a notebook is trusted


def test_trace(host):
    with qa.trace() as ran:
        assert "nothing ran" in Page(ran).text
        qa.quantize([1, 2], scale=1)
    assert Page(ran).rows[1][:4] == ["quantize", "numpy", "reference", "1"]


def test_a_long_trace_stays_short_and_its_text_stays_text():
    ran = Trace([Event(HOSTILE, "gpu", "mma", 0.001), Event("add", "cpu", "portable", 0.003)] * 5000)
    page = Page(ran)
    assert page.rows[1][:5] == [HOSTILE, "gpu", "mma", "5,000", "5,000.000"]
    assert page.rows[2][:5] == ["add", "cpu", "portable", "5,000", "15,000.000"]
    assert len(page.rows) == 3 + 51 and "10,000 events in 20,000.000 ms; the first 50" in page.text
    assert not page.tags & {"img", "b"}
    pretty = pytest.importorskip("IPython.lib.pretty").pretty
    assert pretty(ran) == str(ran)


def test_the_card_gives_real_ranges_and_saturation():
    html = qa.quantize([[-1, 2, 900], [1, 0, 900]], "uint8", scale=[0.5, 2], offset=[4, 1], axis=0)._repr_html_()
    assert "-1 to 508" in html and "-2 to 508<" in html and ">2 of 6 codes<" in html
    assert "1 to 2<" in qa.quantize([1, 2, np.inf], "float16")._repr_html_()
    assert "none finite" in qa.quantize([np.nan], "float16")._repr_html_()


BELL = np.random.default_rng(0).normal(size=(200, 512)).astype(np.float32)


@pytest.mark.parametrize(
    ("x", "storage", "options"),
    [
        (np.maximum(BELL, 0), "uint8", {}),
        (np.maximum(BELL, 0), "int8", {"symmetric": False, "axis": 0}),
        (np.maximum(BELL, 0), "uint4", {"include_zero": False}),
        (np.minimum(BELL, 0), "uint8", {}),
        (BELL, "q4_0", {}),
        (BELL, "nf4", {"axis": 1, "block_size": 32}),
        (BELL, "int2", {"axis": 1, "block_size": 32}),
    ],
)
def test_what_was_not_clipped_is_not_said_to_be(host, x, storage, options):
    text = Page(qa.quantize(x, storage, **options, elastic=False)).text
    assert "limits" in text and "clipped" not in text and "saturated" not in text


def test_zeros_are_not_at_a_limit_and_clipped_values_are(host):
    relu = np.maximum(BELL, 0)
    assert "at limits 1 of 102,400 codes, not counting zeros\n" in Page(qa.quantize(relu, "uint8")).text
    count = (relu / np.float32(0.01) > 254.5).sum()
    expected = f"{count} of 102,400 codes, not counting zeros; values may have been clipped"
    assert expected in Page(qa.quantize(relu, "uint8", scale=0.01)).text


@pytest.mark.parametrize("storage", ["float8_e4m3fn", "float8_e5m2", "nf4", "mxfp4", "iq4_nl", "q4_0", "float16"])
def test_the_histogram_has_the_shape_of_the_values(host, storage):
    titles = [x["title"] for _, x in Page(qa.quantize(BELL, storage)).elements if x.get("title", "")[:6] == "values"]
    lows, highs, counts = np.array([re.findall(r"-?\d[\d.e-]*", x.replace(",", "")) for x in titles], float).T
    true = np.histogram(BELL, [*lows, highs[-1]])[0]
    assert counts.sum() == pytest.approx(BELL.size, abs=16) and abs(counts - true).sum() < 0.1 * BELL.size


def test_channels_of_zeros_stay_zeros_in_the_histogram(host):
    q = qa.quantize(BELL * (np.arange(200) % 2)[:, None] / 100, axis=0)
    counts = re.findall(r"about ([\d,]+)", q._repr_html_())
    assert max(int(x.replace(",", "")) for x in counts) > q.size / 2


def test_sections_unfold_to_codes_slices_and_scales(host):
    q = qa.quantize(np.random.default_rng(0).normal(size=(40, 30, 20)), "uint8", axis=0)
    text = " ".join(Page(q).text.split())
    for k, i, j in ((0, 0, 0), (0, 29, 19), (1, 7, 2), (39, 28, 18)):
        assert f"{q.dequantize()[k, i, j]!s} ({q.codes[k, i, j]})" in text
    assert "Other slices: 8 of 39" in text and "[39]" in text
    header, *rows = Page(q).rows
    assert header == ["channel", "scale", "offset"] and Page(q.qtype).rows[-10:] == rows
    assert [int(row[0]) for row in rows] == np.argsort(-q.scale)[np.r_[:5, -5:0]].tolist()
    for i, scale, offset in rows:
        assert float(scale) == pytest.approx(q.scale[int(i)], rel=1e-4) and int(offset) == q.offset[int(i)]


def test_the_scales_of_blocks_are_listed_by_channel(host):
    q = qa.quantize(BELL[:64, :3], "int4", axis=0, block_size=16)
    expected = [[str(i), f"{x.min():.5g} to {x.max():.5g}"] for i, x in enumerate(q.scale.T)]
    assert Page(q).rows[1:] == expected and "by channel, along axis 1" in Page(q).text
    assert [row[:2] for row in Page(q.qtype).rows[-3:]] == expected


def test_a_qtype_is_a_table():
    rows = dict(Page(qa.QType("uint8", 0.5, 3)).rows)
    assert (rows["scale"], rows["offset"], rows["one scale for"]) == ("0.5", "3", "the whole array")
    rows = dict(Page(qa.QType("q4_1")).rows)
    assert rows["QType"] == "q4_1" and rows["value"].endswith("intercept") and "fitted" in rows["scale"]
    assert "scale" not in dict(Page(qa.QType("float16")).rows)


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_a_calibrator_is_a_table(host, method):
    calibrator = qa.Calibrator(qa.QType("uint8", axis=0), method)
    assert "no values yet" in Page(calibrator).text
    page, qtype = Page(calibrator.update(BELL)), calibrator.qtype
    assert len(page.rows) == 65 and "first 64 of 200" in repr(calibrator)
    scale, offset = qtype.scale[5], qtype.offset[5]
    limits = f"{-offset * scale:.5g} to {(255 - offset) * scale:.5g}"
    assert page.rows[6] == ["5", f"{BELL[5].min():.5g} to {BELL[5].max():.5g}", limits, f"{scale:.5g}", str(offset)]


def test_a_loaded_checkpoint_is_a_table_and_a_dict(host, tmp_path):
    qa.save(tmp_path / "model", {HOSTILE: qa.quantize(BELL, "q4_0"), "bias": np.zeros(3)})
    loaded = qa.load(tmp_path / "model", mmap=True)
    loaded["step"] = math.pi
    assert sorted(Page(loaded).rows[1:]) == [
        [HOSTILE, "uint4", "(200, 512)", "blocks of 32 along axis 1, 3,200 scales", "4.50", "57.6 kB"],
        ["bias", "float64", "(3,)", "", "64.00", "24 B"],
        ["step", "float", "", "", "", ""],
    ]
    assert "2 tensors, 1 of them quantized" in Page(qa.quantize(copy.copy(loaded))).text
    assert repr(loaded) == repr(dict(loaded)) and type(pickle.loads(pickle.dumps(loaded))) is dict


def test_a_loaded_checkpoint_compiles_as_a_dict_does(host, tmp_path):
    qa.save(tmp_path / "model", {"w": qa.quantize(BELL[:8, :8])})
    loaded, x = qa.load(tmp_path / "model"), BELL[0, :8]
    assert not qa.compile(lambda x, model: x @ model["w"]).explain(x, loaded).runs_python
    assert not qa.compile(lambda x: x @ loaded["w"] + sum(w[0] for w in loaded.values())).explain(x).runs_python
