import json
from types import SimpleNamespace

import numpy as np
import pytest
import truth
from children import ROOT
from hypothesis import given
from hypothesis import strategies as st
from truth import F32, assert_equal, random_codes, random_qarray, seeds, steps, values

import qarray as qa
from qarray import lowp

VECTORS = ROOT / "tests/fixtures/gemmlowp.json", ROOT.parent / "shared/cases/gemmlowp_vectors.json"
LEGACY = ("a_offset", "b_offset", "output_offset", "output_mult_int", "shift")


def checked(function, *args, **kwargs):
    """Calls it, and holds `validate` to the result."""
    with qa.trace() as ran:
        promised = lowp.validate(function, *args, **kwargs)
    result = function(*args, **kwargs)
    assert not ran.events and promised == (result.shape, result.dtype)
    return result


@pytest.fixture(scope="module")
def vectors():
    """Outputs of gemmlowp itself."""
    files = [json.loads(path.read_text()) for path in VECTORS if path.exists()]
    return {kind: [case for file in files for case in file[kind]] for kind in ("fixed_point", "legacy_gemm")}


def test_gemmlowp_output_stage_vectors(device, vectors):
    acc, multiplier, shift, offset, result, scaled = np.array(vectors["fixed_point"], np.int32).T
    assert_equal(lowp.output_stage(acc, multiplier=multiplier, shift=shift, offset=offset), result)
    # An offset that undoes the scaled value brings all 32 of its bits into view.
    centre = -np.maximum(scaled, -(2**31) + 1)
    found = lowp.output_stage(acc, multiplier=multiplier, shift=shift, offset=centre, dtype=np.int8)
    assert_equal(found, scaled + centre)


def test_gemmlowp_product_vectors(device, vectors):
    for case in vectors["legacy_gemm"]:
        a, b, parameters = np.uint8(case["a"]), np.uint8(case["b"]), [case[name] for name in LEGACY]
        assert_equal(lowp.gemm(a, b, *parameters), case["result"])
        packed = truth.untraced(lambda a=a, b=b: (lowp.interleave4x4(a), lowp.transpose1xw(b)))
        assert_equal(lowp.gemm_packed(*packed, (len(a), b.shape[1]), *parameters), case["result"])
        # Less the smallest accumulator and unscaled, the result shows the accumulators themselves.
        acc = np.array(case["acc"])
        assert_equal(lowp.gemm(a, b, *parameters[:2], -acc.min(), 1, 0), (acc - acc.min()).clip(0, 255))


@pytest.mark.parametrize("rounding", ["nearest", "floor"])
@given(rng=seeds, m=st.integers(2, 9), k=st.integers(2, 40), n=st.integers(2, 35), far=st.booleans())
def test_gemm(device, rounding, rng, m, k, n, far):
    a, b = random_codes(rng, "uint8", (m, k)), random_codes(rng, "uint8", (k, n))
    a_offset, b_offset = rng.integers(1, 2**16, 2) if far else rng.integers(-255, 0, 2)
    acc = (a.astype(int) + a_offset) @ (b.astype(int) + b_offset)
    added, times = int(np.clip(-acc.min(), -(2**31), 2**31 - 1)), int(rng.integers(1, 99))
    shift = min(max(int(np.ptp(acc) * times).bit_length() - 8, 1), 31)
    expected = ((acc + added) * times + (1 << shift - 1) * (rounding == "nearest") >> shift).clip(0, 255)
    parameters = (a_offset, b_offset, added, times, shift)
    assert_equal(checked(lowp.gemm, a, b, *parameters, rounding=rounding), expected)
    packed = truth.untraced(lambda: (lowp.interleave4x4(a), lowp.transpose1xw(b)))
    assert_equal(checked(lowp.gemm_packed, *packed, (m, n), *parameters, rounding=rounding), expected)


