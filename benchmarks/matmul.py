"""`a @ b` beside ONNX Runtime on a CPU, or beside `torch._int_mm` on an NVIDIA GPU.

    python benchmarks/matmul.py [--device cpu] [--variant NAME] [MxKxN ...]

Codes are random over their whole range, and every result is checked. Both sides may prepare the right operand
once. Packing the left operand and allocating the result are timed.
"""

from __future__ import annotations

import argparse
import os

import numpy as np
from timing import median_seconds

import qarray as qa

rng = np.random.default_rng(0)


def check(name: str, result: np.ndarray, exact: np.ndarray) -> None:
    if wrong := np.count_nonzero(result != exact):
        raise SystemExit(f"{name} got {wrong} of {exact.size} sums wrong")


def beside_onnx_runtime(m: int, k: int, n: int) -> str:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    a, b = rng.integers(0, 256, (m, k), np.uint8), rng.integers(0, 256, (k, n), np.uint8)
    za, zb = np.uint8(121), np.uint8(131)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b", "za", "zb"], ["y"])],
        "product",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, a.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, (m, n))],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in {"b": b, "za": za, "zb": zb}.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    left, right = qa.QArray(a, 1.0, za), qa.QArray(b, 1.0, zb)

    exact = (a.astype(np.float64) - za) @ (b.astype(np.float64) - zb)
    check("qarray", (left @ right).codes, exact)
    check("ONNX Runtime", session.run(None, {"a": a})[0], exact)

    def ours() -> None:
        left @ right
        qa.synchronize()

    rivals = {"ours": ours, "theirs": lambda: session.run(None, {"a": a})}
    seconds = median_seconds(rivals, qa.synchronize, rounds=21, calls=5, rest=0.1)
    return f"{seconds['theirs'] / seconds['ours']:.2f}x ONNX Runtime {onnxruntime.__version__} (uint8 x uint8)"


def beside_torch(m: int, k: int, n: int) -> str:
    import torch

    a, b = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-128, 128, (k, n), np.int8)
    left, right = qa.QArray(a, 1.0), qa.QArray(b, 1.0)
    # torch._int_mm is several times faster with a column-major right operand.
    ta, tb = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda().T.contiguous().T

    exact = (ta.double() @ tb.double()).cpu().numpy()
    check("qarray", (left @ right).codes, exact)
    check("torch._int_mm", torch._int_mm(ta, tb).cpu().numpy(), exact)

    def wait() -> None:
        qa.synchronize()
        torch.cuda.synchronize()

    rivals = {"ours": lambda: left @ right, "theirs": lambda: torch._int_mm(ta, tb)}
    seconds = median_seconds(rivals, wait, rounds=9, calls=20, rest=0.1)
    ours, theirs = (2 * m * k * n / seconds[name] / 1e12 for name in rivals)
    return f"{ours / theirs:.2f}x torch._int_mm {torch.__version__} ({ours:.0f} and {theirs:.0f} TOPS, int8 x int8)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="MxKxN")
    parser.add_argument("--device", choices=qa.devices(), default=qa.devices()[0])
    parser.add_argument("--variant")
    args = parser.parse_args()
    device = qa.devices()[qa.devices().index(args.device)]
    qa.set_options(device=device, variant=args.variant)
    print(f"{device}: {device.name}, {device.driver}")
    on_gpu = device.kind == "gpu"
    usual = ["4096x4096x4096", "8192x8192x8192"] if on_gpu else ["1024x1024x1024", "128x768x3072", "1000x1001x999"]
    for shape in args.shapes or usual:
        print(f"{shape:>18}  {(beside_torch if on_gpu else beside_onnx_runtime)(*map(int, shape.split('x')))}")


if __name__ == "__main__":
    main()
