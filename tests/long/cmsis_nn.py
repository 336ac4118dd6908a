"""Tests CMSIS-NN with qarray.testing: as it is, and with bugs planted in a copy. It needs gcc.

    python tests/long/cmsis_nn.py CHECKOUT [--seeds 50] [--bug-seeds 5] [NAME...]

CHECKOUT is a clone of github.com/ARM-software/CMSIS-NN, which is only read. A NAME chooses the properties and bugs that
have it in theirs. The bindings do no arithmetic: every number is one of a drawn call's `parameters`.
"""

import argparse
import ctypes
import functools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import qarray as qa
from qarray import nn, testing

FOLDERS = ["BasicMath", "Convolution", "FullyConnected", "NNSupport", "Pooling", "Softmax"]


def compiled(root, sources, library, *objects):
    """A file of the first sources takes the place of the same file in `objects`."""
    flags = ["-O1", "-fPIC", "-w", f"-I{root}/Include"]
    subprocess.run(["gcc", *flags, "-c", *sources], cwd=library.parent, check=True)
    made = {path.name: path for path in (*objects, *library.parent.glob("*.o"))}
    subprocess.run(["gcc", "-shared", "-Wl,-Bsymbolic", "-o", library, *made.values()], check=True)
    return ctypes.CDLL(library)


def sources_of(root):
    paths = [path for name in FOLDERS for path in (root / f"Source/{name}Functions").glob("*.c")]
    return [path for path in paths if not re.search("_f16|_f32|_flt|lstm|svdf", path.name)]


def ints(*numbers):
    """One of CMSIS-NN's structures of int32."""
    return (ctypes.c_int32 * len(numbers))(*numbers)


def pointers(*items):
    """One of its structures of pointers, which may end with an integer."""
    return (ctypes.c_void_p * len(items))(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in items))


def tiles(*pairs):
    """It has the width first."""
    return [n for pair in pairs for n in pair[::-1]]


SCRATCH = np.zeros(1 << 20, np.int8)
CONTEXT = pointers(SCRATCH, SCRATCH.size)


def run(function, *arguments):
    status = function(*(x.ctypes if isinstance(x, np.ndarray) else x for x in arguments))
    if status and not function.__name__.startswith(("arm_softmax_s8", "arm_softmax_u8")):  # those give none
        raise RuntimeError(f"{function.__name__} gave status {status}")


def room_for(call):
    return np.zeros(call().shape, call.qtype.storage)


def suffix(q):
    return {"int8": "s8", "uint8": "u8", "int16": "s16"}[q.qtype.storage]


def bias_of(call):
    return call.bias.codes.astype(np.int64 if suffix(call.x) == "s16" else np.int32)


