import numpy as np
import pytest
import truth
from drawing import vectors, with_offset
from hypothesis import given
from hypothesis import strategies as st
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, saturates, values

import qarray as qa
from qarray.testing import assert_codes_equal

FORMULAS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "squared_difference": lambda x, y: (x - y) * (x - y),
    "prelu": lambda x, y: np.where(x > 0, x, y * x),
}


def expected(name, a, b, qtype, rounding="acl", overflow="saturate"):
    with np.errstate(all="ignore"):
        return truth.quantized(FORMULAS[name](values(a), values(b)), qtype, rounding, overflow)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("storages", "rounding", "overflow"),
    [
        (("uint8", "uint8", "uint8"), "acl", "saturate"),
        (("int8", "uint16", "int16"), "half_even", "wrap"),
        (("int32", "int16", "int8"), "half_away", "saturate"),
    ],
    ids=["acl", "wrapping", "wide"],
)
@given(size=st.integers(2, 150), data=st.data())
def test_formula(device, name, storages, rounding, overflow, size, data):
    a, b = (data.draw(vectors(storage, size)) for storage in storages[:2])
    a[0] = b[0] = b[1] = 0
    qtype = data.draw(with_offset(storages[2]))
    result = getattr(qa, name)(a, b, qtype=qtype, rounding=rounding, overflow=overflow)
    assert result.qtype == qtype
    assert_codes_equal(result, expected(name, a, b, qtype, rounding, overflow))


@pytest.mark.parametrize(("offset", "differing"), [(127, 25834), (128, 5984)])
def test_every_pair_of_codes(device, offset, differing):
    """Contraction, or a reciprocal in place of the division, would move hundreds of these."""
    codes = np.arange(256, dtype=np.uint8)
    a, b, qtype = qa.QArray(codes[:, None], 0.1, 128), qa.QArray(codes, 0.1, 128), qa.QType("uint8", 0.2, offset)
    arm = qa.add(a, b, qtype=qtype).codes
    assert_equal(arm, np.rint((values(a) + values(b)) / F32(0.2) + F32(offset)).clip(0, 255))
    assert np.count_nonzero(arm != qa.add(a, b, qtype=qtype, rounding="half_even").codes) == differing


def test_wrapping_int32(device):
    x, qtype = np.array([3e9, -3e9, 2.0**40 + 2**20, 1e30, np.inf, -np.inf, np.nan], F32), qa.QType("int32", 1, 7)
    assert_equal(qa.add(x, 0, qtype=qtype, overflow="wrap").codes, truth.quantized(x, qtype, "acl", "wrap"))


LAYOUTS = {
    "whole": lambda q: q,
    "transposed": lambda q: q.transpose(0, 2, 1),
    "reversed": lambda q: q[::-1, :, ::-1],
    "row": lambda q: q[1, 2],
    "column": lambda q: q[:, :, 3:4],
    "number": lambda q: q[1, 2, 3, ...],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [None, 2])
def test_strides_and_broadcasting(device, layout, axis):
    check_layout(layout, axis)


@pytest.mark.parametrize("layout", ["whole", "transposed", "row"])
def test_with_work_groups(gpu_sizes, layout):
    check_layout(layout, 2)


def check_layout(layout, axis):
    rng = np.random.default_rng(0)
    a = random_qarray(rng, "uint8", (3, 37, 75), axis)[:, :, 1::2]
    b = LAYOUTS[layout](random_qarray(rng, "int8", (3, 37, 37), axis))
    whole = random_qarray(rng, "uint8", (3, 39, 40), axis)
    before, out = whole.codes.copy(), whole[:, 1:-1, 2:-1]
    assert qa.subtract(a, b, out=out) is out
    before[:, 1:-1, 2:-1] = expected("subtract", a, b, out.qtype)
    assert_equal(whole.codes, before)


@pytest.mark.parametrize("shape", [(100_003,), (9000, 3), (130, 515)])
def test_many_work_items_agree_with_the_reference(opencl, shape):
    rng = np.random.default_rng(1)
    a, b = random_qarray(rng, "uint8", shape), random_qarray(rng, "uint8", shape[-1:])
    result, reference = a * b, truth.untraced(lambda: a * b)
    assert result.qtype == reference.qtype
    assert_equal(result.codes, reference.codes)


