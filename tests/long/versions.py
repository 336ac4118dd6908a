"""Runs the core tests on the oldest and the newest Python and dependencies that the package claims.

    python tests/long/versions.py --folder /tmp/versions [oldest] [newest] [--pytest ARGUMENTS]

It needs conda, mamba or micromamba, for the interpreters. The versions come from `pyproject.toml`: its Python
classifiers, and the lower bound of each dependency.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORE = (
    "tests/test_array.py tests/test_cases.py tests/test_devices.py tests/test_signatures.py tests/_array tests/_ops "
    "tests/_engine tests/_compile tests/_formats/test_quantize.py tests/_interop/files/test_files.py tests/nn "
    "tests/testing/test_testing_assertions.py tests/testing/test_testing_strategies.py"
)


def claimed():
    """For each end, the Python and what pip is to install beside the package."""
    text = (ROOT / "pyproject.toml").read_text()
    pythons = re.findall(r"Python :: (3\.\d+)", text)
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)"', re.search(r"^dependencies = \[(.*?)^\]", text, re.S | re.M)[1])
    return {
        "oldest": (pythons[0], [f"{name}=={version}" for name, version in bounds]),
        "newest": (pythons[-1], ["--upgrade", *(name for name, _ in bounds)]),
    }


def passes(version, requirements, folder, pytest):
    python = folder / f"python{version}/bin/python"
    if not python.exists():
        tool = next(filter(shutil.which, ["micromamba", "mamba", "conda"]))
        wanted = ["-c", "conda-forge", f"python={version}", "pip"]
        subprocess.run([tool, "create", "-q", "-y", "-p", python.parents[1], *wanted], check=True)
    tools = ["pytest", "pytest-xdist", "hypothesis"]
    subprocess.run([python, "-m", "pip", "install", "-q", "-e", ROOT, *requirements, *tools], check=True)
    subprocess.run([python, "-m", "qarray", "info"], check=True)
    return subprocess.call([python, "-m", "pytest", "-q", "-n", "auto", *shlex.split(pytest)], cwd=ROOT) == 0


def main():
    ends = claimed()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="END", help="oldest or newest; by default both")
    parser.add_argument("--folder", type=Path, required=True, help="kept, and used again")
    parser.add_argument("--pytest", metavar="ARGUMENTS", default=CORE)
    given = parser.parse_args()
    if unknown := set(given.names) - ends.keys():
        parser.error(f"{unknown.pop()!r} is neither 'oldest' nor 'newest'")
    results = {name: passes(*ends[name], given.folder.resolve(), given.pytest) for name in given.names or ends}
    print("", *(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()), sep="\n")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
