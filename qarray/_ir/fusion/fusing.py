"""Rewrites a whole function's primitives as fewer, so that intermediate arrays exist in memory only where they must.

One pass goes from the last primitive to the first. Each is dropped if nothing reads its result; an elementwise kernel
is evaluated inside its readers; a product or a reduction takes its only reader as its epilogue.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from .. import expr as e
from ..buffer import Buffer
from ..elements import POSITION, bits_of, bytes_for, is_packed, on_host
from ..expr import Expr
from ..primitives import Attention, Elementwise, Gemm, Primitive, Reduction, host_note, outputs_of, written_by
from ..view import View
from . import remap
from .bodies import Body, body_of, factors_of, with_body

# A kernel's arguments must fit in a few kilobytes, and its compilation should take about a second.
_MOST_INPUTS, _MOST_NODES = 40, 200
# An elementwise kernel this cheap may be evaluated more than once for each element.
_CHEAP_NODES = 8
_DEAR = (e.divide, e.small_divide, e.sqrt, e.quotient, e.LOOKUP)


class Node:
    """A primitive, whose `body` and `outputs` replace its own. `fused` has the operations that it does."""

    def __init__(self, position: int, op: str, primitive: Primitive, origin: Any) -> None:
        self.position, self.op, self.primitive, self.origin = position, op, primitive, origin
        self.body, self.outputs, self.factors = body_of(primitive).named(), outputs_of(primitive), factors_of(primitive)
        self.fused = [(op, origin.line)]
        self.readers: list[Node] = []  # of its result, if nothing else sees that
        self.heir: Node | None = None  # the node that has taken over its primitive

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for view in (*self.body.inputs.values(), *self.factors)}

    @property
    def writes(self) -> set[Buffer]:
        return written_by(self.primitive, self.outputs)

    @property
    def is_checked(self) -> bool:
        """Only an elementwise kernel of its own keeps counters."""
        return isinstance(self.primitive, Elementwise) and self.primitive.note is not None

    @property
    def finished(self) -> Primitive:
        return with_body(self.primitive, self.body, self.outputs)

    def uses(self, buffer: Buffer) -> list[str] | None:
        """The variables that read it, or None if it is also read in another way."""
        names = [name for name, view in self.body.inputs.items() if view.buffer is buffer]
        tables, views = e.tables(self.body.exprs), self.body.inputs
        is_other = any(name in tables or views[name].blocks for name in names)
        return None if is_other or any(view.buffer is buffer for view in self.factors) else names


def fused(nodes: Sequence[Node], sizes: Mapping[Buffer, int], kept: Collection[Buffer]) -> list[Node]:
    """`sizes` has the bytes of each array that the function makes, of which the `kept` are read afterwards."""
    return _with_products_together(_with_folds_together(_Pass(nodes, sizes, kept).run()))


class _Pass:
    def __init__(self, nodes: Sequence[Node], sizes: Mapping[Buffer, int], kept: Collection[Buffer]) -> None:
        self._nodes, self._sizes = nodes, sizes
        # Of what each buffer holds at the pass's place: who reads it, and whether it must be in memory regardless.
        self._readers: dict[Buffer, dict[Node, None]] = collections.defaultdict(dict)
        self._needed = set(kept)
        self._writes: dict[Buffer, list[int]] = collections.defaultdict(list)
        for node in nodes:
            for buffer in node.writes:
                self._writes[buffer].append(node.position)

    def run(self) -> list[Node]:
        left = []
        for node in reversed(self._nodes):
            if self._is_private(node):
                node.readers = _living(self._readers.pop(node.outputs[0].buffer, ()))
            if node.readers and self._inlined(node):
                self._forget(node)
                self._register(node, node.readers)
            elif node.readers and self._absorbed(node):
                self._register(node, [node])
                # With its epilogue, a reduction may now be a round of what reads that.
                while node.heir:
                    self._forget(node)
                    node = node.heir
                    self._absorbed(node)
            elif not node.readers and self._is_dead(node):
                self._forget(node)
            else:
                left.append(node)
                for view in node.outputs:
                    if self._is_whole(view):
                        self._readers.pop(view.buffer, None)
                        self._needed.discard(view.buffer)
                    else:
                        self._needed.add(view.buffer)
                self._register(node, [node])
        return [node for node in reversed(left) if node.heir is None]

    def _forget(self, node: Node) -> None:
        for buffer in node.writes:
            positions = self._writes[buffer]
            del positions[bisect.bisect_left(positions, node.position)]

    def _register(self, node: Node, readers: list[Node]) -> None:
        """They read what the node at the pass's place reads. What else they read may have been written since."""
        for buffer in node.reads:
            self._readers[buffer].update(dict.fromkeys(readers))

    def _is_dead(self, node: Node) -> bool:
        return all(x in self._sizes and x not in self._needed and not self._readers.get(x) for x in node.writes)

    def _is_whole(self, view: View) -> bool:
        if self._sizes.get(view.buffer) != bytes_for(view.size, view.dtype) or remap.dense_order(view) is None:
            return False
        # The last word of an array of nibbles has room for some that a view may leave out.
        return not is_packed(view.dtype) or len(self._writes[view.buffer]) == 1

    def _is_private(self, node: Node) -> bool:
        """Whether only later nodes see its one result."""
        out = node.outputs[0]
        is_one = len(node.outputs) == 1 and not any(x.op is e.SHIFTED for x in node.body.exprs)
        return is_one and self._is_whole(out) and out.buffer not in self._needed

    def _can_wait(self, node: Node, reader: Node) -> bool:
        """Whether what the node reads is still the same when the reader runs."""
        for buffer in node.reads:
            positions = self._writes[buffer]
            if bisect.bisect_right(positions, node.position) < bisect.bisect_left(positions, reader.position):
                return False
        return True

    def _follows_product(self, node: Node) -> bool:
        for buffer in node.reads:
            positions = self._writes[buffer]
            if at := bisect.bisect_left(positions, node.position):
                writer = self._nodes[positions[at - 1]]
                if isinstance(writer.primitive, (Gemm, Attention)) and writer.outputs[0].size == node.outputs[0].size:
                    return True
        return False

    def _inlined(self, node: Node) -> bool:
        if not isinstance(node.primitive, Elementwise) or node.is_checked:
            return False
        out, readers = node.outputs[0], _living(node.readers)
        uses = [reader.uses(out.buffer) for reader in readers]
        if None in uses or not all(self._can_wait(node, reader) for reader in readers):
            return False
        evaluations = sum(_size(reader, name) for reader, names in zip(readers, uses) for name in names or ())
        is_simple = len(readers) == 1 and isinstance(readers[0].primitive, Elementwise) and evaluations <= out.size
        if (evaluations > out.size and not _is_cheap(node)) or (not is_simple and self._follows_product(node)):
            return False
        bodies = [_with_inlined(node, reader, names or []) for reader, names in zip(readers, uses)]
        if is_simple and bodies == [None] and uses[0]:
            bodies = [_with_inlined_reshape(node, readers[0], uses[0])]
        if not all(body and _is_sound(reader.primitive, body, reader.outputs) for reader, body in zip(readers, bodies)):
            return False
        for reader, body in zip(readers, bodies):
            assert body is not None
            reader.body, reader.fused = body, node.fused + reader.fused
            reader.op = node.op if reader.op in ("assign", "copy", "index") else reader.op
        return True

    def _absorbed(self, node: Node) -> bool:
        """The node takes the place of its reader, which then has the node's primitive."""
        out, readers = node.outputs[0], _living(node.readers)
        if len(readers) != 1 or not isinstance(node.primitive, (Gemm, Attention, Reduction)):
            return False
        reader = readers[0]
        names = reader.uses(out.buffer)
        if (
            not names
            or reader.is_checked
            or not self._can_wait(node, reader)
            or any(view.buffer in reader.writes for view in node.factors)
        ):
            return False
        found = _with_epilogue(node, reader, names) or _with_rounds(node, reader, names)
        if found is None or not _is_sound(*found):
            return False
        (reader.primitive, reader.body, reader.outputs), node.heir = found, reader
        reader.op, reader.origin, reader.factors = node.op, node.origin, node.factors
        reader.fused = node.fused + reader.fused
        return True


