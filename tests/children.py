"""Runs code in a fresh interpreter."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(*arguments, **environment):
    """A variable given as None is unset."""
    # Without stored bytecode, every child would compile qarray's Python again.
    environment = {**os.environ, "QARRAY_DEVICE": None, "PYTHONDONTWRITEBYTECODE": None, **environment}
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={name: str(value) for name, value in environment.items() if value is not None},
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(child, timeout=240):
    """What the child printed, and its stderr. It must succeed in time, or it is ended along with its own children."""
    with child:
        try:
            printed, noise = child.communicate(timeout=timeout)
        except BaseException:
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
            raise
    assert child.returncode == 0, printed + noise
    return printed, noise


def source(*parts):
    return "\n".join(map(textwrap.dedent, parts))


def python(*arguments, **environment):
    return finish(start(*arguments, **environment))[0]


def script(*parts, **environment):
    return python("-c", source(*parts), **environment)
