"""The cases of the differential run.

A family fixes what a compiled program depends on: the operation, the types, the granularities and the kinds of
layout. Each function here draws one from `f`, and returns a function that draws a geometry within it from `g`.
`turn` counts the earlier families of the same kind, so that every choice made by it is met.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import truth
from long.operands import LAYOUTS, Array, Form, Value, WholeBias, chance, extent, extents, grid, number, pick

import qarray as qa

STORAGES = [*truth.STORAGES, "uint8", "int8", "uint8", "int8"]
FLOAT_RULES = ["half_even", "acl", "half_away"]
RULES = [*FLOAT_RULES, "gemmlowp", "single"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "squared_difference", "prelu"]
UNARY = [np.exp, np.negative, np.tanh, np.abs, np.sqrt, np.square, np.log, np.floor]
REDUCTIONS = ["sum", "max", "argmax", "mean", "var", "min", "argmin", "count_nonzero", "sum", "norm", "ptp", "any"]
FACTORS = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8"), ("uint8", "int8")]
ODD_FACTORS = [("uint8", "int4"), ("uint4", "uint4"), ("int16", "int8"), ("uint8", "uint16"), ("int32", "int8")]
ODD_FACTORS += [("uint1", "uint1"), ("int8", "uint1"), ("int8", "int2")]
ODD_WIDTHS = ["int2", "uint2", "int3", "uint3", "int5", "uint5", "int6", "uint6", "int7"]
ACTIVATIONS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}
WRITABLE = [kind for kind in LAYOUTS if kind != "broadcast"]
FLOAT_SUMS, HALF_SUMS = 1e-5, 2e-3  # of the largest result: `precision` in docs/devices.md


class Truth(NamedTuple):
    """What plain NumPy says: exact `codes`, or `real` values to within `slack` and `steps` of the result's grid."""

    codes: np.ndarray | None = None
    real: np.ndarray | None = None
    slack: float = 0
    steps: float = 0.5


class Geometry(NamedTuple):
    """`call` takes the `operands` by name. Unless `identical`, the reference may answer otherwise, within `truth`."""

    op: str
    call: Callable
    operands: dict
    truth: Callable[[], Truth] | None = None
    identical: bool = True


def size_of(g):
    """Elements, and whether to reach that many. A few need several work-groups, and reductions in several passes."""
    luck = g.random()
    return (500_000, True) if luck < 0.006 else (60_000, True) if luck < 0.07 else (2000, False)


def shapes(f, rank):
    """A function that draws shapes. The family fixes which extents are 1, and whether rows fill whole vectors."""
    units, aligned = [chance(f, 0.08) for _ in range(rank)], chance(f, 0.25)

    def draw(g):
        drawn = iter(extents(g, units.count(False), *size_of(g)))
        shape = [1 if unit else next(drawn) for unit in units]
        if aligned and rank and not units[-1]:
            shape[-1] += -shape[-1] % 16
        return tuple(shape)

    return draw


def a_rank(f):
    return pick(f, [1, 2, 2, 2, 3, 3, 4])


def target(f, kind, rank, storage=None, **limits):
    """A function that draws the operands that say where a result goes: `qtype`, `out` or neither."""
    storage = "float32" if kind == "floats" else storage or pick(f, STORAGES)
    form = Form.random(f, storage, rank, kinds=WRITABLE, **limits)
    symmetric = None if storage == "int32" else pick(f, [None, None, True, False])

    def draw(g, shape, reach=8.0):
        if kind == "named":
            return {"qtype": Value(lambda rng: grid(rng, form, shape, reach))}
        if kind == "fitted":
            fit = qa.QType(storage, axis=form.axis, block_size=form.block_size, symmetric=symmetric)
            return {"qtype": Value(lambda rng: fit)}
        return {"out": Array(g, form, shape, reach)} if kind in ("out", "floats") else {}

    return draw


def quantize(f, turn, kind):
    rank, rule = a_rank(f), pick(f, FLOAT_RULES)
    form = Form.random(f, pick(f, ["float32"] * 4 + ["float64", "float16"]), rank)
    shape_of, where = shapes(f, rank), target(f, kind, rank, STORAGES[turn % 7], varying=0.6)

    def draw(g):
        shape = shape_of(g)
        operands = {"x": Array(g, form, shape, special=kind == "named"), **where(g, shape)}
        return Geometry(f"quantize {kind}", functools.partial(qa.quantize, rounding=rule), operands)

    return draw


