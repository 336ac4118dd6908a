"""Intercepts and missing codes, against NumPy on the values."""

import pickle
import warnings

import numpy as np
import pytest
from children import ROOT
from hypothesis import given
from pages import Page
from truth import F32, STORAGES, assert_equal, limits, parameters, random_codes, seeds, steps, values

import qarray as qa
from qarray import testing

KINDS = {
    "intercept": {"include_zero": False},
    "missing": {"missing": True},
    "both, per row": {"include_zero": False, "missing": True, "axis": 0},
    "both, in blocks": {"include_zero": False, "missing": 7, "axis": 1, "block_size": 8},
    "falling": {"scale": -0.002, "intercept": 280, "missing": -32767},
}


def field(kind, shape=(12, 19), seed=0):
    rng, options = np.random.default_rng(seed), KINDS[kind]
    x = rng.normal(0 if kind == "missing" else 280, 5, shape)
    if "missing" in options:
        x.flat[rng.integers(x.size, size=x.size // 40)] = np.nan
    return qa.quantize(x, "int16", **options)


def assert_close(found, expected, share=1e-4, name=""):
    """To that share of the results' own spread, and float32's last bits."""
    found, expected = np.asarray(found), np.asarray(expected)
    known = expected[np.isfinite(expected)].astype(float)
    atol = share * np.ptp(known) if known.size else 0
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=atol, err_msg=name)


@given(rng=seeds)
@pytest.mark.parametrize("storage", STORAGES)
def test_the_formula(host, storage, rng):
    codes, (low, high) = random_codes(rng, storage, (5, 37)), limits(storage)
    scale, intercept = rng.uniform(-2, 2, 5).astype(F32), rng.normal(0, 1000, 5).astype(F32)
    offset, missing = rng.integers(low, high + 1, 5), int(codes[0, 0])
    q = qa.QArray(codes, scale, offset, axis=0, storage=storage, intercept=intercept, missing=missing)
    expected = (codes - offset[:, None]).astype(F32) * scale[:, None] + intercept[:, None]
    assert np.array_equal(q, np.where(codes == missing, np.nan, expected), equal_nan=True)
    if storage != "int32":
        assert np.array_equal(qa.quantize(q.dequantize(), q.qtype), q, equal_nan=True)


def test_pressure_keeps_its_digits(device):
    x = np.random.default_rng(0).uniform(95_000, 105_000, 10_007)
    q = qa.quantize(x, "int16", include_zero=False)
    assert abs(values(q) - x).max() < 0.09 and (q.codes.min(), q.codes.max()) == limits("int16")
    assert_equal(q.dequantize(), values(q))
    narrow = qa.QArray(q.codes, 1e-5, intercept=1e5)  # float32 cannot tell these values apart
    assert narrow.std() == pytest.approx(q.codes.std() * 1e-5, rel=1e-5)


@pytest.mark.parametrize("missing", [-128, 127, 0, 5])
def test_no_number_becomes_missing(host, missing):
    x = np.linspace(-200, 200, 1601)
    for options in ({"scale": 1}, {}, {"include_zero": False}):
        q = qa.quantize(np.append(x, np.nan), missing=missing, **options)
        assert_equal(np.isnan(values(q)), np.arange(1602) == 1601)
        assert abs(values(q)[:-1] - x)[abs(x) < 120].max() <= q.scale * (1 if "scale" in options else 0.501)


def test_the_released_kinds_have_neither():
    q = qa.quantize([1, 2], elastic=False)
    assert (q.intercept, q.missing, q.elastic, q.qtype.include_zero) == (0, None, False, True)
    assert qa.QType("int8", 0.5, intercept=0) == qa.QType("int8", 0.5)


EXACT = {
    "views": lambda a: a[::-2, 3:].T,
    "gather": lambda a: a[[3, 1, 1]][:, [0, 18, 9]],
    "negative": np.negative,
    "join": lambda a: np.concatenate([a, a[:2]]),
    "max": lambda a: a.max(1),
    "nanmin": lambda a: np.nanmin(a, 1),
    "argmax": lambda a: a.argmax(1),
    "nanargmin": lambda a: np.nanargmin(a, 0),
    "isnan": np.isnan,
    "compare": lambda a: a > a[::-1],
    "count": lambda a: np.count_nonzero(a, 0),
    "argsort": lambda a: np.argsort(a, 1, kind="stable"),
    "maximum": lambda a: np.maximum(a, a),
    "roll": lambda a: np.roll(a, 3, 1),
}
CLOSE = {
    "sum": lambda a: a + a[::-1],
    "shift": lambda a: (a - 27.315) * -1.8,
    "abs": lambda a: abs(a - 28),
    "exp": lambda a: np.exp(a / 100),
    "relu": lambda a: np.maximum(a, 0),
    "where": lambda a: np.where(a > 281, a, np.nan),
    "clip": lambda a: np.clip(a, -1, 282),
    "ravel": lambda a: a.T.ravel(),
    "sort": np.sort,
    "pad": lambda a: np.pad(a, 1),
    "pad with NaN": lambda a: np.pad(a, 1, constant_values=np.nan),
    "triu": np.triu,
    "zeros": np.zeros_like,
    "product": lambda a: a @ a.T,
    "product with floats": lambda a: np.linspace(-1, 1, 12, dtype=F32) @ a,
    "ptp": lambda a: np.ptp(a, 0),
    "norm": lambda a: np.linalg.norm(a, axis=1),
    **{
        f"{name} {axis}": lambda a, function=np.__dict__[name], axis=axis: function(a, axis)
        for name in ("sum", "mean", "std", "nansum", "nanmean", "nanvar", "nanstd", "nanmax")
        for axis in (None, 0, 1)
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_operation(host, kind):
    q = field(kind)
    for name, call in EXACT.items():
        found, expected = call(q), call(values(q))
        if "blocks" in kind and name in ("max", "nanmin"):  # those are fitted
            assert_close(found, expected, 1e-6, name)
        else:
            assert np.array_equal(found, expected, equal_nan=True), name
    for name, call in CLOSE.items():
        expected = call(values(q).astype(float))
        assert_close(call(q), expected, 1e-4, name)


@pytest.mark.parametrize("kind", KINDS)
def test_compiled(host, kind):
    q = field(kind)
    for name, call in {**EXACT, **CLOSE}.items():
        if name != "nanargmin":
            found, plain = qa.compile(call, strict=True)(q), call(q)
            assert type(found) is type(plain), name
            assert_close(np.asarray(found, float), np.asarray(plain, float), 1e-4, name)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_nan_reductions_run_on_the_device(device, axis):
    q = field("falling", (131, 1031))
    with qa.options(fallback="error"):
        for function in (np.nanmean, np.nanstd):
            np.testing.assert_allclose(function(q, axis), function(values(q).astype(float), axis), rtol=5e-6)
        assert_equal(np.asarray(np.nanmax(q, axis)), np.asarray(np.nanmax(values(q), axis)))


@pytest.mark.parametrize("options", [{"missing": True}, {"qtype": "float16"}], ids=str)
def test_nothing_but_nan_gives_numpys_complaints(host, options):
    x = np.array([[np.nan, np.nan], [1, np.nan]], F32)
    for function in (np.nanmean, np.nanstd, np.nanmax, np.nansum):
        results = []
        for a in (x, qa.quantize(x, **options)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results.append((np.asarray(function(a, 1)).tolist(), [str(w.message) for w in caught]))
        assert str(results[0]) == str(results[1])
    with pytest.raises(ValueError, match="All-NaN"):
        np.nanargmax(qa.quantize(x, **options), 1)


def test_products_stay_on_the_integer_kernels(product):
    rng = np.random.default_rng(0)
    x, w = rng.normal(280, 5, (37, 67)), rng.normal(-3, 1, (67, 35))
    x[5, 6] = np.nan
    a, b = qa.quantize(x, include_zero=False, missing=True), qa.quantize(w, include_zero=False, axis=1)
    assert_close(qa.matmul(a, b, qtype="float32"), values(a).astype(float) @ values(b), 1e-5)


@pytest.mark.parametrize("kind", ["intercept", "missing", "falling"])
def test_layers(host, kind):
    x, w = field(kind, (2, 3, 9, 11)), field("intercept", (4, 3, 3, 3), 1)
    layers = [
        lambda x, w: qa.nn.conv2d(x, w, padding=1, stride=2),
        lambda x, w: qa.nn.max_pool2d(x, 3, padding=1),
        lambda x, w: qa.nn.avg_pool2d(x, 2, padding=1),
        lambda x, w: qa.nn.softmax(x, -1),
        lambda x, w: qa.nn.layer_norm(x, 11),
        lambda x, w: qa.nn.linear(x[..., :3], w[0, 0]),
        lambda x, w: qa.topk(x, 3).values,
        lambda x, w: qa.matmul_topk(x[0, 0], x[1, 0].T, 2).values,
    ]
    for layer in layers:
        assert_close(layer(x, w), layer(*(qa.quantize(values(q), "float32") for q in (x, w))))


def test_files_and_pickles(tmp_path):
    arrays = {kind: field(kind) for kind in KINDS}
    qa.save(tmp_path / "new.safetensors", arrays)
    for saved in (qa.load(tmp_path / "new.safetensors"), pickle.loads(pickle.dumps(arrays))):
        for kind, q in arrays.items():
            assert saved[kind].qtype == q.qtype == pickle.loads(pickle.dumps(q.qtype))
            assert_equal(saved[kind].codes, q.codes)


def test_version_3_opens():
    folder = ROOT / "tests/fixtures"
    pickled = pickle.loads((folder / "version3.pickle").read_bytes())
    assert pickled["qtype"] == qa.QType("uint8", include_zero=False, missing=True, elastic=True)
    assert pickled["calibrator"].qtype == qa.quantize([10, 265], "uint8", include_zero=False).qtype
    for saved in (pickled, qa.load(folder / "version3.safetensors")):
        assert np.array_equal(saved["packed"], [279, np.nan, 281.5], equal_nan=True)
        assert saved["rows"].tolist() == [[11, 12], [26, 28]]
        saved["rows"][1] = [1000, 2000]
        assert saved["rows"].tolist() == [[11, 12], [1000, 2000]]


def test_what_the_explorer_sees(host):
    x = np.ma.masked_equal([280, 290, -999, 300], -999)
    q = qa.quantize(x, "int16", include_zero=False, missing=True)
    assert "intercept=290.0, missing=-32768" in repr(q)
    assert "280 to 300" in Page(q).text and "1 of 4 codes are -32768" in Page(q).text
    found = qa.compare(x, q)
    assert (found.skipped, found.clipped) == (1, 0) and found.relative_rmse < 1e-4
    assert qa.compare([270, 290, 290, 300], q).clipped == 1


@given(q=testing.qarrays(qtype=qa.QType("int8", include_zero=False, missing=True)))
def test_the_testing_kit_draws_them(host, q):
    assert q.missing == -128 and not q.qtype.include_zero
    testing.assert_within_steps(q, values(q))
    if not repr(q).startswith("<"):
        testing.assert_codes_equal(eval(repr(q), {"QArray": qa.QArray, "np": np}), q)
    if q.size:
        with pytest.raises(AssertionError):
            testing.assert_within_steps(q, np.nan_to_num(values(q)) + 2 * parameters(q.qtype, q.shape)[0])


def test_sharing_memory(device, tmp_path):
    codes = random_codes(np.random.default_rng(0), "int16", (37, 2000)) // 4
    q = qa.QArray(codes[::-1, 1::3], 0.5, copy=False)
    for _ in range(2):
        assert_equal(q.sum(1), steps(q).sum(1).astype(F32) * q.scale)
        codes += 1
    before = codes.copy()
    q += qa.QArray(codes[:, 1::3], 0.5, copy=False)
    before[:, 1::3] += before[::-1, 1::3].copy()
    assert_equal(codes, before)
    np.save(tmp_path / "codes.npy", codes)
    mapped = qa.QArray(np.load(tmp_path / "codes.npy", mmap_mode="r"), 1, copy=False)
    assert mapped.sum() == F32(codes.sum()) and not mapped.flags.writeable
    for write in (lambda a: a.fill(0), qa.compile(lambda a: a.fill(0))):
        with pytest.raises(ValueError, match="read-only"):
            write(mapped)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: qa.QArray([1, 2], 1, copy=False), "not their type"),
        (lambda: qa.QArray(np.zeros(4, ">i2"), 1, copy=False), "not their type"),
        (lambda: qa.QArray(np.zeros(9, np.int8)[1:].view(np.int16), 1, copy=False), "aligned"),
        (lambda: qa.QArray(np.int8([1]), 1, storage="int4", copy=False), "packed"),
        (lambda: qa.QArray(np.int8([1]), -1), "Beside an intercept"),
        (lambda: qa.quantize([1, np.inf], missing=True), "holds inf"),
        (lambda: qa.quantize([1, np.nan]), "missing=True"),
        (lambda: qa.quantize(qa.quantize([1, np.nan], missing=True)), "missing=True"),
        (lambda: qa.quantize([1], missing=300), "missing must lie in"),
        (lambda: qa.quantize([1], intercept=3), "needs a scale"),
        (lambda: qa.zeros(3, qa.QType("int8", 0.1, intercept=280)), "zero lies outside"),
        (lambda: qa.zeros(3, "int8", elastic=False), "needs a scale"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call()
