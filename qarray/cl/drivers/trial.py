"""Runs the drivers in child processes, since no `except` catches one that aborts or hangs."""

from __future__ import annotations

import ast
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any, NamedTuple

from . import cures, folders, installed
from .hardware import POCL, label
from .trial_child import MARK
from .verdicts import Verdict

PATIENCE = 30  # seconds, for a trial that takes one or two

# The drivers that this process has loaded, and so those that a device's later trials load.
loaded: list[str] = []


class NoTrialError(Exception):
    """No child can be run here, which says nothing about the drivers."""


class Fault(NamedTuple):
    """It reads on from the name of the driver or device."""

    cause: str
    cure: str | None
    is_passing: bool = False  # a device that another program holds or has filled may work in a moment
    hung: bool = False

    def __str__(self) -> str:
        return f"{self.cause}: {self.cure}" if self.cure else self.cause


def cure_for(device: str) -> str:
    return cures.another_driver() if POCL in device else cures.UPDATE


def load(extension: str, meanwhile: Callable[[], object]) -> Verdict | None:
    """Finds the drivers that can be loaded together, and their devices. None if that cannot be done."""
    drivers = installed.libraries(extension)

    def listing(some: list[str], meanwhile: Callable[[], object] = lambda: None) -> Child:
        with started("", None, some) as child:
            meanwhile()
            child.wait()
            return child

    try:
        child, hidden = listing(drivers, meanwhile), {}
        if "devices" not in child.wait():
            if len(drivers) <= 1:
                return Verdict({}, dict.fromkeys(drivers or ["OpenCL"], str(child.fault(""))), {})
            good: list[str] = []
            for driver in drivers:
                if "devices" in (with_it := listing([*good, driver])).wait():
                    child, good = with_it, [*good, driver]
                else:
                    hidden[driver] = str(with_it.fault(""))
        return Verdict(dict.fromkeys(label(*device) for device in child.wait().get("devices", ())), hidden, {})
    except (NoTrialError, OSError):
        return None


@contextlib.contextmanager
def started(device: str, job: dict[str, Any] | None, drivers: list[str] | None = None) -> Iterator[Child]:
    """A child that runs the job on the device with that label."""
    extension = installed.extension()
    assert extension is not None
    with contextlib.ExitStack() as stack:
        changes = installed.pocl_settings()
        changes |= stack.enter_context(installed.only(loaded if drivers is None else drivers, extension))
        if (cache := folders.pocl()) is not None:  # a kernel found in the cache would not try the linker
            folder = tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True)
            changes["POCL_CACHE_DIR"] = stack.enter_context(folder)
        yield stack.enter_context(contextlib.closing(Child(extension, device, job, changes)))


def interpreter() -> str:
    """In a frozen or embedding program, sys.executable is that program, which must not be run again."""
    beside = os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    if not getattr(sys, "frozen", False):
        for path in (sys.executable or "", beside):
            if os.path.basename(path).lower().startswith(("python", "pypy")) and os.access(path, os.X_OK):
                return path
    raise NoTrialError


def ending(code: int) -> str:
    names: dict[int, str] = {-number: number.name for number in signal.Signals}
    return f"crashed with {names.get(code) or f'exit status {code}'}"


def shortened(said: str) -> str:
    said = " ".join(said.split())
    return said if len(said) <= 300 else f"{said[:150]} ... {said[-150:]}"


def end(process: subprocess.Popen[Any]) -> None:
    """Kills a child that has a session of its own, with any linker that it started."""
    if process.poll() is None:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in the system's kernel cannot be killed
            process.wait(1)


class Child:
    """A driver has hung after PATIENCE seconds, or up to 20 times that on a machine that is so much slower."""

    def __init__(self, extension: str, device: str, job: dict[str, Any] | None, changes: installed.Changes) -> None:
        source, bundled = (
            (resources.files(__package__) / name).read_text(encoding="utf-8")
            for name in ("trial_child.py", "bundled.py")
        )
        # -I would ignore the PYTHONHOME that this interpreter may need.
        flags = ["-S", "-c"] if "PYTHONHOME" in os.environ else ["-I", "-S", "-c"]
        with tempfile.TemporaryFile() as orders:
            orders.write(ascii((extension, device, job, 40 * PATIENCE, bundled)).encode())
            orders.seek(0)
            self._process = subprocess.Popen(
                [interpreter(), *flags, source],
                env={name: value for name, value in {**os.environ, **changes}.items() if value is not None},
                stdin=orders,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        self._began = time.monotonic()
        self._reports: dict[str, Any] = {}
        self._printed: list[str] = []
        self._hung = 0.0

    def wait(self) -> dict[str, Any]:
        """The last report of each kind."""
        limit = float(PATIENCE)
        while not self._hung and not (self._reports and self._process.returncode is not None):
            try:
                self._parse(self._process.communicate(timeout=max(self._began + limit - time.monotonic(), 0.1))[0])
                break
            except subprocess.TimeoutExpired as late:
                self._parse(late.output or b"")
                allowed = PATIENCE * min(max(self._reports.get("slowness", 1), 1), 20)
                if allowed <= limit:
                    self._hung = limit
                    self.close()
                limit = allowed
        # Under an emulator that runs only the parent, the child sees another CPU.
        if not self._reports or "missing" in self._reports:
            raise NoTrialError
        return self._reports

    def _parse(self, output: bytes) -> None:
        lines = output.decode(errors="replace").splitlines()
        self._printed = [line for line in lines if not line.startswith(MARK)]
        for line in lines:
            if line.startswith(MARK):
                with contextlib.suppress(SyntaxError, ValueError):  # cut short by the child's death
                    self._reports.update([ast.literal_eval(line.removeprefix(MARK))])

    def close(self) -> None:
        end(self._process)
        if self._process.stdout is not None:
            self._process.stdout.close()

    def fault(self, device: str) -> Fault:
        step, cure = self._reports["step"], cure_for(device)
        if self._hung:
            what = f"hung for {self._hung:.0f} s"
        else:
            what = "failed" if "error" in self._reports else ending(self._process.returncode)
        said = " ".join(" ".join([self._reports.get("error", ""), *self._printed]).split())
        if "unknown target CPU" in said or "Kernel library file" in said:
            what, cure = f"does not know this CPU, and {what}", cures.another_driver()
        elif POCL in device and step == "running a kernel":
            if installed.lacks_linker():
                return Fault(cures.NO_LINKER, None)
            cure = cures.BROKEN_LINKER if "link" in said.lower() else cures.NO_EXECUTION if "dlopen" in said else cure
        is_busy = "error" in self._reports and step == "opening the device"
        quoted = f" ({shortened(said)})" if said else ""
        return Fault(f"{what} while {step}{quoted}", cures.BUSY if is_busy else cure, is_busy, bool(self._hung))
