"""The strategies find planted bugs with Hypothesis's default settings, and shrink them to a few elements.

Run as a script, this measures how often they do: `python tests/testing/test_testing_bugs.py SEEDS [BUG...]`.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

sys.path.append(str(Path(__file__).parents[1]))

import truth

import qarray as qa
from qarray import testing
from qarray.testing import assert_codes_equal, assert_within_steps, conv2d_operands, matmul_operands, quantize_operands

# As Hypothesis comes, less what depends on the clock.
DEFAULTS = settings(max_examples=100, derandomize=False, deadline=None, suppress_health_check=[HealthCheck.too_slow])
SHRINKING = (Phase.generate, Phase.shrink)


def product(a, b, bug):
    """Multiplies raw codes in pairs, as x86 does, and takes the offsets out afterwards."""
    x, y, k = a.codes.astype(np.int64), b.codes.astype(np.int64), a.shape[1]
    za, zb = int(a.offset), -int(b.offset) if bug == "offset's sign" else int(b.offset)
    even = k - k % 2
    pairs = x[:, 0:even:2, None] * y[0:even:2] + x[:, 1:even:2, None] * y[1:even:2]
    if bug == "16-bit saturation" and (a.qtype.storage, b.qtype.storage) == ("uint8", "int8"):
        pairs = pairs.clip(-32768, 32767)  # pmaddubsw
    acc = pairs.sum(1)
    if bug != "odd-K tail":
        acc += x[:, even:] @ y[even:]
    return acc - zb * x.sum(1, keepdims=True) - za * y.sum(0) + k * za * zb


def quantizer(x, qtype, bug):
    scale, offset = truth.parameters(qtype, x.shape)
    t = (x / scale).astype(np.float64)
    whole = np.trunc(t + np.copysign(0.5, t)) if bug == "tie rule" else np.rint(t)
    return (whole + offset).clip(*truth.limits(qtype.storage)).astype(np.int64)


def convolution(x, w, bug, padding, **geometry):
    margins = [(0, 0), (0, 0), *((n, n) for n in padding)]
    padded = np.pad(x.codes.astype(np.int64), margins, constant_values=0 if bug == "padding" else x.offset)
    return truth.convolution(padded - x.offset, truth.steps(w), **geometry)


def check_product(bug, a, b):
    assert_codes_equal(product(a, b, bug), a @ b)


def check_quantizer(bug, x, qtype):
    assert_codes_equal(quantizer(x, qtype, bug), qa.quantize(x, qtype), unrounded=x)


def check_convolution(bug, x, w, geometry):
    assert_codes_equal(convolution(x, w, bug, **geometry), qa.nn.conv2d(x, w, **geometry))


def check_first_terms(bug, a, b):
    assert not (a.shape[1] > 1 and abs(a.codes[:, :2].astype(int) @ b.codes[:2]).max() > 32767)


def dense(call, bug):
    """A linear layer or a convolution on rows of codes, with the output stage of LiteRT's convolutions."""
    x, w, zero = call.x.codes.astype(np.int64), truth.steps(call.w), int(call.x.offset)
    if call.function is qa.nn.conv2d:
        margins = [(0, 0), (0, 0), *((n, n) for n in call.padding)]
        x = np.pad(x, margins, constant_values=0 if bug == "a layer's padding" else zero)
        geometry = {"groups": call.groups, "stride": call.stride, "dilation": call.dilation}
        sums = np.moveaxis(truth.convolution(x - zero, w, **geometry), 1, -1)
    elif bug == "a layer's pairs":
        terms = np.pad((x + 128)[:, None] * w, ((0, 0), (0, 0), (0, x.shape[1] % 2)))
        sums = (terms[..., ::2] + terms[..., 1::2]).clip(-32768, 32767).sum(2) - (zero + 128) * w.sum(1)
    else:
        count = x.shape[1] // 4 * 4 if bug == "a layer's tail" and x.shape[1] > 4 else None
        sums = (x - zero * (bug != "a layer's offset"))[:, :count] @ w[:, :count].T
    ratio = np.float64(call.x.scale) * call.w.scale / call.qtype.scale
    sums = sums + call.bias.codes
    if call.function is qa.nn.linear and bug != "rounding twice":
        steps = np.trunc(sums * ratio + np.copysign(0.5, sums))
        return (steps + call.qtype.offset).clip(-128, 127).astype(np.int8)
    multiplier, shift = qa.lowp.quantize_multiplier(ratio)
    shift = np.maximum(shift, 0) if bug == "no left shift" else shift
    stage = {"multiplier": multiplier, "shift": shift, "offset": call.qtype.offset, "dtype": "int8"}
    found = qa.lowp.output_stage(np.int32(sums), **stage)
    return found if call.function is qa.nn.linear else np.moveaxis(found, -1, 1)