def dequantize(f, turn):
    rank = a_rank(f)
    form, shape_of = Form.random(f, STORAGES[turn % 7], rank, varying=0.6), shapes(f, rank)

    def draw(g):
        q = Array(g, form, shape_of(g))
        return Geometry("dequantize", qa.dequantize, {"q": q}, lambda: close_to(q.real(), 2e-7))

    return draw


def requantize(f, turn):
    rank, rule = a_rank(f), RULES[turn % 5]
    form, shape_of = Form.random(f, pick(f, STORAGES + ["int32"] * 8), rank), shapes(f, rank)
    where = target(f, pick(f, ["named", "named", "fitted"]), rank)

    def draw(g):
        shape = shape_of(g)
        operands = {"q": Array(g, form, shape), **where(g, shape)}
        return Geometry("requantize", functools.partial(qa.requantize, rounding=rule), operands)

    return draw


def partner(f, rank):
    """A function that draws an operand to go with one of some shape: a number, or an array that broadcasts."""
    storage = pick(f, [*STORAGES, "float32", "float32", None, None])
    kept = [chance(f, 0.8) for _ in range(pick(f, [rank, rank, rank, rank - 1, 1]))]
    form = storage and Form.random(f, storage, len(kept), varying=0.25)

    def draw(g, shape):
        own = [n if keep else 1 for n, keep in zip(shape[rank - len(kept) :], kept)]
        return Array(g, form, own, special=True) if form else number()

    return draw


def elementwise(f, turn, named):
    rank, name, rule = a_rank(f), BINARY[turn % 8], pick(f, FLOAT_RULES)
    kind = pick(f, ["named", "named", "out", "out", "in place", "floats"] if named else [None, None, "fitted"])
    first = Form.random(f, pick(f, STORAGES), rank, kinds=WRITABLE if kind == "in place" else LAYOUTS, varying=0.3)
    shape_of, other, where = shapes(f, rank), partner(f, rank), target(f, kind, rank, varying=0.25)
    keywords = {"rounding": rule, "overflow": "wrap" if kind in ("named", "out") and chance(f, 0.25) else "saturate"}
    swapped = chance(f, 0.25)

    def call(a, b, **result):
        result = {"out": a} if kind == "in place" else result
        return getattr(qa, name)(*((b, a) if swapped else (a, b)), **result, **keywords)

    def draw(g):
        shape = shape_of(g)
        operands = {"a": Array(g, first, shape), "b": other(g, shape), **where(g, shape, 20)}
        return Geometry(f"{name} {'named' if named else 'fitted'}", call, operands)

    return draw


def unary(f, turn):
    rank, ufunc = a_rank(f), UNARY[turn % 8]
    tabled = ufunc in (np.exp, np.tanh, np.log)  # these are NumPy's own values only on few codes of one scale
    storage = pick(f, ["uint8", "int8", "uint4", "int4"] if tabled else STORAGES)
    form, shape_of = Form.random(f, storage, rank, varying=0 if tabled else 0.4), shapes(f, rank)
    return lambda g: Geometry("unary", lambda q: ufunc(q), {"q": Array(g, form, shape_of(g))})


LINKS = [
    lambda x, y, k: x + y,
    lambda x, y, k: x * k - y,
    lambda x, y, k: x * y + k,
    lambda x, y, k: x / (y * y + 1),
    lambda x, y, k: (x - k) / y,
    lambda x, y, k: np.sqrt(np.abs(x)) * k,
    lambda x, y, k: np.maximum(x, y),
    lambda x, y, k: np.clip(x, -abs(k), 6),
    lambda x, y, k: np.where((x > y) | (x < k), x, -y),
]


