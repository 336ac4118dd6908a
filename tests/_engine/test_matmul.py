import itertools

import numpy as np
import pytest
import truth
from drawing import with_offset
from hypothesis import given
from hypothesis import strategies as st
from truth import F32, assert_equal, assert_within_half_a_step, random_qarray, steps, values

import qarray as qa
from qarray.testing import assert_codes_equal, matmul_operands

EIGHT_BITS = ["uint8", "int8"]
# Sizes on both sides of every kernel's tile edges.
edges = st.sampled_from([2, 3, 5, 6, 7, 15, 16, 17, 31, 47, 49, 64, 65, 127, 128, 129, 255, 257, 300])


def exact(a, b):
    """float64 holds these sums exactly, and is quick."""
    return (steps(a).astype(np.float64) @ steps(b).astype(np.float64)).astype(np.int64)


def real(a, b):
    return values(a).astype(np.float64) @ values(b).astype(np.float64)


@pytest.mark.parametrize(("left", "right"), list(itertools.product(EIGHT_BITS, EIGHT_BITS)))
@given(data=st.data())
def test_accumulators_are_exact(product, left, right, data):
    types = {"a_qtype": with_offset(left), "b_qtype": with_offset(right)}
    a, b = data.draw(matmul_operands(m=edges, k=edges, n=edges, **types, views=False))
    result = a @ b
    assert result.qtype == qa.QType("int32", a.scale * b.scale)
    assert_codes_equal(result, exact(a, b))


@pytest.mark.parametrize("shape", [(700, 1100, 530), (2300, 48, 272), (1, 4099, 1), (3, 1, 600)])
def test_many_tiles(product, shape):
    rng, (m, k, n) = np.random.default_rng(0), shape
    a, b = random_qarray(rng, "uint8", (m, k)), random_qarray(rng, "int8", (k, n), offset=False)
    assert_equal((a @ b).codes, exact(a, b))


def test_portable_kernels_with_work_groups(gpu_sizes):
    rng = np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (41, 300)), random_qarray(rng, "int8", (300, 270))
    with qa.options(variant="portable"):
        assert_equal((a @ b).codes, exact(a, b))
    np.testing.assert_allclose(values(a) @ b, real(a, b), atol=0.02)


@pytest.mark.parametrize(("left", "right"), [(255, -128), (255, 127), (0, -128)])
def test_the_longest_int32_sums_of_extreme_codes(product, left, right):
    a = qa.QArray(np.full((7, 32768), left, np.uint8), 1, 255 - left)
    b = qa.QArray(np.full((32768, 17), right, np.int8), 1, -1 - right)
    assert_equal((a @ b).codes, np.full((7, 17), 32768 * (2 * left - 255) * (2 * right + 1)))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((33,), (33,)),
        ((33,), (2, 33, 18)),
        ((2, 7, 33), (33,)),
        ((2, 3, 7, 32), (32, 18)),
        ((7, 32), (3, 32, 18)),
        ((2, 1, 7, 33), (3, 33, 18)),
        ((2, 3, 130, 16), (2, 1, 16, 18)),
    ],
)
def test_shapes_of_numpy_matmul(product, left, right):
    rng = np.random.default_rng(1)
    a, b = random_qarray(rng, "uint8", left), random_qarray(rng, "uint8", right)
    assert_equal((a @ b).codes, steps(a) @ steps(b))


def test_strided_factors(product):
    rng = np.random.default_rng(2)
    a, b = random_qarray(rng, "int8", (64, 96)), random_qarray(rng, "int8", (96, 96))
    pairs = [
        (a, b.T),
        (a.T, a),
        (a[::-1, ::2], b[48:, ::-3]),
        (a[3:, 16:80], b[5:70, 32:].T),
        (a[:, 1:33], b[:9, 3:35].T),
    ]
    for left, right in [*pairs, (np.broadcast_to(a[0], (9, 96)), np.broadcast_to(b[0], (5, 96)).T)]:
        assert_equal((left @ right).codes, steps(left) @ steps(right))


@pytest.mark.parametrize(("left", "right"), [("int16", "uint8"), ("uint16", "int16")])
def test_16_bit_factors_are_exact(product, left, right):
    rng = np.random.default_rng(3)
    a = qa.QArray(truth.random_codes(rng, left, (19, 45)), 0.5, 77)
    small = qa.QArray(rng.integers(0, 256, (45, 21)).astype(right), 0.25, 100)
    assert_equal(qa.matmul(a, small, qtype=qa.QType("int32", 0.125)).codes, steps(a) @ steps(small))
    full = qa.QArray(truth.random_codes(rng, right, (45, 21)), 0.25, 5)
    assert_within_half_a_step(a @ full, (steps(a) @ steps(full)) / 8, slack=1e-7)


