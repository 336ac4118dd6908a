"""Which of a float network's tensors are quantized, and the QDQ graph that results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..._base.checks import Array
from ..._formats.qtype import QType
from .folding import has_weights
from .network import Kind, Network, Node
from .onnx_operators import MOVES
from .steps import ON_INTEGERS, bounds_of
from .weights import Rounded


class Term(NamedTuple):
    """A tensor that matters only in `clip(it + other, low, high)`."""

    other: str | None
    low: float | None
    high: float | None

    def needed(self, x: Array, values: Mapping[str, Array]) -> Array:
        """`x`, cut back as far as that result stays the same, even if the other is cut back too."""
        other = 0 if self.other is None else values[self.other]
        least = -np.inf if self.low is None else np.fmin(self.low - other, min(self.low, 0), dtype=x.dtype)
        most = np.inf if self.high is None else np.fmax(self.high - other, max(self.high, 0), dtype=x.dtype)
        return np.clip(x, least, most)


class Placement:
    """The input of each product with weights is quantized for that product. The network's outputs are not rounded.

    Some tensors are also *held* as codes, for every node that reads them: a convolution's result, and the result of an
    operator that has an integer kernel and only held inputs. A clip that follows comes before the rounding.

    `roots` has each quantized tensor, with the one whose grid it shares, since a move keeps its input's grid.
    `owners` has the node that is answerable for a tensor: the last product, or the last meeting of two branches.
    `terms` has each held tensor that only a clip or a clipped sum reads, and whose root leads nowhere else.
    """

    def __init__(self, network: Network, kinds: Mapping[str, Kind]) -> None:
        self.network, self.products = network, {x.name: x for x in network.nodes if has_weights(x, network)}
        self.held, self.roots, self.owners = set[str](), dict[str, str](), dict[str, str]()
        uses, unrounded = network.uses(), set[str]()
        clips = {x.inputs[0]: bounds_of(x, network) for x in network.nodes if x.inputs and uses[x.inputs[0]] == 1}
        clipped = {name: bounds for name, bounds in clips.items() if bounds}
        self.terms, unshared = dict[str, Term](), set[str]()
        for node in network.nodes:
            floats = [name for name in node.inputs if name and kinds[name].dtype == np.float32]
            owners = {self.owners.get(name) for name in floats if name not in network.constants}
            owner = owners.pop() if len(owners) == 1 and node.name not in self.products else None
            self.owners |= dict.fromkeys(node.outputs, owner or node.name)
            first, result = node.inputs[0], node.outputs[0]
            if node.name in self.products:
                self.roots.setdefault(first, first)
            is_clip = bounds_of(node, network) is not None
            if is_clip and first in unshared:
                self.terms[first] = Term(None, *clipped[first])
            elif node.op == "Add" and result in clipped:
                pairs = zip(node.inputs, reversed(node.inputs))
                self.terms |= {name: Term(other, *clipped[result]) for name, other in pairs if name in unshared}
            is_move = node.op in MOVES and first in self.held
            is_integer = node.op in (*ON_INTEGERS, "Concat") and bool(floats) and self.held.issuperset(floats)
            is_integer |= (node.op == "Conv" and node.name in self.products) or is_move
            if (result in network.outputs and not is_move) or not (
                is_integer or (is_clip and first in self.held | unrounded)
            ):
                continue
            if result in clipped and not is_move:
                unrounded.add(result)
            else:
                self.held.add(result)
                self.roots[result] = self.roots[first] if is_move else result
                if uses[result] == len(node.outputs) == 1 and (first in unshared or not is_move):
                    unshared.add(result)

    def reads_codes(self, node: Node, index: int) -> bool:
        return node.inputs[index] in self.held or (index == 0 and node.name in self.products)

    def has_int32_bias(self, node: Node, storage: str, grids: Mapping[str, QType]) -> bool:
        """With wider factors the sums' steps are too fine for that, so the bias stays a float."""
        grid = grids.get(self.roots[node.inputs[0]])
        is_narrow = grid is not None and max(grid._storage.bits, QType(storage)._storage.bits) <= 8
        return is_narrow and node.op in ("Conv", "Gemm")

    def written(self, grids: Mapping[str, QType], rounded: Mapping[str, Rounded]) -> tuple[Network, dict[str, str]]:
        """The graph with those grids by root and weights by node, and the float tensor for which each new one stands.

        A tensor with no grid goes through an Identity, so that the layers are the same whatever their types.
        """
        fresh, nodes, constants = self.network.namer(), list[Node](), dict(self.network.constants)
        read, origins, last = dict[str, str](), dict[str, str](), list[Node]()

        def constant(name: str, value: Array) -> str:
            constants[name := fresh(name)] = value
            return name

        def node(op: str, name: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(Node(op, list(inputs), [name := fresh(name)], attributes, name))
            return name

        def parameters(name: str, grid: QType) -> list[str]:
            dtype = getattr(ml_dtypes, grid.storage, grid.storage)
            offset = np.broadcast_to(grid.offset, np.shape(grid.scale)).astype(dtype)
            return [constant(f"{name}_scale", np.asarray(grid.scale)), constant(f"{name}_zero_point", offset)]

        def dequantized(name: str, codes: Array, grid: QType, axis: int | None) -> str:
            given = parameters(name, grid)
            stored = constant(f"{name}_quantized", codes.astype(constants[given[1]].dtype))
            return node("DequantizeLinear", f"{name}_dequantized", stored, *given, axis=axis)

        def convert(name: str) -> None:
            source = name
            if name in self.held and name in self.network.outputs:
                # A move's result gets its conversions even here: ONNX Runtime would add some, of the wrong type.
                nodes[-1] = nodes[-1]._replace(outputs=[source := fresh(f"{name}_moved")])
            if (grid := grids.get(self.roots[name])) is None:
                read[name] = made = node("Identity", f"{name}_quantized", source)
            else:
                made = node("QuantizeLinear", f"{name}_quantized", source, *(given := parameters(name, grid)))
                read[name] = node("DequantizeLinear", f"{name}_dequantized", made, *given)
            if source != name:
                last.append(Node("Identity", [read[name]], [name], {}, fresh(f"{name}_output")))
            origins[made] = name

        for name in filter(self.roots.__contains__, self.network.inputs):
            convert(name)
        for x in self.network.nodes:
            inputs = [read[name] if self.reads_codes(x, i) else name for i, name in enumerate(x.inputs)]
            if x.name in rounded:
                weights, bias = rounded[x.name]
                inputs[1] = dequantized(inputs[1], weights.codes, weights.qtype, weights.qtype.axis)
                if bias is not None and self.has_int32_bias(x, weights.qtype.storage, grids):
                    scale = grids[self.roots[x.inputs[0]]].scale * weights.scale
                    steps, grid = np.rint(bias.astype(np.float64) / scale), QType("int32", scale, axis=0)
                    steps = np.broadcast_to(steps, (*steps.shape[:-1], len(scale)))
                    inputs[2] = dequantized(inputs[2], steps, grid, steps.ndim - 1)
                elif bias is not None:
                    constants[inputs[2]] = bias
            nodes.append(x._replace(inputs=inputs))
            for name in filter(self.roots.__contains__, x.outputs):
                convert(name)
        return self.network._replace(nodes=nodes + last, constants=constants).pruned(), origins
