"""The portable kernels under Oclgrind, a simulator that reports invalid accesses and data races."""

import re
import shutil
import subprocess
import sys

import pytest
from children import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")

CASES = ["maps", "odd_rows", "nibbles", "shared_bytes", "reductions", "rounds", "selections", "sorts", "products"]
CASES += ["float_products", "depthwise", "attention", "compiled", "other_formats"]
CASES += ["scans", "scatters", "counts", "vector_products", "single_bits"]


def simulated(*arguments):
    """The finished child, and Oclgrind's reports."""
    oclgrind = ["oclgrind", "--data-races", "--num-threads", "1", "--max-errors", "100000"]
    command = [*oclgrind, sys.executable, "tests/oclgrind_cases.py", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    texts = re.findall(r"^case \w+\n(.*?)(?=^case |\Z)", done.stderr, re.MULTILINE | re.DOTALL)
    return done, [
        report for text in texts for report in re.split(r"^(?=\S)", text, flags=re.MULTILINE) if report.strip()
    ]


@pytest.mark.parametrize("sizes", ["CPU", "GPU"])
def test_no_invalid_access_or_race(sizes):
    done, reports = simulated(sizes, *CASES)
    assert not reports, "".join(reports[:8])
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.findall(r"^case (\w+)$", done.stderr, re.MULTILINE) == CASES
    products = {f"matmul:{variant}" for variant in ("portable", "reduction", "thin", "panels")}
    assert {"pack_right:portable", "conv2d:depthwise", "attention:few", "attention:many", *products} <= set(
        done.stdout.split()
    )


@pytest.mark.parametrize(
    ("fault", "case", "words"), [("overrun", "maps", "Invalid write"), ("race", "shared_bytes", "data race")]
)
def test_a_planted_fault_is_reported(fault, case, words):
    assert any(words in report for report in simulated("GPU", fault, case)[1])
