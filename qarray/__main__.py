"""`python -m qarray`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator

import numpy as np

from . import __version__, _devices, _tune
from ._base import settings
from ._io import table
from .cl import discovery
from .cl.variants import VARIANTS


def _info() -> Iterator[str]:
    survey = discovery.survey(retry=True)
    yield f"qarray {__version__}, NumPy {np.__version__}"
    yield f"default device: {settings.get('device')} ('auto' means {_devices.devices()[0]})"
    for hardware in survey.usable:
        backend = _devices.named(hardware.device)
        chosen = backend.choose("large", np.dtype("uint8"), np.dtype("int8")).variant  # type: ignore[attr-defined]
        supported = [name for name, variant in VARIANTS.items() if variant.supports(hardware.features)]
        yield f"\n{hardware.device}: {hardware.device.name}"
        yield f"  driver:  {hardware.device.driver}"
        yield f"  product: {chosen.name} (of {', '.join(supported)})"
    yield "\nnumpy: the reference, on the host"
    for reason in survey.passed_over:
        yield f"\npassed over: {reason}"
    if not survey.usable:
        yield f"\n{_devices.GET_A_DRIVER}"


def _inspect(path: str) -> None:
    try:
        text = "\n".join(table.lines(path))
    except OSError as error:
        sys.exit(table.printable(f"error: cannot read {error.filename or path}: {error.strerror or error}"))
    except (ValueError, ImportError) as error:
        sys.exit(table.printable(f"error: {error}"))
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`; Python flushes once more on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m qarray", description="Quantized arrays on OpenCL.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices, their kernels, and why any driver was passed over")
    inspect = commands.add_parser("inspect", help="list the tensors of a safetensors, ONNX, GGUF or TFLite file")
    inspect.add_argument("file", metavar="FILE")
    tune = commands.add_parser("tune", help="find and save the fastest product kernels for a device")
    tune.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    if arguments.command == "inspect":
        _inspect(arguments.file)
        return
    try:
        for line in _info() if arguments.command == "info" else _tune.tune(arguments.device):
            print(line, flush=True)
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
