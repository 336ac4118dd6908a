"""The long differential run works, and reports wrong answers."""

import shlex

import numpy as np
import pytest
from conftest import OPENCL
from long import differential, families
from truth import on_grid

import qarray as qa

QUANTIZE = ["--per-family", "8", "--cases", "8"]


def test_every_kind_of_case_agrees_with_plain_numpy(capsys):
    count = 2 * 4 * len(families.kinds(()))
    assert differential.main(["--device", "numpy", "--per-family", "4", "--cases", str(count)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"{count} cases")


@pytest.mark.parametrize("name", OPENCL[:1])
def test_one_wrong_code_on_a_device_is_reported(name, monkeypatch, capsys):
    assert differential.main(["--device", name, *QUANTIZE]) == 0

    def quantize(x, qtype, rounding, right=qa.quantize):
        q = right(x, qtype, rounding=rounding)
        codes = q.codes.copy()
        codes.flat[-1] ^= q.device == name
        return on_grid(codes, q.qtype)

    monkeypatch.setattr(qa, "quantize", quantize)
    assert differential.main(["--device", name, *QUANTIZE]) == 1
    report = capsys.readouterr().out.split("MISMATCH")[-1].split("\noperation")[0]
    assert "codes of the result: 1 of" in report
    assert differential.main(shlex.split(report.splitlines()[-1])[2:]) == 1
    assert report in capsys.readouterr().out


def test_a_wrong_sum_that_the_reference_shares_is_reported(monkeypatch, capsys):
    def matmul(a, b, rounding, right=qa.matmul):
        q = right(a, b, rounding=rounding)
        return on_grid(q.codes + np.int32(1), q.qtype)

    monkeypatch.setattr(qa, "matmul", matmul)
    start = 4 * families.kinds(()).index((families.product, None))
    assert differential.main(["--device", "numpy", "--per-family", "4", "--start", str(start), "--cases", "4"]) == 1
    assert "sums, against plain NumPy" in capsys.readouterr().out
