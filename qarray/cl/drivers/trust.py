"""A device earns its features by results. Each failed check takes one away, until all pass or none is left to blame."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from . import conformance, installed, trial, verdicts
from .conformance import Check
from .hardware import Hardware
from .trial_child import CALLING
from .verdicts import Verdict

Checks = Callable[[frozenset[str]], list[Check]]
# The features that may be to blame, and the fault.
Failure = tuple[Sequence[str], trial.Fault]


def earned(hardware: Hardware, checks: Checks, retry: bool = False) -> Hardware | str:
    """The hardware less the features that fail these checks, or the fault that rules it out."""
    if hardware.fingerprint is None:
        return hardware
    first = checks(hardware.features)
    # A change to the checks, or to the kernel files that they are made of, makes a new key.
    key = installed.digest(hardware.fingerprint, hardware.label, _job(hardware, hardware.features, first, 16))
    verdict = verdicts.recall(
        key, lambda: _examined(hardware, checks), lambda old: retry and bool(old.has_faults() or old.narrowed)
    )
    if verdict is None:
        return hardware
    narrowed = (*hardware.narrowed, *verdict.narrowed.items())
    return verdict.devices[hardware.label] or hardware._replace(
        features=hardware.features - verdict.narrowed.keys(), narrowed=narrowed
    )


def _examined(hardware: Hardware, checks: Checks) -> Verdict | None:
    narrowed: dict[str, str] = {}
    try:
        while True:
            features = hardware.features - narrowed.keys()
            failure = _first_failure(hardware, features, checks(features))
            if failure is None:
                return Verdict({hardware.label: None}, {}, narrowed)
            suspects, fault = failure
            feature = next((feature for feature in suspects if feature in features), None)
            if feature is None or fault.is_passing:
                return Verdict({hardware.label: str(fault)}, {}, {}, lasting=not fault.is_passing)
            narrowed[feature] = fault.cause
    except (trial.NoTrialError, OSError):
        return None


def _first_failure(hardware: Hardware, features: frozenset[str], checks: Sequence[Check]) -> Failure | None:
    found = _run(hardware, features, checks)
    if isinstance(found, trial.Fault) and CALLING in found.cause:
        return ["direct"], found
    if isinstance(found, trial.Fault) and (found.is_passing or _run(hardware, features, [])):
        return ["own_header"], found  # not even an empty kernel runs
    return _blamed(hardware, features, checks, found)


def _blamed(
    hardware: Hardware, features: frozenset[str], checks: Sequence[Check], found: Check | trial.Fault | None
) -> Failure | None:
    """A crash or a hang names no check, so they are halved until one is left."""
    if found is None:
        return None
    if isinstance(found, Check):
        return found.withholds, trial.Fault(f"gave a wrong answer for {found.name}", trial.cure_for(hardware.label))
    if len(checks) == 1:
        return checks[0].withholds, found._replace(cause=f"{found.cause}, in the check of {checks[0].name}")
    for half in (checks[: len(checks) // 2], checks[len(checks) // 2 :]):
        if failure := _blamed(hardware, features, half, _run(hardware, features, half)):
            return failure
    return None if found.hung else (conformance.WIDTHS, found)  # a slow compiler has passed them in parts


def _run(hardware: Hardware, features: frozenset[str], checks: Sequence[Check]) -> Check | trial.Fault | None:
    """A CPU's kernels always have 16 lanes. A GPU's have 4, 8 or 16, which are tried side by side."""
    widths = (16,) if hardware.device.kind == "cpu" else (4, 8, 16)
    with contextlib.ExitStack() as stack:
        jobs = [_job(hardware, features, checks, lanes) for lanes in widths]
        for child in [stack.enter_context(trial.started(hardware.label, job)) for job in jobs]:
            results = child.wait().get("results")
            if found := child.fault(hardware.label) if results is None else conformance.first_wrong(checks, results):
                return found
    return None


def _job(hardware: Hardware, features: frozenset[str], checks: Sequence[Check], lanes: int) -> dict[str, Any]:
    return conformance.job(checks, features, lanes) | {"target": hardware.target}
