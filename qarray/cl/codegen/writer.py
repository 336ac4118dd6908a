"""Writes expressions as OpenCL C functions that the kernels call.

A function `f` evaluates its expressions at `count` (at most LANES) neighbouring columns of one row:

    f(f_ARGUMENTS, row, column, count, given values..., pointers to the results if it stores none..., any counters)

and the kernel declares `f_PARAMETERS` for it. `f_ahead(f_ARGUMENTS, row, column)` starts fetching what such a call
will touch, and `f_skew(f_ARGUMENTS, row)` says how far a row starts past a vector's boundary, in the result or else
in the first input. Sizes, strides and scales are arguments, never text; only the usual sizes of block are compiled in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib import resources
from typing import NamedTuple

from ..._ir.elements import HALF, PACKED, bits_of, is_narrow, is_packed
from ..._ir.expr import BOOL, LOOKUP, PLACED, SHIFTED, DType, Expr, Op, ordered
from ..._ir.losses import is_checked

_C_TYPES = {
    "bool": "uchar",
    "uint8": "uchar",
    "int8": "char",
    "uint16": "ushort",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}

_SPECIAL_ACCESS = {
    "half": "DEFINE_HALF_ACCESS",
    "bfloat16_t": "DEFINE_NARROW_ACCESS(bfloat16_t, ushort, FROM_BFLOAT, 16)",
    "e8m0_t": "DEFINE_NARROW_ACCESS(e8m0_t, uchar, FROM_POWER, 23)",
    **{
        f"{name}_t": f"DEFINE_PACKED_ACCESS({name}_t, {name[-1]}, {(name[0] == 'i') << bits_of(dtype) - 1})"
        for name, dtype in PACKED.items()
    },
    "int4_t": "DEFINE_NIBBLE_ACCESS(int4_t, 8)",
    "uint4_t": "DEFINE_NIBBLE_ACCESS(uint4_t, 0)",
    "position_t": "DEFINE_POSITION_ACCESS",
}


_HEADERS = (
    "target",
    "builtins",
    "vector",
    "library",
    "elementary",
    "doubles",
    "remainder",
    "division",
    "nvidia",
    "access",
)
Call = tuple[Op, DType]


class Program(NamedTuple):
    """A kernel's whole source. `rewrite` edits the compiled binary before it is loaded.

    `calls` are the library's functions in it, which have a trial of their own.
    """

    kernel: str
    source: str
    rewrite: Callable[[bytes], bytes] | None = None
    calls: frozenset[Call] = frozenset()


class Access(NamedTuple):
    """A view, as far as the source depends on it. `access` says how the lanes of one vector lie:

    value: one number, passed as an argument     splat: all in one place
    run: side by side                            aligned: side by side, on a vector boundary
    strided: evenly spaced                       blocks: in parameter blocks that do not line up with vectors
    table: wherever an expression says
    """

    variable: Expr | None  # None for an output
    dtype: DType
    access: str
    blocked: tuple[int, ...]  # for each axis: 0, 1 if its block is an argument, or the block itself


class Function(NamedTuple):
    name: str
    exprs: tuple[Expr, ...]
    operands: tuple[Access, ...]
    rank: int
    given: tuple[Expr, ...]
    lanes: int
    wide: bool


def stored_type(dtype: DType) -> str:
    """`access.cl` defines the types that OpenCL lacks under the same names as `elements.py`, with `_t`."""
    return "half" if dtype == HALF else f"{dtype.names[0]}_t" if dtype.names else _C_TYPES[dtype.name]


def computed_type(dtype: DType) -> str:
    """Truth values are ints with every bit set or clear, as OpenCL's vector comparisons make them."""
    return "int" if dtype == BOOL else _C_TYPES[dtype.name]


def literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        number = -int(value) if dtype == BOOL else int(value)
        return f"({number + 1}L - 1)" if number < 0 else f"{number}L"  # C has no literal for the lowest long
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return float(value).hex() + ("f" if dtype.itemsize == 4 else "")


@functools.lru_cache(maxsize=2048)
def program(
    kernel: str,
    files: tuple[str, ...],
    functions: tuple[Function, ...] = (),
    rewrite: Callable[[bytes], bytes] | None = None,
    types: tuple[str, ...] = (),
    **defines: int | str,
) -> Program:
    """The `defines`, the vector helpers, the generated functions, then the kernel's files, which also move `types`."""
    moved = {stored_type(op.dtype) for function in functions for op in function.operands if op.access != "value"}
    if functions:
        defines |= {"LANES": functions[0].lanes, "WIDE": int(functions[0].wide)}
    parts = [prelude({*moved, *types}, **defines)]
    if any(is_checked(function.exprs) for function in functions):
        parts += ["#define CHECKED", kernel_file("map/counters.cl")]
    parts += [line for function in functions for line in _function(function)]
    parts += [kernel_file(name) for name in files]
    nodes = [node for function in functions for node in ordered(function.exprs)]
    calls = frozenset((node.op, node.dtype) for node in nodes if node.op is not None and node.op.built_in)
    return Program(kernel, "\n".join(parts), rewrite, calls)


