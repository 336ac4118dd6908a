"""Single operators, on drawn shapes and grids, against LiteRT's reference kernels.

Run as a script, this draws many more: `python tests/_interop/models/test_tflite_operators.py CASES [OPERATOR ...]`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[2]))

import tflite_models as models
from children import python

import qarray as qa

F32, COUNT = np.float32, 3
CODED, CASES = ("int8", "uint8", "int16"), {}


class Drawn(models.Builder):
    """A model, with a batch for each of its inputs. A third of the cases have scales that give many ties."""

    def __init__(self, storage, seed):
        super().__init__()
        self.storage, self.rng, self.has_ties, self.batches = storage, np.random.default_rng(seed), seed % 3 == 1, []
        self.shape = tuple(int(n) for n in self.rng.permutation([2, 3, 5, 17])[: self.pick(2, 3, 4)])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def axis(self):
        return int(self.rng.integers(-len(self.shape), len(self.shape)))

    def kind(self, reach=4, storage=None):
        if (storage := storage or self.storage) not in CODED:
            return storage
        ends = np.iinfo(storage)
        scale = reach * 2 ** self.rng.uniform(-1, 1) / 2 ** (ends.bits - 1)
        offset = 0 if storage == "int16" else ends.min + self.pick(0, 128, self.rng.integers(30, 226))
        return qa.QType(storage, 2 ** np.rint(np.log2(scale)) if self.has_ties else scale, offset)

    def codes(self, kind, shape, low=None):
        """`low` is the least number of steps from zero."""
        if kind == "float32":
            x = F32(self.rng.normal(size=shape) * 4)
            x = np.rint(x * 2) / 2 if self.has_ties else x
            return x if low is None else abs(x) + F32(low / 8)
        if isinstance(kind, str):
            return self.rng.integers(*((0, 2) if kind == "bool" else (-40 if low is None else low, 40)), shape).astype(
                kind
            )
        ends = np.iinfo(kind.storage)
        return self.rng.integers(ends.min if low is None else kind.offset + low, ends.max + 1, shape).astype(
            kind.storage
        )

    def fed(self, kind, batch):
        self.batches.append(batch)
        return self.input(kind, batch.shape[1:])

    def given(self, kind=None, shape=None, low=None):
        kind, shape = kind or self.kind(), self.shape if shape is None else shape
        return self.fed(kind, self.codes(kind, (COUNT, *shape), low))

    def either(self, kind=None, shape=None, low=None):
        """An input or a constant, which by default may have to be broadcast."""
        kind = kind or self.kind()
        shape = self.pick(self.shape, self.shape[1:], (*self.shape[:-1], 1), ()) if shape is None else shape
        if self.pick(False, True):
            return self.given(kind, shape, low)
        return self.tensor(kind, shape, np.asarray(self.codes(kind, shape, low)))

    def places(self, length, shape, storage="int32"):
        return self.fed(storage, self.rng.integers(0, length, (COUNT, *shape), storage))

    def fused(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def weights(self, shape, axis, other=None):
        """Floats, or for "dynamic" the codes that a converter gives beside float inputs."""
        w = F32(self.rng.normal(size=shape))
        return w if self.storage == "float32" else qa.quantize(w, axis=self.pick(axis, axis, other))

    def window(self):
        return {"strideH": self.pick(1, 2), "strideW": self.pick(1, 2, 3), "padding": self.pick(0, 1)}


def cases(operators, storages):
    def register(function):
        CASES.update({(name, storage): function for name in operators.split() for storage in storages.split()})
        return function

    return register


@cases("ABS", "int8 int16 float32 int32")
@cases("EXP LOG", "int8 int16 float32")
@cases("ELU", "int8 float32")
@cases("NEG", "int8 int16 float32 int32 int64")
@cases("SIGN", "float32 int32")
@cases("FLOOR CEIL ROUND SQUARE SIN COS TANH LOGISTIC HARD_SWISH RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1", "float32")
@cases("LOGICAL_NOT", "bool")
@cases("ZEROS_LIKE", "float32 int32")
def unary(net, name):
    return net.add(name, [net.given(shape=(9, 301))], net.kind(20 if name == "EXP" else 4))


@cases("SQRT RSQRT", "int8 int16 float32")
def root(net, name):
    reach = 2 ** net.rng.uniform(-8, 8)
    result = net.kind(reach**0.5 if name == "SQRT" else 4 * reach**-0.5)
    return net.add(name, [net.given(net.kind(reach), (9, 301), 0)], result)


@cases("GELU", "int8 uint8 int16 float32")
def gelu(net, name):
    return net.add(name, [net.given(shape=(9, 301))], net.kind(), "Gelu", approximate=net.pick(False, True))


@cases("LEAKY_RELU", "float32")
def leaky_relu(net, name):
    return net.add(name, [net.given()], "float32", "LeakyRelu", alpha=0.3)


@cases("SOFTMAX", "float32")
def softmax(net, name):
    return net.add(name, [net.given()], "float32", "Softmax", beta=net.pick(1, 0.7))


@cases("LOG_SOFTMAX L2_NORMALIZATION", "int8 uint8 float32")
def rows(net, name):
    x, result = net.given(net.kind(2 ** net.rng.uniform(-1, 5)), (99, net.pick(1, 2, 10, 100))), net.storage
    if result != "float32":
        grid = (1 / 16, 255) if name == "LOG_SOFTMAX" else (1 / 128, 128)
        result = qa.QType(result, grid[0], np.iinfo(result).min + grid[1])
    return net.add(name, [x], result, "L2Norm" if name[1] == "2" else None)


@cases("ADD SUB MUL", "float32 int32 int64")
def arithmetic(net, name):
    return net.add(name, [net.given(), net.either()], net.storage, name.title(), **net.fused())


@cases("SQUARED_DIFFERENCE", "int8 float32 int32")
@cases("MAXIMUM MINIMUM", "int8 uint8 int16 float32 int32 int64")
@cases("PRELU", "float32")
@cases("LOGICAL_AND LOGICAL_OR", "bool")
def binary(net, name):
    return net.add(name, [net.given(), net.either()], net.kind(30))


@cases("DIV", "int8 uint8 int16 float32 int32")
@cases("FLOOR_DIV FLOOR_MOD", "float32 int32")
def quotient(net, name):
    kind = net.kind()
    b, zero = net.codes(kind, (COUNT, *net.pick(net.shape, net.shape[1:]))), getattr(kind, "offset", 0)
    b[b == zero] = zero + 1
    options = {"table": "Div", **net.fused()} if name == "DIV" else {}
    return net.add(name, [net.given(), net.fed(kind, b)], net.kind(net.pick(1, 8, 60)), **options)


@cases("POW", "float32 int32")
def power(net, name):
    exponent = net.pick(2, 3, 0.5, -1.3) if net.storage == "float32" else net.pick(0, 2, 3)
    return net.add(name, [net.given(), np.array(exponent, net.storage)], net.storage)


@cases("ADD_N", "float32 int32")
def many(net, name):
    return net.add(name, [net.given() for _ in range(3)], net.storage)


@cases("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "int8 uint8 float32 int32 int64")
def comparison(net, name):
    net.shape = (7, 301)
    return net.add(name, [net.given(net.kind(net.pick(0.1, 4))), net.either(net.kind(net.pick(0.1, 4)))], "bool")


@cases("EQUAL NOT_EQUAL LESS GREATER_EQUAL", "int16")
def comparison_of_near_values(net, name):
    first, second = net.kind(net.pick(0.1, 4, 1e5)), net.kind(net.pick(0.1, 4, 1e5))
    a = net.codes(first, (COUNT, 7, 301))
    b = np.clip(np.rint(a * (first.scale / second.scale)) + net.rng.integers(-2, 3, a.shape), -32768, 32767)
    return [net.add(name, [net.fed(first, a), net.fed(second, b.astype(np.int16))], "bool"), comparison(net, name)]


@cases("SELECT SELECT_V2", "int8 int16 float32 int32 bool")
def select(net, name):
    kind, is_first = net.kind(), name == "SELECT"
    condition = net.either("bool", net.pick(net.shape, net.shape[:1], ()) if is_first else None)
    return net.add(name, [condition, net.given(kind), net.either(kind, net.shape if is_first else None)], kind)


@cases("SUM", "int8 uint8 int16 float32 int32")
@cases("MEAN REDUCE_PROD", "float32 int32")
@cases("REDUCE_MIN REDUCE_MAX", "int8 int16 float32 int32")
@cases("REDUCE_ANY REDUCE_ALL", "bool")
def reduction(net, name):
    kind, axes = net.kind(), [net.axis() for _ in range(net.pick(1, 1, 2))]
    result = net.kind(12) if name == "SUM" else kind
    return net.add(name, [net.given(kind), axes], result, "Reducer", keepDims=net.pick(False, True))


@cases("CUMSUM", "float32 int32")
def cumsum(net, name):
    options = {"exclusive": net.pick(False, True), "reverse": net.pick(False, True)}
    return net.add(name, [net.given(), np.int32(net.axis())], net.storage, "Cumsum", **options)


@cases("ARG_MAX ARG_MIN", "int8 uint8 float32 int32")
def extreme(net, name):
    result = net.pick("int32", "int64")
    table, number = name.title().replace("_", ""), getattr(models.schema.TensorType, result.upper())
    return net.add(name, [net.given(), [net.axis()]], result, table, outputType=number)


@cases("TOPK_V2", "int8 uint8 int16 float32 int32")
def top(net, name):
    return net.add(name, [net.given(kind := net.kind(), (4, 300)), np.int32(net.pick(1, 40))], [kind, "int32"])


@cases("CAST", "int8 uint8 int16 float32 int32 int64 bool")
def cast(net, name):
    x = net.given()
    net.batches[0] *= 9 if net.storage in ("float32", "int32") else True
    return [net.add(name, [x], result) for result in ("float32", "int64", "int32", "int16", "uint8", "int8", "bool")]


@cases("GATHER", "int8 uint8 int16 float32 int32 bool")
def gather(net, name):
    kind, axis = net.kind(), net.axis()
    shared = int(net.rng.integers(axis % len(net.shape) + 1))
    x = net.either(kind, net.shape)
    places = net.places(net.shape[axis], (*net.shape[:shared], *net.pick((4,), (2, 3))), net.pick("int32", "int64"))
    return net.add(name, [x, places], kind, "Gather", axis=axis, batchDims=shared)


@cases("GATHER_ND", "int8 int16 float32")
def gather_nd(net, name):
    return net.add(name, [net.either(kind := net.kind(), net.shape), net.places(2, (4, 3, net.pick(1, 2)))], kind)


@cases("EMBEDDING_LOOKUP", "int8 float32 dynamic")
def embedding(net, name):
    if net.storage == "dynamic":
        return net.add(name, [net.places(9, (5,)), net.weights((9, 4), 0)], "float32")
    return net.add(name, [net.places(9, (5,)), net.either(kind := net.kind(), (9, 4))], kind)


@cases("ONE_HOT", "float32 int32")
def one_hot(net, name):
    values = (np.array(value, net.storage) for value in (3, -1))
    axis = int(net.rng.integers(-1, 3))
    return net.add(name, [net.places(7, (2, 3)), np.int32(5), *values], net.storage, "OneHot", axis=axis)


@cases("DYNAMIC_UPDATE_SLICE", "int8 float32")
def update(net, name):
    kind = net.kind()
    return net.add(name, [net.either(kind, (2, 9, 4)), net.either(kind, (2, 3, 1)), net.places(9, (3,))], kind)


@cases("SLICE", "int8 float32")
def moving_slice(net, name):
    return net.add(name, [net.either(kind := net.kind(), (4, 9, 5)), net.places(3, (3,)), [2, 7, 1]], kind)


@cases("BROADCAST_TO", "int8 int16 float32 bool")
def broadcast(net, name):
    shape = net.add("BROADCAST_ARGS", [[2, 1, 1], [3, 4]], "int32")
    return net.add(name, [net.given(kind := net.kind(), net.pick((3, 1), (4,), ())), shape], kind)


@cases("FILL", "int8 float32 int32")
def fill(net, name):
    return net.add(name, [[2, 3], net.given(kind := net.kind(), ())], kind)


@cases("RANGE", "float32 int32")
def positions(net, name):
    ends = net.pick((0, 5, 1), (9, -5, -3), (0.5, 1.45, 0.2) if net.storage == "float32" else (1, 10, 2))
    x = net.add(name, [np.array(n, net.storage) for n in ends], net.storage)
    return net.add("ADD", [net.given(shape=(2, 5)), x], net.storage, "Add")


@cases("RANK", "int32")
def rank(net, name):
    x = net.add("RESHAPE", [net.given(shape=(1, 1)), np.zeros(0, np.int32)], "int32")
    return net.add("ADD", [x, net.add(name, [net.given()], "int32")], "int32", "Add")


@cases("MIRROR_PAD", "int8 uint8 int16 float32")
@cases("PAD", "float32 int32")
def pad(net, name):
    kind, mode = net.kind(), net.pick(0, 1)
    margins = [net.rng.integers(0, n + mode, 2) for n in net.shape]
    return net.add(
        name, [net.given(kind), margins], kind, **{"table": "MirrorPad", "mode": mode} if name != "PAD" else {}
    )


@cases("REVERSE_V2", "int8 float32")
def reverse(net, name):
    return net.add(name, [net.given(kind := net.kind()), [net.axis()]], kind)


@cases("RESIZE_BILINEAR", "float32")
def resize(net, name):
    how = dict.fromkeys(net.pick((), ("alignCorners",), ("halfPixelCenters",)), True)
    return net.add(
        name, [net.given(shape=(2, 4, 5, 3)), net.rng.integers(1, 13, 2)], "float32", "ResizeBilinear", **how
    )


@cases("DEQUANTIZE", "int8 float16")
def weights_alone(net, name):
    w = net.rng.normal(size=net.shape)
    w = np.float16(w) if net.storage == "float16" else qa.quantize(w, axis=net.pick(0, 1), symmetric=False)
    return net.add("MUL", [net.given("float32"), net.add(name, [w], "float32")], "float32", "Mul")


@cases("FULLY_CONNECTED", "float32 dynamic")
def dense(net, name):
    inputs = [net.given("float32"), net.weights((7, net.shape[-1]), 0), net.pick(None, net.codes("float32", 7))]
    options = {"keepNumDims": net.pick(False, True), "asymmetricQuantizeInputs": net.pick(False, True)}
    return net.add(name, inputs, "float32", "FullyConnected", **options, **net.fused())


@cases("FULLY_CONNECTED", "int8 uint8 int16")
def dense_of_two_inputs(net, name):
    kinds = net.kind(), qa.QType("int8", 0.03) if net.storage == "int16" else net.kind()
    bias = qa.QArray(net.codes("int32", 7) * 99, kinds[0].scale * kinds[1].scale)
    inputs = [net.either(kinds[0], net.shape), net.given(kinds[1], (7, net.shape[-1]))]
    bias = net.pick(None, net.constant(bias, net.storage == "int16"))
    return net.add(name, [*inputs, bias], net.kind(60), "FullyConnected", **net.fused())


@cases("BATCH_MATMUL", "float32 dynamic int16")
def matmul(net, name):
    options = {key: net.pick(False, True) for key in ("adjX", "adjY", "asymmetricQuantizeInputs")}
    left, right = (2, 3, *(5, 19)[:: 1 - 2 * options["adjX"]]), (19, 4)[:: 1 - 2 * options["adjY"]]
    if net.storage == "dynamic":
        return net.add(
            name, [net.given("float32", left[1:]), net.weights(right, None)], "float32", "BatchMatMul", **options
        )
    b = net.either("float32" if net.storage == "float32" else qa.QType("int8", 0.03), (*net.pick((), (3,)), *right))
    return net.add(name, [net.given(shape=left), b], net.kind(60), "BatchMatMul", **options)


@cases("CONV_2D DEPTHWISE_CONV_2D", "float32 dynamic")
def convolution(net, name):
    size, options = net.pick((1, 1), (3, 3), (2, 3)), net.window() | net.fused() | {"dilationHFactor": net.pick(1, 2)}
    if name == "CONV_2D":
        w, table = net.weights((8, *size, net.pick(4, 2) if net.storage == "float32" else 4), 0), "Conv2D"
    else:
        w, table = net.weights((1, *size, 8), 3, 3), "DepthwiseConv2D"
    return net.add(name, [net.given("float32", (2, 7, 8, 4)), w, net.codes("float32", 8)], "float32", table, **options)


@cases("TRANSPOSE_CONV", "float32 dynamic")
def transposed(net, name):
    size, options = net.pick((1, 1), (3, 3), (2, 4)), net.window()
    strides = options["strideH"], options["strideW"]
    sides = [(n - 1) * step + k if options["padding"] else n * step for n, step, k in zip((4, 5), strides, size)]
    inputs = [
        [2, *sides, 6],
        net.weights((6, *size, 3), 0, 0),
        net.given("float32", (2, 4, 5, 3)),
        net.codes("float32", 6),
    ]
    return net.add(name, inputs, "float32", "TransposeConv", **options, **net.fused())


@cases("AVERAGE_POOL_2D MAX_POOL_2D", "float32")
def pool(net, name):
    options = net.window() | net.fused() | {"filterHeight": net.pick(1, 2, 7), "filterWidth": net.pick(2, 3)}
    return net.add(name, [net.given(shape=(2, 7, 8, 3))], "float32", "Pool2D", **options)


def loaded(folder, content):
    (path := Path(tempfile.mkdtemp(dir=folder)) / "model.tflite").write_bytes(content)
    return qa.load_model(path)


def check(folder, operator, storage, seed):
    net = Drawn(storage, seed)
    model = loaded(folder, content := net.finished(*np.ravel(CASES[operator, storage](net, operator)).tolist()))
    theirs, ours = (
        models.every_tensor(content, [x.name for x in model.outputs], *net.batches),
        model.tensors(*net.batches),
    )
    for name, expected in theirs.items():
        found = getattr(ours[name], "codes", ours[name])
        if (operator, storage) in (("GELU", "float32"), ("ELU", "float32")):  # LiteRT has approximations of its own
            np.testing.assert_allclose(found, expected, 1e-6, 2e-6, err_msg=f"{seed=}", strict=True)
        else:
            np.testing.assert_array_equal(found, expected, f"{seed=}", strict=True)


@pytest.mark.parametrize(("operator", "storage"), CASES)
def test_against_litert(host, tmp_path, operator, storage):
    for seed in range(4):
        check(tmp_path, operator, storage, seed)


@pytest.mark.parametrize("operator", ["RSQRT", "DIV", "LOG_SOFTMAX", "L2_NORMALIZATION"])
def test_on_a_device(opencl, tmp_path, operator):
    check(tmp_path, operator, "int8", 0)


def test_every_operator_is_in_the_manual():
    from qarray._interop.models import arithmetic, moves

    page = (Path(__file__).parents[3] / "docs/models.md").read_text(encoding="utf-8")
    assert [name for name in (*arithmetic.OPERATORS, *moves.OPERATORS) if f"`{name}`" not in page] == []


REFUSED = {
    "index 9 is outside 0..4": lambda net: net.add(
        "GATHER", [F32(range(5)), net.fed("int32", np.int32([[9]]))], "float32", "Gather"
    ),
    "index -1 is outside": lambda net: net.add(
        "EMBEDDING_LOOKUP", [net.fed("int32", np.int32([[-1]])), F32([[1, 2]])], "float32"
    ),
    "negative value": lambda net: net.add("RSQRT", [net.given(kind := qa.QType("int8", 0.1))], kind),
    "DIV: it divides by zero": lambda net: net.add(
        "DIV", [net.fed(kind := qa.QType("int8", 0.1, 3), np.int8([[3]]))] * 2, kind, "Div"
    ),
    "MOD: it divides by zero": lambda net: net.add("FLOOR_MOD", [net.fed("int32", np.int32([[0]]))] * 2, "int32"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_values_that_litert_refuses(host, tmp_path, words):
    net = Drawn("int8", 0)
    model = loaded(tmp_path, content := net.finished(REFUSED[words](net)))
    with pytest.raises(RuntimeError):
        models.every_tensor(content, [], *net.batches)
    with pytest.raises(ValueError, match=words):
        model(*net.batches)


@pytest.mark.parametrize(("operator", "result"), [("SQUARE", "int8"), ("RELU", "float32"), ("MAXIMUM", "int16")])
def test_types_that_have_no_kernel_are_named_on_loading(host, tmp_path, operator, result):
    net = Drawn("int8", 0)
    with pytest.warns(UserWarning, match=f"{operator} .*int8"):
        loaded(tmp_path, net.finished(net.add(operator, [net.given()] * 2, net.kind(storage=result))))


def test_small_quotients(host, tmp_path):
    net, grid, result = Drawn("int8", 0), qa.QType("int8", 0.05), qa.QType("int8", 0.3)
    a, b = np.int8(np.meshgrid(range(-128, 128), range(1, 128)))
    model = loaded(tmp_path, net.finished(net.add("DIV", [net.input(grid, a.shape) for _ in "ab"], result, "Div")))
    exact = np.clip(a / b / 0.3, -128, 127)
    assert abs(model(a, b, rounding="half_even").codes - exact).max() < 0.501
    assert abs(model(a, b).codes - exact).max() < 0.501


def composite(is_endless):
    """The first graph calls the second twice."""
    net, body = Drawn("float32", 0), Drawn("float32", 0)
    body.model, x = net.model, net.given()

    def call(graph, x):
        y, step = graph.add("STABLEHLO_COMPOSITE", [x], "float32"), graph.graph.operators[-1]
        step.builtinOptions2Type = models.schema.BuiltinOptions2.StableHLOCompositeOptions
        step.builtinOptions2 = models.filled(
            "StableHLOCompositeOptions", name="a", decompositionSubgraphIndex=1, compositeAttributes=[0, 0, 1]
        )
        return y

    y = body.add("MUL", [body.add("TANH", [body.given()], "float32"), F32(3)], "float32", "Mul")
    body.graph.outputs = [call(body, y) if is_endless else y]
    net.model.subgraphs.append(body.graph)
    return net.finished(call(net, call(net, x))), net.batches[0]


def test_composite_operators_become_their_layers(host, tmp_path):
    content, x = composite(False)
    model = loaded(tmp_path, content)
    assert [layer.operator for layer in model.layers] == ["TANH", "MUL"] * 2
    np.testing.assert_allclose(model(x).codes.reshape(x.shape), 3 * np.tanh(3 * np.tanh(x)), 1e-6)
    with pytest.raises(ValueError, match="nest"):
        loaded(tmp_path, composite(True)[0])


def test_a_mask_given_once_serves_the_batch(host, tmp_path):
    net = Drawn("float32", 0)
    mask = net.add("CAST", [net.given("int32")], "float32")
    model = loaded(tmp_path, net.finished(net.add("MUL", [mask, net.given()], "float32", "Mul")))
    mask, x = net.batches[0][0], net.batches[1]
    np.testing.assert_array_equal(model(mask, x).codes.reshape(x.shape), F32(mask) * x)


def test_vectors_of_tokens_floats_and_weights_that_are_computed(host, tmp_path):
    net = Drawn("int8", 0)
    x = net.add("GATHER", [net.codes("float32", (5, 4)), net.places(5, (3,))], "float32", "Gather")
    x = net.add("FULLY_CONNECTED", [x, net.codes("float32", (4, 4)), None], "float32", "FullyConnected")
    x = net.add("GELU", [net.add("QUANTIZE", [x], net.kind(40))], kind := net.kind(40), "Gelu")
    bias = qa.QArray(np.int32([1, 2, 3]), kind.scale**2)
    x = net.add(
        "SUM", [net.add("FULLY_CONNECTED", [x, x, bias], net.kind(900), "FullyConnected"), [0]], kind, "Reducer"
    )
    (path := tmp_path / "model.tflite").write_bytes(net.finished(x))
    python("-m", "qarray", "vectors", path, "--out", out := tmp_path / "vectors", "--count", "2")
    gelu, dense = ({x.stem: np.load(x) for x in out.glob(f"00{i}*/*.npy")} for i in (3, 4))
    steps = gelu["output"].astype(int) - kind.offset
    np.testing.assert_array_equal(gelu["table"][gelu["input"].astype(int) + 128].clip(steps.min(), steps.max()), steps)
    steps = steps.reshape(2, 3, 4)
    np.testing.assert_array_equal(dense["accumulators"].reshape(2, 3, 3), steps @ steps.swapaxes(1, 2) + bias.codes)
    assert "weights" not in dense


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in CASES if case[0] in sys.argv[2:] or not sys.argv[2:]):
            for seed in range(int(sys.argv[1])):
                check(folder, *case, seed)
            print(*case, "agrees")
