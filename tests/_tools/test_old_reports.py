"""Results of the tools, as pickled by the release of format version 4."""

import pickle

from children import ROOT

import qarray as qa


def test_they_open_and_read_as_they_did():
    reports, texts = pickle.loads((ROOT / "tests/fixtures/reports-v4.pickle").read_bytes())
    assert {name: repr(report) for name, report in reports.items()} == texts
    assert type(reports["comparison"]) is type(qa.compare([1.0], qa.quantize([1.0])))
