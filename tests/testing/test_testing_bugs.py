"""The strategies find planted bugs with Hypothesis's default settings, and shrink them to a few elements.

Run as a script, this measures how often they do: `python tests/test_testing_bugs.py SEEDS`.
"""

import sys

import numpy as np
import pytest
import truth
from hypothesis import HealthCheck, Phase, given, seed, settings

import qarray as qa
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


# The strategy, the check, and the most elements that the shrunk operands may have between them.
BUGS = {
    "16-bit saturation": (matmul_operands(), check_product, 4),
    "tie rule": (quantize_operands(), check_quantizer, 1),
    "offset's sign": (matmul_operands(), check_product, 2),
    "odd-K tail": (matmul_operands(), check_product, 2),
    "padding": (conv2d_operands(), check_convolution, 2),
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
    return sum(getattr(operand, "size", 0) for operand in operands)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_shrunk(host, bug):
    strategy, check, most = BUGS[bug]
    operands = search(strategy, check, bug, 0)
    assert operands is not None and elements(operands) <= most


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
    for bug, (strategy, check, _) in BUGS.items():
        found = [search(strategy, check, bug, number) for number in range(int(sys.argv[1]))]
        sizes = sorted(elements(operands) for operands in found if operands is not None)
        print(
            f"{bug}: found {len(sizes)} of {len(found)}; shrunk to {np.unique(sizes, return_counts=True)}", flush=True
        )