def prelude(types: Collection[str], **defines: int | str) -> str:
    """What comes before any kernel that loads and stores those types."""
    parts = [f"#define {name} {value}" for name, value in defines.items()]
    parts += [kernel_file(f"codegen/{name}.cl") for name in _HEADERS]
    parts += [kernel_file("codegen/packed.cl")] * any(name[:-2] in PACKED for name in types)
    return "\n".join([*parts, *(_SPECIAL_ACCESS.get(name, f"DEFINE_ACCESS({name})") for name in sorted(types))])


@functools.cache
def kernel_file(name: str) -> str:
    return (resources.files("qarray.cl") / name).read_text(encoding="utf-8")


def statements(
    exprs: tuple[Expr, ...],
    loads: Mapping[Expr, str],
    uniform: Collection[Expr | None] = (),
    tables: Mapping[str | None, tuple[str, str]] | None = None,
) -> tuple[list[str], dict[Expr, str]]:
    """A line of C for each node, and the C variable of each.

    `uniform` variables are the same in every lane. `tables` has the stored type and the address of each.
    """
    lines: list[str] = []
    labels: dict[Expr, str] = {}
    for node in ordered(exprs):
        ctype = computed_type(node.dtype)
        if node.op is LOOKUP:
            assert tables is not None
            (stored, address), at = tables[node.name], labels[node.args[0]]
            value = f"CONVERT({ctype}, look_up_{stored}({address}, CONVERT(long, {at})))"
            value = value if node.value is None else f"look_up_among({address}, {at}, {node.value})"
        elif node.op is not None:
            template = (node.args[-1] in uniform and node.op.c_by_one_number) or node.op.c
            value = template.format(*(labels[arg] for arg in node.args), T=ctype)
        else:
            value = loads[node] if node.name else f"SPLAT({ctype}, {literal(node.value, node.dtype)})"
        labels[node] = f"v{len(labels)}"
        lines.append(f"    const V({ctype}) {labels[node]} = {value};" + (f"  // {node.name}" if node.name else ""))
    return lines, labels


def _function(function: Function) -> Iterator[str]:
    name, operands = function.name, function.operands
    yield from _interface(function)
    outputs = [i for i, operand in enumerate(operands) if operand.variable is None]
    extra = [f", V({computed_type(x.dtype)}) given{i}" for i, x in enumerate(function.given)]
    extra += [", Counters *counters"] * is_checked(function.exprs)  # as `losses.CHECKED` names them
    if not outputs:
        extra += [f", V({computed_type(x.dtype)}) *result{i}" for i, x in enumerate(function.exprs)]
    yield f"INLINE void {name}({name}_PARAMETERS, index row, index column, int count{''.join(extra)}) {{"
    yield from _indices(function)
    text = {x: f"given{i}" for i, x in enumerate(function.given)}
    text |= {op.variable: _load(name, i, op) for i, op in enumerate(operands) if op.variable and op.access != "table"}
    tables = {
        op.variable.name: (stored_type(op.dtype), f"{name}_{i}, {name}_at.start{i}")
        for i, op in enumerate(operands)
        if op.variable and op.access == "table"
    }
    uniform = {op.variable for op in operands if op.access in ("value", "splat")}
    lines, labels = statements(function.exprs, text, uniform, tables)
    yield from lines
    for i, expr in enumerate(function.exprs):
        if expr.op is PLACED:
            ctype, (value, at, condition) = stored_type(operands[outputs[i]].dtype), map(labels.get, expr.args)
            value = f"CONVERT({'float' if ctype == 'half' else ctype}, {'-' * (expr.dtype == BOOL)}{value})"
            address = f"{name}_{outputs[i]}, {name}_at.start{outputs[i]}"
            yield f"    scatter_{ctype}({address}, {at}, {condition}, count, {value});"
            continue
        if expr.op is SHIFTED:
            yield f"    {name}_{outputs[i]} += {labels[expr.args[1]]}.s0;"
        yield (
            f"    {_store(name, outputs[i], operands[outputs[i]], labels[expr])};"
            if outputs
            else f"    *result{i} = {labels[expr]};"
        )
    yield "}"
    yield f"INLINE void {name}_ahead({name}_PARAMETERS, index row, index column) {{"
    yield from _indices(function)
    for i, operand in enumerate(operands):
        wide = operand.dtype.itemsize >= 4
        if operand.access in ("run", "aligned") and (wide or operand.variable):
            pointer, at = _address(name, i, operand).split(", ", 1)
            if is_packed(operand.dtype):
                yield f"    PREFETCH_CODES({pointer} + {_in_bytes(at, operand.dtype)});"
            elif not operand.dtype.names:
                yield f"    PREFETCH_{'WIDE' if wide else 'NARROW'}({pointer} + ({at}));"
    yield "}"
    yield from _skew(function)


