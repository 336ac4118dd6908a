"""The kernels of a device's trial, with NumPy's answers to them.

They are built from the same files and expressions as qarray's own kernels, at each number of lanes that those use.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._base.checks import Array
from ..._ir import expr as e
from ..._ir.evaluation import evaluate
from ..._ir.expr import F32, F64, I32, I64, DType, Expr
from ..._ir.operations import UFUNCS
from ..codegen import writer
from .hardware import build_options

_COUNT = 256  # elements in each row of inputs and results
_ROW_BYTES = 8 * _COUNT
WIDTHS = ("calls_64", "calls_32")
_DIRECT = "a kernel that is called directly"


class Check(NamedTuple):
    """`code` reads the rows `x0`, `x1`... at `at`, and writes the row `out` there.

    `withholds` are the features that may be to blame if it fails, in the order in which to give them up.
    """

    name: str
    code: str
    inputs: tuple[Array, ...]
    expected: Array
    withholds: tuple[str, ...] = WIDTHS
    tolerance: float = 0  # of the value, and absolutely
    files: tuple[str, ...] = ()


def core(features: frozenset[str], variants: Sequence[Any]) -> list[Check]:
    """What every device must pass before it does any work. `variants` are its products, best first."""
    # AMX leaves products of few rows to the next variant.
    products = [_tiles(), *_product(variants[1])] if "amx" in features else _product(variants[0])
    with np.errstate(all="ignore"):
        found = [*_vectors(features), *_quotients(features), *_reduction(), *products, *_float64(features)]
    if "direct" in features:
        found.append(_of(_DIRECT, e.variable("x0", I32) >> 1, _drawn(I32), withholds=("direct",)))
    return found


@functools.cache
def every_call(dtype: DType) -> frozenset[writer.Call]:
    x, y = e.variable("x", dtype), e.variable("y", dtype)
    formulas = (one.formula(*(x, y)[: ufunc.nin]) for ufunc, one in UFUNCS.items() if not one.conditions)
    return frozenset((node.op, dtype) for node in e.ordered(tuple(formulas)) if node.op and node.op.built_in)


def functions(calls: frozenset[writer.Call]) -> list[Check]:
    """The library's functions take long to compile, so they are tried only when a kernel first needs them."""
    rng, checks = np.random.default_rng(0), []
    reals = rng.uniform(-4, 4, (2, _COUNT)) * rng.choice([0.25, 1, 4], (2, _COUNT))
    reals[0, :8] = np.arange(-3.5, 4)  # ties
    for op, dtype in calls:
        ufunc: Any = op.numpy
        with np.errstate(all="ignore"):
            call = op(*(e.variable(f"x{i}", dtype) for i in range(ufunc.nin)))
            check = _of(f"{op.built_in} of {dtype}", call, *reals.astype(dtype))
        checks.append(check._replace(tolerance=0 if UFUNCS[ufunc].basic else 32 * float(np.finfo(dtype).eps)))
    return sorted(checks, key=lambda check: check.name)


def _of(name: str, expr: Expr, *inputs: Array, stored: Any = None, withholds: tuple[str, ...] = WIDTHS) -> Check:
    """The check of an expression in x0, x1..."""
    rows = {f"x{i}": row for i, row in enumerate(inputs)}
    expected = evaluate((expr,), rows)[0].astype(stored or expr.dtype)
    loads = {}
    for node in (node for node in e.ordered((expr,)) if node.name):
        load = f"load_run_{writer.stored_type(rows[str(node.name)].dtype)}({node.name}, at, LANES)"
        loads[node] = f"CONVERT({writer.computed_type(node.dtype)}, {load})"
    lines, labels = writer.statements((expr,), loads, uniform=loads)
    ctype = writer.stored_type(expected.dtype)
    value = f"CONVERT({'float' if ctype == 'half' else ctype}, {labels[expr]})"
    return Check(
        name, "\n".join([*lines, f"    store_run_{ctype}(out, at, LANES, {value});"]), inputs, expected, withholds
    )