def _living(nodes: Iterable[Node]) -> list[Node]:
    found = []
    for node in nodes:
        while node.heir:
            node = node.heir
        found.append(node)
    return list(dict.fromkeys(found))


def _shape(node: Node) -> tuple[int, ...]:
    return getattr(node.primitive, "shape", node.outputs[0].shape)


def _size(reader: Node, name: str) -> int:
    """How often the reader evaluates that variable, but for the rounds of a reduction."""
    exprs = reader.body.exprs
    if isinstance(reader.primitive, Reduction) and name not in e.names(exprs[: len(exprs) - len(reader.outputs)]):
        return reader.outputs[0].size
    return math.prod(_shape(reader))


def _is_cheap(node: Node) -> bool:
    """Whether it has few operations, and reads no more than its result would take."""
    out, ops = node.outputs[0], [x.op for x in e.ordered(node.body.exprs) if x.op]
    read = sum(
        bits_of(view.dtype) * view.stored().distinct().size
        for view in node.body.inputs.values()
        if view.dtype != POSITION
    )
    is_light = read <= 1.25 * bits_of(out.dtype) * out.size + 512
    return is_light and len(ops) <= _CHEAP_NODES and not any(op.built_in or op in _DEAR for op in ops)


def _is_copy(node: Node, name: str) -> bool:
    """Whether it only stores that variable, in the type that it has."""
    value = node.body.exprs[0].args[0] if node.body.exprs[0].op is e.SHIFTED else node.body.exprs[0]
    is_own = value.op is None and value.name == name and node.outputs[0].dtype == node.body.inputs[name].dtype
    return is_own and isinstance(node.primitive, Elementwise) and len(node.outputs) == 1


