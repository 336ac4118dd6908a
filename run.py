"""Runs a task in this checkout's own environment, `.venv`, setting that up first. Only Python is needed.

python run.py TASK [arguments]
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# Each task's extra, and its arguments to Python.
TASKS = {
    "digits": ("examples", ["examples/digits.py"]),
    "search": ("models", ["examples/semantic_search.py"]),
    "resnet": ("models", ["examples/resnet.py"]),
    "chat": ("models", ["examples/chat.py"]),
    "compress": ("models", ["examples/compress.py"]),
    "cluster": ("cluster", ["examples/cluster_search.py"]),
    "climate": ("cluster", ["examples/climate.py"]),
    "benchmark": ("benchmarks", ["benchmarks/run.py"]),
    # One process more than cores, since tests often wait for a child.
    "test": ("test", ["-m", "pytest", "-n", str((os.cpu_count() or 1) + 1), "--dist", "worksteal"]),
    "docs": ("docs", ["-m", "sphinx", "--quiet", "--fail-on-warning", "docs", "build/docs"]),
    "ruff": ("lint", ["-m", "ruff"]),
    "mypy": ("lint", ["-m", "mypy"]),
}


def install(extra: str) -> None:
    stamp, wanted = HOME / f"installed-{extra}", (ROOT / "pyproject.toml").read_bytes()
    if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing qarray-cl[{extra}] into {HOME}", file=sys.stderr)
    if not any(HOME.glob("installed-*")) or not PYTHON.exists():
        venv.create(HOME, with_pip=True)
    if subprocess.call(
        [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f".[{extra}]"], cwd=ROOT
    ):
        sys.exit("The installation failed; pip's reason is above.")
    stamp.write_bytes(wanted)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(f"{__doc__}\nTASK is one of: {', '.join(TASKS)}")
    extra, arguments = TASKS[sys.argv[1]]
    install(extra)
    if sys.argv[1] == "test":
        # Every core already has a test process; BLAS threads would only spin against them.
        # OMP_NUM_THREADS would also hold qarray to one thread, and so hide its races.
        for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ.setdefault(name, "1")
        # Nothing was compiled on installing, and the tests start many interpreters.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.exit(subprocess.call([PYTHON, *arguments, *sys.argv[2:]], cwd=ROOT))