def _drawn(dtype: Any, seed: int = 0) -> Array:
    """Integers of every size, or floats of moderate ones."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.normal(size=_COUNT) * 2.0 ** rng.integers(-6, 10, _COUNT)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, _COUNT, dtype, endpoint=True)


def _vectors(features: frozenset[str]) -> Iterator[Check]:
    x, y = (e.variable(name, F32) for name in ("x0", "x1"))
    i, j = (e.variable(name, I32) for name in ("x0", "x1"))
    ties = (np.arange(_COUNT) / 2 - 64).astype(F32)
    for source, target in (("uint8", "int16"), ("int8", "uint16"), ("int16", "int8"), ("uint16", "uint8")):
        yield _of(f"converting {source} to {target}", i * 3 >> 1, _drawn(source), stored=target)
    yield _of("64-bit integers", (i.to(I64) * j.to(I64) >> 7) + i.to(I64), _drawn(I32), _drawn(I32, 1))
    yield _of("selecting 64-bit integers", e.select(i < j, i.to(I64) + j.to(I64), 7), _drawn(I32), _drawn(I32, 1))
    yield _of("converting integers to floats", i.to(F32) + (i.to(I64) * j.to(I64)).to(F32), _drawn(I32), _drawn(I32, 1))
    yield _of("rounding floats to integers", e.nearest(x) + y.to(I32), ties, _drawn(F32))
    yield _of("rounding each float operation", x * y + x, _drawn(F32), _drawn(F32, 1))
    yield _of("fused multiply-adds", e.fma(x, y, -(x * y)), _drawn(F32), _drawn(F32, 1))
    odd = np.resize(F32.type([np.nan, np.inf, -np.inf, 0, 1.5]), _COUNT)
    yield _of("infinities and NaN", e.select(e.equal(x, x), e.clamp(x, -9, 9), e.maximum(abs(y), 1)), odd, _drawn(F32))
    yield _of("float16", x * y, _drawn("float16"), np.full(_COUNT, 0.3, F32), stored="float16")
    if "subnormals" in features:
        tiny = _drawn(F32) * F32.type(2.0**-130)
        yield _of("subnormals", x * 3 + y, tiny, tiny[::-1], withholds=("subnormals",))
    # Each lane has a word to itself, and leaves all but one nibble of it as it was.
    code = """    EACH_LANE(i, LANES) {
        out[at + i] = x0[at + i];
        write_int4_t((global int4_t *)out, 8 * (at + i) + 1, read_int4_t((global const int4_t *)x0, 8 * (at + i)));
    }"""
    yield Check("4-bit codes", code, (_drawn(I32),), _drawn(I32) & ~0xF0 | (_drawn(I32) & 15) << 4)
    code = """    global const int4_t *codes = (global const int4_t *)x0;
    store_run_int(out, at, LANES, load_run_int4_t(codes, at, LANES) * 16 + load_run_int4_t(codes, at + 1, LANES));"""
    packed = _drawn("int8")
    codes = np.c_[packed << 4, packed].ravel().astype(I32) >> 4
    yield Check("runs of 4-bit codes", code, (packed,), codes[:_COUNT] * 16 + codes[1 : _COUNT + 1])


def _quotients(features: frozenset[str]) -> Iterator[Check]:
    x, y = (e.variable(name, F32) for name in ("x0", "x1"))
    blamed = ("divide", *WIDTHS)
    # Quotients and roots that lie next to halfway between two floats, then floats of every size.
    divisors, near = _drawn(F32), _drawn(F32, 1)
    halfway = (near.astype(F64) + np.nextafter(near, np.inf)) / 2
    dividends, squares = (halfway * divisors).astype(F32), (halfway * halfway).astype(F32)
    anything = [_drawn(I32, seed)[:64].view(F32) for seed in (2, 3)]
    anything[0][:8] = [0, np.inf, -1, 1e-45, 3e-39, -7e-41, 1e-38, 2e-38]
    anything[1][:8] = [0, 2, 0, 1e-44, 1e-38, 3e-38, 3, 7]
    dividends[:64], divisors[:64], squares[:64] = *anything, anything[0]
    yield _of("division", x / y, dividends, divisors, withholds=blamed)
    yield _of("square roots", e.sqrt(x), squares, withholds=blamed)
    if "nvidia" in features or "divide" not in features:
        scale = np.repeat(abs(divisors[-_COUNT // 16 :]), 16)
        yield _of("division by one number", e.small_divide(x, y), (halfway * scale).astype(F32), scale)


def _float64(features: frozenset[str]) -> Iterator[Check]:
    if "float64" in features:
        x, y = e.variable("x0", F64), e.variable("x1", F32).to(F64)
        quotient = e.sqrt(abs(x)) / y + x.to(F32).to(F64)
        yield _of("float64", quotient, _drawn(F64), _drawn(F32, 1), withholds=(*WIDTHS, "float64"))


def _reduction() -> Iterator[Check]:
    """Each vector gets the sum of the 16 values around it, by way of local memory where a group shares them."""
    code = """    const V(int) x = load_run_int(x0, at, LANES);
    int total = 0;
    EACH_LANE(i, LANES) total += LANE(int, x, i);
#if LANES < 16
    const int me = get_local_id(0);
    shared[me] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 1; other < 16 / LANES; other++) total += shared[me ^ other];
