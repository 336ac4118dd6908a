"""Prepares a float network for quantizing: batch norms, and constant scales and shifts, go into the weights before."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..._base.checks import Array
from .network import Kind, Network, Node
from .steps import PRODUCTS


def has_weights(node: Node, network: Network) -> bool:
    """Whether it is a product of an activation and a float32 matrix or filters, with no bias or a constant one."""
    if node.op not in PRODUCTS or node.inputs[0] in network.constants:
        return False
    weights, *bias = (network.constants.get(name) for name in node.inputs[1:] if name)
    is_weight = weights is not None and weights.dtype == np.float32 and (node.op != "MatMul" or weights.ndim == 2)
    return is_weight and all(x is not None for x in bias)


def folded(network: Network, kinds: Mapping[str, Kind]) -> Network:
    """Each product gets weights of its own. Each but a MatMul on over two axes gets a bias, and can take more in.

    A dense layer on two axes becomes a Gemm whose weights have their outputs first, as filters do.
    """
    constants, fresh, uses = dict(network.constants), network.namer(), network.uses()
    nodes, products = list[Node](), dict[str, Node]()
    for node in network.nodes:
        product = next((products[name] for name in node.inputs if name in products and uses[name] == 1), None)
        if product is not None and (affine := _affine(node, product, constants)) is not None:
            (_, weights, bias), (gain, shift) = product.inputs, affine
            constants[weights] = _scaled(product, constants[weights], gain).astype(np.float32)
            constants[bias] = (constants[bias] * gain + shift).astype(np.float32)
            product.outputs[:], products[node.outputs[0]] = node.outputs[:1], product
            continue
        if has_weights(node, network):
            w, attributes = constants[node.inputs[1]], node.attributes
            bias_values = constants.get([*node.inputs, ""][2], np.zeros((), np.float32))
            is_dense = node.op == "Gemm" or (node.op == "MatMul" and len(kinds[node.inputs[0]].shape or ()) == 2)
            if is_dense:
                w = (w if attributes.get("transB") else w.T) * np.float32(attributes.get("alpha", 1))
                bias_values = bias_values * np.float32(attributes.get("beta", 1))
                node = node._replace(op="Gemm", attributes={"transB": 1} | {"transA": attributes.get("transA", 0)})
            constants[weights := fresh(f"{node.name}.weight")] = np.ascontiguousarray(w)
            node = node._replace(inputs=[node.inputs[0], weights], outputs=list(node.outputs))
            if node.op != "MatMul":
                count = w.shape[1] * attributes.get("group", 1) if node.op == "ConvTranspose" else len(w)
                node.inputs.append(fresh(f"{node.name}.bias"))
                if bias_values.size == [1, *bias_values.shape][-1]:
                    bias_values, products[node.outputs[0]] = np.broadcast_to(bias_values.ravel(), count).copy(), node
                constants[node.inputs[2]] = bias_values
        nodes.append(node)
    return network._replace(nodes=nodes, constants=constants).pruned()


def _scaled(product: Node, w: Array, gain: Array) -> Array:
    if product.op != "ConvTranspose":
        return w * gain.reshape(-1, *[1] * (w.ndim - 1))
    groups = product.attributes.get("group", 1)
    return w * np.repeat(gain.reshape(groups, -1), len(w) // groups, 0).reshape(*w.shape[:2], *[1] * (w.ndim - 2))


def _affine(node: Node, product: Node, constants: Mapping[str, Array]) -> tuple[Array, Array] | None:
    """The node as a gain and a shift for each of the product's channels, if it is no more than that."""
    others = [name for name in node.inputs if name != product.outputs[0]]
    if not all(name in constants for name in others):
        return None
    given, is_first = [constants[name].astype(np.float64) for name in others], node.inputs[0] == product.outputs[0]
    if node.op == "BatchNormalization":
        gain = given[0] / np.sqrt(given[3] + node.attributes.get("epsilon", 1e-5))
        return gain, given[1] - given[2] * gain
    if node.op not in ("Add", "Mul", "Sub", "Div") or not (is_first or node.op in ("Add", "Mul")):
        return None
    rank, count, x = constants[product.inputs[1]].ndim, len(constants[product.inputs[2]]), given[0]
    if x.ndim > rank or (x.size != 1 and (1,) * (rank - x.ndim) + x.shape != (1, count, *[1] * (rank - 2))):
        return None
    x, one = np.broadcast_to(x.ravel(), count), np.ones(count)
    if not np.isfinite(x).all() or (node.op == "Div" and not x.all()):
        return None
    return (one / x, 0 * one) if node.op == "Div" else {"Add": (one, x), "Sub": (one, -x), "Mul": (x, 0 * one)}[node.op]


def with_explicit_padding(network: Network) -> Network:
    """An average pool's counted padding becomes a Pad, if its last window may hang over the edge.

    ONNX Runtime's 8-bit kernel would count the overhang too, which its float kernel does not.
    """
    constants, fresh, nodes = dict(network.constants), network.namer(), list[Node]()
    for node in network.nodes:
        given = node.attributes
        if node.op == "AveragePool" and given.get("ceil_mode") and given.get("count_include_pad"):
            rank, inputs = len(given["kernel_shape"]), node.inputs
            pads, strides = given.get("pads") or [0] * 2 * rank, given.get("strides") or [1] * rank
            # Otherwise a window might start in the padding, and only the pool itself leaves such a one out.
            if (np.add(pads[rank:], strides) <= given["kernel_shape"]).all():
                if any(pads):
                    margins, padded = fresh(f"{node.name}.pads"), fresh(f"{node.name}_padded")
                    constants[margins] = np.array([0, 0, *pads[:rank], 0, 0, *pads[rank:]], np.int64)
                    nodes.append(Node("Pad", [*inputs, margins], inputs := [padded], {}, padded))
                node = node._replace(inputs=inputs, attributes=given | {"count_include_pad": 0, "pads": [0] * 2 * rank})
        nodes.append(node)
    return network._replace(nodes=nodes, constants=constants)
