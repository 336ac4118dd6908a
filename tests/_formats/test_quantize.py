import numpy as np
import pytest
import truth
from drawing import vectors, with_offset
from hypothesis import given
from hypothesis import strategies as st
from truth import F32, STORAGES, assert_equal, assert_within_half_a_step, seeds

import qarray as qa
from qarray.testing import assert_codes_equal, quantize_operands

SPECIAL = [np.nan, np.inf, -np.inf, 3e9, -3e9, 3e38, 0.0, -0.0, 1e-42]
TIES = [0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 0.50000006, 8388607.5, 4194304.5, 2147483520.0, 2.0**31, -(2.0**31)]


@pytest.mark.parametrize("rounding", ["half_even", "acl", "half_away"])
@pytest.mark.parametrize("storage", STORAGES)
@given(size=st.integers(2, 140), plain=st.booleans(), data=st.data())
@truth.saturates
def test_quantize_onto_a_named_grid(device, storage, rounding, size, plain, data):
    grids = qa.QType(storage, 1, 0 if storage == "int32" else 3) if plain else with_offset(storage)
    x, qtype = data.draw(quantize_operands(shape=size, qtype=grids))
    x = np.r_[SPECIAL, TIES, x].astype(F32)
    assert_codes_equal(qa.quantize(x, qtype, rounding=rounding), truth.quantized(x, qtype, rounding), unrounded=x)


@pytest.mark.parametrize("storage", STORAGES)
@given(data=st.data())
def test_dequantize(device, storage, data):
    q = data.draw(vectors(storage, st.integers(2, 200)))
    result = q.dequantize()
    assert result.dtype == F32 and result.flags.writeable
    assert_equal(result, truth.values(q))


@pytest.mark.parametrize(("axis", "block_size"), [(0, None), (-1, None), (1, None), (1, 4), (2, 32), (2, 5)])
def test_parameters_per_axis_and_per_block(device, axis, block_size):
    rng = np.random.default_rng(1)
    x = rng.normal(0, 4, (3, 9, 71)).astype(F32)
    qtype = truth.random_qtype(rng, "uint8", x.shape, axis, block_size)
    q = qa.quantize(x, qtype)
    assert_equal(q.codes, truth.quantized(x, qtype))
    assert_equal(q.dequantize(), truth.values(q))
    assert_equal(q.scale, qtype.scale)
    assert (q.qtype.axis, q.qtype.block_size) == (axis % 3, block_size)


@pytest.mark.parametrize("rounding", ["half_even", "acl", "half_away", "gemmlowp", "single"])
@pytest.mark.parametrize("storage", ["uint8", "int16", "int32"])
@given(rng=seeds, exponent=st.integers(-36, 36), round_ratio=st.booleans())
@truth.saturates
def test_output_stage(device, storage, rounding, rng, exponent, round_ratio):
    acc = rng.integers(-(2**31), 2**31, 150) >> rng.integers(0, 31, 150)
    acc[:3] = -(2**31), 2**31 - 1, 0
    scale = F32(2.0**exponent * (1 if round_ratio else rng.uniform(1, 2)))
    qtype = qa.QType(storage, 1, int(rng.integers(1, 100)))
    result = qa.QArray(acc, scale).requantize(qtype, rounding=rounding)
    assert_equal(result.codes, truth.output_stage(acc, scale, qtype, rounding))


@pytest.mark.parametrize("rounding", ["half_even", "gemmlowp"])
def test_output_stage_per_channel(device, rounding):
    rng = np.random.default_rng(2)
    acc, scale = rng.integers(-90000, 90000, (7, 37)), rng.uniform(1e-4, 3e-3, 37).astype(F32)
    qtype = qa.QType("int8", 0.7, -5)
    result = qa.requantize(qa.QArray(acc, scale, axis=1), qtype, rounding=rounding)
    assert_equal(result.codes, truth.output_stage(acc, scale, qtype, rounding))


def test_requantizing_narrow_codes_is_dequantize_then_quantize(device):
    rng = np.random.default_rng(3)
    q, qtype = truth.random_qarray(rng, "uint8", (999,)), truth.random_qtype(rng, "int8")
    assert_equal(q.requantize(qtype).codes, truth.quantized(truth.values(q), qtype))
    assert_within_half_a_step(q.requantize("int16"), truth.values(q))


