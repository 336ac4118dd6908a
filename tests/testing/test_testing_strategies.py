import copy
import pickle
import re

import numpy as np
import pytest
import truth
from children import script
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from truth import F32, assert_equal

import qarray as qa
from qarray import _devices
from qarray.testing import _strategies, conv2d_operands, matmul_operands, qarrays, qtypes, quantize_operands

NAMES = {"np": np, "QArray": qa.QArray, "QType": qa.QType}


def examples(strategy, count=20):
    """In runs of ten, since a longer run is mostly variations on its earlier examples."""
    found = []
    for number in range(count // 10):
        seed(number)(settings(max_examples=10)(given(strategy)(lambda value: found.append(value))))()
    return found


@pytest.fixture(scope="module")
def arrays():
    return examples(st.from_type(qa.QArray), 150)


def test_arrays_are_of_every_kind(arrays):
    assert {q.qtype.storage for q in arrays} == set(truth.STORAGES)
    assert {q.ndim for q in arrays} == {1, 2, 3, 4}
    assert len({(q.qtype.axis is None, q.qtype.block_size is None) for q in arrays}) == 3
    assert any(min(q.strides) < 0 for q in arrays) and any(q.strides[-1] > 4 for q in arrays)
    assert {n % 16 for q in arrays for n in q.shape if n > 30} >= {15, 0, 1}
    assert any(np.all(q.offset % 2) for q in arrays)
    dense = [q for q in arrays if len(np.unique(q.codes)) > 100]
    assert len(dense) > 15 and any((q.codes.min(), q.codes.max()) == truth.limits(q.qtype.storage) for q in dense)


def test_the_repr_of_an_example_makes_it_again(host, arrays):
    small = [q for q in arrays if q.size <= 20]
    assert len(small) > 20 and len(repr(max(arrays, key=lambda q: q.size))) < 10_000
    for q in small:
        again = eval(repr(q), NAMES)
        assert (again.qtype, again.strides) == (q.qtype, q.strides)
        assert_equal(again.codes, q.codes)
    for operands in examples(quantize_operands(shape=(7, 2))):
        x, qtype = eval(repr(operands), NAMES)
        assert (x.tobytes(), qtype) == (operands[0].tobytes(), operands[1])


def test_hypothesis_prints_that_repr(host):
    @settings(phases=[Phase.generate])
    @given(matmul_operands(m=1, k=1, n=1, a_code_range=(7, 7)))
    def fails(operands):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        fails()
    assert "QArray([[7]], scale=1.0, offset=0, storage='uint8')" in "".join(caught.value.__notes__)


def test_copies_are_plain(host, arrays):
    for q in arrays[-10:]:
        for same in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), q.copy()):
            assert type(same) is qa.QArray
            assert_equal(truth.values(same), truth.values(q))
    qtype = examples(st.from_type(qa.QType))[-1]
    assert type(copy.copy(qtype)) is qa.QType and pickle.loads(pickle.dumps(qtype)) == qtype


def test_reals_reach_ties_their_neighbours_and_both_ends():
    x = np.concatenate([x for x, _ in examples(quantize_operands(shape=200, qtype=qa.QType("int8", 0.25, 3)), 40)])
    assert x.dtype == F32 and np.isfinite(x).all() and x.min() < -1e9 and x.max() > 1e9
    for nearby in (x, np.nextafter(x, F32(np.inf)), np.nextafter(x, F32(-np.inf))):
        assert (nearby[abs(x) < 30] % 0.25 == 0.125).sum() > 30


def test_options_are_values_or_strategies():
    drawn = examples(qtypes(storage=st.sampled_from([np.int8, "uint4"]), scale=st.sampled_from([3, 5]), zero_point=7))
    assert set(drawn) == {qa.QType(storage, scale, 7) for storage in ("int8", "uint4") for scale in (3, 5)}
    assert {t.scale.shape for t in examples(qtypes(axis=-1, block_size=4, shape=(2, 9)))} == {(2, 3)}
    for q in examples(qarrays(shape=(st.integers(2, 3), None, 5), qtype="int8", code_range=(-127, 999), views=False)):
        assert q.shape[0] in (2, 3) and q.shape[2] == 5 and q.flags.c_contiguous
        assert (q.qtype.storage, q.qtype.axis) == ("int8", None) and q.codes.min() >= -127
    for shape in ((), (0,), (3, 0)):
        assert {q.shape for q in examples(qarrays(shape=shape), 10)} == {shape}


