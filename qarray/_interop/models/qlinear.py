"""The QOperator form, written out as the QDQ form: each operator between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .network import Network, Node

_THEIRS = "com.microsoft"
_SAME = ("QuantizeLinear", "DequantizeLinear", "Gelu")  # as ONNX's operators of those names
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
# The float operator; where each operand is, with its scale and offset after it; where the result's scale is; the bias.
_FORMS: dict[tuple[str, str], tuple[str, tuple[int, ...], int, int | None]] = {
    ("", "QLinearConv"): ("Conv", (0, 3), 6, 8),
    ("", "QLinearMatMul"): ("MatMul", (0, 3), 6, None),
    (_THEIRS, "QGemm"): ("Gemm", (0, 3), 7, 6),
    (_THEIRS, "QLinearWhere"): ("Where", (1, 4), 7, None),
    (_THEIRS, "QLinearConcat"): ("Concat", (), 0, None),
    **{(_THEIRS, f"QLinear{op}"): (op, (0, 3), 6, None) for op in ("Add", "Mul")},
    **{(_THEIRS, f"QLinear{op}"): (op, (0,), 3, None) for op in _UNARY},
}


def expanded(node: Node, network: Network, fresh: Callable[[str], str]) -> list[Node]:
    """An attribute that the float operator lacks is left on it, to be named there."""
    if node.domain == _THEIRS and node.op in _SAME:
        return [node._replace(domain="")]
    if (node.domain, node.op) not in _FORMS:
        return [node]
    op, places, last, bias = _FORMS[node.domain, node.op]
    given, attributes, nodes = [*node.inputs, *[""] * 9], dict(node.attributes), list[Node]()
    if given[last] and not given[last + 1]:
        return [node]  # only the offset tells the result's type

    def made(op: str, *inputs: str, **attributes: int) -> str:
        nodes.append(Node(op, list(inputs), [name := fresh(f"{node.name} {op}")], attributes, name))
        return name

    if not attributes.get("channels_last"):
        attributes.pop("channels_last", None)
    if (attributes.get("opset", 13) < 13) == (network.opsets[""] < 13):
        attributes.pop("opset", None)
    axis = 0 if op == "Conv" or attributes.get("transB") else -1
    operands = given[:1] * (op == "Where")
    operands += [
        made("DequantizeLinear", *given[i : i + 3], axis=axis) for i in places or range(2, len(node.inputs), 3)
    ]
    if bias is not None and given[bias]:
        network.constants[alpha := fresh("alpha")] = np.array(attributes.get("alpha", 1), np.float32)
        scale = made("Mul", made("Mul", alpha, given[1]), given[4])
        operands.append(made("DequantizeLinear", given[bias], scale, axis=-1))
    outputs = [fresh(f"{node.name} floats")] if given[last] else node.outputs
    nodes.append(Node(op, operands, outputs, attributes, node.name, label=node.op))
    rounding = Node("QuantizeLinear", [outputs[0], *given[last : last + 2]], node.outputs, {}, fresh(node.name))
    return nodes + [rounding] * bool(given[last])