def convolution(library, call, is_depthwise=False):
    p, out, bias = call.parameters, room_for(call), bias_of(call)
    w = call.w.transpose((1, 2, 3, 0) if is_depthwise else (0, 2, 3, 1)).codes
    each = [len(call.w) // call.groups] * is_depthwise
    run(
        getattr(library, f"arm_{'depthwise_conv' if is_depthwise else 'convolve'}_wrapper_{suffix(call.x)}"),
        CONTEXT,
        ints(p.input_offset, p.output_offset, *each, *tiles(p.stride, p.padding, p.dilation), *p.clamp),
        pointers(p.multiplier, p.shift),
        *(ints(*call.x.shape), call.x.codes, ints(*w.shape), w, ints(1, 1, 1, len(bias))),
        pointers(bias, 0) if suffix(call.x) == "s16" and not is_depthwise else bias,
        *(ints(*out.shape), out),
    )
    return out


def dense(library, call):
    p, out, (outputs, depth) = call.parameters, room_for(call), call.w.shape
    is_wide = suffix(call.x) == "s16"
    run(
        library.arm_fully_connected_s16 if is_wide else library.arm_fully_connected_wrapper_s8,
        CONTEXT,
        ints(p.input_offset, p.filter_offset, p.output_offset, *p.clamp),
        ints(p.multiplier[0], p.shift[0]) if is_wide else pointers(p.multiplier, p.shift, call.w.scale.ndim),
        *(ints(len(out), 1, 1, depth), call.x.codes, ints(depth, 1, 1, outputs), call.w.codes),
        *(ints(1, 1, 1, outputs), bias_of(call), ints(len(out), 1, 1, outputs), out),
    )
    return out


def elementwise(library, call):
    p, out = call.parameters, room_for(call)
    if call.function is qa.add:
        first = p.input1_offset, p.input1_multiplier, p.input1_shift
        inputs = *first, p.input2_offset, p.input2_multiplier, p.input2_shift, p.left_shift
    else:
        inputs = p.input1_offset, p.input2_offset
    function = getattr(library, f"arm_elementwise_{call.function.__name__[:3]}_{suffix(call.a)}")
    run(function, call.a.codes, call.b.codes, *inputs, out, p.output_offset, p.multiplier, p.shift, *p.clamp, out.size)
    return out


def pool(library, call):
    p, out = call.parameters, room_for(call)
    run(
        getattr(library, f"arm_{'avgpool' if call.function is nn.avg_pool2d else 'max_pool'}_{suffix(call.x)}"),
        *(CONTEXT, ints(*tiles(p.stride, p.padding), *p.clamp), ints(*call.x.shape), call.x.codes),
        *(ints(1, *p.kernel_size, 1), ints(*out.shape), out),
    )
    return out


def softmax(library, call):
    p, out = call.parameters, room_for(call)
    tables = [p.powers.astype(np.int16), p.inverses.astype(np.int16)] if suffix(call.x) == "s16" else []
    function = getattr(library, f"arm_softmax_{suffix(call.x)}" + "_s16" * (out.itemsize > call.x.codes.itemsize))
    run(function, call.x.codes, *out.shape, p.multiplier, p.shift, pointers(*tables) if tables else p.diff_min, out)
    return out


HOW = {"rounding": "cmsis-nn"}
FUSED = HOW | {"activation": st.sampled_from([None, None, "relu", "relu6"])}
IMAGES, WIDTHS = {"layout": "NHWC"}, st.sampled_from(["int8", "int16"])
depthwise = functools.partial(convolution, is_depthwise=True)
PROPERTIES = {
    "convolution": (testing.conv2d_layers(**FUSED, **IMAGES), convolution),
    "depthwise": (testing.conv2d_layers(channels=1, groups=st.integers(1, 9), **FUSED, **IMAGES), depthwise),
    "dense": (testing.linear_layers(**FUSED), dense),
    "add": (testing.elementwise_layers(function=qa.add, **FUSED), elementwise),
    "multiply": (testing.elementwise_layers(function=qa.multiply, **FUSED), elementwise),
    "pool": (testing.pool_layers(**HOW, **IMAGES), pool),
    "softmax": (testing.softmax_layers(**HOW), softmax),
    "wide convolution": (testing.conv2d_layers(x_qtype="int16", groups=1, **FUSED, **IMAGES), convolution),
    "wide dense": (testing.linear_layers(x_qtype="int16", w_qtype=qa.QType("int8"), **FUSED), dense),
    "wide add": (testing.elementwise_layers(function=qa.add, storage="int16", **FUSED), elementwise),
    "wide pool": (testing.pool_layers(qtype="int16", **HOW, **IMAGES), pool),
    "wide softmax": (testing.softmax_layers(storage=WIDTHS, qtype="int16", **HOW), softmax),
}

# The property, the file, the last of some text in it and what replaces that, and the words that name the cause.
SUPPORT = "Include/arm_nnsupportfunctions.h"
BUGS = {
    "neighbour's multiplier": (
        *("convolution", "Source/ConvolutionFunctions/arm_nn_mat_mult_kernel_s8_s16.c"),
        *("(ch_0_out_0, *out_mult,", "(ch_0_out_0, out_mult[-(output_ch > 1)],"),
        "the last odd channel uses its neighbour's multiplier",
    ),
    "negative ties": (
        *("convolution", SUPPORT, "threshold++;", ";"),
        "a wrong shift: it rounds negative ties up",
    ),
    "negative ties in dense": ("dense", SUPPORT, "threshold++;", ";", "a wrong shift: it rounds negative ties up"),
    "negative ties in add": ("add", SUPPORT, "threshold++;", ";", "a wrong shift: it rounds negative ties up"),
    "no left shift": (
        *("dense", SUPPORT, "#define LEFT_SHIFT(_shift) (_shift > 0 ? _shift : 0)", "#define LEFT_SHIFT(_shift) 0"),
        "a wrong shift: one to the left is left out",
    ),
    "padding with code 0": (
        *("convolution", "Source/ConvolutionFunctions/arm_convolve_s8.c", "(int8_t)-input_offset", "0"),
        "wrong padding: code 0",
    ),
    "a leftover row's offset": (
        *("dense", "Source/NNSupportFunctions/arm_nn_vec_mat_mult_t_per_ch_s8.c", " + lhs_offset", ""),
        "a wrong offset: the input's, left out",
    ),
    "a leftover row's last term": (
        *("dense", "Source/NNSupportFunctions/arm_nn_vec_mat_mult_t_per_ch_s8.c"),
        *("rhs_cols_idx < rhs_cols;", "rhs_cols_idx < (rhs_cols & ~1);"),
        "a dropped tail",
    ),
    "the second offset": (
        *("add", "Source/BasicMathFunctions/arm_elementwise_add_s8.c", "+ input_2_offset", "- input_2_offset"),
        "a wrong offset: that of b, with the wrong sign",
    ),
    "a truncated mean": (
        *("pool", "Source/PoolingFunctions/arm_avgpool_s8.c"),
        *("sum > 0 ? (sum + count / 2) / count : (sum - count / 2) / count", "sum / count"),
        "a wrong division: it rounds towards zero",
    ),
    "padding in the count": (
        *(
            "pool",
            "Source/PoolingFunctions/arm_avgpool_s8.c",
            "sum = sum > 0",
            "count = kernel_x * kernel_y; sum = sum > 0",
        ),
        "wrong padding: code 0",
    ),
    "a short sum of powers": (
        *("softmax", "Source/SoftmaxFunctions/arm_nn_softmax_common_s8.c"),
        *("sum += DIV_POW2(", "sum += (col == row_size - 1 && sum ? 0 : 1) * DIV_POW2("),
        "the last power is left out of the sum",
    ),
    "a truncated share": (
        *("softmax", "Source/SoftmaxFunctions/arm_nn_softmax_common_s8.c"),
        "#define ACCUM_BITS 12",
        "#define ACCUM_BITS 12\n#define DIV_POW2(x, n) ((n) == 12 ? arm_nn_divide_by_power_of_two(x, 12) : (x) >> (n))",
        "a wrong shift: it rounds down",
    ),
}


def failure(library, name, number):
    """The message of the shrunk failure, from Hypothesis's usual 100 examples; or None."""
    strategy, kernel = PROPERTIES[name]

    @seed(number)
    @settings(
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(strategy)
    def test(layer):
        testing.assert_codes_equal(kernel(library, layer), layer)

    try:
        test()
    except AssertionError as error:
        return "\n".join([str(error), *error.__notes__])
    return None


def planted(root, folder, bug, objects):
    """A library from a copy of the sources with that bug."""
    _, file, right, wrong, _ = BUGS[bug]
    for part in ("Include", "Source"):
        shutil.copytree(root / part, folder / part)
    before, found, after = (folder / file).read_text().rpartition(right)
    if not found:
        raise SystemExit(f"{file} lacks {right!r}, so {bug!r} cannot be planted in this release")
    (folder / file).write_text(before + wrong + after)
    users = [x for x in sources_of(folder) if "_s8" in x.name and "arm_nn_requantize" in x.read_text()]
    return compiled(folder, users if file == SUPPORT else [folder / file], folder / "planted.so", *objects)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--bug-seeds", type=int, default=5)
    asked = parser.parse_intermixed_args()
    if not (root := asked.checkout.resolve()).joinpath(SUPPORT).is_file():
        parser.error(f"{root} is not a checkout of CMSIS-NN: it lacks {SUPPORT}")
    properties, bugs = ([x for x in table if any(n in x for n in asked.names or [""])] for table in (PROPERTIES, BUGS))
    if not properties + bugs:
        parser.error(f"no property or bug is named {asked.names}")
    faults = []
    with tempfile.TemporaryDirectory() as scratch, qa.options(device="numpy"):
        library = compiled(root, sources_of(root), Path(scratch) / "cmsis-nn.so")
        for name in properties if asked.seeds else ():
            failed = [*filter(None, (failure(library, name, number) for number in range(asked.seeds)))]
            print(
                f"{name}: passes {asked.seeds - len(failed)} of {asked.seeds} seeds", *failed[:1], sep="\n", flush=True
            )
            faults += failed
        for index, bug in enumerate(bugs if asked.bug_seeds else ()):
            copy = planted(root, Path(scratch) / str(index), bug, [*Path(scratch).glob("*.o")])
            found = [*filter(None, (failure(copy, BUGS[bug][0], number) for number in range(asked.bug_seeds)))]
            causes = [re.findall(r"^  (.*)", x.partition("Likely causes:")[2].split("\nFa")[0], re.M) for x in found]
            named = [x for x in causes if any(BUGS[bug][-1] in line for line in x)]
            alone = sum(len(x) == 1 for x in named)
            others = [x for x in causes if x not in named or len(x) > 1]
            print(f"{bug}: found in {len(found)} of {asked.bug_seeds}, named in {len(named)}, alone in {alone}")
            print(*(f"    {x}" for x in (others or causes)[:2]), sep="\n", flush=True)
            faults += [bug] * (len(named) < asked.bug_seeds)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