def test_gemm_never_overflows(device):
    a = np.full((1, 40000), 255, np.uint8)
    assert lowp.gemm(a, a.T, 2**16, 2**16, 0, 2**31 - 1, 31) == 255
    assert lowp.gemm(a, a.T, 0, 0, 0, 1, 24) == round(40000 * 255 * 255 / 2**24)
    assert lowp.gemm(a[:, :0], a.T[:0], 1, 1, 5, 1, 1) == 3


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_packed_layouts(device, dtype):
    x = np.random.default_rng(0).integers(1, 256, (19, 21)).astype(dtype)
    (i, j), width = np.indices(x.shape), 16 // x.itemsize
    rows, columns = np.zeros((5, 4 * 21), dtype), np.zeros((-(-21 // width), width * 19), dtype)
    rows[i // 4, 4 * j + i % 4] = columns[j // width, width * i + j % width] = x
    assert_equal(checked(lowp.interleave4x4, x), rows)
    assert_equal(checked(lowp.transpose1xw, x), columns)


@pytest.mark.parametrize(("dtype", "axis"), [("uint8", 1), ("int8", -1), ("int16", 0)])
def test_output_stage_per_channel(device, dtype, axis):
    rng = np.random.default_rng(1)
    acc = (rng.integers(-(2**31), 2**31, (9, 9, 9)) >> rng.integers(0, 31, (9, 9, 9))).astype(np.int32)
    bias, multiplier = rng.integers(-99, 99, 9, np.int32), rng.integers(2**30, 2**31, 9)
    shift = np.array([-31, -3, -1, 0, 1, 7, 16, 24, 31])
    expected = np.empty(acc.shape, int)
    for index in np.ndindex(acc.shape):
        c = index[axis]
        scaled = truth.fixed_point(int(acc[index]) + int(bias[c]), int(multiplier[c]), int(shift[c]), "gemmlowp")
        expected[index] = min(max(scaled + 7, truth.limits(dtype)[0]), truth.limits(dtype)[1])
    options = {"multiplier": multiplier, "shift": shift, "dtype": dtype, "axis": axis}
    assert_equal(checked(lowp.output_stage, acc, bias, offset=7, **options), expected)
    assert checked(lowp.output_stage, acc, bias, zero_point=7, out=acc, **options) is acc
    assert_equal(acc, expected)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_output_stage_for_floats(device, dtype):
    rng = np.random.default_rng(2)
    acc, bias = (
        (rng.normal(size=(2, 5, 37)) * 10.0 ** rng.integers(-7, 4, 37)).astype(dtype),
        rng.normal(size=5).astype(dtype),
    )
    bias[0] = 1e-6
    expected = acc + bias[:, None]
    assert_equal(checked(lowp.output_stage, acc, bias, axis=1), expected)
    assert checked(lowp.output_stage, acc, bias, axis=1, out=acc) is acc
    assert_equal(acc, expected)


@pytest.mark.parametrize(("wide", "narrow"), [("int16", "int8"), ("int32", "int16")])
def test_output_stage_for_fixed_point(device, wide, narrow):
    rng = np.random.default_rng(3)
    acc, bias = random_codes(rng, wide, (9, 37)), random_codes(rng, narrow, 37)
    acc[:4] >>= acc.itemsize * 4
    total = acc.astype(int) + bias
    result = checked(lowp.output_stage, acc, bias)
    assert result.dtype == narrow
    assert_equal(result, total.clip(*truth.limits(narrow)))
    assert_equal(checked(lowp.output_stage, acc, bias, out=acc), total.clip(*truth.limits(wide)))


@given(st.floats(0, 2.0**30))
def test_quantize_multiplier(r):
    assert lowp.quantize_multiplier(r) == truth.multiplier_and_shift(r)
    assert [list(x) for x in lowp.quantize_multiplier([0.25, 3, 1 - 2**-40, 2**-70])] == [
        [2**30, 3 << 29, 2**30, 0],
        [1, -2, -1, 0],
    ]


@pytest.mark.parametrize("outer", [(5,), (4, 5)], ids=["shared", "unshared"])
def test_reshape_weights(device, outer):
    rng = np.random.default_rng(4)
    w = random_qarray(rng, "int8", (*outer, 2, 3, 3), len(outer) - 1, offset=False)
    bias = rng.normal(size=outer)

    def laid_out(w, bias):
        return np.concatenate([w.reshape(*outer, 18).mT, bias[..., None, :]], -2)

    for dtype in (np.float16, F32):
        pair = values(w).astype(dtype), bias.astype(dtype)
        assert_equal(checked(lowp.reshape_weights, *pair), laid_out(*pair))
    assert_equal(values(checked(lowp.reshape_weights, w)), laid_out(values(w), bias)[..., :-1, :])
    bias_codes = np.rint(bias.astype(F32) / w.scale).clip(-128, 127)
    assert_equal(checked(lowp.reshape_weights, w, bias.astype(F32)).codes, laid_out(w.codes, bias_codes))


def test_the_locally_connected_layer_from_its_parts(device):
    rng = np.random.default_rng(5)
    x, w = random_qarray(rng, "uint8", (2, 3, 6, 5)), random_qarray(rng, "int8", (15, 4, 3, 3, 3))
    bias = rng.normal(size=(15, 4)).astype(F32)
    patches = truth.windows(steps(x), (3, 3), (2, 1), ((1, 1), (1, 1)))
    acc = np.einsum("ncyxij,yxocij->noyx", patches, steps(w).reshape(3, 5, 4, 3, 3, 3))

    def layer(x, w, bias=None):
        columns = checked(lowp.im2col, x, 3, (2, 1), 1, bias=bias is not None)
        sums = checked(lowp.locally_connected_matmul, columns, lowp.reshape_weights(w, bias))
        return columns, checked(lowp.col2im, sums, (3, 5))

    columns, result = layer(x, w)
    assert_equal(steps(columns), patches.transpose(0, 2, 3, 1, 4, 5).reshape(2, 15, 27))
    assert_equal(result.codes, acc)
    one = checked(lowp.locally_connected_matmul, columns[1], lowp.reshape_weights(w))
    assert_equal(one.codes, acc[1].reshape(4, 15).T)
    expected = acc * float(x.scale * w.scale) + bias.T.reshape(4, 3, 5)
    np.testing.assert_allclose(layer(values(x), values(w), bias)[1], expected, atol=1e-3)


def test_validate_needs_only_shapes_and_types():
    huge = SimpleNamespace(shape=(10**6, 10**6), dtype=np.uint8)
    assert lowp.validate(lowp.gemm, huge, huge, 0, 0, 0, 1, 0) == ((10**6, 10**6), np.uint8)
    with pytest.raises(TypeError, match="function must be"):
        lowp.validate(np.add, 1, 2)


U8, I32, REAL = np.ones((2, 3), np.uint8), np.ones((2, 3), np.int32), np.ones((2, 3, 4, 4), F32)
BAD = [
    (ValueError, r"a of shape \(2, 3\).*b of shape \(2, 3\)", lowp.gemm, (U8, U8, 0, 0, 0, 1, 0), {}),
    (TypeError, r"b must be uint8.*\(3, 2\)", lowp.gemm, (U8, I32.T, 0, 0, 0, 1, 0), {}),
    (ValueError, "shift", lowp.gemm, (U8, U8.T, 0, 0, 0, 1, 32), {}),
    (TypeError, "a_offset", lowp.gemm, (U8, U8.T, 0.5, 0, 0, 1, 0), {}),
    (ValueError, "rounding", lowp.gemm, (U8, U8.T, 0, 0, 0, 1, 0), {"rounding": "up"}),
    (ValueError, "packed_a of shape", lowp.gemm_packed, (U8, U8, (2, 2), 0, 0, 0, 1, 0), {}),
    (ValueError, "2 axes", lowp.interleave4x4, (REAL,), {}),
    (TypeError, "acc must be int32", lowp.output_stage, (REAL,), {"multiplier": 1}),
    (TypeError, "bias must be float32", lowp.output_stage, (REAL, np.ones(4, np.float16)), {}),
    (TypeError, "needs a multiplier", lowp.output_stage, (I32, I32[0]), {}),
    (ValueError, r"bias.*\(2, 3\).*\(2,\)", lowp.output_stage, (I32, [1, 2]), {"multiplier": 1}),
    (ValueError, "multiplier", lowp.output_stage, (I32,), {"multiplier": [1, 2]}),
    (ValueError, "axis", lowp.output_stage, (I32, I32[0]), {"multiplier": 1, "axis": 2}),
    (ValueError, "need a multiplier", lowp.output_stage, (I32,), {"shift": 1}),
    (TypeError, "dtype", lowp.output_stage, (I32,), {"multiplier": 1, "dtype": F32}),
    (ValueError, "out must have", lowp.output_stage, (I32,), {"multiplier": 1, "out": U8.T}),
    (ValueError, "asymmetric", lowp.reshape_weights, (qa.QArray(np.ones(REAL.shape, np.uint8), 1, 3), [1, 2]), {}),
    (ValueError, r"bias must have shape \(2,\)", lowp.reshape_weights, (REAL, [1, 2, 3]), {}),
    (ValueError, r"spans \(5, 5\).*\(2, 3, 4, 4\)", lowp.im2col, (REAL, 5), {}),
    (ValueError, "output_size", lowp.col2im, (REAL[0], (3, 3)), {}),
    (ValueError, r"\(3, 4, 4\)", lowp.locally_connected_matmul, (REAL, REAL[0]), {}),
]


@pytest.mark.parametrize(("error", "words", "function", "args", "kwargs"), BAD, ids=[row[1] for row in BAD])
def test_calls_and_validate_refuse_alike(error, words, function, args, kwargs):
    with qa.trace() as ran, pytest.raises(error, match=words) as called:
        function(*args, **kwargs)
    with pytest.raises(error) as validated:
        lowp.validate(function, *args, **kwargs)
    assert not ran.events and str(called.value) == str(validated.value)