@pytest.mark.parametrize("layout", [(None, None), (0, None), (2, None), (1, 2)])
def test_a_qtype_with_a_scale_is_kept_by_every_view(layout):
    qtype = truth.random_qtype(np.random.default_rng(0), "int4", (2, 5, 3), *layout)
    assert {q.qtype for q in examples(qarrays(shape=(2, 5, 3), qtype=qtype))} == {qtype}


def test_a_qtype_without_a_scale_keeps_its_layout():
    pairs = examples(matmul_operands(n=6, a_qtype=qa.QType("uint8", symmetric=True), b_qtype=qa.QType("int8", axis=1)))
    assert all(a.offset == 128 and b.qtype.axis == 1 and not b.offset.any() for a, b in pairs)
    assert any(len(set(b.scale)) > 1 for _, b in pairs)


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (1, 2)},
        {"image_size": 2, "kernel_size": 5, "padding": "same", "stride": 2},
        {"kernel_size": (3, 19), "padding": ((0, 1), (2, 0)), "dilation": 2, "groups": 5, "channels": 1, "batch": 0},
    ],
)
def test_convolutions_are_valid_whatever_is_fixed(host, options):
    for x, w, geometry in examples(conv2d_operands(**options), 10):
        assert qa.nn.conv2d(x, w, **geometry).shape[:2] == (len(x), len(w))
        found = {"image_size": x.shape[2:], "kernel_size": w.shape[2:], "channels": w.shape[1], "batch": len(x)}
        assert all(
            np.all(np.equal((found | geometry)[name], value)) for name, value in options.items() if value != "same"
        )


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (qtypes(storage="float64"), "storage must be one of"),
        (qtypes(scale=st.just(0)), "scale must be positive"),
        (qtypes(scale=[1, 2]), "scale must be one number"),
        (qtypes(storage="int4", offset=8), "offset must lie in -8..7"),
        (qtypes(axis=0), "needs the array's whole shape"),
        (qtypes(block_size=2), "block_size needs the axis"),
        (qarrays(shape=(2, -1)), "shape must be at least 0"),
        (qarrays(shape=2.5), "shape must be an integer"),
        (qarrays(qtype=8), "qtype, if not a QType, must be one of"),
        (qarrays(qtype=qa.QType("int8", [1, 2], axis=0)), "needs the shape"),
        (qarrays(qtype=qa.QType("int8", [1, 2], axis=0), shape=3), "qtype does not suit shape (3,)"),
        (qarrays(qtype="uint8", code_range=(-9, -1)), "holds none of uint8's codes"),
        (qarrays(code_range=3), "code_range must be a (low, high) pair"),
        (qarrays(views="yes"), "views must be True or False"),
        (matmul_operands(k=-1), "k must be at least 0"),
        (matmul_operands(b_qtype=qa.QType("int8", axis=2)), "b_qtype does not suit"),
        (conv2d_operands(stride=0), "stride must be at least 1"),
        (conv2d_operands(groups=0), "groups must be at least 1"),
        (conv2d_operands(kernel_size=(1, 2, 3)), "kernel_size must be one number or a pair"),
        (conv2d_operands(image_size=2, kernel_size=3, padding=0), "image_size is too small for kernel_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(strategy, message):
    with pytest.raises(InvalidArgument, match=re.escape(message)):
        examples(strategy)


def test_the_kits_sizes_are_those_that_run_on_the_host():
    assert _strategies.MOST_ELEMENTS <= _devices.TINY


def test_importing_changes_no_setting():
    script(
        """
        import pickle, random, warnings, hypothesis, hypothesis.strategies, numpy as np, qarray
        from qarray._base import settings

        def state():
            ours = dict(settings.defaults), hypothesis.settings.default, dict(hypothesis.settings._profiles)
            randoms = random.getstate(), pickle.dumps(np.random.get_state())
            return ours, randoms, np.geterr(), np.get_printoptions(), list(warnings.filters), qarray.QArray.__repr__

        before = state()
        import qarray.testing
        assert state() == before
        """
    )