def check_layer(bug, call):
    assert_codes_equal(dense(call, bug), call)


def check_rounding(bug, call):
    """Another runtime's."""
    found = call(rounding={"a pool's ties": "half_even", "XNNPACK's sum": "xnnpack", "one rounding": "single"}[bug])
    assert_codes_equal(found.codes, call)


def litert(strategy, **options):
    return strategy(rounding="litert", **options).map(lambda call: (call,))


def check_sum(bug, layer):
    assert_codes_equal(layer(b=qa.QArray(layer.b.codes, layer.b.scale, layer.a.offset)).codes, layer)


# The strategy, the check, the fewest elements in which the operands can show it, and what the failure says.
BUGS = {
    "16-bit saturation": (matmul_operands(), check_product, 4, ""),
    "tie rule": (quantize_operands(), check_quantizer, 1, "half_away"),
    "offset's sign": (matmul_operands(), check_product, 2, ""),
    "odd-K tail": (matmul_operands(), check_product, 2, ""),
    "padding": (conv2d_operands(), check_convolution, 2, ""),
    "the first two terms": (matmul_operands(), check_first_terms, 4, ""),
    "a layer's tail": (litert(testing.linear_layers), check_layer, 10, "a dropped tail: the last 1 of 5"),
    "a layer's pairs": (litert(testing.linear_layers), check_layer, 4, "saturating pairs"),
    "a layer's offset": (litert(testing.linear_layers), check_layer, 2, "a wrong offset: the input's, left out"),
    "a layer's padding": (litert(testing.conv2d_layers), check_layer, 2, "wrong padding: code 0"),
    "no left shift": (litert(testing.conv2d_layers), check_layer, 2, ""),
    "rounding twice": (litert(testing.linear_layers), check_layer, 2, "rounding twice"),
    "one rounding": (litert(testing.accumulators), check_rounding, 1, "rounding='single'"),
    "XNNPACK's sum": (litert(testing.elementwise_layers, function=qa.add), check_rounding, 2, "rounding='xnnpack'"),
    "the other's offset": (litert(testing.elementwise_layers, function=qa.add), check_sum, 2, "b has that of a"),
    "a pool's ties": (
        litert(testing.pool_layers, function=qa.nn.avg_pool2d),
        check_rounding,
        2,
        "rounding='half_even'",
    ),
}


def search(strategy, check, bug, number, phases=SHRINKING):
    """The last operands that failed, which are the smallest; or None."""
    failed = [None]

    @seed(number)
    @settings(DEFAULTS, phases=phases, database=None)
    @given(strategy)
    def run(operands):
        try:
            check(bug, *operands)
        except AssertionError:
            failed[0] = operands
            raise

    try:
        run()
    except AssertionError:
        assert failed[0] is not None
    return failed[0]


def elements(operands):
    if isinstance(operands[0], testing.Call):
        operands = [getattr(operands[0], name, None) for name in "xwabq"]
    return sum(getattr(operand, "size", 0) for operand in operands)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_shrunk(host, bug):
    strategy, check, fewest, words = BUGS[bug]
    operands = search(strategy, check, bug, 0)
    assert operands is not None
    if elements(operands) > fewest:  # now and then shrinking stops short, since a bias follows the first row
        operands = search(strategy, check, bug, 1)
    assert elements(operands) == fewest
    with pytest.raises(AssertionError, match=words or None):
        check(bug, *operands)