@given(rng=seeds, size=st.integers(2, 300), shift=st.floats(-3, 3))
def test_unsigned_fit_is_onnx_dynamic_quantization(device, rng, size, shift):
    x = (rng.normal(size=size) + shift).astype(F32)
    low, high = min(x.min(), F32(0)), max(x.max(), F32(0))
    scale = (high - low) / F32(255)
    q = qa.quantize(x, "uint8")
    assert q.qtype == qa.QType("uint8", scale, int(np.rint(-low / scale)))
    assert_equal(q.codes, truth.quantized(x, q.qtype))


@pytest.mark.parametrize("shape", [(5, 7), (3, 40000), (3000, 37), (70, 3, 300), (20000, 2)])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_signed_fit_is_symmetric(device, shape, axis):
    check_symmetric_fit(shape, axis)


@pytest.mark.parametrize(("shape", "axis"), [((300, 301), None), ((300, 301), 0), ((300, 301), 1), ((5, 7, 9), 1)])
def test_fit_with_work_groups(gpu_sizes, shape, axis):
    check_symmetric_fit(shape, axis)


def check_symmetric_fit(shape, axis):
    x = np.random.default_rng(4).normal(size=shape).astype(F32)
    reach = np.abs(x).max(tuple(i for i in range(x.ndim) if i != axis), keepdims=True)
    q = qa.quantize(x, axis=axis)
    assert_equal(np.ravel(q.scale), reach.ravel() / F32(127))
    assert_equal(q.codes, np.rint(x / (reach / F32(127))))
    assert not np.any(q.offset)


@pytest.mark.parametrize(("axis", "block_size"), [(0, 8), (1, 32), (1, 500)])
def test_fit_per_block(device, axis, block_size):
    x = np.random.default_rng(5).normal(size=(19, 100)).astype(F32)
    q = qa.quantize(x, axis=axis, block_size=block_size)
    assert_equal(q.scale, np.maximum.reduceat(np.abs(x), range(0, x.shape[axis], block_size), axis) / F32(127))
    assert_within_half_a_step(q, x)


@pytest.mark.parametrize(
    ("storage", "symmetric", "offset"), [("uint8", True, 128), ("int8", False, -77), ("int16", None, 0)]
)
def test_symmetry_can_be_chosen(device, storage, symmetric, offset):
    q = qa.quantize([-1, 0.3, 4], storage, symmetric=symmetric)
    assert q.offset == offset and q.codes[-1] == truth.limits(storage)[1]
    assert_within_half_a_step(q, [-1, 0.3, 4])


def test_fitted_int32_uses_24_bits(device):
    x = np.random.default_rng(6).normal(0, 1000, 99).astype(F32)
    q = qa.quantize(x, "int32")
    assert 2**22 <= np.abs(q.codes).max() <= 2**23
    assert_within_half_a_step(q, x, slack=0)


@pytest.mark.parametrize("x", [[3e38, -3e38], [1e-44, 0], [0, 0]])
@pytest.mark.parametrize("storage", ["uint8", "int8", "int32"])
def test_extreme_ranges_get_usable_scales(device, x, storage):
    q = qa.quantize(x, storage)
    assert np.isfinite(q.scale) and q.scale > 0
    assert_within_half_a_step(q, x)


def test_any_real_input_in_any_layout(device):
    x = np.random.default_rng(7).integers(-99, 99, (150, 260))
    for given_as in (x.astype(">f4"), x.astype(F32).T, x.astype(F32)[::-1, ::2], x.astype(np.float16), x.tolist()):
        assert_equal(qa.quantize(given_as, scale=1).codes, np.asarray(given_as))
    row = np.broadcast_to(x[0].astype(F32), x.shape)
    assert_equal(qa.quantize(row, scale=1).codes, row)


def test_the_input_may_change_once_quantize_returns(opencl):
    x = np.ones(1 << 22, F32)
    q = qa.quantize(x, scale=1)
    x[:] = 5
    assert (q.codes == 1).all()


def test_zeros_hold_the_offset(device):
    assert_equal(qa.zeros((2, 3), qa.QType("uint8", [1, 2], [7, 9], axis=0)).codes, [[7, 7, 7], [9, 9, 9]])
    assert_equal(qa.zeros(3, qa.QType(np.int16, 1)).codes, [0, 0, 0])
    q = qa.empty((4, 0, 2), qa.QType("int8", 0.5, zero_point=1))
    assert (q.shape, q.zero_point, q.nbytes) == ((4, 0, 2), 1, 0)
