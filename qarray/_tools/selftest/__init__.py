"""`python -m qarray selftest`: every family of kernels against the reference, each in a child with a time limit."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from typing import IO, NamedTuple

from ...cl.drivers import threads, trial
from ...cl.drivers.hardware import Hardware
from ...cl.gemm.family import dense
from .child import MARK
from .families import FAMILIES

_MOST_CHILDREN = 8
_CHILD = "import sys; sys.path[:] = {!r}; from qarray._tools.selftest.child import main; main()"


class Outcome(NamedTuple):
    family: str
    seconds: float
    fault: str  # empty if there is none

    def __str__(self) -> str:
        name = self.family if self.family in FAMILIES else f"product: {self.family}"
        return f"  {name:<20}{'FAILED' if self.fault else 'ok':<7}{self.seconds:6.1f} s  {self.fault}".rstrip()


class _Child(NamedTuple):
    family: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    began: float


def outcomes(hardware: Hardware, limit: float) -> Iterator[Outcome]:
    """As they end. `limit` is in seconds, for each family."""
    waiting = deque(name for name in FAMILIES if name != "float64" or "float64" in hardware.features)
    waiting += [variant.name for variant in dense(hardware.features)]
    running: list[_Child] = []
    with contextlib.ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < min(threads.allowed(), _MOST_CHILDREN):
                family, output = waiting.popleft(), stack.enter_context(tempfile.TemporaryFile())
                process = subprocess.Popen(
                    [trial.interpreter(), "-c", _CHILD.format(sys.path), hardware.device, family],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                stack.callback(trial.end, process)
                running.append(_Child(family, process, output, time.monotonic()))
            time.sleep(0.05)
            for child in running.copy():
                seconds = time.monotonic() - child.began
                if child.process.poll() is not None or seconds > limit:
                    running.remove(child)
                    yield Outcome(child.family, seconds, _fault(child, limit))


def _fault(child: _Child, limit: float) -> str:
    code = child.process.poll()
    trial.end(child.process)
    child.output.seek(0)
    _, mark, rest = child.output.read().decode(errors="replace").rpartition(MARK)
    last, _, said = rest.partition("\n") if mark else ("starting", "", rest)
    if last.startswith("=") and (code == 0 or last[1:].strip()):
        return trial.shortened(last[1:])
    what = f"passed its limit of {limit:g} s" if code is None else trial.ending(code)
    step = "exiting" if last.startswith("=") else last.strip()
    return f"{step}: {what}" + (f" ({trial.shortened(said)})" if said.strip() else "")
