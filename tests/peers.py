"""Each runtime's own answer. An operator takes what qarray's function of that name does, with images as NHWC."""

import os
import warnings

import numpy as np
import pytest

import qarray as qa


def interpreted(runtime, content, inputs):
    """A TFLite model's output, from TensorFlow Lite Micro or from LiteRT with no option set."""
    import tflite_models as models

    if runtime == "litert-default":
        running = models.litert.Interpreter(model_content=content)
        running.allocate_tensors()
        return models.invoked(running, *inputs).get_tensor(running.get_output_details()[0]["index"])
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    running = micro.Interpreter.from_bytes(content, arena_size=1 << 23)
    for index, given in enumerate(inputs):
        running.set_input(given, index)
    running.invoke()
    return running.get_output(0)


def in_litert(op, arrays, qtype, runtime="litert", activation=None, **options):
    """The interpreters of TFLite models."""
    import tflite_models as models

    xnnpack = runtime == "xnnpack"
    build, (x, *rest) = models.Builder(), arrays
    fed = arrays if op in ("add", "subtract", "multiply", "prelu") or (op == "matmul" and not xnnpack) else [x]
    inputs = [build.input(getattr(q, "qtype", "float32"), q.shape) for q in fed]
    fused = {"fusedActivationFunction": models.ACTIVATIONS[activation]}
    if "stride" in options:
        fused |= dict(zip(("strideH", "strideW"), options["stride"]), padding=models.PADDINGS[options["padding"]])
    if op in ("conv2d", "conv_transpose2d", "linear"):
        w, bias = rest[0], build.constant(rest[1], wide=x.qtype.storage == "int16")
    if op == "conv2d":
        fused |= dict(zip(("dilationHFactor", "dilationWFactor"), options["dilation"]))
        if w.shape[1] == 1 < options["groups"]:
            how = "DEPTHWISE_CONV_2D", [0, w.transpose(1, 2, 3, 0), bias], "DepthwiseConv2D"
            fused["depthMultiplier"] = len(w) // options["groups"]
        else:
            how = "CONV_2D", [0, w.transpose(0, 2, 3, 1), bias], "Conv2D"
    elif op == "conv_transpose2d":
        sides = zip(x.shape[1:3], options["stride"], w.shape[2:])
        sides = [n * step if options["padding"] == "same" else (n - 1) * step + size for n, step, size in sides]
        how = "TRANSPOSE_CONV", [[len(x), *sides, w.shape[1]], w.transpose(1, 2, 3, 0), 0, bias], "TransposeConv"
    elif op == "linear":
        how = "FULLY_CONNECTED", [0, w, bias], "FullyConnected"
    elif op.endswith("pool2d"):
        fused |= dict(zip(("filterHeight", "filterWidth"), options["kernel_size"]))
        how = "MAX_POOL_2D" if op == "max_pool2d" else "AVERAGE_POOL_2D", inputs, "Pool2D"
    elif op in ("add", "subtract", "multiply"):
        how = op[:3].upper(), inputs, op[:3].title()
        fused |= {} if op == "multiply" else {"potScaleInt16": False}
    else:
        *how, fused = {
            "quantize": ("QUANTIZE", inputs, None, {}),
            "requantize": ("QUANTIZE", inputs, None, {}),
            "matmul": ("BATCH_MATMUL", [0, *(inputs[1:] or rest)], "BatchMatMul", {}),
            "prelu": ("PRELU", inputs, None, {}),
            "mean": ("MEAN", [0, options.get("dim")], "Reducer", {"keepDims": options.get("keepdim")}),
            "softmax": ("SOFTMAX", inputs, "Softmax", {"beta": options.get("beta", 1)}),
            "sigmoid": ("LOGISTIC", inputs, None, {}),
            "tanh": ("TANH", inputs, None, {}),
            "leaky_relu": ("LEAKY_RELU", inputs, "LeakyRelu", {"alpha": options.get("negative_slope")}),
            "hardswish": ("HARD_SWISH", inputs, None, {}),
        }[op]
    out = build.add(how[0], how[1], qtype, how[2], **fused)
    if runtime != "litert":  # the others go by the shapes in the file
        build.graph.tensors[out].shape = list(models.interpreter(build.finished(out)).get_output_details()[0]["shape"])
    codes = [getattr(q, "codes", q) for q in fed]
    if runtime in ("litert-default", "tflite-micro"):
        return interpreted(runtime, build.finished(out), codes)
    try:
        running = models.interpreter(build.finished(out), xnnpack)
    except models.NotDelegatedError:
        return None
    return models.invoked(running, *codes).get_tensor(out)


def margins(x, size, stride, padding, dilation=(1, 1)):
    """Top, left, bottom and right."""
    sides = zip(x.shape[1:3], size, stride, dilation)
    totals = [max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) * (padding == "same") for n, k, s, d in sides]
    return [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]


