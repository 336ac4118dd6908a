import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import truth
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from truth import F32, assert_equal, random_qarray, saturates, seeds, values

import qarray as qa

shapes = hnp.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=7)


@st.composite
def qarrays(draw, shape=shapes):
    shape = draw(shape)
    axis = draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    block_size = None if axis is None else draw(st.none() | st.integers(1, 4))
    return random_qarray(draw(seeds), draw(st.sampled_from(["uint8", "int16"])), shape, axis, block_size)


@st.composite
def advanced_keys(draw, shape):
    rng, key = draw(seeds), []
    picked = draw(hnp.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=3))
    for n in shape[: draw(st.integers(1, len(shape)))]:
        kind = draw(st.sampled_from(["array", "slice", "int", "new"])) if n else "slice"
        if kind in ("slice", "new"):
            key += [None] * (kind == "new") + [draw(st.slices(n))]
        else:
            key.append(rng.integers(-n, n, picked) if kind == "array" else int(rng.integers(-n, n)))
    mask = rng.random(shape[draw(st.integers(0, len(shape))) :]) < 0.5
    return draw(st.sampled_from([tuple(key), tuple(key), (..., mask)]))


@settings(max_examples=400)
@given(q=qarrays(), data=st.data())
def test_views_keep_every_value(host, q, data):
    x = values(q)
    for _ in range(3):
        order = data.draw(st.permutations(range(x.ndim)))
        key = data.draw(hnp.basic_indices(x.transpose(order).shape, allow_newaxis=True))
        q, x = q.transpose(order)[key], x.transpose(order)[key]
        assert_equal(np.asarray(q), x)
        if not isinstance(q, qa.QArray):
            assert type(q) is type(x) is F32
            break
        assert_equal(values(q), x)


@settings(max_examples=400)
@given(q=qarrays(), data=st.data())
@saturates
def test_advanced_indexing_and_assignment(host, q, data):
    x, key = values(q), data.draw(advanced_keys(q.shape))
    assert_equal(np.asarray(q[key]), x[key])
    x[key] = new = data.draw(seeds).normal(size=x[key].shape)
    q[key] = new
    assert_equal(q.codes, truth.quantized(x, q.qtype))


def test_gather_on_a_device(device):
    rng = np.random.default_rng(0)
    q, rows = random_qarray(rng, "int8", (50, 37), axis=0)[::-1], rng.integers(-50, 50, (3, 9))
    for key in (rows, (slice(None), [5, 0, 5]), values(q) > 0):
        assert_equal(np.asarray(q[key]), values(q)[key])


@settings(max_examples=400)
@given(
    q=qarrays(st.sampled_from([(24,), (4, 6), (2, 3, 4), (1, 12, 2), (6, 1, 4)])), flip=st.booleans(), data=st.data()
)
def test_reshape(host, q, flip, data):
    q = q.T if flip else q
    shape = data.draw(st.sampled_from([(-1,), (4, 6), (6, 4), (2, 2, 6), (4, 2, 3), (2, 12), (2, 3, 2, 2), (1, 24, 1)]))
    order = data.draw(st.sampled_from("CF"))
    result, expected = q.reshape(shape, order=order), values(q).reshape(shape, order=order)
    assert result.qtype.storage == q.qtype.storage or q.qtype.axis is not None
    assert_equal(values(result), expected)
    assert_equal(result.dequantize(), expected)


def test_reshape_is_a_view_where_parameters_can_follow(device):
    q = qa.quantize(np.ones((4, 6)), scale=[1, 1, 0.5, 0.5], axis=0)
    q.reshape(4, 2, 3)[2, 1] = 7
    q.reshape(2, 2, 6)[0, 1, 0] = 3
    assert_equal(q.dequantize()[1:3], [[3, 1, 1, 1, 1, 1], [1, 1, 1, 7, 7, 7]])
    assert q.ravel().qtype.storage == "float32"
    assert_equal(q.ravel().dequantize(), values(q).ravel())


@saturates
def test_assignment_rounds_onto_the_grid(device):
    q = qa.zeros((2, 3), qa.QType("uint8", [0.5, 2], 10, axis=0))
    qtype = q.qtype
    q[:, 0] = 3.1
    q[0, 1:] = np.array([[-99, 1e9]])
    q[1, 1:] = qa.quantize([5, -7], "int16")
    assert q.qtype == qtype
    assert_equal(q.codes, [[16, 0, 255], [12, 12, 6]])


def test_attributes(host):
    codes = np.arange(6, dtype=np.int16).reshape(2, 3)
    q = qa.QArray(codes, [1, 2], zero_point=[0, 3], axis=0)
    codes[:] = 0
    assert (q.shape, q.ndim, q.size, len(q), q.dtype, q.qtype.storage) == ((2, 3), 2, 6, 2, F32, "int16")
    assert q.nbytes == 12 + 8 + 4 and qa.quantize(np.ones(10)).nbytes == 10
    assert q.tolist() == [[0, 1, 2], [0, 2, 4]] == [list(row) for row in q]
    assert np.asarray(q, np.float64).dtype == np.float64 and float(q[1, 2, ...]) == 4
    for array in (q.codes, q.scale, q.offset):
        assert not array.flags.writeable


def test_repr(host):
    q = qa.quantize([1, 2.5], "uint8", scale=0.5, offset=3)
    assert repr(q) == "QArray([1. , 2.5], storage='uint8', scale=0.5, offset=3)"
    assert str(q) == "[1.  2.5]"
    large = qa.quantize(np.arange(40000).reshape(200, 200), "int32")
    assert str(large) == str(large.dequantize()) and "shape=(200, 200)" in repr(large)
    assert repr(qa.QType("int8", axis=0, symmetric=False)) == "QType('int8', symmetric=False, axis=0)"


def test_qtype_is_a_value():
    scale = np.array([1, 2], F32)
    qtype = qa.QType(np.uint8, scale, 3, axis=0)
    scale[0] = 9
    assert {qtype: 1}[qa.QType("uint8", [1.0, 2.0], zero_point=[3, 3], axis=0)] == 1
    assert qtype != qa.QType("uint8", [1, 2], 4, axis=0) and qtype != "uint8"
    assert qa.QType("int8") == qa.QType("int8", symmetric=True) != qa.QType("int8", symmetric=False)
    with pytest.raises(AttributeError):
        qtype.scale = 1


@settings(max_examples=50)
@given(q=qarrays())
def test_copies(host, q):
    for same in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), copy.copy(q)):
        assert same.qtype == q.qtype == pickle.loads(pickle.dumps(q.qtype))
        assert_equal(same.codes, q.codes)
        same[...] = 0
        assert not values(same).any() and (values(q).any() or not truth.steps(q).any())


def test_pickles_of_version_1_open():
    saved = pickle.loads((Path(__file__).parent / "fixtures/version1.pickle").read_bytes())
    assert saved["qtype"] == qa.QType("int8", axis=1, symmetric=False)
    assert saved["tensor"].tolist() == [-1.5, 0, 126]
    assert saved["axis"].tolist() == [[1, 2], [30, 40]] and saved["axis"].qtype.axis == 0
    assert saved["blocks"].tolist() == [0, 1, 4] and saved["blocks"].qtype.block_size == 2
    assert saved["nibbles"].tolist() == [-4, 0, 3.5] and saved["nibbles"].qtype.storage == "int4"
    assert saved["calibrator"].update([1]).qtype == qa.QType("uint8", 0.5, 4)


def test_a_newer_pickle_is_refused():
    state = qa.quantize([1]).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match="version 99"):
        qa.QArray.__new__(qa.QArray).__setstate__(state)