def fused(f, turn):
    rank, rule = a_rank(f), pick(f, FLOAT_RULES)
    links = [(pick(f, LINKS), int(f.integers(3))) for _ in range(f.integers(2, 7))]
    first, others = Form.random(f, pick(f, STORAGES), rank, varying=0.3), [partner(f, rank) for _ in range(2)]
    shape_of, where = shapes(f, rank), target(f, ["named", None, "named", "fitted"][turn % 4], rank, varying=0.2)

    def chain(a, b, c, k):
        x = a
        for link, which in links:
            x = link(x, (a, b, c)[which], k)
        return x

    # One fused function lasts as long as its grid, as it would in a program.
    compiled = functools.lru_cache(maxsize=4)(lambda qtype: qa.fuse(chain, qtype=qtype, rounding=rule))

    def draw(g):
        shape = shape_of(g)
        operands = {"a": Array(g, first, shape), "b": others[0](g, shape), "c": others[1](g, shape), "k": number()}
        return Geometry("fuse", lambda qtype=None, **x: compiled(qtype)(**x), operands | where(g, shape, 30))

    return draw


def close_to(real, share, *typical, steps=0.5):
    """A few results may all be small by cancellation, so the `typical` size of a result counts as one of them."""
    largest = max(np.abs(x).max(initial=0) for x in (real, *typical))
    return Truth(real=np.asarray(real), slack=share * largest, steps=steps)


def reduction(f, turn):
    rank, name = a_rank(f), REDUCTIONS[turn % 12]
    form, shape_of = Form.random(f, pick(f, STORAGES), rank, varying=0.35), shapes(f, rank)
    axis = pick(f, [None, int(f.integers(rank)), int(f.integers(rank))])
    if rank > 2 and not name.startswith("arg") and chance(f, 0.4):
        axis = tuple(sorted(f.permutation(rank)[:2].tolist()))
    function = functools.partial(
        np.linalg.vector_norm if name == "norm" else getattr(np, name), axis=axis, keepdims=chance(f, 0.3)
    )
    varies = form.axis is not None and (form.block_size or axis is None or form.axis in np.ravel(axis))
    float_sum = name in ("var", "norm") or (name in ("sum", "mean") and bool(varies))

    def draw(g):
        q = Array(g, form, shape_of(g))

        def expected():
            if name in ("count_nonzero", "any") or (name.startswith("arg") and not varies):
                return Truth(real=np.asarray(function(q.steps())))
            real = q.real()
            if name == "var":  # values that all but agree have a variance that is mostly float32's rounding
                return close_to(function(real), FLOAT_SUMS, np.abs(real).max() ** 2 / 16)
            terms = real.size // np.size(function(real))
            typical = np.abs(real).max() * (math.sqrt(terms) if name == "sum" and float_sum else 1)
            return close_to(function(real), FLOAT_SUMS if float_sum else 4e-7, typical)

        known = not name.startswith("arg") or not (varies or form.storage == "int32")
        return Geometry(name, lambda q: function(q), {"q": q}, expected if known else None, not float_sum)

    return draw


class Ending:
    """A family's bias, activation, rounding and target, for a product or a convolution."""

    def __init__(self, f, turn, rank, channels, kinds, rules=RULES):
        self.bare = turn % 3 == 0
        self.kind = None if self.bare else pick(f, kinds)
        self.bias = None if self.bare else pick(f, [None, "whole", "whole", "real"])
        self.activation = None if self.bare else pick(f, [None, "relu", "relu6", "pair"])
        self.rule = pick(f, rules) if self.kind in ("named", "out") else "half_even"
        self.where = target(f, self.kind, rank, axes=channels, blocks=False, varying=0.2)
        self.bias_form = Form.random(f, "float32", 1, kinds=["dense", "dense", "stepped"])

    def operands(self, g, a, b, shape, count, depth):
        found = self.where(g, shape, 16 * math.sqrt(depth))
        if self.bias:
            whole = self.bias == "whole" and a.quantized and b.quantized
            found["bias"] = WholeBias(g, a, b, count) if whole else Array(g, self.bias_form, (count,))
        if self.activation == "pair":
            found["activation"] = Value(lambda rng: (-float(rng.uniform(0, 30)), float(rng.uniform(0, 30))))
        elif self.activation:
            found["activation"] = Value(lambda rng: self.activation)
        return found

    def truth(self, operands, real, share, typical=0, trailing=0):
        """`trailing` axes of the result follow the one that the bias lies along."""
        total = real + operands["bias"].real().reshape(-1, *[1] * trailing) if self.bias else real
        activation = operands["activation"].value if self.activation else None
        found = close_to(np.clip(total, *ACTIVATIONS.get(activation, activation)), share, real, total, typical)
        if self.rule in FLOAT_RULES:
            return found
        # The integer rules round the bias to the accumulators' steps, and then the result twice.
        a, b = (np.max(factor.qtype.scale) for factor in list(operands.values())[:2])
        return found._replace(steps=1.0, slack=found.slack + float(a * b))


