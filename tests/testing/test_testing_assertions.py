import numpy as np
import pytest
import truth
from children import script
from truth import F32

import qarray as qa
from qarray.testing import assert_codes_equal, assert_within_steps

pytestmark = pytest.mark.usefixtures("host")

ODD = qa.QType("uint8", 2, 103)
TIES = np.arange(-15, 16, dtype=F32)


def failure(assertion, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **kwargs)
    return str(caught.value)


def named(message):
    """The explanations that a message lists."""
    return [line.strip() for line in message.splitlines() if line.startswith("  rounding")]


def test_codes_may_be_plain_integers():
    q = qa.QArray(np.uint8([[1, 255]]), 0.5, 3)
    for same in (q.copy(), q.codes, q.codes.astype(np.uint64), [[1, 255]]):
        assert_codes_equal(same, q)
        assert_codes_equal(q, same)
    assert_codes_equal(q[0, 1, ...], 255)
    assert_codes_equal(q[0, :0], [])
    assert "off by 256" in failure(assert_codes_equal, q.codes.astype(np.int8), q)
    assert f"off by {2**64 - 1}" in failure(assert_codes_equal, -(2**63), 2**63 - 1)


def test_a_failure_gives_the_count_the_worst_index_and_both_codes_and_values():
    expected = qa.QArray(np.uint8([[1, 2, 3], [4, 5, 6]]), [1, 0.5], [0, 1], axis=0)
    actual = np.uint8([[2, 2, 3], [4, 0, 8]])
    assert failure(assert_codes_equal, actual, expected).splitlines() == [
        "3 of 6 codes differ. The worst is at index (1, 1), off by 5:",
        "  actual:   code 0, value -0.5",
        "  expected: code 5, value 2",
    ]
    assert failure(assert_codes_equal, actual, expected, atol=2).startswith("1 of 6 codes differ by more than 2.")
    assert_codes_equal(actual, expected, atol=5)


@pytest.mark.parametrize("assertion", [assert_codes_equal, assert_within_steps])
def test_shapes_do_not_broadcast(assertion):
    message = failure(assertion, qa.QArray([[1], [1]], 1), [1, 1])
    assert "(2, 1)" in message and "(2,)" in message


def test_equal_codes_on_different_grids_fail():
    q = qa.QArray(np.int8([1, 2]), 0.5)
    assert_codes_equal(q, qa.QArray(np.int16([1, 2]), [0.5, 0.5], axis=0))
    for other in (qa.QArray(q.codes, 0.25), qa.QArray(q.codes, 0.5, 1)):
        assert f"expected: {other.qtype}" in failure(assert_codes_equal, q, other)


@pytest.mark.parametrize(
    ("actual", "expected"), [("half_away", "half_even"), ("acl", "half_even"), ("half_even", "half_away")]
)
def test_the_rounding_rule_is_named(actual, expected):
    codes, q = truth.quantized(TIES, ODD, actual), qa.quantize(TIES, ODD, rounding=expected)
    assert named(failure(assert_codes_equal, codes, q))[0] == f"rounding={actual!r} in place of {expected!r}"
    assert named(failure(assert_codes_equal, codes, q, unrounded=TIES)) == [f"rounding={actual!r}"]


def test_rounding_twice_is_named():
    acc, qtype = qa.QArray(np.arange(-20, 20), 0.25), qa.QType("int8", 1)
    codes = truth.output_stage(acc.codes, acc.scale, qtype, "gemmlowp")
    assert named(failure(assert_codes_equal, codes, acc.requantize(qtype), unrounded=acc)) == ["rounding='gemmlowp'"]
    assert named(failure(assert_within_steps, truth.on_grid(codes, qtype), acc)) == ["rounding='gemmlowp'"]


def test_common_mistakes_are_named():
    x, qtype = F32([45.5, -5, 5, -3.5, 1]), qa.QType("int8", 7)
    mistakes = {"as >> does": np.floor(x / 7), "as a cast does": np.trunc(x / 7), "1 / scale": np.rint(x * F32(1 / 7))}
    for name, steps in mistakes.items():
        found = named(failure(assert_codes_equal, steps.astype(int), qa.quantize(x, qtype), unrounded=x))
        assert any(name in line for line in found) and "rounding='half_even'" not in found