def test_long_sums_stay_exact_while_they_fit(product):
    rng = np.random.default_rng(4)
    a, b = (qa.QArray(truth.random_codes(rng, "int8", shape), 1, 3) for shape in ((3, 70001), (70001, 5)))
    assert (a @ b).scale == 1
    assert_equal((a @ b).codes, steps(a) @ steps(b))


@pytest.mark.parametrize(("a_axis", "b_axis", "axis"), [(0, None, 0), (None, 1, 1)])
def test_scales_on_one_side_follow(product, a_axis, b_axis, axis):
    rng = np.random.default_rng(5)
    a, b = random_qarray(rng, "uint8", (13, 40), a_axis), random_qarray(rng, "int8", (40, 35), b_axis)
    assert (a @ b).qtype == qa.QType("int32", a.scale * b.scale, axis=axis)
    assert_equal((a @ b).codes, steps(a) @ steps(b))


@pytest.mark.parametrize(
    ("a_axis", "b_axis", "block_size"), [(0, 1, None), (1, None, None), (None, 0, None), (0, 0, 16)]
)
def test_other_scales_give_floats(device, a_axis, b_axis, block_size):
    rng = np.random.default_rng(6)
    a, b = random_qarray(rng, "uint8", (13, 40), a_axis), random_qarray(rng, "int8", (40, 35), b_axis, block_size)
    assert (a @ b).qtype.storage == "float32"
    assert_within_half_a_step(a @ b, real(a, b))


def test_scales_whose_product_float32_cannot_hold(device):
    a = qa.QArray(np.int8([[100, 100]]), 1e-30)
    assert_equal(values(a @ a.T), [[0]])


def test_int32_factors_are_not_cut(device):
    rng = np.random.default_rng(7)
    a, b = (qa.quantize(rng.normal(size=shape), "int32") for shape in ((9, 50), (50, 20)))
    assert_within_half_a_step(a @ b, real(a, b))


@pytest.mark.parametrize(
    ("rounding", "activation", "storage"),
    [
        ("half_even", None, "uint8"),
        ("half_even", "relu6", "int8"),
        ("acl", "relu", "uint8"),
        ("half_away", (-3, 7), "int16"),
        ("gemmlowp", "relu6", "uint8"),
        ("single", None, "int8"),
    ],
)
def test_epilogue_on_accumulators(product, rounding, activation, storage):
    rng = np.random.default_rng(8)
    a = qa.QArray(truth.random_codes(rng, "uint8", (23, 70)), 0.011, 131)
    b = qa.QArray(truth.random_codes(rng, "int8", (70, 37)), rng.uniform(0.005, 0.02, 37), axis=1)
    scale, whole = a.scale * b.scale, rng.integers(-20000, 20000, 37)
    qtype = qa.QType(storage, 0.125, 101)
    expected = truth.output_stage(steps(a) @ steps(b) + whole, scale, qtype, rounding)
    low, high = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}.get(activation, activation)
    expected = expected.clip(*truth.quantized([low, high], qtype))
    for bias in (qa.QArray(whole, scale, axis=0), whole.astype(F32) * scale):
        assert_equal(qa.matmul(a, b, bias=bias, activation=activation, qtype=qtype, rounding=rounding).codes, expected)


def test_a_real_bias_is_rounded_only_with_the_result(product):
    rng = np.random.default_rng(9)
    a, b = qa.QArray(rng.integers(-3, 4, (9, 5), np.int8), 1), qa.QArray(rng.integers(-3, 4, (5, 33), np.int8), 1)
    bias = rng.normal(size=33).astype(F32)
    expected = np.maximum(real(a, b) + bias, 0)
    for qtype in (qa.QType("uint16", 0.001), None, "uint8"):
        assert_within_half_a_step(qa.matmul(a, b, bias=bias, activation="relu", qtype=qtype), expected)


def test_a_bias_never_wraps(device):
    a = qa.QArray(np.int8([[100]]), 1)
    assert_within_half_a_step(qa.matmul(a, a, bias=qa.QArray([2**31 - 1], 1)), [[2**31 + 9999]])
    assert_equal(qa.matmul(a, -a, bias=qa.QArray([2**31 - 1], 1), qtype=qa.QType("int32", 1)).codes, [[2**31 - 10001]])


