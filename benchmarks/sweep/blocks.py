"""Float rows, quantized to 8 bits on the way, times 4-bit weights in blocks. Both sides' quantizing is timed."""

from __future__ import annotations

import numpy as np
from checks import check_floats
from cpu import onnx_peer
from rows import QARRAY, shape_name

import qarray as qa

from .cases import Case, Dice

TITLE, PEER, TARGETS = "8-bit x int4 blocks", "ONNX Runtime MatMulNBits", (1.3, 0.8)


def draw(dice: Dice) -> Case:
    (m, k, n), block, is_transposed = dice.product(), dice.pick(32, 32, 64, 128), dice.pick(False, True)
    codes, blocks = dice.codes((n, k), "int4"), -(-k // block)
    scale = dice.rng.uniform(0.5, 1.5, (n, blocks)).astype(np.float32)
    if is_transposed:
        w = qa.QArray(codes, scale, axis=1, block_size=block, storage="int4").T
    else:
        w = qa.QArray(codes.T.copy(), scale.T.copy(), axis=0, block_size=block, storage="int4")
    x = dice.rng.standard_normal((m, k), np.float32)
    work = f"{shape_name((m, k, n))} int4/{block}{'.T' * is_transposed}"

    def ours() -> np.ndarray:
        return qa.matmul(qa.quantize(x, "int8", axis=0), w, out=np.empty((m, n), np.float32))

    nibbles = np.pad(codes + 8, ((0, 0), (0, blocks * block - k))).astype(np.uint8).reshape(n, blocks, block)
    operands = {"a": x, "b": nibbles[..., ::2] | nibbles[..., 1::2] << 4, "scales": scale}
    sizes = {"K": k, "N": n, "bits": 4, "block_size": block, "accuracy_level": 4}
    peer = onnx_peer.operator("MatMulNBits", operands, ["a"], np.float32, "com.microsoft", **sizes)
    values, rounded = (codes * scale.repeat(block, 1)[:, :k]).T.astype(float), qa.quantize(x, "int8", axis=0)
    check_floats(QARRAY, work, ours(), rounded.codes * rounded.scale.astype(float).reshape(-1, 1) @ values)
    check_floats(PEER, work, peer(), x @ values, 0.03)
    return Case(work, ours, [peer])
