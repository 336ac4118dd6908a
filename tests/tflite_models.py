"""Builds TFLite models, and runs them in LiteRT."""

import numpy as np
import pytest

import qarray as qa

flatbuffers = pytest.importorskip("flatbuffers")
pytest.importorskip("ai_edge_litert", "2.5")  # whose arithmetic qarray follows
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")

ACTIVATIONS = {None: 0, "relu": 1, (-1, 1): 2, "relu6": 3}
PADDINGS = {"same": 0, "valid": 1}


class NotDelegatedError(Exception):
    """LiteRT leaves some geometries to its own kernels."""


def filled(kind, **fields):
    table = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class Builder:
    """Tensors are their indices. Only an input needs a shape, since LiteRT works out the others."""

    def __init__(self):
        self.graph = filled("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model = filled("Model", version=3, buffers=[filled("Buffer")], operatorCodes=[], subgraphs=[self.graph])

    def tensor(self, kind, shape=(), data=None, grid=None):
        """`kind` is a QType, or the name of a plain type."""
        grid = kind if isinstance(kind, qa.QType) and kind.storage != "float32" else grid
        number = getattr(schema.TensorType, getattr(kind, "storage", kind).upper())
        tensor = filled("Tensor", name=f"t{len(self.graph.tensors)}", shape=list(shape), type=number)
        if grid is not None:
            scale, offset = np.atleast_1d(grid.scale), np.atleast_1d(grid.offset).astype(np.int64)
            axis = grid.axis or 0
            tensor.quantization = filled(
                "QuantizationParameters", scale=scale, zeroPoint=offset, quantizedDimension=axis
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(filled("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, kind, shape):
        self.graph.inputs.append(self.tensor(kind, shape))
        return self.graph.inputs[-1]

    def constant(self, x, wide=False):
        """A `wide` bias is int64."""
        if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "fb":
            return self.tensor(x.dtype.name, x.shape, x)
        if not isinstance(x, qa.QArray):
            return self.tensor("int32", np.shape(x), np.asarray(x, np.int32))
        if wide:
            return self.tensor("int64", x.shape, x.codes.astype(np.int64), x.qtype)
        return self.tensor(x.qtype, x.shape, x.codes)

    def add(self, operator, inputs, result, table=None, shape=(), **options):
        """Inputs that are not indices are constants. A list of results gives a list."""
        number, version = getattr(schema.BuiltinOperator, operator), 2 if operator == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(
            filled("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127), version=version)
        )
        inputs = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        outputs = [self.tensor(kind, shape) for kind in (result if type(result) is list else [result])]
        node = filled("Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs, outputs=outputs)
        if table:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            node.builtinOptions = filled(f"{table}Options", **options)
        self.graph.operators.append(node)
        return outputs if type(result) is list else outputs[0]

    def finished(self, *outputs):
        self.graph.outputs, packer = list(outputs), flatbuffers.Builder()
        packer.Finish(self.model.Pack(packer), b"TFL3")
        return bytes(packer.Output())


def interpreter(content, xnnpack=False):
    """The reference kernels, or else XNNPACK, which must take all of the model."""
    reference = {"experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}
    options = {} if xnnpack else reference | {"experimental_preserve_all_tensors": True}
    found = litert.Interpreter(model_content=content, num_threads=1, **options)
    found.allocate_tensors()
    if xnnpack and found._get_ops_details()[-1]["op_name"] != "DELEGATE":
        raise NotDelegatedError
    return found


def invoked(running, *inputs):
    for details, x in zip(running.get_input_details(), inputs, strict=True):
        running.set_tensor(details["index"], np.asarray(x))
    running.invoke()
    return running


def every_tensor(content, names, *batches):
    """The named tensors, from one run for each sample. Each batch has one more axis than its input."""
    running = interpreter(content)
    places = {x["name"] or f"tensor {x['index']}": x["index"] for x in running.get_tensor_details()}
    found = {name: [] for name in names}
    for sample in zip(*batches):
        invoked(running, *sample)
        for name in names:
            found[name].append(np.atleast_1d(running.get_tensor(places[name])))
    return {name: np.concatenate(parts) for name, parts in found.items()}
