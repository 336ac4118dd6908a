"""uint1, the scheme of signs, their products, and search with rescoring."""

import pickle

import numpy as np
import pytest
from truth import F32, assert_equal, random_qarray, steps

import qarray as qa


def signs_of(x, axis=-1):
    return np.where(x > 0, 1, -1) * abs(x).mean(axis, keepdims=True)


@pytest.mark.parametrize("shape", [(5, 37), (70, 256), (33,)])
def test_bits_are_kept_and_written(device, shape, rng):
    bits = rng.random(shape) < 0.5
    q = qa.quantize(bits, "uint1")
    assert q.nbytes == -(-bits.size // 8)
    q[..., 3:-2] = bits[..., 3:-2] = rng.random(bits[..., 3:-2].shape) < 0.5
    assert_equal(np.array(q[..., ::-1]), bits[..., ::-1].astype(F32))
    assert q.sum() == bits.sum()


@pytest.mark.parametrize(("shape", "axis"), [((7, 301), None), ((3, 4, 64), None), ((50,), None), ((40, 9), 0)])
def test_binary_is_signs_times_their_mean_size(device, shape, axis, rng):
    x = rng.normal(size=shape).astype(F32)
    x[0] = 0
    np.testing.assert_allclose(
        np.array(qa.quantize(x, "binary", axis=axis)), signs_of(x, -1 if axis is None else 0), 1e-5
    )


def test_files_and_pickles(tmp_path, rng):
    for q in (qa.quantize(rng.normal(size=(3, 37)), kind) for kind in ("binary", "uint1")):
        qa.save(tmp_path / "q.safetensors", {"q": q})
        for back in (qa.load(tmp_path / "q.safetensors")["q"], pickle.loads(pickle.dumps(q))):
            assert back.qtype == q.qtype
            assert_equal(back.codes, q.codes)


@pytest.mark.parametrize("keywords", [{"symmetric": True}, {"missing": True}, {"missing": 0}])
def test_one_bit_has_no_code_to_spare(keywords):
    with pytest.raises(ValueError, match="too few codes"):
        qa.QType("uint1", **keywords)


@pytest.mark.parametrize("storage", ["int8", "uint8", "int4", "uint1"])
@pytest.mark.parametrize("depth", [32, 384, 1056])
def test_population_counts_are_exact(opencl, storage, depth, rng):
    a = (
        qa.QArray(rng.integers(0, 2, (2, 3, depth)), 1, 1, storage=storage)
        if storage == "uint1"
        else random_qarray(rng, storage, (2, 3, depth))
    )
    b = qa.QArray(rng.integers(0, 2, (1101, depth)), np.ones(1101), rng.integers(0, 2, 1101), axis=0, storage="uint1")[
        2:
    ]
    with qa.options(variant="popcount"):
        found = (a @ b.T).codes
    assert_equal(found, steps(a) @ steps(b).T)


def test_population_counts_without_the_instruction(without, rng):
    without("popcount", "vbmi")
    a, bits = random_qarray(rng, "uint8", (3, 1056)), np.r_[rng.integers(0, 2, (20, 1056)), np.ones((1, 1056), int)]
    with qa.options(variant="popcount"):
        assert_equal((a @ qa.QArray(bits, 1, storage="uint1").T).codes, steps(a) @ bits.T)


@pytest.mark.parametrize("left", ["binary", "uint8", "int16", "float32"])
@pytest.mark.parametrize("shape", [(64,), (2, 5, 64), (3, 70)])
def test_products_with_signs(device, left, shape, rng):
    a, b = qa.quantize(rng.normal(0.3, size=shape), left), qa.quantize(rng.normal(size=(45, shape[-1])), "binary")
    expected = np.array(a, float) @ np.array(b, float).T
    np.testing.assert_allclose(np.array(a @ b.T), expected, 0, 1e-5 * abs(expected).max())
    np.testing.assert_allclose(
        np.array(b @ a.reshape(-1, shape[-1]).T), expected.reshape(-1, 45).T, 0, 1e-5 * abs(expected).max()
    )


@pytest.mark.parametrize("kind", ["binary", "int2"])
@pytest.mark.parametrize("largest", [True, False])
def test_rescoring(device, tmp_path, kind, largest, rng):
    x, queries = rng.normal(size=(3000, 96)).astype(F32), rng.normal(size=(2, 3, 96)).astype(F32)
    np.save(tmp_path / "x.npy", x)
    coarse, mapped = qa.quantize(x, kind).T, np.load(tmp_path / "x.npy", "r").T
    scores, allowed = (queries @ x.T) * (1 if largest else -1), rng.random(3000) < 0.01
    values, found = qa.matmul_topk(queries, coarse, 5, largest=largest, rescore=mapped, oversample=100)
    assert np.mean([np.isin(ours, np.argsort(-row)[:5]).mean() for ours, row in zip(found[0], scores[0])]) > 0.8
    # The best five are all found, unless the coarse scores put one near the end of the 500 candidates or beyond it.
    rough, best = (queries @ np.array(coarse, float)) * (1 if largest else -1), np.argsort(-scores)[..., :5]
    places = np.take_along_axis(np.argsort(np.argsort(-rough)), best, -1)
    assert (best[..., None] == found[..., None, :]).any(-1)[places < 300].all()
    assert ((places >= 5) & (places < 300)).any()
    np.testing.assert_allclose(values, np.take_along_axis(queries @ x.T, found, -1), 1e-4)
    # Where every allowed column is a candidate, the answer is exact.
    found = qa.matmul_topk(
        queries[0, 0], coarse, 5, largest=largest, where=allowed, rescore=qa.quantize(x, "float32").T
    )
    assert_equal(found.indices, np.argsort(np.where(allowed, -scores[0, 0], np.inf))[:5])


def test_a_query_that_is_not_finite_spoils_no_other(device):
    x = np.random.default_rng(0).normal(size=(500, 64)).astype(F32)
    queries = x[:4].copy()
    queries[1, 3], queries[2, 5] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        values, found = qa.matmul_topk(queries, qa.quantize(x, "binary").T, 1, rescore=x.T)
    assert_equal(found[[0, 3], 0], [0, 3])
    assert np.isnan(values[1, 0]) and values[2, 0] == np.inf


def test_rescoring_names_a_wrong_shape():
    with pytest.raises(ValueError, match=r"finer copy of the matrix b, of shape \(32, 9\); got \(9, 32\)"):
        qa.matmul_topk(np.ones(32), qa.quantize(np.ones((9, 32)), "binary").T, 1, rescore=np.ones((9, 32)))


@pytest.mark.parametrize("lacks", [(), ("vbmi",)], ids=["tables", "counts"])
@pytest.mark.parametrize(("left", "largest"), [("int4", True), ("uint8", False), ("binary", True)])
def test_the_best_signs_are_picked_as_they_are_multiplied(without, left, largest, lacks):
    """The scores are whole numbers, so that many are equal; those go to the lower index."""
    backend, rng = without(*lacks), np.random.default_rng(0)
    for rows, depth, columns, k in [(1, 32, 7, 7), (131, 96, 5003, 40), (3, 160, 70001, 1000)]:
        signs = rng.choice([-1, 1], (columns, depth)) * rng.choice([1, 2], (columns, 1))
        codes = rng.integers(0, 8, (rows, depth))
        a = qa.quantize(codes // 4 * 2.0 - 1, left) if left == "binary" else qa.QArray(codes, 1, 3, storage=left)
        b, scores = qa.quantize(signs.astype(F32), "binary").T, np.asarray(a, float) @ signs.T
        for where in (None, np.arange(columns) % 9 > (0 if columns > k else -1)):
            with qa.trace() as ran:
                found = qa.matmul_topk(a, b, k, largest=largest, where=where)
            ranked = np.where(True if where is None else where, -scores if largest else scores, np.inf)
            assert_equal(found.indices, np.argsort(ranked, kind="stable")[:, :k])
            assert_equal(np.asarray(found.values, float), np.take_along_axis(scores, found.indices, 1))
            assert ("matmul" not in {event.op for event in ran.events}) == ("pocl" in backend.features)


@pytest.mark.parametrize("largest", [True, False])
def test_a_narrow_filter_on_one_query_takes_no_candidates_from_the_others(device, largest):
    rng = np.random.default_rng(0)
    x, queries = rng.normal(size=(500, 64)).astype(np.float32), abs(rng.normal(size=(7, 64))).astype(np.float32)
    signs, allowed = qa.quantize(x, "binary").T, rng.random((7, 500)) < 0.5
    allowed[0], allowed[0, 495:] = False, True
    x[499] = -np.inf if largest else np.inf  # the worst score, which still beats what is not allowed
    with np.errstate(invalid="ignore"):
        found = qa.matmul_topk(queries, signs, 5, largest=largest, where=allowed, rescore=x.T, oversample=80)
        scores = queries @ x.T
    for row, indices, marks in zip(scores, found.indices, allowed):
        (marked,) = np.nonzero(marks)
        assert indices.tolist() == marked[np.argsort(-row[marked] if largest else row[marked])[:5]].tolist()
    np.testing.assert_allclose(found.values, np.take_along_axis(scores, found.indices, -1), rtol=1e-4)


@pytest.mark.parametrize("wrapped", [lambda f: f, qa.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("largest", "expected"), [(True, [4, 1, 3, 2]), (False, [0, 2, 1, 3])])
def test_float64_is_rescored_in_float64(device, wrapped, largest, expected):
    """Ties go to the lower index, and NaN is the largest, as in `topk`."""
    x, signs = np.zeros((5, 32)), qa.quantize(np.ones((5, 32)), "binary").T
    x[:, 0] = 1 + np.array([1, 3, 2, 3, np.nan]) * 1e-9
    search = wrapped(lambda query, x: qa.matmul_topk(query, signs, 4, largest=largest, rescore=x.T))
    values, indices = search(np.ones(32), x)
    assert indices.tolist() == expected == qa.topk(np.float32([1, 3, 2, 3, np.nan]), 4, largest=largest)[1].tolist()
    np.testing.assert_array_equal(values, x[expected, 0])


def test_many_queries_are_rescored_in_pieces(host, rng):
    x, queries = rng.normal(size=(300, 512)).astype(F32), rng.normal(size=(2, 21, 512)).astype(F32)
    for vectors in (x.T, np.ascontiguousarray(x.T)):
        found = qa.matmul_topk(queries, qa.quantize(x, "binary").T, 3, rescore=vectors, oversample=100)
        assert_equal(found.indices, np.argsort(-queries @ x.T)[..., :3])