@pytest.mark.parametrize("strategy", [testing.linear_layers, testing.conv2d_layers])
def test_a_correct_layer_passes(host, strategy):
    assert search(litert(strategy), check_layer, None, 0, [Phase.generate]) is None


@pytest.mark.parametrize(
    ("kind", "rounding"),
    [
        ("linear_layers", "half_even"),
        ("linear_layers", "pytorch"),
        ("conv2d_layers", "litert"),
        ("conv2d_layers", "onnxruntime"),
        ("elementwise_layers", "xnnpack"),
        ("pool_layers", "litert"),
    ],
)
def test_drawn_layers_are_seldom_saturated_or_zero_and_print_as_source(host, kind, rounding):
    dull = []

    def check(_, call):
        found, ends = call(), truth.limits(call.qtype.storage)
        dull.append(np.isin(found.codes, [*ends, found.offset]).all())
        if "too large" not in repr(call):
            assert_codes_equal(eval(repr(call), {**vars(qa), "Call": testing.Call, "qa": qa})(), found)

    strategy = getattr(testing, kind)(rounding=rounding).map(lambda call: (call,))
    assert search(strategy, check, None, 0, [Phase.generate]) is None
    assert np.mean(dull) < (0.1 if kind[:4] in ("line", "conv") else 0.5)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_an_activation_leaves_most_layers_worth_testing(host, activation):
    dull = []

    def check(_, call):
        dull.append(np.isin(call().codes, qa.quantize([0, 6, np.inf], call.qtype).codes).all())

    assert search(litert(testing.linear_layers, activation=activation), check, None, 0, [Phase.generate]) is None
    assert np.mean(dull) < 0.2


def test_a_pattern_is_named_without_the_operands():
    expected = np.arange(40).reshape(4, 10)
    for actual, words in ((expected * (np.arange(10) < 8), "dropped tail.*last 2"), (expected + 3, "offset.*by 3")):
        with pytest.raises(AssertionError, match=words):
            assert_codes_equal(actual, expected)


def test_dense_data_shrinks_around_a_rare_pair_of_codes():
    def check(_, a, b):
        assert not ((a.codes == 93).any(0) & (b.codes == 41).any(1)).any()

    qtype = qa.QType("uint8", 1)
    strategy = matmul_operands(a_qtype=qtype, b_qtype=qtype, views=False)
    found = (search(strategy, check, None, number) for number in range(9))
    assert elements(next(filter(None, found))) <= 8


@pytest.mark.parametrize(
    ("strategy", "check"),
    [
        (matmul_operands(), check_product),
        (quantize_operands(), check_quantizer),
        (conv2d_operands(), check_convolution),
    ],
    ids=["matmul", "quantize", "conv2d"],
)
def test_correct_kernels_pass_and_no_example_waits_for_a_compiler(strategy, check):
    """A first launch takes longer than Hypothesis's deadline, so under "auto" the host must do all the work."""

    def with_arithmetic(bug, *operands):
        check(bug, *operands)
        q = operands[0] if isinstance(operands[0], qa.QArray) else qa.quantize(operands[0], "uint8")
        assert_within_steps(q + q[::-1], truth.values(q) + truth.values(q)[::-1])

    with qa.options(device="auto"), qa.trace() as ran:
        assert search(strategy, with_arithmetic, None, 0, [Phase.generate]) is None
    assert len(ran.events) > 100 and {event.device for event in ran.events} == {"numpy"}


if __name__ == "__main__":
    for bug, (strategy, check, *_) in BUGS.items():
        if sys.argv[2:] and bug not in sys.argv[2:]:
            continue
        found = [search(strategy, check, bug, number) for number in range(int(sys.argv[1]))]
        sizes = sorted(elements(operands) for operands in found if operands is not None)
        print(
            f"{bug}: found {len(sizes)} of {len(found)}; shrunk to {np.unique(sizes, return_counts=True)}", flush=True
        )