def factor_storages(f, turn):
    return ODD_FACTORS[turn // 4 % len(ODD_FACTORS)] if turn % 4 == 3 else pick(f, FACTORS)


def may_be_floats(storages, side):
    """Whether docs/results.md lets a product of such factors, with that shorter side, be summed in float32."""
    return "int32" in storages or (side <= 4 and any("16" in storage for storage in storages))


def float_sums(ending, operands, combine, trailing=0, share=FLOAT_SUMS):
    x, w = (factor.real() for factor in list(operands.values())[:2])
    return ending.truth(operands, combine(x, w), share, np.sqrt(combine(x * x, w * w)), trailing)


def exact_or_real(ending, operands, combine, one_sided, in_floats, trailing=0):
    a, b = list(operands.values())[:2]
    if in_floats:
        return float_sums(ending, operands, combine, trailing)
    if ending.bare and one_sided:
        sums = combine(a.steps().astype(np.float64), b.steps().astype(np.float64))
        if np.abs(sums).max() < 2**31 - 1:
            return Truth(codes=sums.astype(np.int64))
    return ending.truth(operands, combine(a.real(), b.real()), 1e-6, trailing=trailing)


def product_sizes(g, aligned, rows=None):
    size, fill = size_of(g)
    m, k, n = (extent(g, most) for most in (70, 140, 70))
    if fill:
        most = 700 if size > 100_000 else 300
        m, k, n = (extent(g, most, most // 5) for _ in range(3))
        if chance(g, 0.15):  # long sums, on both sides of what int32 is sure to hold
            m, k, n = extent(g, 5), extent(g, most * 60, most * 10), extent(g, 5)
    if aligned:
        k, n = k + -k % 16, n + -n % 16
    return m if rows is None else min(int(g.integers(1, rows + 1)), max(200_000 // k, 1)), k, n


def batches(f):
    """For each factor, whether each of its batch axes has its full length or length 1."""
    return pick(f, [((), ())] * 5 + [((1,), ()), ((1,), (1,)), ((), (1,)), ((1, 0), (1,)), ((1, 1), (1, 0))])


def stacked(g, batch, m, k, n):
    counts = [int(g.integers(2, 4)) for _ in range(2)]
    left, right = (tuple(c if full else 1 for c, full in zip(counts[2 - len(own) :], own)) for own in batch)
    return (*left, m, k), (*right, k, n), (*np.broadcast_shapes(left, right), m, n)


def product(f, turn, rows=None):
    storages, batch, aligned = factor_storages(f, turn), batches(f), chance(f, 0.4)
    ranks = [len(own) + 2 for own in batch]
    kinds = [*LAYOUTS, "dense", "dense", "transposed", "transposed"]
    left = Form.random(f, storages[0], ranks[0], axes=[ranks[0] - 2], blocks=False, kinds=kinds, varying=0.2)
    right = Form.random(f, storages[1], ranks[1], axes=[ranks[1] - 1], blocks=False, kinds=kinds)
    ending = Ending(f, turn, max(ranks), [max(ranks) - 1], ["named"] * 4 + ["out", "out", "fitted", None])
    one_sided = left.axis is None or right.axis is None

    def draw(g):
        m, k, n = product_sizes(g, aligned, rows)
        a_shape, b_shape, shape = stacked(g, batch, m, k, n)
        a, b = Array(g, left, a_shape), Array(g, right, b_shape)
        operands = {"a": a, "b": b, **ending.operands(g, a, b, shape, n, k)}
        in_floats = may_be_floats(storages, min(m, n))
        expected = functools.partial(exact_or_real, ending, operands, np.matmul, one_sided, in_floats)
        call = functools.partial(qa.matmul, rounding=ending.rule)
        return Geometry("matmul, few rows" if rows else "matmul", call, operands, expected, not in_floats)

    return draw


def float_product(f, turn):
    batch, aligned = pick(f, [((), ())] * 4 + [((1,), ()), ((1,), (1,))]), chance(f, 0.5)
    ranks = [len(own) + 2 for own in batch]
    # Now and then the left factor is quantized too, and the scales along the summed axis make it a float product.
    left = Form.random(f, "uint8" if turn % 7 == 6 else "float32", ranks[0], varying=0)
    axis, block_size = [(-2, 32), (-1, None), (-2, pick(f, [5, 16, 64])), (None, None), (-1, 32), (-2, None)][turn % 6]
    axis = -2 if left.storage == "uint8" else axis
    storage = pick(f, ["int4", "int4", "uint4", "int8", "int8", "uint8", "int16", pick(f, ODD_WIDTHS)])
    right = Form.random(f, storage, ranks[1], varying=0, kinds=[["dense", "transposed"][(turn + turn // 6) % 2]])
    right = right._replace(axis=axis and axis + ranks[1], block_size=block_size)
    ending = Ending(f, pick(f, [0, 0, 1]), max(ranks), [], ["named", "floats", None], FLOAT_RULES)
    mirrored = ending.bare and chance(f, 0.3)

    def call(a, b, **more):
        return qa.matmul(b.mT, a.mT).mT if mirrored else qa.matmul(a, b, rounding=ending.rule, **more)

    def draw(g):
        m, k, n = product_sizes(g, aligned, pick(g, [4, 16, 40, 40, None]))
        a_shape, b_shape, shape = stacked(g, batch, m, k, n)
        a, b = Array(g, left, a_shape), Array(g, right, b_shape)
        operands = {"a": a, "b": b, **ending.operands(g, a, b, shape, n, k)}
        expected = functools.partial(float_sums, ending, operands, np.matmul)
        return Geometry("float matmul", call, operands, expected, identical=False)

    return draw


def linear_layer(f, turn):
    """Weights as a language model has them, which the tuned kernels read as they lie, at either precision."""
    precision, share = [("highest", FLOAT_SUMS), ("half", HALF_SUMS)][turn % 2]
    left = Form.random(f, ["float32", "float32", "int8"][turn % 3], 2, axes=[0], blocks=False, kinds=["dense"])
    right = Form.random(f, pick(f, ["int4", "uint4", "int8", pick(f, ODD_WIDTHS)]), 2, varying=0, kinds=["transposed"])
    right = right._replace(axis=0, block_size=pick(f, [32, 32, 64]))
    ending = Ending(f, pick(f, [0, 1]), 2, [], ["floats", None], FLOAT_RULES)

    def call(a, b, **more):
        with qa.options(precision=precision):
            return qa.matmul(a, b, **more)

    def draw(g):
        m, k, n = pick(g, [1, 1, 2, extent(g, 16), extent(g, 200, 17)]), 64 * extent(g, 20, 1), extent(g, 300)
        a, b = Array(g, left, (m, k)), Array(g, right, (k, n))
        operands = {"a": a, "b": b, **ending.operands(g, a, b, (m, n), n, k)}
        expected = functools.partial(float_sums, ending, operands, np.matmul, share=share)
        return Geometry(f"linear, {precision}", call, operands, expected, identical=False)

    return draw


def images(f, storage, varying):
    """The layout's name, the form of images in it, and the order that takes NCHW's axes to it."""
    layout = pick(f, ["NCHW", "NHWC"])
    order = (0, 1, 2, 3) if layout == "NCHW" else (0, 2, 3, 1)
    axes = [order.index(axis) for axis in varying]
    return layout, Form.random(f, storage, 4, axes=axes, blocks=False, kinds=LAYOUTS + ["dense"] * 4), order


def convolution(f, turn, depthwise=False):
    storages = factor_storages(f, turn)
    layout, form, order = images(f, storages[0], [])
    filters = Form.random(f, storages[1], 4, axes=[0], blocks=False, kinds=["dense"] * 3 + ["transposed", "offset"])
    ending = Ending(f, turn, 4, [order.index(1)], ["named"] * 4 + ["fitted", None])
    pointwise, padded = not depthwise and chance(f, 0.2), chance(f, 0.7)
    grouped, single, aligned, multiplier = chance(f, 0.3), chance(f, 0.4), turn % 2 == 1, pick(f, [1, 1, 1, 2])

    def draw(g):
        fill = size_of(g)[1]
        size = (1, 1) if pointwise else pick(g, [(3, 3), (3, 3), (2, 2), (2, 3), (5, 3)])
        stride = pick(g, [(1, 1), (1, 1), (2, 2), (2, 1), (1, 3)])
        dilation = (1, 1) if pointwise else pick(g, [(1, 1)] * 4 + [(2, 2), (1, 2)])
        padding = tuple(map(tuple, g.integers([[1, 0], [0, 1]], 3).tolist())) if padded else ((0, 0), (0, 0))
        wide = 16 * int(g.integers(1, 5 if fill else 3)) if aligned else extent(g, 70 if fill else 20)
        groups = wide if depthwise else int(g.integers(2, 4)) if grouped else 1
        inputs, outputs = (1, multiplier) if depthwise else (wide, extent(g, 70 if fill else 20))
        reach = [(n - 1) * d + 1 for n, d in zip(size, dilation)]
        image = [r + s + int(g.integers(16 if fill else 4)) for r, s in zip(reach, stride)]
        positions = [(n + sum(p) - r) // s + 1 for n, p, r, s in zip(image, padding, reach, stride)]
        count = 1 if single else int(g.integers(2, 4))
        x_shape, shape = (count, groups * inputs, *image), (count, groups * outputs, *positions)
        x = Array(g, form, [x_shape[axis] for axis in order])
        w = Array(g, filters, (groups * outputs, inputs, *size))
        more = ending.operands(g, x, w, [shape[axis] for axis in order], shape[1], inputs * math.prod(size))
        operands, geometry = {"x": x, "w": w, **more}, {"stride": stride, "padding": padding, "dilation": dilation}

        def combine(x, w):
            patches = truth.windows(x.transpose(np.argsort(order)), size, **geometry)
            patches = patches.reshape(count, groups, inputs, *positions, -1).transpose(0, 1, 2, 5, 3, 4)
            sums = w.reshape(groups, outputs, -1) @ patches.reshape(count, groups, -1, math.prod(positions))
            return sums.reshape(shape).transpose(order)

        in_floats = may_be_floats(storages, min(outputs, count * math.prod(positions)))
        expected = functools.partial(exact_or_real, ending, operands, combine, True, in_floats, 3 - order.index(1))
        call = functools.partial(qa.nn.conv2d, groups=groups, layout=layout, rounding=ending.rule, **geometry)
        op = "conv2d, depthwise" if depthwise else "conv2d"
        return Geometry(op, call, operands, expected, not in_floats)

    return draw


def pooling(f, turn):
    name, padded = ["max_pool2d", "avg_pool2d"][turn % 2], chance(f, 0.5)
    layout, form, order = images(f, pick(f, STORAGES), [0, 1])
    where = target(f, pick(f, ["named", None]) if turn % 2 else None, 4, varying=0)
    ceil_mode, single = chance(f, 0.3), chance(f, 0.3)

    def draw(g):
        fill = size_of(g)[1]
        size, stride = (tuple(g.integers(least, 4, 2).tolist()) for least in (2, 1))
        image = [n + s + int(g.integers(30 if fill else 7)) for n, s in zip(size, stride)]
        nchw = (1 if single else 2, extent(g, 70 if fill else 20), *image)
        x = Array(g, form, [nchw[axis] for axis in order])

        def expected():
            real, edges = x.real().transpose(np.argsort(order)), ((int(padded),) * 2,) * 2
            windows = truth.windows(real, size, stride, edges, fill=0 if turn % 2 else -np.inf)
            return close_to((np.mean if turn % 2 else np.max)(windows, (4, 5)).transpose(order), 1e-6, real)

        geometry = {"kernel_size": size, "stride": stride, "padding": int(padded), "ceil_mode": ceil_mode}
        call = functools.partial(getattr(qa.nn, name), layout=layout, **geometry)
        return Geometry(name, call, {"x": x, **where(g, ())}, None if ceil_mode else expected)

    return draw


def kinds(variants):
    """The round of (family, forced variant). A kind that is listed twice comes up twice as often."""
    bind = functools.partial
    named = bind(elementwise, named=True)
    general = [bind(quantize, kind="named"), bind(quantize, kind="fitted"), dequantize, requantize, named, named]
    general += [bind(elementwise, named=False), unary, fused, reduction, reduction, float_product, float_product]
    general += [linear_layer, linear_layer, pooling, bind(convolution, depthwise=True)]
    products = [product, bind(product, rows=16), convolution]
    return [(kind, None) for kind in general] + [(kind, variant) for variant in (None, *variants) for kind in products]