def in_onnxruntime(op, arrays, qtype, activation=None, **options):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    has_images = op.endswith("2d") or op == "mean"
    x, *rest = [arrays[0].transpose(0, 3, 1, 2) if has_images else arrays[0], *arrays[1:]]
    assert activation is None

    def grid(q):
        return [np.asarray(q.scale), np.asarray(q.offset).astype(getattr(q, "qtype", q).storage)]

    def whole(q):
        return [q.codes, *grid(q)]

    out, steps = grid(qtype), {}
    if "stride" in options:
        size = options.get("kernel_size") or rest[0].shape[2:]
        pads = margins(arrays[0], size, options["stride"], options["padding"], options.get("dilation", (1, 1)))
        steps = {"kernel_shape": size, "strides": options["stride"], "pads": pads}
    if op == "quantize":
        nodes = [("QuantizeLinear", [x, *out], {"axis": qtype.axis or 0})]
    elif op == "requantize":
        nodes = [("DequantizeLinear", whole(x), {}), ("QuantizeLinear", ["y0", *out], {})]
    elif op == "conv2d":
        steps |= {"dilations": options["dilation"], "group": options["groups"]}
        nodes = [("QLinearConv", [*whole(x), *whole(rest[0]), *out, rest[1].codes], steps)]
    elif op == "linear":
        nodes = [("QGemm", [*whole(x), *whole(rest[0]), rest[1].codes, *out], {"transB": 1})]
    elif op == "max_pool2d":
        nodes = [("MaxPool", [x.codes], steps)]
    else:
        name, attributes = {
            "matmul": ("MatMul", {}),
            "add": ("Add", {}),
            "multiply": ("Mul", {}),
            "avg_pool2d": ("AveragePool", steps | {"count_include_pad": options.get("count_include_pad")}),
            "mean": ("GlobalAveragePool", {}),
            "sigmoid": ("Sigmoid", {}),
            "leaky_relu": ("LeakyRelu", {"alpha": options.get("negative_slope")}),
        }[op]
        nodes = [(f"QLinear{name}", [part for q in (x, *rest) for part in whole(q)] + out, attributes)]
    helper, constants, made = onnx.helper, [], []
    for i, (name, inputs, attributes) in enumerate(nodes):
        names = [part if type(part) is str else f"c{i}_{j}" for j, part in enumerate(inputs)]
        constants += [
            onnx.numpy_helper.from_array(np.array(a, order="C"), b) for a, b in zip(inputs, names) if a is not b
        ]
        domain = "" if onnx.defs.has(name) else "com.microsoft"
        made.append(helper.make_node(name, names, [f"y{i}"], domain=domain, **attributes))
    result = helper.make_tensor_value_info(made[-1].output[0], helper.np_dtype_to_tensor_dtype(out[1].dtype), None)
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(made, "g", [], [result], constants), opset_imports=sets, ir_version=10)
    settings = runtime.SessionOptions()
    settings.graph_optimization_level, settings.intra_op_num_threads = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    found = runtime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"]).run(None, {})[0]
    return found.transpose(0, 2, 3, 1) if has_images else found


def in_pytorch(op, arrays, qtype, activation=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its quantized tensors are deprecated
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"  # its convolutions round otherwise on AMX
        torch = pytest.importorskip("torch")
        if "x86" not in torch.backends.quantized.supported_engines:
            pytest.skip("PyTorch lacks its x86 engine here")
        if op == "conv2d" and not torch.cpu._is_vnni_supported():
            pytest.skip("without VNNI, PyTorch has other convolutions")
        if op in ("quantize", "avg_pool2d") and torch.__version__.startswith("2.13."):
            pytest.skip("PyTorch 2.13 alone adds the offset before it rounds")
        torch.backends.quantized.engine = "x86"
        return _in_pytorch(torch, op, arrays, qtype, "_relu" * (activation == "relu"), options)


def _in_pytorch(torch, op, arrays, qtype, relu, options):
    def tensor(q):
        if not isinstance(q, qa.QArray) or q.qtype.storage == "int32":
            return torch.tensor(np.asarray(q))
        if q.qtype.axis is None:
            return torch._make_per_tensor_quantized_tensor(torch.tensor(q.codes), float(q.scale), int(q.offset))
        numbers = torch.tensor(q.scale.astype(float)), torch.tensor(q.offset.astype(np.int64))
        return torch._make_per_channel_quantized_tensor(torch.tensor(q.codes), *numbers, q.qtype.axis)

    (x, *rest), ops, out = map(tensor, arrays), torch.ops.quantized, (float(qtype.scale), int(qtype.offset))
    functions, has_images = torch.nn.functional, op.endswith("2d")
    x = x.permute(0, 3, 1, 2) if has_images else x
    x = x.contiguous() if options.get("layout") == "NCHW" else x
    if "stride" in options:
        steps = [list(options["stride"]), list(options["padding"])]
    if op == "quantize":
        found = torch.quantize_per_tensor(x, *out, {"int8": torch.qint8, "uint8": torch.quint8}[qtype.storage])
    elif op == "linear":
        found = getattr(ops, f"linear{relu}")(x, ops.linear_prepack(*rest), *out)
    elif op == "conv2d":
        packed = ops.conv2d_prepack(*rest, *steps, list(options["dilation"]), options["groups"])
        found = getattr(ops, f"conv2d{relu}")(x, packed, *out)
    elif op in ("add", "multiply"):
        found = getattr(ops, op[:3] + relu)(x, *rest, *out)
    elif op == "max_pool2d":
        found = functions.max_pool2d(x, options["kernel_size"], *steps)
    elif op == "avg_pool2d":
        found = functions.avg_pool2d(x, options["kernel_size"], *steps, False, options["count_include_pad"])
    elif op == "leaky_relu":
        found = ops.leaky_relu(x, options["negative_slope"], False, *out)
    elif op == "tanh":
        found = torch.tanh(x)
    else:
        found = getattr(ops, op)(x, *out)
    return (found.permute(0, 2, 3, 1) if has_images else found).int_repr().numpy()


def theirs(runtime, op, arrays, qtype, **options):
    if runtime in ("litert", "xnnpack", "litert-default", "tflite-micro"):
        return in_litert(op, arrays, qtype, runtime, **options)
    return {"onnxruntime": in_onnxruntime, "pytorch": in_pytorch}[runtime](op, arrays, qtype, **options)
