"""The numbers that a runtime hands to its kernel for a call, under TFLite's names and with its signs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import Array
from .._engine.runtimes import clamp_steps
from .._interop.runtimes.method import Method, Runtime, Side
from .._interop.runtimes.table import runtime_for
from .._ir.fixedpoint import INT32_MAX, split_multiplier
from .._ops.arguments import bounds_of
from .._options import options

_PRODUCTS = ("conv2d", "conv_transpose2d", "linear")
_RENAMED = {"widening": "left_shift"} | {
    f"{ours}_{name}": f"{theirs}_{name}"
    for ours, theirs in (("a", "input1"), ("b", "input2"))
    for name in ("multiplier", "shift")
}


class Prepared(NamedTuple):
    """What a runtime's method took and gave. `found` holds its named parameters, whose shifts go right."""

    op: str
    sides: list[Side]
    numbers: list[Any]
    found: dict[str, Array]
    bound: Callable[[Array, Side], Array]


def prepared(call: Callable[..., Any], runtime: Runtime) -> Prepared | None:
    """Makes the call, and watches the first method that it prepares. A product that gives its sums has none."""
    seen = []

    def watched(op: str, method: Method) -> Method:
        def prepare(*given: Any) -> tuple[Any, ...]:
            found, sides = method.prepare(*given), [x for x in given if isinstance(x, Side)]
            named = dict(zip(method.names.split(), found))
            seen.append(Prepared(op, sides, [*given[len(sides) :]], named, method.bound or runtime.bound))
            return found

        return method._replace(prepare=prepare, otherwise=method.otherwise and watched(op, method.otherwise))

    methods = {op: [watched(op, method) for method in listed] for op, listed in runtime.methods.items()}
    with options(device="numpy", variant=None):
        call(rounding=dataclasses.replace(runtime, methods=methods))
    return seen[0] if seen else None


def parameters_of(call: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    if (runtime := runtime_for(rounding := arguments.get("rounding"))) is None:
        raise ValueError(
            f"only a runtime has parameters for its kernels, and this call has rounding={rounding!r}; "
            "give it a runtime's name, such as 'cmsis-nn'"
        )
    if (seen := prepared(call, runtime)) is None:
        raise ValueError("this call gives its sums, and so has no output stage; give it a qtype with a scale")
    *inputs, out = seen.sides
    found: dict[str, Any] = {_RENAMED.get(name, name): x for name, x in seen.found.items()}
    if seen.op == "softmax" and found["powers"].dtype.kind == "i" and "multiplier" not in found:
        found |= _of_softmax(inputs[0], *seen.numbers)
    found |= {name: -found[name] for name in found if name.endswith("shift") and name != "left_shift"}
    if seen.op in _PRODUCTS:
        count = int(np.prod(out.channels))
        found = {name: np.broadcast_to(np.ravel(x), count) for name, x in found.items()}
    names = ["input", "filter"] if seen.op in (*_PRODUCTS, "matmul") else ["input1", "input2"]
    found |= {f"{name}_offset": -x.offset for name, x in zip(names if len(inputs) > 1 else ["input"], inputs)}
    if np.ndim(found.get("filter_offset", 0)) and np.ptp(found["filter_offset"]) == 0:
        found["filter_offset"] = found["filter_offset"].flat[0]
    limits = () if arguments.get("activation") is None else bounds_of(arguments["activation"])
    clamp = [
        x + out.offset
        for x in clamp_steps(seen.bound, out.storage, out.scale, out.offset, *np.array(limits, np.float32))
    ]
    if "table" in found:
        found["table"] = np.clip(found["table"] + out.offset, *clamp).astype(out.storage.name)
    return {name: _plain(x) for name, x in (found | {"output_offset": out.offset}).items()} | {
        "clamp": tuple(map(_plain, clamp))
    }


def _of_softmax(x: Side, beta: Array) -> dict[str, Any]:
    """What a kernel needs to work out the powers itself."""
    multiplier, shift = split_multiplier(np.array(min(float(beta) * float(x.scale) * 2**26, INT32_MAX)))
    return {"multiplier": multiplier, "shift": shift, "diff_min": -((31 << 26) >> -int(shift))}


def _plain(x: Any) -> Any:
    """A Python number or a contiguous array of its own, as ctypes takes them."""
    return np.array(x, order="C") if np.ndim(x) else np.asarray(x).item()