@pytest.mark.parametrize(
    ("left", "right", "storage"), [("uint8", "int8", "uint8"), ("int8", "uint8", "int8"), ("int8", "int32", "int32")]
)
def test_results_are_fitted_in_the_storage_that_is_asked_for(device, left, right, storage):
    rng = np.random.default_rng(2)
    a, b = random_qarray(rng, left, (333,)), random_qarray(rng, right, (333,))
    with qa.options(result=storage):
        result = a - b
    assert result.qtype == qa.quantize(values(a) - values(b), storage).qtype
    assert_within_half_a_step(result, values(a) - values(b))


@saturates
def test_fitting_skips_nan_and_infinities(device):
    with qa.options(result="int8"):
        result = qa.QArray(np.int8([4, -4, 0, 6]), 1) / qa.QArray(np.int8([0, 0, 0, 2]), 1)
    assert result.scale == F32(3) / F32(127)
    assert_equal(result.codes, [127, -128, 0, 127])


def test_results_stay_per_axis_where_operands_agree(host):
    rng = np.random.default_rng(3)
    rows, columns, flat = (random_qarray(rng, "int8", (5, 6), axis) for axis in (0, 1, None))
    assert [q.qtype.axis for q in (rows + rows, rows + flat, flat + columns[0], 1 - rows, rows + columns)] == [
        0,
        0,
        1,
        0,
        None,
    ]
    assert_within_half_a_step(flat + columns[0], values(flat) + values(columns)[0])


def test_the_result_option_widens(host):
    q = qa.quantize([1, 2, 3])
    with qa.options(result="int16"):
        assert (q + q).qtype.storage == "int16"
    assert qa.add(q, q, qtype="uint16").qtype.storage == "uint16"


@pytest.mark.parametrize("storage", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("offset", [True, False])
def test_what_can_be_exact_is(device, storage, offset):
    q = random_qarray(np.random.default_rng(4), storage, (9, 21), axis=1, offset=offset)
    x = values(q)
    for result, truth_ in [(-q, -x), (+q, x), (np.maximum(q, 0), np.maximum(x, 0)), (q * -4, x * -4), (q / 8, x / 8)]:
        assert result.qtype.storage == storage and result.qtype.axis == 1
        assert_equal(values(result), truth_)
    assert_equal(values(np.minimum(q, q[::-1])), np.minimum(x, x[::-1]))
    assert_equal((np.float64(0.3) * q).codes, q.codes)


def test_scaling_that_no_scale_can_hold_gives_floats(host):
    q = qa.quantize([1, -2])
    assert_equal(values(q * 0), [0, 0])
    assert_equal(values(q * np.inf), [np.inf, -np.inf])
    assert_equal(values(q * np.nan), [np.nan, np.nan])


def test_exact_results_are_copies(host):
    q = qa.quantize([1, 2], scale=1)
    for result in (q * 1, +q, np.maximum(q, 0)):
        result[0] = 9
    assert_equal(q.codes, [1, 2])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64", "bool"])
def test_a_plain_array_wins(device, dtype):
    rng = np.random.default_rng(5)
    q, x = random_qarray(rng, "uint8", (4, 33)), rng.uniform(0, 9, 33).astype(dtype)
    for result, truth_ in [(q + x, values(q) + x), (x * q, x * values(q))]:
        assert type(result) is np.ndarray and result.dtype == truth_.dtype
        assert_equal(result, truth_)


@saturates
def test_a_named_grid_beats_a_plain_array(device):
    q = qa.quantize([1, 2, 3], scale=0.5)
    before = q
    q += np.array([0.2, 0.3, 99])
    assert q is before and q.scale == 0.5
    assert_equal(q.codes, [2, 5, 127])


def test_overlapping_writes_read_first(device):
    codes = np.random.default_rng(6).integers(-60, 60, (300, 300)).astype(np.int8)
    q = qa.QArray(codes, 1)
    q += q.T
    assert_equal(q.codes, codes + codes.T)
    q[1:] = q[:-1]
    assert_equal(q.codes[1:], (codes + codes.T)[:-1])


def test_a_part_broadcast_into_its_own_array_takes_each_rows_scale(device):
    q = qa.quantize([[2, 4], [0, 0], [0, 0]], scale=[0.5, 1, 2], axis=0)
    q[:] = q[0]
    assert_equal(q.codes, [[4, 8], [2, 4], [1, 2]])