def _as_stored(node: Node, body: Body, reader: Node, name: str) -> Expr | None:
    """The last expression, as it would read back from memory."""
    dtype = node.outputs[0].dtype
    value, bits = body.exprs[-1].to(e.computed_dtype(dtype)), bits_of(dtype)
    is_loaded = value.name in body.inputs and body.inputs[value.name].dtype == dtype  # type: ignore[index]
    if dtype == value.dtype or is_loaded or _is_copy(reader, name):
        return value
    if dtype.kind == "f":
        return None
    return value & (1 << bits) - 1 if on_host(dtype).kind == "u" else value << 32 - bits >> 32 - bits


def _with_inlined(node: Node, reader: Node, names: list[str]) -> Body | None:
    body, out, tables = reader.body, node.outputs[0], e.tables(node.body.exprs)
    for i, name in enumerate(names):
        read, views = body.inputs[name], {}
        for key, view in node.body.inputs.items():
            moved = view if key in tables or not view.shape else remap.through(view, out, read)
            if moved is None or (moved.blocks and not isinstance(reader.primitive, (Elementwise, Reduction))):
                return None
            views[key] = moved
        if read.dtype != out.dtype or (value := _as_stored(node, node.body, reader, name)) is None:
            return None
        body = body.with_value(name, Body((value,), views).named(f"w{i}_"))
    return body.named()


def _with_inlined_reshape(node: Node, reader: Node, names: list[str]) -> Body | None:
    """A kernel that reads through a reshape may still take its source, once it has that source's axes too."""
    (exprs, inputs), before = reader.body, reader.outputs
    shape, finer = before[0].shape, remap.finer(before[0].shape, inputs[names[0]], node.outputs[0])
    if finer == shape or any(view.blocks for view in inputs.values()):
        return None
    views = {key: x.broadcast_to(shape).reshape(finer).distinct() if x.shape else x for key, x in inputs.items()}
    reader.body, reader.outputs = Body(exprs, views), tuple(view.reshape(finer) for view in before)
    if (body := _with_inlined(node, reader, names)) is None:
        reader.body, reader.outputs = Body(exprs, inputs), before
    return body


def _with_epilogue(node: Node, reader: Node, names: list[str]) -> tuple[Primitive, Body, tuple[View, ...]] | None:
    """For an elementwise kernel that reads each of the node's results once."""
    if not isinstance(reader.primitive, Elementwise) or len(names) > 1 or len(reader.outputs) > 1:
        return None
    (name,), out, shape, tables = names, node.outputs[0], reader.outputs[0].shape, e.tables(reader.body.exprs)
    read, value = reader.body.inputs[name], _as_stored(node, node.body, reader, name)
    target = remap.back(reader.outputs[0], read, out, shape)
    is_shifted = reader.body.exprs[0].op is e.SHIFTED
    if target is None or value is None or (is_shifted and isinstance(node.primitive, Reduction)):
        return None
    views = {}
    for key, view in reader.body.inputs.items():
        moved = view if key in tables or not view.shape else remap.back(view, read, out, shape)
        if moved is None:
            return None
        views[key] = moved.distinct()
    epilogue = Body(reader.body.exprs, views).named("w")
    name = next(key for key, view in epilogue.inputs.items() if view.buffer is out.buffer)
    epilogue = epilogue.with_value(name, Body((value,), node.body.inputs))
    return node.primitive, Body(node.body.exprs[:-1] + epilogue.exprs, epilogue.inputs).named(), (target,)


