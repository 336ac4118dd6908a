"""Measures qarray beside its peers, through the public interface, and checks every result.

Rivals take turns in one process, and medians are compared: above 1x, qarray is the faster. Codes are random over
their whole range. Either side may prepare its weights once; packing activations and allocating results are timed.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))  # for `blas`, and for their models

import blas
import survey
import sweep
from checks import WrongResult
from rows import Row, Setup
from timing import CORES

import qarray as qa

# Each group is a module with a generator, `measure(setup)`.
SUITES = {
    "cpu": [
        "products",
        "elementwise",
        "conversions",
        "vectors",
        "packed",
        "search",
        "resnet18",
        "graphs",
        "golden",
        "encoder",
        "language",
        "programs",
        "small",
        "dynamic",
        "startup",
    ],
    "gpu": ["products", "formats", "vectors", "streams", "convolutions", "language", "host", "dynamic", "startup"],
}
PEERS = ("numpy", "onnxruntime", "torch", "triton", "cupy")
OPTIONAL = {
    "faiss",
    "llama_cpp",
    "ai_edge_litert",
    "gguf",
    "sklearn",
    "torch",
    "onnx",
    "onnxruntime",
    "huggingface_hub",
    "safetensors",
    "skimage",
    "tokenizers",
    "xarray",
}
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def arguments() -> argparse.Namespace:
    groups = "\n".join(f"{suite} groups: {' '.join(names)}" for suite, names in SUITES.items())
    groups += "".join(f"\n{suite} families of the sweep: {' '.join(names)}" for suite, names in sweep.FAMILIES.items())
    groups += "".join(f"\n{suite} sizes of the survey: {' '.join(names)}" for suite, names in survey.SIZES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=groups, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=qa.devices(), default=qa.devices()[0])
    parser.add_argument("--variant", help="the kernel for products")
    parser.add_argument("--sweep", action="store_true", help="draw shapes, formats and layouts at random")
    parser.add_argument("--survey", action="store_true", help="time everyday NumPy with default options")
    parser.add_argument(
        "--lines", nargs="+", default=[], metavar="TEXT", help="of the survey: parts of them, or storages"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sweep or the survey")
    parser.add_argument("--cases", type=int, default=20, help="in each family of the sweep")
    parser.add_argument("--only", nargs="+", metavar="GROUP")
    parser.add_argument("--quick", action="store_true", help="check tiny sizes; the figures mean nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows, for chart.py")
    parser.add_argument("--times", action="store_true", help="also give qarray's and the peer's time per call")
    parser.add_argument("--patience", type=float, default=1, help="sample this many times as long")
    parser.add_argument("--models", nargs="+", type=Path, default=[], metavar="FILE", help="TFLite files, for golden")
    parser.add_argument("--suite", choices=SUITES, help="the groups of another kind of device")
    args = parser.parse_args()
    args.device = qa.devices()[qa.devices().index(args.device)]
    args.suite = args.suite or ("gpu" if args.device.kind == "gpu" else "cpu")
    whole, groups = ("the sweep", sweep.FAMILIES) if args.sweep else (f"the {args.suite} suite", SUITES)
    whole, groups = ("the survey", survey.SIZES) if args.survey else (whole, groups)
    groups = list(groups[args.suite])
    if unknown := [name for name in args.only or () if name not in groups]:
        parser.error(f"{whole} has no group {unknown[0]!r}; it has {', '.join(groups)}")
    args.only = args.only or groups
    if args.seed < 0 or args.cases < 1:
        parser.error("--seed must be 0 or more, and --cases 1 or more")
    if not args.patience > 0:
        parser.error("--patience must be positive")
    try:
        qa.set_options(
            device="auto" if args.survey and args.device == qa.devices()[0] else args.device, variant=args.variant
        )
    except ValueError as error:
        parser.error(str(error))
    return args


def measured(args: argparse.Namespace, group: str, setup: Setup) -> Iterator[Row]:
    if args.survey:
        yield from survey.measure(args.suite, group, setup, args.seed, args.lines)
        return
    folder = "" if group in ("dynamic", "startup") else f"{args.suite}."
    folder = "sweep." + folder.replace("cpu.", "") if args.sweep else folder
    try:
        module = importlib.import_module(folder + group)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        print(f"  Left out: {error.name} is not installed.")
    else:
        yield from sweep.measure(module, setup, args.seed, args.cases) if args.sweep else module.measure(setup)


def line(row: Row) -> str:
    result, target, verdict = row.cells()
    times = " / ".join(f"{seconds * 1e6:,.1f}" for seconds in row.seconds)
    notes = "; ".join(filter(None, [row.note, times and f"{times} µs"]))
    return f"  {row.work:<52} {row.peer:<26} {result:>9}  {target:<12} {verdict:<6} {notes}".rstrip()


def save(path: Path | None, report: dict[str, Any]) -> None:
    report["versions"] = {name: str(sys.modules[name].__version__) for name in PEERS if sys.modules.get(name)}
    if path is not None:
        path.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def main() -> None:
    args = arguments()
    sys.stdout.reconfigure(line_buffering=True, errors="replace")
    setup = Setup(args.device, args.variant, args.quick, args.patience, args.models)
    hardware = f"{args.device.name} ({args.device.driver})" + (f", {CORES} cores" if args.suite == "cpu" else "")
    report: dict[str, Any] = {
        "hardware": hardware,
        "blas": blas.description(),
        "variant": args.variant,
        "quick": args.quick,
    }
    report |= {
        "qarray": qa.__version__,
        "seed": args.seed if args.sweep or args.survey else None,
        "failed": [],
        "groups": {},
    }
    save(args.json, report)
    print(f"{args.device}: {hardware}" + ("\nA quick run: its figures mean nothing." if args.quick else ""))
    if args.suite == "cpu":
        print(report["blas"])
        if limits := [name for name in THREAD_LIMITS if name in os.environ]:
            print(f"{limits[0]} is set, which may hold the peers back.")

    rows = []
    for group in args.only:
        print(f"\n{group}")
        began, saved = time.perf_counter(), report["groups"].setdefault(group, [])
        try:
            for row in measured(args, group, setup):
                rows.append(row if args.times else dataclasses.replace(row, seconds=()))
                print(line(rows[-1]))
                saved.append(dataclasses.asdict(rows[-1]))
                save(args.json, report)
        except Exception as error:
            report["failed"].append(group)
            save(args.json, report)
            if isinstance(error, WrongResult):
                sys.exit(f"Stopped: {error}")
            traceback.print_exc()
        print(f"  ({time.perf_counter() - began:.0f} s)")

    verdicts = [row.met for row in rows if row.met is not None]
    peers = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met, with {peers}")
    if report["failed"]:
        sys.exit(f"Failed: {', '.join(report['failed'])}")


if __name__ == "__main__":
    main()
