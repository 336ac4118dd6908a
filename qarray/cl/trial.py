"""Tries the drivers in child processes, since no `except` catches one that aborts or hangs."""

from __future__ import annotations

import ast
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import resources
from typing import Any

from . import installed
from .trial_child import MARK
from .verdicts import Verdict, label

PATIENCE = 30  # seconds, for a step that takes about one

_NEWER = "update or remove that driver"
_NEWER_POCL = "install a newer PoCL (`conda install -c conda-forge pocl`)"


class _NoTrialError(Exception):
    """No child can be run here, which says nothing about the drivers."""


def run(extension: str, pocl_cache: str | None, meanwhile: Callable[[], object]) -> Verdict | None:
    """Tries one device of each model, all at once. None if that cannot be done."""
    drivers = installed.libraries(extension)
    try:
        with contextlib.ExitStack() as stack:
            changes: dict[str, str | None] = {"PYOPENCL_HOME": os.path.dirname(extension)}

            def start(number: int, more: installed.Changes) -> _Child:
                if pocl_cache is not None:  # a kernel found in the cache would not try the linker
                    folder = tempfile.TemporaryDirectory(dir=pocl_cache, ignore_cleanup_errors=True)
                    more = {**more, "POCL_CACHE_DIR": stack.enter_context(folder)}
                return stack.enter_context(contextlib.closing(_Child(extension, number, {**changes, **more})))

            # Most drivers have one model of device, and each child says how many there are.
            children = [start(number, {}) for number in range(max(len(drivers), 1))]
            meanwhile()
            hidden: dict[str, str] = {}
            if "devices" not in children[0].wait():
                if len(drivers) > 1:
                    alone = {d: start(sys.maxsize, stack.enter_context(installed.only([d]))) for d in drivers}
                    hidden = {d: child.fault() for d, child in alone.items() if "devices" not in child.wait()}
                rest = [driver for driver in drivers if driver not in hidden]
                if hidden and rest:
                    changes |= stack.enter_context(installed.only(rest))
                    children = [start(number, {}) for number in range(len(rest))]
                if "devices" not in children[0].wait():
                    return Verdict({}, dict.fromkeys(rest or drivers or ["OpenCL"], children[0].fault()) | hidden)
            devices = children[0].wait()["devices"]
            children += [start(number, {}) for number in range(len(children), len(devices))]
            faults = {
                label(*device): None if "passed" in child.wait() else child.fault(device[0])
                for device, child in zip(devices, children)
            }
            return Verdict(faults, hidden, lasting=not any(child.was_busy() for child in children[: len(devices)]))
    except (_NoTrialError, OSError):
        return None


def _interpreter() -> str:
    """In a frozen or embedding program, sys.executable is that program, which must not be run again."""
    beside = os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    if not getattr(sys, "frozen", False):
        for path in (sys.executable or "", beside):
            if os.path.basename(path).lower().startswith(("python", "pypy")) and os.access(path, os.X_OK):
                return path
    raise _NoTrialError


class _Child:
    def __init__(self, extension: str, number: int, changes: installed.Changes) -> None:
        source = (resources.files(__package__) / "trial_child.py").read_text(encoding="utf-8")
        # -I would ignore the PYTHONHOME that this interpreter may need.
        flags = ["-S", "-c"] if "PYTHONHOME" in os.environ else ["-I", "-S", "-c"]
        self._process = subprocess.Popen(
            [_interpreter(), *flags, source, extension, str(number), str(4 * PATIENCE)],
            env={name: value for name, value in {**os.environ, **changes}.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._deadline = time.monotonic() + PATIENCE
        self._reports: dict[str, Any] = {}
        self._printed: list[str] = []
        self._hung = False

    def wait(self) -> dict[str, Any]:
        """The last report of each kind."""
        if not self._reports:
            try:
                output = self._process.communicate(timeout=max(self._deadline - time.monotonic(), 0.1))[0]
            except subprocess.TimeoutExpired as late:
                output, self._hung = late.output or b"", self._process.poll() is None
                self.close()
            for line in output.decode(errors="replace").splitlines():
                if line.startswith(MARK):
                    self._reports.update([ast.literal_eval(line.removeprefix(MARK))])
                else:
                    self._printed.append(line)
        if not self._reports:
            raise _NoTrialError
        return self._reports

    def close(self) -> None:
        if self._process.poll() is None:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)  # with any linker that it started
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in the system's kernel cannot be killed
                self._process.wait(1)
        if self._process.stdout is not None:
            self._process.stdout.close()

    def was_busy(self) -> bool:
        """A device that another program holds or has filled refuses politely, and may work in a moment."""
        return "error" in self._reports and self._reports["step"] == "opening the device"

    def fault(self, platform: str = "") -> str:
        """The cause and the cure, to follow the name of the driver or device."""
        code = self._process.returncode
        if self._hung:
            what = f"hung for {PATIENCE} s"
        elif "error" in self._reports:
            what = "failed"
        else:
            names: dict[int, str] = {-number: number.name for number in signal.Signals}
            what = f"crashed with {names.get(code) or f'exit status {code}'}"
        said = " ".join(" ".join([self._reports.get("error", ""), *self._printed]).split())
        step, cure = self._reports["step"], _NEWER
        if "unknown target CPU" in said or "Kernel library file" in said:
            what, cure = f"does not know this CPU, and {what}", _NEWER_POCL
        elif platform == "Portable Computing Language":
            cure = _NEWER_POCL
            if step == "running a kernel" and installed.lacks_linker():
                return installed.NO_LINKER
            if "link" in said.lower() or (step == "running a kernel" and self._hung):
                cure = "it runs the linker `ld`, so check that or reinstall binutils"
            elif "dlopen" in said:
                cure = "set POCL_CACHE_DIR to a folder from which code may be run"
        if self.was_busy():
            cure = "check whether another program holds the device or its memory"
        quoted = f" ({said if len(said) <= 300 else said[:150] + ' ... ' + said[-150:]})" if said else ""
        return f"{what} while {step}{quoted}: {cure}"