def _skew(function: Function) -> Iterator[str]:
    name, runs = function.name, [i for i, operand in enumerate(function.operands) if operand.access == "run"]
    yield f"INLINE int {name}_skew({name}_PARAMETERS, index row) {{"
    for i in sorted(runs, key=lambda i: function.operands[i].variable is not None)[:1]:
        yield "    const index column = 0;"
        yield from _indices(function)
        yield f"    return ({_address(name, i, function.operands[i]).split(', ', 1)[1]}) & (LANES - 1);"
    yield "}" if runs else "    return 0;\n}"


def _indices(function: Function) -> Iterator[str]:
    for axis in range(function.rank - 2, 0, -1):
        yield f"    const index i{axis} = REMAINDER(row, {function.name}_at.extent[{axis}]);"
        yield f"    row = QUOTIENT(row, {function.name}_at.extent[{axis}]);"
    yield f"    const index i0 = row, i{function.rank - 1} = column;"


def _interface(function: Function) -> Iterator[str]:
    """The struct, in the order that `geometry.bind` packs it, and the macros that pass it on."""
    name, rank = function.name, function.rank
    values, walks, parameters, arguments = [], [], [f"GEOMETRY({name})"], [f"{name}_given"]
    for i, operand in enumerate(function.operands):
        ctype = stored_type(operand.dtype)
        if operand.access == "value":
            values.append(f"    {ctype} value{i} __attribute__((aligned(8)));")
            continue
        walks.append(f"    index start{i}, stride{i}[{rank}]{f', block{i}[{rank}]' if any(operand.blocked) else ''};")
        # No element is read after it is written, and saying so lets loads move ahead of stores.
        pointer = "*restrict " if operand.variable else "*"
        parameters.append(f"global {'const ' if operand.variable else ''}{ctype} {pointer}{name}_{i}")
        arguments.append(f"{name}_{i}")
    yield from ["typedef struct {", *values, f"    index extent[{rank}] __attribute__((aligned(8)));", *walks]
    indices = rank + sum(1 + rank + rank * any(op.blocked) for op in function.operands if op.access != "value")
    if indices % 2 and not function.wide:
        yield "    index padding;"  # Mesa does not count what a compiler adds at the end
    yield f"}} {name}_geometry;"
    yield f"#define {name}_at CONTENT({name}_given)"
    yield f"#define {name}_PARAMETERS {', '.join(parameters)}"
    yield f"#define {name}_ARGUMENTS {', '.join(arguments)}"


def _address(name: str, i: int, operand: Access) -> str:
    last = len(operand.blocked) - 1
    terms = [f"{name}_at.start{i}"]
    for axis, blocked in enumerate(operand.blocked):
        if axis == last and operand.access in ("run", "aligned"):
            terms.append("column")
        elif axis < last or operand.access == "strided" or (blocked and operand.access == "splat"):
            block = blocked if blocked > 1 else f"{name}_at.block{i}[{axis}]"
            position = f"QUOTIENT(i{axis}, {block})" if blocked else f"i{axis}"
            terms.append(f"{position} * {name}_at.stride{i}[{axis}]")
    if operand.access == "aligned" and is_packed(operand.dtype):  # rows start on bytes, which a loop can work out once
        return f"{name}_{i} + {_in_bytes(' + '.join(terms[:-1]), operand.dtype)}, column"
    return f"{name}_{i}, {' + '.join(terms)}"


def _in_bytes(position: str, packed: DType) -> str:
    return f"(({position}) >> 1)" if bits_of(packed) == 4 else f"((long)({position}) * {bits_of(packed)} >> 3)"


def _load(name: str, i: int, operand: Access) -> str:
    assert operand.variable is not None
    ctype, computed, last = stored_type(operand.dtype), computed_type(operand.variable.dtype), len(operand.blocked) - 1
    address, stride = _address(name, i, operand), f"{name}_at.stride{i}[{last}]"
    if operand.access == "value":
        loaded = f"SPLAT({computed}, {name}_at.value{i})"
    elif operand.access == "splat":
        loaded = f"SPLAT({computed}, read_{ctype}({address}))"
    else:
        more = {"strided": f"{stride}, ", "blocks": f"{stride}, {name}_at.block{i}[{last}], column, "}
        loaded = f"CONVERT({computed}, load_{operand.access}_{ctype}({address}, {more.get(operand.access, '')}count))"
    return f"{loaded} != 0" if operand.dtype == BOOL else loaded


def _store(name: str, i: int, operand: Access, value: str) -> str:
    ctype = stored_type(operand.dtype)
    lanes = "float" if ctype == "half" or is_narrow(operand.dtype) else "int" if operand.dtype.names else ctype
    value = f"CONVERT({lanes}, {'-' * (operand.dtype == BOOL)}{value})"
    stride = f"{name}_at.stride{i}[{len(operand.blocked) - 1}], " if operand.access == "strided" else ""
    return f"store_{operand.access}_{ctype}({_address(name, i, operand)}, {stride}count, {value})"
