"""The variants of attention, best first; see `attention.cl`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._ir import expr as e
from ..._ir import work
from ..._ir.expr import F32
from ..._ir.primitives import CAUSAL, Attention, Elementwise, Term
from ..._ir.view import View
from ..codegen import binding, geometry, writer
from ..codegen.geometry import Struct
from ..registry import Choice, Family, Sample, Variant
from ..runtime.lowering import Lowering, Work

_FEW_ROWS, _WARP, _GROUP = 4, 32, 128
# No task of `few.cl` or `warps.cl` sums more keys than this, which keeps its rounding error small.
_LONGEST_SPAN, _MOST_PARTS = 2048, 256


def _few(lowering: Lowering, chosen: Choice, op: str, attention: Attention) -> None:
    tuning, (matrices, rows, keys, depth, width) = lowering.tuning, attention.sizes
    blocks = -(-rows // _FEW_ROWS)
    tasks, is_warps = matrices * blocks, chosen.variant.name == "warps"
    if is_warps:  # a task is a whole group, whose warps take eight keys each
        team, lanes, least, group, wanted = _WARP, 4, 64, 256, 2 * tuning.units // tasks
    elif tuning.group == 1:
        team, lanes, least, group, wanted = 1, 16, 64, 1, -(-2 * tuning.units // tasks)
    else:
        team, lanes, least, group, wanted = 1, 4, 4, min(tuning.group, 64), -(-512 * tuning.units // tasks)
    most = -(-keys // least) if is_warps else keys // (2 * least)
    parts = max(min(wanted, most, _MOST_PARTS), -(-keys // _LONGEST_SPAN))
    epilogue, vectors = attention.epilogue, -(-width // lanes)
    if parts > 1:
        stored = lowering.allocate((matrices * rows * parts, (vectors + 2) * lanes), F32)
        attention = attention._replace(epilogue=Elementwise((attention.acc,), (stored,), {}))
    defines = {"ROWS": -(-rows // blocks), "TEAM": team, "PARTS": int(parts > 1), "LEAST_SPAN": least}
    defines["WHOLE"] = int(depth % (team * lanes) == width % (team * lanes) == 0)
    groups = tasks * parts if is_warps else -(-tasks * parts // group)
    sizes = _run(
        lowering, op, chosen.variant.name, attention, lanes, groups, group, blocks, parts, GROUP=group, **defines
    )
    if parts > 1:
        each = 256 if group == 1 else 1
        finish = binding.epilogue(tuning, epilogue, lanes, (attention.acc,), wide=True)
        files = ("attention/attention.cl", "attention/join.cl")
        fixed = {"HAS_BIAS": 0, "CAUSAL": 0, "LEAST_SPAN": least, "TEAM": team, "EACH": each}
        program = writer.program("join_parts", files, (finish.function,), None, (), **fixed)
        groups = -(-matrices * rows * vectors * team // (each * group))
        launch = Work(program, groups, group, work.of(epilogue.exprs, stored.shape), merges=True)
        lowering.run(op, chosen.variant.name, launch, [sizes, stored.buffer, *finish.arguments], epilogue.outputs)


def _many(lowering: Lowering, chosen: Choice, op: str, attention: Attention) -> None:
    matrices, rows, *_ = attention.sizes
    block = 32 if "avx512_vnni" in lowering.features and rows > 16 else 16
    blocks = -(-rows // block)
    _run(lowering, op, "many", attention, 16, matrices * blocks, 1, blocks, BLOCK=block)


def _is_for_tensor_cores(attention: Attention) -> bool:
    terms, sizes = (attention.queries, attention.keys, attention.values), attention.sizes[3:]
    are_halves = all(term.expr.op is None and term.views[0].dtype == np.float16 for term in terms)
    return attention.is_half and are_halves and not attention.bias and all(n % 8 == 0 and n <= 128 for n in sizes)


def _tensor(lowering: Lowering, chosen: Choice, op: str, attention: Attention) -> None:
    matrices, rows, _, *sizes = attention.sizes
    blocks, size = -(-rows // 64), -(-max(sizes) // 32) * 32
    defines = {"BLOCK": 64, "SIZE": size, "GROUP": _GROUP, "TEAM": _WARP}
    _run(lowering, op, "tensor", attention, 8, matrices * blocks, _GROUP, blocks, 1, **defines)


def _run(
    lowering: Lowering,
    op: str,
    variant: str,
    attention: Attention,
    lanes: int,
    groups: int,
    group: int,
    blocks: int,
    parts: int = 1,
    **defines: Any,
) -> Struct:
    """Gives the kernel's `Sizes`."""
    matrices, rows, keys, depth, width = attention.sizes
    terms = dict(zip(("queries", "keys", "values", "bias"), attention))
    numbers = geometry.struct_of(matrices, rows, attention.queries.shape[-2], keys, depth, width, blocks, parts)
    arguments: list[Any] = [sizes := Struct([geometry.field(attention.length)], numbers)]
    if variant == "tensor":
        arguments.append(Struct([geometry.field(attention.scale)], b""))
    else:
        terms["queries"] = attention.scaled_queries
    finish = binding.epilogue(lowering.tuning, attention.epilogue, lanes, (attention.acc,), wide=True)
    functions, form = [finish.function], geometry.Form(lanes, True, lowering.tuning.aligns)
    for name, term in terms.items():
        if isinstance(term, Term):
            reader = binding.reader(name, (term.expr,), term.inputs, term.shape, form)
            functions.append(reader.function)
            arguments += reader.arguments
    arguments += finish.arguments
    each = lanes * defines.get("TEAM", 1)
    program = writer.program(
        "attend",
        (*["codegen/transpose.cl"] * (variant == "many"), "attention/attention.cl", f"attention/{variant}.cl"),
        tuple(functions),
        HAS_BIAS=int(attention.bias is not None),
        CAUSAL=CAUSAL.index(attention.causal),
        DEPTH_VECTORS=-(-depth // each),
        WIDTH_VECTORS=-(-width // each),
        **{"LEAST_SPAN": 1, "TEAM": 1, **defines},
    )
    amount = matrices * rows * keys * (depth + width + 16) // (16 if variant == "tensor" else 1)
    launch = Work(program, groups, group, amount, merges=variant == "warps")
    lowering.run(op, variant, launch, arguments, attention.epilogue.outputs)
    return sizes


def _sample(lowering: Lowering, chosen: Choice, _: Any) -> Sample:
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1, 21, 64)).astype(np.float16)
    terms = [Term({"x": View.of(x)}, e.variable("x", F32), x.shape) for x in (q, k[0], v[0])]
    out, scale, length = lowering.allocate(q.shape, F32), View.of(1 / 8, F32), View.of(21, e.I64)
    epilogue = Elementwise((e.variable("acc", F32),), (out,), {})
    attention = Attention(terms[0], terms[1], terms[2], None, scale, length, None, True, epilogue)
    chosen.variant.lower(lowering, chosen, "check", attention)
    weights = np.exp(q.astype(float) @ k.mT / math.sqrt(64))
    return Sample(out, weights / weights.sum(-1, keepdims=True) @ v, 2e-3)


ATTENTION = Family(
    "attention",
    [
        Variant("tensor", _tensor, frozenset({"mma"}), _is_for_tensor_cores, suits=lambda x: x.sizes[1] > 16),
        Variant("many", _many, frozenset({"cpu"}), suits=lambda attention: attention.sizes[1] > 8),
        Variant("warps", _few, frozenset({"mma"}), lambda attention: max(attention.sizes[3:]) <= 256),
        Variant("few", _few),
    ],
    sample=_sample,
)
