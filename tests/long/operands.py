"""Random operands for the differential run: how they lie, what they hold, and how they change between cases."""

import math
from typing import NamedTuple

import numpy as np
import truth

import qarray as qa

# Sizes on both sides of the edges of every kernel's vectors and tiles.
EDGES = [2, 3, 4, 5, 6, 7, 8, 9, *(n + d for n in (16, 32, 48, 64, 96, 128, 192, 256, 512, 1024) for d in (-1, 0, 1))]
LAYOUTS = ["dense", "dense", "dense", "transposed", "reversed", "stepped", "offset", "broadcast", "mixed"]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3e9, -1e30, 1e-30]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def chance(rng, p):
    return bool(rng.random() < p)


def extent(rng, most, least=2):
    most = max(int(most), least)
    edges = [n for n in EDGES if least <= n <= most]
    return pick(rng, edges) if edges and chance(rng, 0.6) else int(rng.integers(least, most + 1))


def extents(rng, rank, size, fill):
    """A shape of at most about `size` elements, or with `fill` of at least half that."""
    shape = []
    for left in reversed(range(rank)):
        room = max(size // math.prod(shape) >> left, 2)
        last = int(rng.integers(room // 2 + 1, room + 1)) if fill else extent(rng, room)
        shape.append(extent(rng, room ** pick(rng, [1 / (left + 1), 1 / (left + 1), 1])) if left else last)
    return [shape[i] for i in rng.permutation(rank)]


class Layout(NamedTuple):
    """How a view lies in its base array. All but `order`, the base's axes, have one entry per axis of the view."""

    order: tuple
    steps: tuple  # 0 is a broadcast axis
    margins: bool

    @classmethod
    def random(cls, rng, rank, kinds=LAYOUTS):
        kind, order, steps = pick(rng, kinds) if rank else "dense", list(range(rank)), [1] * rank
        if kind in ("transposed", "mixed"):
            order = order[::-1] if rank < 3 else rng.permutation(rank).tolist()
        if kind == "mixed":
            steps = [pick(rng, [1, 1, -1, 2, -2]) for _ in steps]
        elif kind in ("reversed", "stepped", "broadcast"):
            steps[rng.integers(rank)] = {"reversed": -1, "stepped": pick(rng, [2, 3]), "broadcast": 0}[kind]
        return cls(tuple(order), tuple(steps), kind in ("offset", "mixed"))


class Form(NamedTuple):
    """What a family fixes about an operand. `storage` may be a float type, for an ndarray."""

    storage: str
    layout: Layout
    axis: int | None = None
    block_size: int | None = None
    offsets: float = 0  # the share of its grids that have any
    device_writes: bool = False  # whether the device under test, and not only the host, writes to it between cases

    @classmethod
    def random(cls, rng, storage, rank, *, axes=None, blocks=True, kinds=LAYOUTS, varying=0.45):
        axes = range(rank) if axes is None else axes
        axis = pick(rng, axes) if len(axes) and "int" in storage and chance(rng, varying) else None
        block_size = pick(rng, [2, 5, 16, 32, 32]) if axis is not None and blocks and chance(rng, 0.4) else None
        # Other views of blocks may be copies, through which writes would not show.
        layout = Layout.random(rng, rank, [k for k in kinds if not block_size or k in ("dense", "transposed")])
        offsets = 0 if storage == "int32" else pick(rng, [0] * 4 + [1] * 7 + [0.6])
        return cls(storage, layout, axis, block_size, offsets, chance(rng, 0.2))


def grid(rng, form, shape, reach=8.0):
    """A QType for values of about `reach`. Scales that are powers of two make ties common."""
    sizes = () if form.axis is None else (shape[form.axis],)
    if form.block_size:
        sizes = tuple(-(-n // form.block_size) if i == form.axis else n for i, n in enumerate(shape))
    low, high = truth.limits(form.storage)
    scale = rng.uniform(0.25, 3, sizes) * reach / min(high - low, 2**24)
    if chance(rng, 0.3):
        scale = 2 ** np.round(np.log2(scale))
    spare = (high - low) * 7 // 16 if chance(rng, 0.6) else 0
    offset = rng.integers(low + spare, high - spare + 1, sizes)
    offset = offset + (offset == 0) if chance(rng, form.offsets) else 0
    return qa.QType(form.storage, scale, offset, axis=form.axis, block_size=form.block_size)


def codes(rng, storage, shape):
    low, high = truth.limits(storage)
    dtype = np.min_scalar_type(low or high)
    if chance(rng, 0.1):
        return np.array([low, high], dtype)[rng.integers(0, 2, shape, np.uint8)]
    if storage == "int32" and chance(rng, 0.8):
        low, high = -(2**23), 2**23
    return rng.integers(low, high, shape, dtype, endpoint=True)


class Value:
    """An argument that is not an array, such as a number or a QType: `draw(rng)` makes one."""

    def __init__(self, draw):
        self.draw, self.value = draw, None

    def change(self, rng, devices, fresh=False):
        if self.value is None or chance(rng, 0.4):
            self.value = self.draw(rng)

    def on(self, side):
        return self.value

    def __repr__(self):
        return repr(self.value)


def number():
    return Value(lambda rng: pick(rng, [0, 1, -1, 2, 0.5]) if chance(rng, 0.25) else float(rng.normal(0, 3)))


class Array:
    """A view of a QArray or an ndarray, of which the device under test and the reference each have their own."""

    def __init__(self, rng, form, shape, reach=8.0, special=False):
        self.shape, self.reach, self.special = tuple(shape), reach, special
        order, steps, margins = form.layout
        self.key, whole = [], []
        for n, step in zip(shape, steps):
            span = (n - 1) * abs(step) + 1
            before, after = (pick(rng, [1, 1, 2, 3, 16 if n >= 16 else 1]) * margins for _ in range(2))
            ends = (before, before + span) if step >= 0 else (before + span - 1, before - 1 if before else None)
            self.key.append(slice(*ends, step or 1))
            whole.append(before + span + after)
        self.base_shape = tuple(whole[axis] for axis in order)
        self.form = form._replace(axis=None if form.axis is None else order.index(form.axis))
        self.quantized = "int" in form.storage
        self.qtype = self.data = self.bases = self.views = self.how = None

    def view(self, base):
        order, steps, _ = self.form.layout
        if order != tuple(sorted(order)):
            base = base.transpose(np.argsort(order).tolist())
        if self.base_shape != self.shape or set(steps) - {1} or self.form.layout.margins:
            base = base[tuple(self.key)]
        return np.broadcast_to(base, self.shape) if 0 in steps else base

    def change(self, rng, devices, fresh=False):
        """Keeps the arrays (unless `fresh`), writes to them, or makes others on the same grid or a new one."""
        how = "new" if self.bases is None else pick(rng, ["written", "same grid", "new"] + ["kept"] * 3 * (not fresh))
        if how == "written":
            self._write(rng, devices, fresh)
        elif how != "kept":
            if self.quantized and how == "new":
                self.qtype = self.new_grid(rng)
            self.data, self.bases, self.views = self.contents(rng), [], []
            for device in devices:
                with qa.options(device=device):
                    self.bases.append(self._made(self.data))
                    self.views.append(self.view(self.bases[-1]))
        self.how = how

    def new_grid(self, rng):
        return grid(rng, self.form, self.base_shape, self.reach)

    def contents(self, rng):
        if self.quantized:
            return codes(rng, self.form.storage, self.base_shape)
        x = (rng.standard_normal(self.base_shape, np.float32) + pick(rng, [0, 0, 1, -4])) * (self.reach / 3)
        if chance(rng, 0.3):
            x = np.round(x * 32) / 32
        x = np.array(x, self.form.storage)
        if self.special:
            with np.errstate(over="ignore"):
                x.flat[rng.integers(0, x.size, 4)] = rng.choice(SPECIAL, 4)
        return x

    def _made(self, data):
        return truth.on_grid(data, self.qtype) if self.quantized else data.copy()

    def _write(self, rng, devices, whole):
        new, writer = self.contents(rng), pick(rng, devices) if self.form.device_writes else devices[1]
        # Half of the leading axis, unless that would cut through blocks.
        half = not whole and self.base_shape and not self.form.block_size
        key = slice(self.base_shape[0] // 2, None) if half else ...
        for base, device in zip(self.bases, (writer, devices[1])):
            with qa.options(device=device):
                base[key] = self._made(new)[key]
        self.data = self.bases[1].codes if self.quantized else self.bases[1].copy()

    def on(self, side):
        return self.views[side]

    def steps(self):
        """Codes less offsets, in plain NumPy."""
        return self.view(self.data - truth.parameters(self.qtype, self.base_shape)[1])

    def real(self):
        """The values in float64, in plain NumPy."""
        if not self.quantized:
            return self.view(self.data).astype(np.float64)
        scale, offset = truth.parameters(self.qtype, self.base_shape)
        return self.view((self.data - offset) * scale.astype(np.float64))

    def __repr__(self):
        storage, (order, steps, margins), axis, block_size, *_ = self.form
        parts = f"order={order} steps={steps} margins={margins} base axis={axis} block_size={block_size}"
        return f"{storage}{list(self.shape)} ({self.how}; {parts})"


class WholeBias(Array):
    """int32 steps of the accumulators of `a` and `b`, as long as their grids are the ones it was made for."""

    def __init__(self, rng, a, b, count):
        super().__init__(rng, Form("int32", Layout((0,), (1,), False)), (count,))
        self.factors = a, b

    def new_grid(self, rng):
        a, b = (np.ravel(factor.on(1).scale) for factor in self.factors)
        if len(b) == self.shape[0] > 1:
            return qa.QType("int32", a[0] * b, axis=0)
        return qa.QType("int32", a[0] * b[0])

    def contents(self, rng):
        return rng.integers(-5000, 5000, self.shape, np.int32)
