"""Draws whole NumPy programs. Their numbers are small integers, so every device must give NumPy's very results."""

from __future__ import annotations

import numpy as np
from hypothesis import strategies as st

import qarray as qa

F32, LIMIT = np.float32, 7
ARGUMENTS = "a, b, c, ids, i, n, t"
GRIDS = {
    "ndarray": None,
    "float32": {},
    "int16": {"scale": 0.5, "offset": 3},
    "uint8": {"scale": 1, "offset": 100},
    "int8": {"axis": 0},
    "int4": {"axis": 1, "block_size": 4},
}


def arguments(rng, shape, kinds, overlaps):
    """Those of the compiled call, and ndarrays with the same values. `b` may be a view of `a`'s memory."""
    rows, columns = shape
    ours, theirs = [], []
    for kind, size in zip(kinds, [(rows + 1, columns), shape, shape]):
        values, grid = rng.integers(-LIMIT, LIMIT + 1, size).astype(F32), dict(GRIDS[kind] or {})
        if "axis" in grid:
            layout = (size[0], -(-columns // 4)) if "block_size" in grid else size[:1]
            grid["scale"] = np.ones(layout) if kind == "int4" else 0.5 ** rng.integers(0, 3, layout)
        ours.append(values.copy() if kind == "ndarray" else qa.quantize(values, kind, **grid))
        theirs.append(values)
    for arrays in (ours, theirs):
        arrays[:2] = arrays[0][:-1], arrays[0][1:] if overlaps else arrays[1]
    others = [rng.integers(-rows, rows, 3), np.int64(rng.integers(rows - 1)), np.int64(rng.integers(1, rows + 1))]
    others.append(float(rng.integers(-2, 3)))
    return ours + others, theirs + others


class Writer:
    """Runs each line as it is written, to know the shapes. Those of `moving` variables depend on `n`."""

    def __init__(self, draw, given, has_blocks):
        self.has_blocks = has_blocks  # a view that cuts them at a run-time position runs plainly
        self.draw, self.lines, self.moving = draw, [], set()
        self.scope = {"np": np, **dict(zip(ARGUMENTS.split(", "), given))}
        self.names = ["a", "b", "c"]

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def array(self, fits=lambda x: True):
        found = [name for name in reversed(self.names) if name not in self.moving and fits(self.scope[name])]
        return self.pick(*found) if found else None

    def partner(self, x):
        shape = self.scope[x].shape
        fits = lambda y: y.ndim <= len(shape) and all(m in (1, k) for m, k in zip(y.shape[::-1], shape[::-1]))  # noqa: E731
        return self.pick(self.array(fits), self.array(fits), "t", "2")

    def run(self, line):
        exec(line, self.scope)
        self.lines += line.splitlines()

    def new(self, text, moves=False):
        name = f"v{len(self.lines)}"
        self.run(f"{name} = {text}")
        self.names.append(name)
        self.moving |= {name} if moves else set()

    def elementwise(self):
        x = self.array()
        y, z = self.partner(x), self.partner(x)
        forms = [f"{x} + {y}", f"{y} - {x}", f"{x} * {y}", f"np.maximum({x}, {y})", f"abs({x})", f"-{x}"]
        self.new(bounded(self.pick(*forms, f"np.where({x} > {y}, {z}, {x})", f"({x} <= {y}) * {x}")))

    def view(self):
        x = self.array(lambda x: x.ndim > 0)
        shape = self.scope[x].shape
        key = ", ".join(self.pick(":", "1:", ":-1", "::2", "::-1") if n > 1 else ":" for n in shape)
        forms = [f"{x}[{key}]", f"{x}.T", f"{x}[None]" if len(shape) < 3 else f"{x}.swapaxes(0, 1)", f"{x}[-1, ...]"]
        if shape[0] == len(self.scope["a"]) and not self.has_blocks:
            forms += [f"{x}[i, ...]", f"{x}[i : i + 2]"]
        self.new(self.pick(*forms))

    def copy(self):
        x = self.array(lambda x: x.ndim > 0)
        forms = [
            f"{x}.copy()",
            f"({x} + 0).reshape(-1).copy()",
            f"np.concatenate([{x}, -{x}], -1)",
            f"np.zeros_like({x})",
        ]
        self.new(
            self.pick(*forms, f"{x}[ids]" if len(self.scope[x]) == len(self.scope["a"]) else f"np.roll({x}, 1, 0)")
        )

    def reduction(self):
        x = self.array(lambda x: x.ndim > 1)
        axis, name = self.pick(0, -1), self.pick("sum", "max", "min", "argmax")
        kept = f"{x}.{name}({axis}, keepdims=True).astype(np.float32)"
        self.new(
            bounded(self.pick(kept, f"{x} - {kept}", f"{x}.{name}({axis}).astype(np.float32)", f"{x} + {x}.sum()"))
        )

    def product(self):
        x = self.array(lambda x: x.ndim == 2)
        depth = self.scope[x].shape[1]
        y = self.array(lambda y: y.ndim in (1, 2) and y.shape[-1] == depth)
        self.new(bounded(f"{x} @ {y}.T"))

    def prefix(self):
        x, y = (self.array(lambda x: x.ndim == 2 and len(x) == len(self.scope["a"])) for _ in range(2))
        forms = [
            f"{x}[:n].sum(0)",
            f"({x}[:n] * 2).max(0)",
            f"{x}[:n].T @ {y}[:n]",
            f"np.concatenate([{x}[:n], {x}]).min(0)",
        ]
        if self.pick(False, True):
            self.new(bounded(self.pick(*forms)))
        elif self.pick(False, True):
            self.new(bounded(self.pick(f"{x}[:n] + t", f"{x}[:n] @ {x}.T", f"{x}[i:] * 2")), moves=True)
        else:
            self.run(f"{x}[:n] = {bounded(f'{y}[:n, :1] - {x}[:n]')}")

    def write(self):
        x = self.array(lambda x: x.ndim > 0)
        y = self.partner(x)
        forms = [
            f"{x}[...] = {y}",
            f"{x}[::-1] = {x}",
            f"np.maximum({x}, {y}, out={x})",
            f"{x}[{x} > t] = 1",
            f"{x} *= -1",
        ]
        line = self.pick(*forms, f"{x}[...] = {bounded(f'{x} + {y}')}", f"{x}[1:] = {bounded(f'{x}[:-1] + {x}[1:]')}")
        self.run(self.pick(line, f"for _ in range(3):\n    {line}"))


def bounded(text):
    return f"np.clip({text}, -{LIMIT}, {LIMIT})"


@st.composite
def programs(draw, most_lines=8):
    """The source of a function `program`, and what `arguments` takes after its generator."""
    shape = draw(st.sampled_from([(3, 5), (4, 4), (37, 19), (5, 67)]))
    kinds = draw(st.tuples(*[st.sampled_from(list(GRIDS))] * 3))
    overlaps = draw(st.booleans())
    writer = Writer(draw, arguments(np.random.default_rng(0), shape, kinds, overlaps)[1], "int4" in kinds)
    steps = ["elementwise", "elementwise", "view", "view", "write", "write", "copy", "reduction", "product", "prefix"]
    for step in draw(st.lists(st.sampled_from(steps), min_size=3, max_size=most_lines)):
        getattr(writer, step)()
    results = dict.fromkeys([writer.names[-1], writer.pick(*writer.names)])
    lines = [*writer.lines, f"return {''.join(f'{name}.astype(np.float32), ' for name in results)}"]
    return f"def program({ARGUMENTS}):\n" + "".join(f"    {line}\n" for line in lines), (shape, kinds, overlaps)