def test_a_named_grid_takes_one_product_kernel_once_weights_are_packed(opencl):
    rng = np.random.default_rng(10)
    a, b = random_qarray(rng, "uint8", (40, 50)), random_qarray(rng, "int8", (50, 60), offset=False)

    def ops():
        with qa.trace() as ran:
            qa.matmul(a, b, bias=np.ones(60), activation="relu", qtype=qa.QType("uint8", 1))
        return [event.op for event in ran.events if event.op != "pack_left"]

    assert set(ops()) - {"pack_right"} == {"code_sums", "matmul"}
    assert ops() == ["matmul"]


@pytest.mark.parametrize("writer", ["here", "numpy"])
def test_writing_weights_drops_their_packing(product, writer):
    rng = np.random.default_rng(11)
    a, b = random_qarray(rng, "uint8", (8, 50)), random_qarray(rng, "int8", (50, 20))
    before = (a @ b).codes
    truth.untraced(lambda: b.T[3:9].__setitem__(..., 0), product if writer == "here" else "numpy")
    assert_equal((a @ b).codes, before * ~np.isin(np.arange(20), range(3, 9)))


def test_in_place_and_out(product):
    rng = np.random.default_rng(12)
    a = qa.QArray(rng.integers(-1, 2, (300, 304), np.int8), 1)
    b = qa.QArray(rng.integers(-1, 2, (304, 304), np.int8), 1)
    expected, same = exact(a, b), a
    floats, strided = np.zeros((300, 304)), qa.zeros((304, 300), qa.QType("int16", 0.5)).T
    assert np.matmul(a, b, out=floats) is floats and qa.matmul(a, b, out=strided) is strided
    a @= b
    assert a is same
    for result in (floats, values(strided), values(a)):
        assert_equal(result, expected)


@pytest.mark.parametrize(
    ("left", "right", "axis"),
    [((200, 300), (300, 37), 1), ((300,), (300, 37), 0), ((2, 7, 19), (2, 19, 5), None), ((3, 2, 40), (40,), 0)],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_plain_factor_gives_a_plain_result(device, left, right, axis, dtype):
    rng = np.random.default_rng(13)
    x, w = rng.normal(size=left).astype(dtype), random_qarray(rng, "int8", right, axis)
    expected = x.astype(np.float64) @ values(w)
    mirrored = (w.mT if w.ndim > 1 else w) @ (x.mT if x.ndim > 1 else x)
    for result in (x @ w, mirrored.mT if min(x.ndim, w.ndim) > 1 else mirrored):
        assert type(result) is np.ndarray and result.dtype == dtype
        np.testing.assert_allclose(result, expected, atol=40 * np.finfo(dtype).eps * np.abs(expected).max())


def test_a_plain_factor_with_an_epilogue(device):
    rng = np.random.default_rng(14)
    x, w, bias = rng.normal(size=(5, 9)).astype(F32), random_qarray(rng, "int8", (9, 4)), np.arange(4)
    expected = np.clip(x @ values(w) + bias, 0, 6)
    np.testing.assert_allclose(qa.matmul(x, w, bias=bias, activation="relu6"), expected, atol=1e-4)
    assert_within_half_a_step(qa.matmul(x, w, bias=bias, activation="relu6", qtype="uint8"), expected, 1e-5)


def test_a_long_float_sum_of_like_terms_stays_accurate(device):
    """Added one at a time, these would all round the same way."""
    x, w = np.full((5, 9001), 0.1, F32), qa.QArray(np.full((9001, 3), 77, np.int8), 0.3)
    np.testing.assert_allclose(x @ w, x.astype(float) @ values(w), rtol=1e-5)


@pytest.mark.parametrize("axis", [None, 0])
def test_16_bit_products_with_a_short_side(device, axis):
    rng = np.random.default_rng(12)
    a, b = (random_qarray(rng, "int16", shape, axis, offset=False) for shape in ((37, 1), (1, 41)))
    if axis is None:
        assert_equal((a @ b).codes, steps(a) @ steps(b))
    assert_within_half_a_step(a @ b, real(a, b))
    w, v = random_qarray(rng, "int16", (37, 301), axis), random_qarray(rng, "uint16", (301,))
    assert_within_half_a_step(w @ v, real(w, v), 1e-5)
