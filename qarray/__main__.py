"""`python -m qarray`."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from . import QArray, __version__, _devices, options, trace
from ._base import settings
from ._interop.files import table
from ._tools import selftest, tune
from ._tools.display.text import printable
from .cl import discovery
from .cl.drivers import cures, host, threads
from .cl.drivers.hardware import LOSSES, Hardware
from .cl.gemm.family import dense


def _machine() -> Iterator[str]:
    binding = getattr(sys.modules.get("pyopencl"), "VERSION_TEXT", "missing")
    yield f"qarray {__version__}, NumPy {np.__version__}, pyopencl {binding}, Python {platform.python_version()}"
    yield f"{platform.platform()}, {host.description()}"


def _described(hardware: Hardware) -> Iterator[str]:
    yield f"\n{hardware.device}: {hardware.device.name}"
    yield f"  driver:  {hardware.device.driver}" + (f", compiling for {hardware.target}" if hardware.target else "")
    causes = dict(hardware.narrowed)
    for feature, loss in LOSSES.items():
        if feature in causes or (feature in ("divide", "float64") and feature not in hardware.features):
            yield f"  note:    {loss}" + (f"; its trial {causes[feature]}" if feature in causes else "")


def _passed_over(survey: discovery.Survey) -> Iterator[str]:
    for reason in survey.passed_over:
        yield f"\npassed over: {reason}"
    if not survey.usable and cures.another_driver() not in "".join(survey.passed_over):
        yield f"\n{_devices.get_a_driver()}"


def _info() -> Iterator[str]:
    survey = discovery.survey(retry=True)
    yield from _machine()
    yield f"default device: {settings.get('device')} ('auto' means {_devices.devices()[0]})"
    for hardware in survey.usable:
        yield from _described(hardware)
        with options(device=hardware.device), trace() as ran:
            # Few rows, or weights that lie across the summed axis, may go to a variant of their own.
            QArray(np.ones((128, 128), np.uint8), 1) @ QArray(np.ones((128, 128), np.int8), 1).T
        names = ", ".join(variant.name for variant in dense(hardware.features))
        yield f"  product: {ran.events[-1].variant} (of {names})"
        if hardware.device.kind == "cpu":
            yield f"  threads: {min(hardware.handle.max_compute_units, threads.allowed())}"
    yield "\nnumpy: the reference, on the host"
    yield from _passed_over(survey)
    if (name := settings.get("device")) != "auto":
        _devices.named(name)  # any work would fail as this does


def _tested(device: str | None, limit: float) -> Iterator[str]:
    if not limit > 0:
        raise ValueError(f"--limit must be a positive number of seconds; got {limit}")
    name = None if device is None else _devices.checked_name(device)
    if name == "numpy":
        raise ValueError("numpy is the reference that the other devices are tested against; name one of those")
    survey = discovery.survey(retry=True)
    yield from _machine()
    chosen = survey.usable[:1] if name == "auto" else [h for h in survey.usable if name in (None, h.device)]
    failed = total = 0
    for hardware in chosen:
        yield from _described(hardware)
        for outcome in selftest.outcomes(hardware, limit):
            failed, total = failed + bool(outcome.fault), total + 1
            yield str(outcome)
    yield from _passed_over(survey)
    if not chosen:
        raise RuntimeError(f"there is no {name or 'OpenCL'} device to test; there is {', '.join(_devices.devices())}")
    yield f"\n{total - failed} of {total} passed"
    if failed:
        sys.exit(1)


def _inspect(path: str) -> None:
    try:
        text = "\n".join(table.lines(path))
    except OSError as error:
        sys.exit(printable(f"error: cannot read {error.filename or path}: {error.strerror or error}"))
    except (ValueError, ImportError) as error:
        sys.exit(printable(f"error: {error}"))
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`; Python flushes once more on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _vectors(given: argparse.Namespace) -> Iterator[str]:
    from ._interop.models.vectors import write

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*qarray cannot run")  # running it says so
        yield from write(given.model, given.out, given.inputs, given.count, given.seed, given.rounding)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m qarray", description="Quantized arrays on OpenCL.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices, their kernels, and why any driver was passed over")
    inspect = commands.add_parser("inspect", help="list the tensors of a safetensors, ONNX, GGUF or TFLite file")
    inspect.add_argument("file", metavar="FILE")
    tuning = commands.add_parser("tune", help="find and save the fastest product kernels for a device")
    tuning.add_argument("--device", default="auto")
    testing = commands.add_parser("selftest", help="check every family of kernels, and print a report")
    testing.add_argument("--device", help="by default, every OpenCL device")
    testing.add_argument("--limit", type=float, default=300, metavar="SECONDS", help="for each family (300)")
    vectors = commands.add_parser("vectors", help="write each layer's integers of a model, as .npy and hex text")
    vectors.add_argument("model", metavar="MODEL")
    vectors.add_argument("--out", type=Path, required=True, metavar="DIR")
    vectors.add_argument("--inputs", nargs="+", default=[], metavar="NPY", help="one for each input; by default random")
    vectors.add_argument("--count", type=int, default=1, help="of random samples (1)")
    vectors.add_argument("--seed", type=int, default=0)
    vectors.add_argument("--rounding", help="a runtime's name (litert, or onnxruntime for ONNX)")
    arguments = parser.parse_args()
    if arguments.command == "inspect":
        _inspect(arguments.file)
        return
    reports: dict[str, Callable[[], Iterator[str]]] = {
        "info": _info,
        "tune": lambda: tune.tune(arguments.device),
        "selftest": lambda: _tested(arguments.device, arguments.limit),
        "vectors": lambda: _vectors(arguments),
    }
    try:
        for line in reports[arguments.command]():
            print(line, flush=True)
    except (ValueError, TypeError, RuntimeError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