#endif
    store_run_int(out, at, LANES, SPLAT(int, total));"""
    terms = _drawn(I32) >> 8
    yield Check("a reduction", code, (terms,), np.repeat(terms.reshape(-1, 16).sum(1, I32), 16))
    # Mesa's llvmpipe silently ends a work-item's loops after 65,535 turns.
    code = """    int turns = 0;
    for (uint x = x0[at]; x != 1 && turns < 99999; x = x * 2 % 100003) turns++;
    store_run_int(out, at, LANES, SPLAT(int, turns));"""
    start = np.full(_COUNT, pow(2, -70000, 100003), I32)
    yield Check("a long loop", code, (start,), np.full(_COUNT, 70000, I32), ())


def _product(variant: Any) -> Iterator[Check]:
    """One step of the variant, if it has a microkernel. A CPU may lack an instruction that it is said to have."""
    if variant.step is None:
        a, b = (e.variable(name, I32).to(F32) for name in ("x0", "x1"))
        yield _of("a product", (a * b + b * b).to(I32), _drawn("uint8"), _drawn("int8", 1))
        return
    row = np.array([3, 127, 90, 41][: variant.run], f"i{4 // variant.run}")
    columns = np.random.default_rng(0).integers(-128, 128, (_COUNT, variant.run), np.int8)
    code = f"""    const Columns columns = load_columns(x1 + RUN * at);
    store_run_int(out, at, LANES, add_dots(load_run_int(x0, at, LANES), {row.view(I32)[0]}, columns));"""
    start = _drawn(I32) >> 2
    blamed = (*["avx512_vnni"] * (variant.name == "vnni"), *variant.needs)
    expected = start + columns.astype(I32) @ row.astype(I32)
    yield Check(f"a product with {variant.name}", code, (start, columns), expected, blamed, files=(variant.step,))


def _tiles() -> Check:
    """16 rows of 64 codes by two panels. Each work-item keeps one row, with the panels' sums added."""
    bits = np.random.default_rng(0).integers(0, 256, (3, 16, 64), np.uint8)
    rows, panels = bits[0], bits[1:].view(np.int8).reshape(2, 16, 16, 4)
    code = """    int a[16 * TILE_WORDS];
    for (int i = 0; i < 16 * TILE_WORDS; i++) a[i] = x0[i];
    V(int) sums[16][2];
    uint16 earlier;
    start_tiles(&earlier);
    multiply(16, a, TILE_WORDS, x1, 1024, TILE_WORDS, false, sums);
    end_tiles(&earlier);
    store_run_int(out, at, LANES, sums[at / LANES][0] + sums[at / LANES][1]);"""
    expected = np.einsum("rwk,pwck->rc", rows.reshape(16, 16, 4).astype(I32), panels.astype(I32)).ravel()
    return Check("a product with amx", code, (rows.view(I32), panels), expected, ("amx",), files=("gemm/amx.cl",))


def job(checks: Sequence[Check], features: frozenset[str], lanes: int) -> dict[str, Any]:
    """For `trial_child`. Inputs and results are each one buffer of rows."""
    rows: list[Array] = []
    body, types = [], {"int", "int4_t"}
    for number, check in enumerate(checks):
        body.append(f"{{  // {check.name}")
        pointers = [(f"x{i}", "const ", "inputs", len(rows) + i, row) for i, row in enumerate(check.inputs)]
        for name, const, buffer, place, row in (*pointers, ("out", "", "results", number, check.expected)):
            types.add(ctype := writer.stored_type(row.dtype))
            pointer = f"global {const}{ctype} *"
            body.append(f"    {pointer}{name} = ({pointer})({buffer} + {place * _ROW_BYTES});")
        rows += check.inputs
        body += [check.code, "}"]
    parts = [
        writer.prelude(types, LANES=lanes, WIDE=0, A_SIGNED=0, B_CODE="char", B_SIGNED=1, B_SPACE="global"),
        *(f"{writer.kernel_file(file)}\n#undef ROWS\n#undef PANELS" for check in checks for file in check.files),
        "kernel void trial(global const uchar *inputs, global uchar *results) {",
        "#if LANES < 16\nlocal int shared[16 / LANES];\n#endif",
        "const int at = get_global_id(0) * LANES;",
        *body,
        "}",
    ]
    return {
        "source": "\n".join(parts).encode(),
        "options": " ".join(build_options(features)).encode(),
        "inputs": b"".join(row.tobytes().ljust(_ROW_BYTES, b"\0") for row in rows) or bytes(4),
        "result_bytes": max(len(checks), 1) * _ROW_BYTES,
        "items": _COUNT // lanes,
        "group": 16 // lanes,
        "tiles": "amx" in features,
        "direct": next(
            ((i * _ROW_BYTES, (i + 1) * _ROW_BYTES) for i, x in enumerate(checks) if x.name == _DIRECT), None
        ),
    }


def first_wrong(checks: Sequence[Check], results: bytes) -> Check | None:
    for number, check in enumerate(checks):
        expected, bound = check.expected, check.tolerance
        found = np.frombuffer(results, expected.dtype, _COUNT, number * _ROW_BYTES)
        with np.errstate(all="ignore"):
            same = (found == expected) | ((found != found) & (expected != expected))
            if not (same | (abs(found - expected) < bound * (1 + abs(expected))) if bound else same).all():
                return check
    return None
