"""Drawn layers are ones that the runtime allows, their parameters drive a kernel, and a failure names one cause."""

import doctest
import inspect

import numpy as np
import peers
import pytest
import truth
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import qarray as qa
from qarray import nn, testing
from qarray.testing import Call, assert_codes_equal


def failure(strategy, check, count=100, number=0):
    """The message of the shrunk failure, or None."""

    @seed(number)
    @settings(max_examples=count, database=None, deadline=None, phases=[Phase.generate, Phase.shrink])
    @given(strategy)
    def run(layer):
        check(layer)

    try:
        run()
    except AssertionError as error:
        return str(error)
    return None


def causes(message):
    return [line.strip() for line in message.partition("Likely causes:\n")[2].splitlines()]


def scaled(x, multiplier, shift, has_bug=False):
    """As C does it: the left shift wraps in 32 bits."""
    x, right = (x << np.maximum(shift, 0)).astype(np.int32).astype(np.int64), np.maximum(-np.int64(shift), 0)
    high = (x * multiplier + 2**30) >> 31
    return (high + (1 << right >> 1) - ((high < 0) & (right > 0) & (not has_bug))) >> right


def kernel(call, bug=None):
    """It takes every number from the call's parameters."""
    p = call.parameters
    multiplier = np.array(p.multiplier)
    if call.function is qa.add:
        a, b = call.a.codes.astype(np.int64) + p.input1_offset, call.b.codes.astype(np.int64) + p.input2_offset
        sums = scaled(a << p.left_shift, p.input1_multiplier, p.input1_shift)
        sums = sums + scaled(b << p.left_shift, p.input2_multiplier, p.input2_shift)
    elif call.function is qa.requantize:
        sums = call.q.codes.astype(np.int64) + p.input_offset
    else:
        x, w = call.x.codes.astype(np.int64) + p.input_offset, call.w.codes.astype(np.int64) + p.filter_offset
        assert call.w.codes.min() >= -127
        if call.function is nn.linear:
            sums = x @ w.T
        else:
            x = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in p.padding)])
            sums = np.moveaxis(truth.convolution(x, w, groups=call.groups, stride=p.stride, dilation=p.dilation), 1, -1)
        sums = sums + call.bias.codes
        if bug == "neighbour" and len(w) % 2 and len(w) > 1:
            multiplier[-1] = multiplier[-2]
    steps = scaled(sums, multiplier, p.shift, bug == "ties")
    found = np.clip((steps + p.output_offset).astype(np.int32), *p.clamp)
    return np.moveaxis(found, -1, 1) if call.function is nn.conv2d else found


FUSED = {"activation": st.sampled_from([None, "relu", "relu6"])}


@pytest.mark.parametrize(
    ("strategy", "count"),
    [
        (testing.conv2d_layers(rounding="litert", **FUSED), 60),
        (testing.linear_layers(rounding="cmsis-nn", outputs=9, inputs=33, batch=2), 120),
        (testing.linear_layers(rounding="tflite-micro", qtype=qa.QType("int8", 2**-13), outputs=3), 20),
        (testing.elementwise_layers(rounding="tflite-micro", function=qa.add, **FUSED), 30),
        (testing.accumulators(rounding="litert", ratio=st.sampled_from([0.3, 0.99, 1, 300])), 40),
    ],
    ids=["conv2d", "linear", "a fine grid", "add", "sums"],
)
def test_a_kernel_of_32_bits_passes(host, strategy, count):
    assert failure(strategy, lambda layer: assert_codes_equal(kernel(layer), layer), count) is None


@pytest.mark.parametrize("runtime", ["litert", "litert-default", "tflite-micro"])
@pytest.mark.parametrize("strategy", [testing.softmax_layers, testing.activation_layers, testing.linear_layers])
def test_the_runtime_itself_passes(host, runtime, strategy):
    def check(call):
        given = {name: getattr(call, name) for name in ("beta", "negative_slope") if hasattr(call, name)}
        arrays = [call.x, call.w, call.bias] if call.function is nn.linear else [call.x]
        assert_codes_equal(peers.theirs(runtime, call.function.__name__, arrays, call.qtype, **given), call)

    assert failure(strategy(rounding=runtime), check, 25) is None


@pytest.mark.parametrize(
    ("bug", "words"),
    [("neighbour", "the last odd channel uses its neighbour's multiplier"), ("ties", "it rounds negative ties up")],
)
def test_a_shrunk_failure_names_one_cause(host, bug, words):
    strategy = testing.linear_layers(rounding="cmsis-nn")
    (cause,) = causes(failure(strategy, lambda layer: assert_codes_equal(kernel(layer, bug), layer)))
    assert words in cause and "perhaps" not in cause


def test_other_examples_rule_causes_out_within_one_run_only(host):
    def layer(bias):
        x = qa.QArray(np.int8([[1]]), 1)
        return Call(nn.linear, x, x, qa.QArray([bias], 1), qtype=qa.QType("int8", 4), rounding="litert")

    def named(wrong, biases):
        def check(first):
            for call in map(layer, biases):
                try:
                    assert_codes_equal(wrong(call), call)
                except AssertionError as error:
                    last = error
            raise last

        return causes(failure(st.none(), check))

    def to_even(call):
        return call(rounding="half_even").codes

    def short(call):
        return call(w=qa.QArray(np.int8([[0]]), 1)).codes

    assert len(named(to_even, [73])) > 1
    assert not any("tail" in cause for cause in named(to_even, [-75, 77, 73]))
    assert named(short, [-74, 73])[0].startswith("a dropped tail")
    assert len(named(to_even, [73])) > 1


def test_a_call_is_never_told_to_pass_unrounded(host):
    q = qa.QArray(np.int32([2, 5, 40]), 1)
    with pytest.raises(AssertionError, match=r"None of the usual mistakes.*look at the rounding") as caught:
        assert_codes_equal([0, 1, 11], Call(qa.requantize, q, qa.QType("int8", 4), rounding="litert"))
    assert "unrounded" not in str(caught.value)


def test_parameters_of_other_runtimes(host):
    x, w = qa.QArray(np.int8([[3]]), 0.5, 1), qa.QArray(np.int8([[1], [2]]), [0.5, 0.25], axis=0)
    call = Call(nn.linear, x, w, activation="relu6", qtype=qa.QType("int8", 0.125, -9), rounding="xnnpack")
    assert call.parameters.ratio.tolist() == [2, 1] and call.parameters.clamp == (-9, 39)
    x = qa.QArray(np.arange(-128, 128, dtype=np.int8), 0.05, 3)
    call = Call(nn.sigmoid, x, rounding="tflite-micro")
    truth.assert_equal(call.parameters.table, call().codes)
    with pytest.raises(ValueError, match="a runtime's name"):
        Call(nn.sigmoid, x).parameters  # noqa: B018
    with pytest.raises(ValueError, match="gives its sums"):
        Call(nn.linear, x[:1], w, rounding="litert").parameters  # noqa: B018


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (testing.softmax_layers(rounding="xnnpack"), "not known for softmax"),
        (testing.softmax_layers(classes=0), "classes must be at least 1"),
        (testing.activation_layers(storage="float16"), "integers of at most 16 bits"),
        (testing.activation_layers(storage="uint8", rounding="tflite-micro"), "it takes int8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(host, strategy, words):
    with pytest.raises(InvalidArgument, match=words):
        failure(strategy, id)


@pytest.mark.parametrize("name", testing.__all__)
def test_the_docstring_runs(host, name):
    text = inspect.getdoc(getattr(testing, name))
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {"np": np, "qa": qa}, name, None, 0))
    assert result.attempted and not result.failed
