"""Runs code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, **environment):
    """What the child printed. It must succeed."""
    environment = {name: value for name, value in os.environ.items() if name != "QARRAY_DEVICE"} | environment
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(*parts, **environment):
    return python("-c", "\n".join(map(textwrap.dedent, parts)), **environment)