def _with_rounds(node: Node, reader: Node, names: list[str]) -> tuple[Primitive, Body, tuple[View, ...]] | None:
    """For elementwise work, or a reduction over the same axes, that spreads a reduction's results over their rows."""
    first, later, out = node.primitive, reader.primitive, node.outputs[0]
    if not isinstance(first, Reduction) or out.shape == first.shape or not isinstance(later, (Elementwise, Reduction)):
        return None
    count = len(first.earlier) + len(first.folds)
    if isinstance(later, Reduction):
        if later[:2] != first[:2] or len(first.folds) > 1 or count + len(later.earlier) > 2:
            return None
        merged = later._replace(earlier=(*first.earlier, *first.folds, *later.earlier))
    elif reader.outputs[0].shape == first.shape and len(reader.outputs) == 1:
        merged = first
    else:
        return None
    if any(x.op is e.SHIFTED for x in reader.body.exprs) or e.tables(reader.body.exprs + node.body.exprs):
        return None
    if not all(remap.is_same(reader.body.inputs[name], out, first.shape) for name in names):
        return None
    moved = [
        f"w{name}" if name in reader.body.inputs else f"r{int(name[1:]) + count}" for name in e.names(reader.body.exprs)
    ]
    body = Body(
        e.renamed(reader.body.exprs, tuple(moved)), {f"w{key}": view for key, view in reader.body.inputs.items()}
    )
    for name in names:
        if (value := _as_stored(node, node.body, reader, name)) is None:
            return None
        body = body.with_value(f"w{name}", Body((value,), node.body.inputs))
    return merged, Body(node.body.exprs[:-1] + body.exprs, body.inputs).named(), reader.outputs


def _is_sound(primitive: Primitive, body: Body, outputs: tuple[View, ...]) -> bool:
    """Whether it is small enough, and reads nothing that it writes but the very element."""
    if len(body.inputs) > _MOST_INPUTS or len(e.ordered(body.exprs)) > _MOST_NODES:
        return False
    tables, is_shifted = e.tables(body.exprs), body.exprs[-1].op is e.SHIFTED
    if tables and isinstance(primitive, (Gemm, Attention)):  # an epilogue's views all have the result's shape
        return False
    for out in outputs:
        for name, view in body.inputs.items():
            if view.buffer is not out.buffer:
                continue
            if not isinstance(primitive, Elementwise) or is_shifted or name in tables or is_packed(out.dtype):
                return False
            (low, high), (first, last) = view.extent, out.extent
            if not (high <= first or last <= low or remap.is_same(view, out, out.shape)):
                return False
    return True


def _with_folds_together(nodes: list[Node]) -> list[Node]:
    """Neighbouring reductions of the same arrays, such as a minimum and a maximum, become one pass."""
    result: list[Node] = []
    for node in nodes:
        if not result or not _joined_folds(result[-1], node):
            result.append(node)
    return result


def _joined_folds(node: Node, later: Node) -> bool:
    first, second = node.primitive, later.primitive
    if not (isinstance(first, Reduction) and isinstance(second, Reduction)) or first.earlier or second.earlier:
        return False
    if first[:2] != second[:2] or {view.shape for view in node.outputs + later.outputs} != {first.kept}:
        return False
    is_apart = not (node.writes & (later.reads | later.writes) or later.writes & node.reads)
    if not is_apart or node.body.inputs != later.body.inputs or node.origin.options != later.origin.options:
        return False
    count, own = len(first.folds), later.body.exprs
    moved = e.renamed(own, tuple(x if x in later.body.inputs else f"r{int(x[1:]) + count}" for x in e.names(own)))
    terms = len(second.folds)
    exprs = (*node.body.exprs[:count], *moved[:terms], *node.body.exprs[count:], *moved[terms:])
    merged, body = first._replace(folds=first.folds + second.folds), Body(exprs, node.body.inputs)
    if not _is_sound(merged, body, node.outputs + later.outputs) or any(x.op is e.SHIFTED for x in exprs):
        return False
    node.primitive, node.body, node.outputs = merged, body, node.outputs + later.outputs
    node.fused = node.fused + later.fused
    return True


def _with_products_together(nodes: list[Node]) -> list[Node]:
    """Each product moves up behind the last one with its left factor, if nothing between them is in its way."""
    result: list[Node] = []
    for node in nodes:
        place = len(result)
        if isinstance(node.primitive, Gemm):
            reads, writes = node.reads, node.writes
            for i in range(len(result) - 1, max(len(result) - 16, -1), -1):
                other = result[i]
                if isinstance(other.primitive, Gemm) and other.factors[0] == node.factors[0]:
                    place = i + 1
                    break
                if other.writes & (reads | writes) or other.reads & writes or host_note(other.primitive):
                    break
        result.insert(place, node)
    return result