def test_rounding_is_not_blamed_without_evidence():
    q, away = qa.quantize(TIES, ODD), truth.quantized(TIES, ODD, "half_away")
    for codes in (q.codes + 1, q.codes - 1, away + (TIES == 2), away + 2 * (TIES == 0)):
        assert "round" not in failure(assert_codes_equal, codes, q).lower()
        assert "No rounding rule" in failure(assert_codes_equal, codes, q, unrounded=TIES)
    assert "round" not in failure(assert_codes_equal, away, qa.QArray(q.codes, 2, 103, storage="int32"))
    # These differences look like ties, but the values are not.
    assert not named(failure(assert_codes_equal, away, q, unrounded=q.dequantize()))
    one = failure(assert_codes_equal, [1], qa.QArray(np.int8([0]), 1))
    assert "cannot show" in one and not named(one)


@pytest.mark.parametrize("rounding", ["half_even", "acl", "half_away"])
@pytest.mark.parametrize("storage", truth.STORAGES)
def test_correct_rounding_is_within_half_a_step(storage, rounding):
    rng = np.random.default_rng(0)
    qtype = truth.random_qtype(rng, storage, (8, 90), 1, 32, offset=storage != "int32")
    scale, offset = truth.parameters(qtype, (8, 90))
    x = (truth.random_codes(rng, storage, (8, 90)).clip(max=truth.limits(storage)[1] - 1) - offset + 0.5) * scale
    assert_within_steps(truth.on_grid(truth.quantized(x, qtype, rounding), qtype), x)


def test_steps_are_each_elements_own():
    q = qa.QArray(np.int8([[10], [10]]), [8, 0.5], [0, 2], axis=0)
    assert failure(assert_within_steps, q, [[83], [4.375]]).splitlines()[:3] == [
        "1 of 2 values are more than 0.5 steps from the reference. "
        "The worst is at index (1, 0), off by 0.75 steps of 0.5:",
        "  actual:    code 10, value 4",
        "  reference: code 10.75, value 4.375",
    ]
    assert_within_steps(q, [[83], [4.375]], 0.75)
    assert "1 of 2" in failure(assert_within_steps, q, [[84.001], [4]])


def test_plain_codes_take_the_grid_of_the_reference():
    assert_within_steps(np.uint8([104]), qa.quantize([4], ODD), steps=1)
    assert "value 2" in failure(assert_within_steps, np.uint8([104]), qa.quantize([4], ODD))
    assert_within_steps(np.int32(3), 3.4)
    assert "off by 0.6 steps" in failure(assert_within_steps, np.int32(3), 3.6)


def test_values_that_no_code_can_hold():
    q = qa.QArray(np.int8([127, 0]), 1)
    for top in (200, np.inf):
        assert "saturated" in failure(assert_within_steps, q, [top, 0])
    assert "saturated" not in failure(assert_within_steps, q, [200, 9])
    assert "index (1,), off by nan" in failure(assert_within_steps, q, [127, np.nan])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: assert_codes_equal([1.0], q), TypeError, "actual must be a QArray or integer codes"),
        (lambda q: assert_codes_equal(q, q, atol=-1), ValueError, "atol"),
        (lambda q: assert_codes_equal(q, q, unrounded=[1, 2]), ValueError, "unrounded must have"),
        (lambda q: assert_codes_equal([1], [1], unrounded=[1]), TypeError, "needs a grid"),
        (lambda q: assert_within_steps([1.0], q), TypeError, "q must be"),
        (lambda q: assert_within_steps(q, ["1"]), TypeError, "reference"),
        (lambda q: assert_within_steps(q, q, np.nan), ValueError, "steps"),
        (lambda q: assert_within_steps(q, q, "1"), TypeError, "steps"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(qa.QArray([1], 1))


def test_without_hypothesis():
    shown = script(
        """
        import sys
        sys.modules["hypothesis"] = None
        from qarray.testing import assert_codes_equal
        try:
            assert_codes_equal([1], [2])
        except AssertionError as error:
            print(error)
        try:
            from qarray.testing import qarrays
        except ImportError as error:
            print(error)
        """
    )
    assert "1 of 1 codes differ" in shown and 'pip install ".[testing]"' in shown
