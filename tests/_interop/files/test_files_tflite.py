"""TFLite tensors have the values that LiteRT's interpreter computes from them."""

import numpy as np
import pytest

import qarray as qa

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")
flatbuffers = pytest.importorskip("flatbuffers")
pytestmark = pytest.mark.usefixtures("host")


def made(kind, **fields):
    record = kind()
    vars(record).update(fields)
    return record


class Model:
    def __init__(self):
        self.graph = made(schema.SubGraphT, tensors=[], operators=[], inputs=[], outputs=[])
        self.model = made(schema.ModelT, version=3, subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.model.operatorCodes = []

    def tensor(self, name, kind, shape, data=None, **grid):
        tensor = made(schema.TensorT, name=name, type=getattr(schema.TensorType, kind.upper()), shape=list(shape))
        tensor.quantization = made(schema.QuantizationParametersT, **grid) if grid else None
        if data is not None:
            data = data.ravel()
            if kind == "int4":
                data = np.append(data, data[: data.size % 2]).astype(np.uint8)
                data = data[::2] % 16 + data[1::2] % 16 * 16
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(made(schema.BufferT, data=data.view(np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def output(self, op, inputs, shape, **fields):
        code, result = getattr(schema.BuiltinOperator, op), self.tensor("result", "float32", shape)
        self.model.operatorCodes.append(made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code))
        fields |= {"opcodeIndex": len(self.graph.operators), "inputs": inputs, "outputs": [result]}
        self.graph.operators.append(made(schema.OperatorT, **fields))
        self.graph.outputs.append(result)
        return result

    def save(self, folder):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (folder / "Modèle 1.TFLite").write_bytes(builder.Output())
        return folder / "Modèle 1.TFLite"


def test_values_are_the_interpreters(tmp_path):
    rng, model, results = np.random.default_rng(0), Model(), {}
    grids = {
        "uint8": ("uint8", {"scale": [0.3], "zeroPoint": [131]}),
        "int8": ("int8", {"scale": [0.1], "zeroPoint": [-7], "quantizedDimension": 1}),
        "rows": ("int8", {"scale": [0.1, 0, 3], "zeroPoint": [0, 0, 0]}),
        "columns": ("int8", {"scale": [0.1, 0.2, 3, 4, 5], "zeroPoint": [0, 1, -2, 3, 4], "quantizedDimension": 1}),
        "int16": ("int16", {"scale": [1e-3], "zeroPoint": [0]}),
        "int4": ("int4", {"scale": [0.7], "zeroPoint": [0]}),
        "float16": ("float16", {}),
    }
    for name, (kind, grid) in grids.items():
        codes = rng.integers(-8, 8, (3, 5)) if kind == "int4" else rng.integers(-999, 999, (3, 5)).astype(kind)
        results[name] = model.output("DEQUANTIZE", [model.tensor(name, kind, (3, 5), codes, **grid)], (3, 5))
    path = model.save(tmp_path)
    reference = litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=reference)
    interpreter.allocate_tensors()
    interpreter.invoke()
    loaded = qa.load(path)
    assert list(loaded) == list(grids)
    for name, (kind, grid) in grids.items():
        assert (loaded[name].qtype.storage if grid else loaded[name].dtype) == kind
        np.testing.assert_array_equal(np.asarray(loaded[name]), interpreter.get_tensor(results[name]))


def test_blocks_are_the_interpreters(tmp_path):
    """The interpreter takes blocks only in a product, so it multiplies them by the identity."""
    rng, model = np.random.default_rng(0), Model()
    scales = model.tensor("scales", "float16", (4, 2), np.float16(rng.integers(1, 9, (4, 2)) / 8))
    details = made(schema.BlockwiseQuantizationT, scales=scales, zeroPoints=-1, blockSize=32)
    weight = model.tensor("w", "int4", (4, 64), rng.integers(-8, 8, (4, 64)), detailsType=2, details=details)
    model.graph.inputs = [model.tensor("x", "float32", (64, 64))]
    options = {"builtinOptions": schema.FullyConnectedOptionsT()}
    options["builtinOptionsType"] = schema.BuiltinOptions.FullyConnectedOptions
    result = model.output("FULLY_CONNECTED", [*model.graph.inputs, weight, -1], (64, 4), **options)
    path = model.save(tmp_path)
    interpreter = litert.Interpreter(model_content=path.read_bytes())
    interpreter.allocate_tensors()
    interpreter.set_tensor(model.graph.inputs[0], np.eye(64, dtype=np.float32))
    interpreter.invoke()
    [(name, loaded)] = qa.load(path).items()
    assert (name, loaded.qtype.storage, loaded.qtype.block_size) == ("w", "int4", 32)
    np.testing.assert_allclose(loaded.dequantize().T, interpreter.get_tensor(result), atol=1e-4)


def test_biases_names_and_what_is_left_out(tmp_path):
    model = Model()
    model.tensor("b", "int32", [2], np.int32([70000, -3]), scale=[0.5, 2], zeroPoint=[0, 0], quantizedDimension=3)
    model.tensor("b", "int64", [1], np.int64([1 << 40]), scale=[0.25], zeroPoint=[0])
    model.tensor("", "int32", [], np.int32([4]))
    model.graph.tensors[model.tensor("thin", "int8", [9], np.int8([1]))].sparsity = schema.SparsityParametersT()
    model.tensor("far", "int8", [2], np.int8([0, 0]))
    model.model.buffers[-1] = made(schema.BufferT, offset=4096, size=2)
    path = model.save(tmp_path)
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + b"\x05\xff")
    with pytest.warns(UserWarning, match="'thin' .* is left out: it is sparse"):
        loaded = qa.load(path)
    values = {name: np.asarray(array).tolist() for name, array in loaded.items()}
    assert values == {"b": [35000, -6], "b#2": [1 << 38], "tensor 2": 4, "far": [5, -1]}
    assert loaded["b"].qtype.storage == "int32"


def test_bad_files(tmp_path):
    def built(part=lambda model: model.model, **fields):
        model = Model()
        model.tensor("w", "int8", (8, 9), np.ones(72, np.int8), scale=[1.0], zeroPoint=[0])
        vars(part(model)).update(fields)
        return model.save(tmp_path).read_bytes()

    data = built()
    length = data.index(b"\1" * 72) - 4
    cases = [(data[:size], "truncated") for size in range(1, len(data), 7)]
    cases += [
        (data[:length] + b"\xff\xff\xff\x7f" + data[length + 4 :], "truncated"),
        (built(lambda model: model.graph, operators=[schema.OperatorT()]), "an operator that it does not list"),
        (built(version=4), "schema version 4"),
        (built(lambda model: model.graph.tensors[0], shape=[1 << 30, 1 << 30]), "'w'.* its buffer has 72"),
        (built(lambda model: model.graph.tensors[0], buffer=9), "buffer 9"),
        (built(lambda model: model.graph.tensors[0], type=99), "type number 99"),
        (built(lambda model: model.graph.tensors[0].quantization, scale=[1.0, 2.0]), r"scales of shape \(8,\)"),
        (built(lambda model: model.model.buffers[1], offset=64, size=1 << 40), "truncated"),
    ]
    path = tmp_path / "Modèle 1.TFLite"
    for damaged, cause in cases:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"Modèle 1.TFLite: .*{cause}"):
            qa.load(path)


def test_int64_biases_are_exact(tmp_path):
    model, codes = Model(), {"usual": [2**30 + 1, -3], "wide": [2**40 + 1, -3]}
    for name, data in codes.items():
        model.tensor(name, "int64", (2,), np.int64(data), scale=[0.5, 0.25], zeroPoint=[0, 0])
    loaded = qa.load(model.save(tmp_path))
    assert loaded["usual"].codes.tolist() == codes["usual"] and loaded["usual"].scale.tolist() == [0.5, 0.25]
    assert loaded["wide"].tolist() == [2**39 + 0.5, -0.75]
