"""Every cell of the table against the runtime itself, on drawn grids and on ties.

Run as a script, this draws many more, on the device in force:
`python tests/_interop/runtimes/test_runtimes.py CASES [RUNTIME [OPERATOR]]`.
"""

import contextlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[2]))

from peers import theirs
from truth import untraced

import qarray as qa
from qarray._interop.runtimes import litert_elementary
from qarray._interop.runtimes.method import UnknownError
from qarray._interop.runtimes.table import RUNTIMES

F32 = np.float32
IN_MODELS = ("relu", "concatenate", "resize", "sum", "squared_difference", *litert_elementary.METHODS)
CELLS = [
    (name, op, types)
    for name, runtime in RUNTIMES.items()
    for op, methods in runtime.methods.items()
    for method in methods
    for types in method.signatures
    if op not in IN_MODELS and name != "cmsis-nn"  # tests/long/cmsis_nn.py has that
]


class Drawing:
    """A third of the cases have scales that are powers of two, or three times those, and so many ties."""

    def __init__(self, runtime, seed):
        self.runtime, self.rng, self.has_ties = runtime, np.random.default_rng(seed), seed % 3 == 1

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def scale(self, about, shape=()):
        scale = about * 2 ** self.rng.uniform(-1, 1, shape)
        return F32(2 ** np.rint(np.log2(scale)) * self.pick(1, 1, 1, 1.5) if self.has_ties else scale)

    def grid(self, storage, reach, is_symmetric=False):
        """It spans about that far to each side of its middle."""
        ends = np.iinfo(storage)
        offset = (ends.min + ends.max + 1) // 2
        if not is_symmetric and not (ends.bits > 8 and self.runtime == "litert"):
            offset = self.pick(offset + self.rng.integers(-40, 40), self.rng.integers(ends.min, ends.max + 1))
        return qa.QType(storage, self.scale(reach / 2 ** (min(ends.bits, 20) - 1)), offset)

    def array(self, storage, shape, reach=None, is_symmetric=False):
        grid = self.grid(storage, reach or 2 ** self.rng.uniform(0, 4), is_symmetric)
        ends = np.iinfo(storage)
        ends = max(ends.min, -(2**19)), min(ends.max, 2**19)
        return qa.QArray(self.rng.integers(*ends, shape, storage, endpoint=True), grid.scale, grid.offset)

    def weights(self, storage, shape, axis):
        """Without VNNI some runtimes sum pairs of products in 16 bits, which 7-bit weights cannot overflow."""
        most = 127 if self.runtime in ("litert", "xnnpack") else 63
        if storage == "uint8":
            return self.array(storage, shape, 1)
        layout = self.pick((), shape[axis : axis + 1]) if shape[axis] > 1 else ()
        codes = self.rng.integers(-most, most, shape, storage, endpoint=True)
        return qa.QArray(codes, self.scale(1 / most, layout), axis=axis if layout else None)

    def window(self, size):
        stride = self.pick((1, 1), (2, 2), (2, 1), (1, 3))
        padding = tuple(self.rng.integers(n // 2 + 1) for n in size)
        return {"stride": stride, "padding": padding if self.runtime == "pytorch" else self.pick("same", "valid")}

    def activation(self):
        choices = {"onnxruntime": [], "pytorch": ["relu"]}.get(self.runtime, ["relu", "relu6", (-1, 1)])
        return {"activation": self.pick(None, None, *choices)}


def drawn(runtime, op, types, seed):
    """The operands, the result's grid, and the options."""
    name, runtime = runtime, "litert" if runtime in ("litert-default", "tflite-micro") else runtime
    draw, (kind, *kinds, result), options = Drawing(runtime, seed), types, {}
    rng, sides = draw.rng, [int(n) for n in draw.rng.integers(5, 14, 2)]
    if op == "quantize":
        grid = draw.grid(result, 2 ** rng.uniform(-3, 5))
        ends = np.iinfo(result)
        if seed % 4 == 3 and name in ("litert", "litert-default", "onnxruntime"):
            grids = [draw.grid(result, 2 ** rng.uniform(-3, 5)) for _ in range(3001)]
            grid = qa.QType(result, [x.scale for x in grids], [x.offset for x in grids], axis=1)
        ties = F32((rng.integers(ends.min - 9, ends.max + 9, 3001) - grid.offset + 0.5) * grid.scale)
        ties = ties[:3000] if name == "litert-default" and grid.axis is None else ties  # whole vectors
        return (
            [np.stack([ties, np.nextafter(ties, F32(9e9)), np.nextafter(ties, F32(-9e9)), ties * F32(0.9)])],
            grid,
            {},
        )
    if op in ("conv2d", "conv_transpose2d", "linear"):
        size, groups = draw.pick((1, 1), (3, 3), (2, 3), (5, 4)), draw.pick(1, 1, 11) if op == "conv2d" else 1
        channels, filters = (1, groups * draw.pick(1, 1, 2)) if groups > 1 else rng.integers(1, 20, 2)
        x = draw.array(kind, (301, channels * 3) if op == "linear" else (3, *sides, groups * channels))
        shape = {"linear": (filters, channels * 3), "conv2d": (filters, channels, *size)}.get(
            op, (channels, filters, *size)
        )
        w = draw.weights(kinds[0], shape, int(op == "conv_transpose2d"))
        if runtime == "litert" and (op, kind) == ("linear", "int8") and seed % 4 == 3:
            w = draw.array("int8", shape, 1)
        scale, most = x.scale * w.scale, 2 ** (np.iinfo(kind).bits + 6)
        arrays = [x, w, qa.QArray(rng.integers(-most, most, filters), scale, axis=0 if scale.ndim else None)]
        options = {} if op == "linear" else draw.window(size)
        options |= (
            {"groups": groups, "dilation": draw.pick((1, 1), (1, 1), (1 + (size[0] < 4), 1))} if op == "conv2d" else {}
        )
        options |= {} if op == "conv_transpose2d" and runtime != "litert" else draw.activation()
        if (name, op) == ("litert-default", "conv_transpose2d"):  # only a model tells that XNNPACK leaves the layer
            options["stride"] = tuple(map(min, options["stride"], size))
    elif op == "matmul":
        is_symmetric = runtime == "xnnpack" or (runtime, kind) == ("litert", "int16")
        is_symmetric = is_symmetric or (name == "litert-default" and seed % 2)
        b = draw.array(kinds[0], (3, sides[0], 19), None, is_symmetric)
        arrays = [
            draw.array(kind, (3, 67, sides[0])),
            qa.QArray(b.codes // (1 + (runtime == "onnxruntime")), b.scale, b.offset),
        ]
    elif op in ("add", "subtract", "multiply", "prelu"):
        shape = (67, 131) if runtime != "pytorch" else (67, 128)  # it rounds a last, partial vector otherwise
        shape = (67, 128) if name == "litert-default" else shape
        other = shape if runtime == "pytorch" else draw.pick(shape, shape, (67, 1), shape[1:])
        arrays = [draw.array(kind, shape), draw.array(kinds[0], other)]
        options = {} if op == "prelu" else draw.activation()
    elif op.endswith("pool2d"):
        size = draw.pick((2, 2), (3, 3), (2, 5), (4, 3), tuple(sides))
        arrays, options = [draw.array(kind, (3, *sides, 37))], {"kernel_size": size, **draw.window(size)}
        if op == "avg_pool2d":
            options["count_include_pad"] = runtime != "litert" and draw.pick(False, True)
        if op == "max_pool2d" or runtime != "onnxruntime":
            return arrays, arrays[0].qtype, options
    elif op == "mean":
        axes = draw.pick((1, 2), (1, 2), (3,), (0, 2)) if runtime == "litert" else (1, 2)
        arrays = [draw.array(kind, (9, *draw.pick(sides, (2, 2), (4, 2), (7, 7)), 67))]
        options = {"dim": axes, "keepdim": True}
    elif op == "softmax":
        arrays = [draw.array(kind, (301, draw.pick(1, 2, 10, 37, 300)), 2 ** rng.uniform(-1, 6))]
        options = {"beta": draw.pick(1, 1, 0.7)} if runtime == "litert" else {}
    else:
        x = draw.array(
            kind, 70000 if np.iinfo(kind).bits > 8 else 3072 if name in ("pytorch", "litert-default") else 3001
        )
        arrays, options = [x], {"negative_slope": draw.pick(0.01, 0.25, 0.3, -0.5)} if op == "leaky_relu" else {}
    if op == "softmax" or (
        op in ("sigmoid", "tanh")
        and (runtime in ("litert", "xnnpack") or (runtime, op) == ("pytorch", "tanh") or draw.pick(0, 1))
    ):
        ends = np.iinfo(result)
        is_centred = op == "tanh" or kind == "int16"
        offset = (ends.min + ends.max + 1) // 2 if is_centred else ends.min
        return arrays, qa.QType(result, 2.0 ** (is_centred - ends.bits), offset), options
    real = untraced(lambda: ours(None, op, arrays, "float32", **options))
    return arrays, draw.grid(result, max(float(abs(np.asarray(real)).max()), 0.01) * 0.8), options


def ours(runtime, op, arrays, qtype, **options):
    function, layout = getattr(qa.nn, op, None) or getattr(qa, op), {"layout": "NHWC"} if op.endswith("2d") else {}
    return function(*arrays, qtype=qtype, rounding=runtime or "half_even", **layout, **options)


def checked(runtime, op, types, seed):
    """Whether the runtime's codes are known for that case."""
    arrays, qtype, options = drawn(runtime, op, types, seed)
    try:
        found = ours(runtime, op, arrays, qtype, **options)
    except UnknownError:
        return False
    assert found.qtype == qtype
    if (expected := theirs(runtime, op, arrays, qtype, **options)) is not None:
        np.testing.assert_array_equal(found.codes, expected, f"{seed=} {options}", strict=True)
    return expected is not None


def named(cell):
    return "-".join((*cell[:2], *cell[2]))


@pytest.mark.parametrize("cell", CELLS, ids=named)
def test_every_cell(host, cell):
    assert sum(checked(*cell, seed) for seed in range(9)) >= 5


def test_the_default_interpreters_wide_kernels_are_not_the_reference_ones(host):
    """The operands lie on ties, which only operands of one shape round otherwise."""
    (a, b), qtype, options = drawn("litert-default", "add", ("int16",) * 3, 574)
    found = []
    for arrays in ([a, b], [a, np.broadcast_to(b, a.shape).copy()]):
        found.append(theirs("litert-default", "add", arrays, qtype, **options))
        np.testing.assert_array_equal(ours("litert-default", "add", arrays, qtype, **options).codes, found[-1])
    assert (found[0] != found[1]).any()
    with pytest.raises(ValueError, match="whose scale is not"):
        qa.nn.sigmoid(qa.QArray(np.int16([1]), 2**-12), rounding="litert-default")


@pytest.mark.parametrize("shape", [(9, 8, 7, 5), (9, 8, 7, 1), (99, 1, 1, 5)], ids=str)
def test_pytorchs_average_with_channels_first(host, shape):
    """An odd offset shows whether it is added before the ties are rounded or after."""
    x = qa.QArray(np.random.default_rng(0).integers(0, 256, shape, np.uint8), 0.037, 101)
    options = {"kernel_size": (2, 2), "stride": (1, 1), "padding": (1, 1), "count_include_pad": True, "layout": "NCHW"}
    found = qa.nn.avg_pool2d(x.transpose(0, 3, 1, 2).copy(), rounding="pytorch", **options).transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(found.codes, theirs("pytorch", "avg_pool2d", [x], x.qtype, **options))


@pytest.mark.parametrize(("size", "each", "has_bias"), [(3, 1, True), (5, 1, True), (3, 4, True), (3, 1, False)])
def test_pytorchs_convolution_of_many_groups(host, size, each, has_bias):
    """The formula for fewer groups is off in a few codes of a million."""
    draw, channels = Drawing("pytorch", size + each), 104 * each
    x, codes = draw.array("uint8", (4, 50, 50, channels), 4), draw.rng.integers(-63, 64, (channels, each, size, size))
    w = qa.QArray(codes, draw.scale(0.004, channels if has_bias else ()), storage="int8", axis=0 if has_bias else None)
    arrays, grid = [x, w, F32(draw.rng.normal(size=channels) * has_bias)], draw.grid("uint8", 4)
    options = {"stride": (1, 1), "padding": (size // 2,) * 2, "dilation": (1, 1), "groups": 104}
    expected = theirs("pytorch", "conv2d", arrays, grid, **options)
    np.testing.assert_array_equal(ours("pytorch", "conv2d", arrays, grid, **options).codes, expected)


# A cell for each kind of expression. A kernel takes about a second to compile, so the script runs the rest.
ON_A_DEVICE = [
    ("litert", "quantize", ("float32", "int8")),
    ("litert", "conv2d", ("int8",) * 3),
    ("litert", "linear", ("int16", "int8", "int16")),
    ("litert", "matmul", ("int16",) * 3),
    ("litert", "subtract", ("uint8",) * 3),
    ("litert", "avg_pool2d", ("int8",) * 2),
    ("litert", "softmax", ("int8",) * 2),
    ("litert", "softmax", ("int16",) * 2),
    ("litert", "tanh", ("int16",) * 2),
    ("xnnpack", "add", ("int8",) * 3),
    ("litert-default", "softmax", ("int8",) * 2),
    ("onnxruntime", "add", ("uint8",) * 3),
    ("onnxruntime", "avg_pool2d", ("uint8",) * 2),
]


@pytest.mark.parametrize("cell", ON_A_DEVICE, ids=named)
def test_on_a_device(opencl, cell):
    assert checked(*cell, 1) or checked(*cell, 4)


@pytest.mark.parametrize("cell", CELLS, ids=named)
def test_a_gpu_agrees_with_the_reference(cell):
    """A machine with a GPU may lack the runtimes."""
    if "gpu" not in qa.devices():
        pytest.skip("needs a GPU")
    for seed in (0, 1):
        arrays, qtype, options = drawn(*cell, seed)
        with contextlib.suppress(UnknownError):
            with qa.options(device="numpy"):
                expected = ours(*cell[:2], arrays, qtype, **options)
            with qa.options(device="gpu"), qa.trace() as ran:
                np.testing.assert_array_equal(ours(*cell[:2], arrays, qtype, **options).codes, expected.codes)
            assert {event.device for event in ran.events} == {"gpu"}


def test_the_manual_has_the_table():
    maker = runpy.run_path(str(Path(__file__).parents[3] / "docs/make_runtimes.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "run python docs/make_runtimes.py"


if __name__ == "__main__":
    for cell in (cell for cell in CELLS if list(cell[: len(sys.argv) - 2]) == sys.argv[2:]):
        known, faults = 0, []
        for seed in range(int(sys.argv[1])):
            try:
                known += checked(*cell, seed)
            except Exception as error:
                faults.append(" ".join(f"{type(error).__name__} {error}".split())[:230])
        print(f"{named(cell)}: {known} equal, {len(faults)} not", *faults[:2], sep="\n    ", flush=True)
