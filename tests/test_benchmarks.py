"""The benchmark reports what it measured, and refuses wrong results. Nothing here depends on a time."""

import importlib
import json
import statistics
from xml.etree import ElementTree

import pytest
from children import ROOT, python, script
from numpy_calls import find

from qarray._array import handlers
from qarray._ir.operations import UFUNCS

RUN = """
import sys
sys.path.insert(0, "benchmarks")
import run
sys.argv = ["run.py", "--device", "numpy", "--quick", "--only", "vectors", "small", "--json", {path!r}]
try:
    run.main()
except SystemExit as stop:
    print("exit:", stop.code)
"""


def benchmark(path, sabotage=""):
    shown = script(sabotage, RUN.format(path=str(path)))
    report = json.loads(path.read_text(encoding="utf-8"))
    return shown, {group: len(rows) for group, rows in report["groups"].items()}, report["failed"]


def test_a_quick_run_gives_a_table_and_a_chart(tmp_path):
    saved, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    shown, counts, failed = benchmark(saved)
    assert (counts, failed) == ({"vectors": 4, "small": 2}, [])
    assert "of 6 targets met" in shown and "exit:" not in shown

    report = json.loads(saved.read_text(encoding="utf-8"))
    report["hardware"] = "<b>&"
    report["groups"]["small"][0] |= {"value": 0.25}
    report["groups"]["small"][1] |= {"value": 4}
    saved.write_text(json.dumps(report), encoding="utf-8")
    table = python("benchmarks/chart.py", str(saved), "--svg", str(chart))
    assert "| 0.25x | ≥ 0.5x: **missed** |" in table and "| 4.00x | ≥ 0.5x: met |" in table
    picture = ElementTree.parse(chart).getroot()
    loss, win = picture.findall("{*}rect")[-2:]
    assert (loss.get("class"), win.get("class")) == ("missed", "met")
    assert int(loss.get("width")) == int(win.get("width")) == int(win.get("x")) - int(loss.get("x"))
    assert any(text.startswith("<b>&") for text in picture.itertext())


def test_a_wrong_result_stops_the_run(tmp_path):
    sabotage = """
        import qarray as qa
        def one_output_off(w, x):
            y = qa.matmul(x, w)
            y[-1] += abs(y).max() / 1000
            return y
        qa.QArray.__array_ufunc__, qa.QArray.__rmatmul__ = None, one_output_off
    """
    shown, counts, failed = benchmark(tmp_path / "rows.json", sabotage)
    assert "exit: Stopped: qarray is wrong on x @ w" in shown
    assert (counts, failed) == ({"vectors": 0}, ["vectors"])


def test_a_group_that_raises_leaves_the_others(tmp_path):
    shown, counts, failed = benchmark(tmp_path / "rows.json", "import sys; sys.modules['cpu.vectors'] = None")
    assert "exit: Failed: vectors" in shown
    assert (counts, failed) == ({"vectors": 0, "small": 2}, ["vectors"])


def test_the_survey_has_every_function(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    lines = importlib.import_module("survey.lines")
    called = {find(line[3 : line.index("(")]) for line in lines.EXPRESSIONS + lines.STATEMENTS if line[:3] == "np."}
    assert not {*UFUNCS, *handlers.ON_DEVICE, *handlers.REARRANGING, *handlers.COUNTING} - called


def test_the_survey_checks_each_line_and_lists_the_worst_first(tmp_path):
    saved, options = tmp_path / "rows.json", ["--device", "numpy", "--quick", "--survey", "--only", "small"]
    python("benchmarks/run.py", *options, "--json", str(saved), "--lines", "int8")
    rows = json.loads(saved.read_text(encoding="utf-8"))["groups"]["small"]
    ratios = [row["value"] for row in rows if "elements," not in row["work"]]
    assert len(ratios) > 450 and ratios == sorted(ratios)
    assert rows[len(ratios)]["value"] == pytest.approx(statistics.geometric_mean(ratios))


SWEEP = """
import sys
sys.path.insert(0, "benchmarks")
import run
sys.argv = ["run.py", "--device", "numpy", "--quick", "--sweep", "--seed", "{seed}", "--json", {path!r}, *{more!r}]
run.main()
"""


def sweep(path, seed, *more):
    script(SWEEP.format(path=str(path), seed=seed, more=more))
    report = json.loads(path.read_text(encoding="utf-8"))
    assert (report["seed"], report["failed"]) == (seed, [])
    return report["groups"]


def test_a_sweep_sums_up_the_cases_that_its_seed_draws(tmp_path):
    families = sweep(tmp_path / "all.json", 3)
    assert len(families) == 9
    for *cases, mean, worst in families.values():
        slowest = min(cases, key=lambda row: row["value"])
        assert mean["value"] == pytest.approx(statistics.geometric_mean(row["value"] for row in cases))
        assert (worst["value"], worst["note"]) == (slowest["value"], slowest["work"])

    def drawn(groups):
        return [row["work"] for row in groups["floats"]]

    again, other = (sweep(tmp_path / "one.json", seed, "--only", "floats") for seed in (3, 4))
    assert drawn(families) == drawn(again) != drawn(other)
