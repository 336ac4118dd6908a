"""The float storages, against NumPy and ml_dtypes: in every kind of operation, view, repr, file and strategy."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import truth
from children import ROOT
from conftest import OPENCL
from hypothesis import given
from hypothesis import strategies as st
from pages import Page
from truth import F32, assert_equal, random_qarray, values

import qarray as qa
from qarray import _devices, nn, testing

TYPES = {"float32": F32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
ODD = F32([np.nan, np.inf, -np.inf, 0, -0.0, 1.5, -7])
every_storage = pytest.mark.parametrize("storage", TYPES)
narrow_storages = pytest.mark.parametrize("storage", ["float16", "bfloat16"])


def rounded(x, storage):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(x, F32).astype(TYPES[storage]).astype(F32)


def drawn(storage, *shape, seed=0):
    x = rounded(np.random.default_rng(seed).normal(size=shape), storage)
    return qa.quantize(x, storage), x


def assert_is(q, storage, expected):
    assert isinstance(q, qa.QArray) and q.qtype == qa.QType(storage)
    assert_equal(q.dequantize(), rounded(expected, storage))


def assert_near(q, storage, expected):
    """Within a product's tolerance, and then the storage's own rounding."""
    assert isinstance(q, qa.QArray) and q.qtype.storage == storage and q.shape == expected.shape
    half_step = float(ml_dtypes.finfo(TYPES[storage]).eps) / 2
    np.testing.assert_allclose(q.dequantize(), expected, rtol=half_step, atol=1e-5 * abs(expected).max())


@narrow_storages
def test_every_code_and_every_tie(device, storage):
    codes = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        real = codes.view(TYPES[storage]).astype(F32)
        q = qa.QArray(codes.view(np.float16) if storage == "float16" else codes, 1, storage=storage)
        assert_equal(q.dequantize(), real)
        ties = (real[:-1] / 2 + real[1:] / 2)[np.isfinite(real[:-1])]
        x = np.concatenate([real, ties, np.nextafter(ties, 0), np.nextafter(ties, ties + ties / 999), F32([3.4e38])])
    found = qa.quantize(x, storage)
    assert_is(found, storage, x)
    assert (found.scale, found.offset, found.nbytes) == (1, 0, 2 * x.size)


def test_float64_is_rounded_to_float16_once(host):
    x = np.array([1 + 2.0**-11 + 2.0**-40])
    q = qa.zeros(1, "float16")
    q[:] = x
    assert q[0] == qa.quantize(x, "float16")[0] == np.float16(x[0]) > 1


@every_storage
def test_elementwise_work_keeps_the_storage_and_fits_nothing(device, storage):
    (a, x), w = drawn(storage, 7, 45), random_qarray(np.random.default_rng(1), "int8", (45,))
    with qa.trace() as ran:
        found = a * w
    assert [event.op for event in ran.events] == ["multiply"]
    assert_is(found, storage, x * values(w))
    assert_is(a * (wide := w.requantize("int16")), "float32", x * values(wide))
    assert_is(np.maximum(a, 0), storage, np.maximum(x, 0))
    assert_is(np.where(x > 0, a, -np.inf), storage, np.where(x > 0, x, -np.inf))
    assert_is(1 / qa.quantize(ODD, storage), storage, [np.nan, 0, 0, np.inf, -np.inf, F32(1) / 1.5, F32(-1) / 7])
    assert_equal(a + x, x + x)
    assert_equal(qa.add(a, a, qtype=qa.QType("int8", 0.1)).codes, truth.quantized(x + x, qa.QType("int8", 0.1)))


def test_two_float_storages_make_float32(device):
    (a, x), (b, y) = drawn("float16", 9, 9), drawn("bfloat16", 9, 9, seed=1)
    assert_is(a + b, "float32", x + y)
    assert_is(np.concatenate([a, b]), "float32", np.concatenate([x, y]))
    assert_near(a @ b, "float32", x.astype(float) @ y)


def test_the_result_option_stops_the_fitting(device):
    rng = np.random.default_rng(0)
    a, b = random_qarray(rng, "uint8", (9, 40), 0), random_qarray(rng, "int8", (40, 9), 1)
    with qa.options(result="float32"), qa.trace() as ran:
        total, product, powers = a + a, a @ b, nn.softmax(a)
    assert "range" not in {event.op for event in ran.events} and powers.qtype.storage == "float32"
    assert_is(total, "float32", 2 * values(a))
    assert_near(product, "float32", values(a).astype(float) @ values(b))


@every_storage
def test_views_and_writes(device, storage):
    a, x = drawn(storage, 6, 35)
    assert_is(a.T[::-2].ravel(), storage, x.T[::-2].ravel())
    assert_is(a[[4, 0], 3:], storage, x[[4, 0], 3:])
    assert_is(np.pad(a, 1, constant_values=np.nan), storage, np.pad(x, 1, constant_values=np.nan))
    assert_is(np.vstack([np.zeros_like(a), a[0]]), storage, np.r_[0 * x, x[:1]])
    assert_is(np.vstack([a, qa.quantize(np.ones(35), scale=1)]), "float32", np.r_[x, np.ones((1, 35))])
    for array in (a, x):
        array[0, :7] = ODD
        array[[2, 5], 1] = 0.5
        view = array[1:, ::2]
        np.multiply(view, 4, out=view, where=np.arange(18) % 3 == 0)
    assert_is(a, storage, x)


@every_storage
@pytest.mark.parametrize(
    "name",
    ["sum", "max", "min", "ptp", "argmax", "argmin", "all", "count_nonzero", "nanmax", "nanmean", "sort", "argsort"],
)
def test_reductions_and_order_treat_nan_as_numpy_does(device, storage, name):
    x = np.stack([ODD, ODD[[5, 3, 6, 0, 5, 0, 1]], np.r_[ODD[3:], 1, 2, 3].astype(F32)])
    function, options = getattr(np, name), {"kind": "stable"} if "sort" in name else {}
    with np.errstate(invalid="ignore"):
        assert_equal(np.asarray(function(qa.quantize(x, storage), 1, **options)), function(x, 1, **options))


@narrow_storages
def test_topk_and_norms(device, storage):
    a, x = drawn(storage, 5, 300)
    assert_is(qa.topk(a, 4, largest=False).values, storage, np.sort(x)[:, :4])
    np.testing.assert_allclose([a.std(), np.linalg.norm(a)], [x.std(), np.linalg.norm(x)], rtol=1e-5)
    assert np.isnan([np.linalg.norm(qa.quantize(ODD, storage), np.inf), qa.quantize(ODD, storage).min()]).all()
    assert np.fmax.reduce(qa.quantize(ODD, storage)) == np.inf


@pytest.mark.parametrize(("storage", "rows", "depth"), [("float16", 1, 64), ("bfloat16", 3, 37), ("float32", 45, 131)])
def test_products(device, storage, rows, depth):
    rng, (a, x) = np.random.default_rng(0), drawn(storage, rows, depth)
    w, bias = random_qarray(rng, "int8", (depth, 48), 1, offset=False), rng.normal(size=48).astype(F32)
    real = x.astype(float) @ values(w)
    assert_near(a @ w, storage, real)
    assert_near(w.T @ a.T, storage, real.T)
    assert_near(qa.matmul(a, w, bias=bias, activation="relu"), storage, np.maximum(real + bias, 0))
    assert type(a @ values(w)) is np.ndarray


def test_an_exact_product_into_floats(device):
    rng, (bias, b) = np.random.default_rng(0), drawn("float16", 19)
    a, w = random_qarray(rng, "uint8", (9, 40)), random_qarray(rng, "int8", (40, 19), 1)
    real = values(a).astype(float) @ values(w)
    assert_near(qa.matmul(a, w, qtype="float16", rounding="single"), "float16", real)
    assert_near(qa.matmul(a, w, bias=bias), "float16", real + b)
    assert_near((a @ w).requantize("bfloat16"), "bfloat16", real)


@narrow_storages
def test_layers(device, storage):
    (a, x), w = drawn(storage, 2, 3, 8, 6), random_qarray(np.random.default_rng(0), "int8", (5, 3, 3, 3), 0)
    assert_near(nn.conv2d(a, w), storage, truth.convolution(x.astype(float), values(w)))
    windows = truth.windows(x, (3, 3), (2, 2), ((1, 1), (1, 1)), fill=-np.inf)
    assert_is(nn.max_pool2d(a, 3, 2, 1), storage, windows.max((4, 5)))
    assert_near(nn.avg_pool2d(a, 2), storage, truth.windows(x, (2, 2), (2, 2)).mean((4, 5)))
    assert_near(nn.softmax(a), storage, np.exp(x) / np.exp(x).sum(-1, keepdims=True))
    assert_near(nn.layer_norm(a, 6, eps=0), storage, (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True))


@pytest.mark.parametrize("storage", ["float16", "float32"])
@pytest.mark.parametrize("name", OPENCL)
def test_a_chain_makes_no_transfer_and_no_wait_until_it_is_read(name, storage, monkeypatch):
    rng, backend, calls = np.random.default_rng(0), _devices.named(name), []
    with qa.options(device=name):
        (a, x), (gain, g) = drawn(storage, 8, 256), drawn(storage, 256, seed=1)
        w, v = (qa.quantize(rng.normal(size=shape) / 16, axis=1) for shape in ((256, 512), (512, 256)))

        def block(a, w, v, gain):
            h = nn.layer_norm(a, 256, gain)
            return nn.softmax(a + np.tanh(np.maximum(h @ w, 0) * 0.5) @ v)

        for _ in range(4):  # until its shortcuts have their constants on the device too
            block(block(a, w, v, gain) + a, w, v, gain)
        for method in ("upload", "download", "finish"):
            real = getattr(backend, method)
            monkeypatch.setattr(backend, method, lambda *args, m=method, real=real: calls.append(m) or real(*args))
        result = block(block(a, w, v, gain) + a, w, v, gain)
        # float16's counts of overflows cross too, and a CPU reads them at once.
        assert calls == [] if storage == "float32" else name.startswith("cpu") or not {"finish", "download"} & {*calls}
        found = result.dequantize()
    assert storage == "float16" or (calls.count("download") == 1 and "upload" not in calls)
    with qa.options(device="numpy"):
        expected = block(block(x, values(w), values(v), g) + x, values(w), values(v), g)
    np.testing.assert_allclose(found, expected, rtol=0.03, atol=1e-6)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "scale is 1", lambda: qa.QType("float16", 2)),
        (ValueError, "no offset or axis", lambda: qa.quantize([1], "bfloat16", axis=0)),
        (ValueError, "holds exactly", lambda: qa.QArray([0.1], 1, storage="float16")),
        (TypeError, "integers", lambda: qa.QArray(F32([1]), 1)),
        (ValueError, "index 0", lambda: qa.quantize(ODD, "float16").requantize("int8")),
        (ValueError, "integer accumulators", lambda: qa.quantize(qa.quantize([1], "float16"), rounding="single")),
        (ValueError, "nothing to calibrate", lambda: qa.Calibrator("float16")),
    ],
)
def test_errors(host, error, words, call):
    with pytest.raises(error, match=words):
        call()


@every_storage
def test_files_and_pickles(host, storage, tmp_path):
    from safetensors import safe_open

    q, path = qa.quantize(np.stack([ODD, ODD]), storage).T, tmp_path / "file"
    qa.save(path, {"q": q, "w": qa.quantize([1, 2])})
    for same in (qa.load(path)["q"], qa.load(path, mmap=True)["q"], pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert_is(same, storage, q.dequantize())
    with safe_open(path, "np") as file:
        assert file.get_slice("q").get_dtype() == {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}[storage]


def test_files_and_pickles_of_version_2_open(host):
    folder = ROOT / "tests/fixtures"
    pickled = pickle.loads((folder / "version2.pickle").read_bytes())
    assert pickled["qtype"] == qa.QType("bfloat16")
    for saved in (pickled, qa.load(folder / "version2.safetensors")):
        assert saved["int8"].tolist() == [0.5, -1]
        for storage in TYPES:
            assert_is(saved[storage], storage, ODD)


@every_storage
def test_reprs_comparisons_and_plots(host, storage):
    q, x = qa.quantize(ODD, storage), np.random.default_rng(0).normal(size=2000)
    assert repr(q) == f"QArray([ nan,  inf, -inf,  0. , -0. ,  1.5, -7. ], storage={storage!r})"
    assert f"QArray {storage}" in Page(q).text and "nan" in Page(q).pre and Page(q[:1]).pre == "[nan]"
    large = qa.quantize(x, storage)
    assert str(large) == str(large.dequantize())
    assert qa.compare(x, large).max_error == abs(large.dequantize() - x).max()
    assert qa.compare([1, 1e6], qa.quantize([1, 1e6], storage)).clipped == (storage == "float16")
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert len(qa.plot.values(x, large, ax=figure.add_subplot()).patches) == 2


@every_storage
@given(data=st.data())
def test_strategies_and_assertions(host, storage, data):
    q = data.draw(testing.qarrays(qtype=storage, code_range=(-0.3, 70)))
    assert q.qtype == qa.QType(storage) and q.min() >= -0.3 and q.max() <= 70
    if "too large" not in repr(q):
        testing.assert_codes_equal(eval(repr(q), {"QArray": qa.QArray, "np": np}), q)
    x, qtype = data.draw(testing.quantize_operands(qtype=storage))
    testing.assert_within_steps(qa.quantize(x, qtype), x)
    a, b = data.draw(testing.matmul_operands(a_qtype=storage, k=3))
    assert (a @ b).qtype.storage == storage


@every_storage
def test_assertions_notice_one_step(host, storage):
    one, next_up = (qa.quantize([np.nan, x], storage) for x in (1, 1 + float(ml_dtypes.finfo(TYPES[storage]).eps)))
    testing.assert_codes_equal(one, next_up.codes, atol=1)
    testing.assert_within_steps(one, next_up, 1)
    with pytest.raises(AssertionError, match="1 of 2 codes differ"):
        testing.assert_codes_equal(one, next_up)
    with pytest.raises(AssertionError, match="1 of 2 values"):
        testing.assert_within_steps(one, next_up, 0.25)


@narrow_storages
def test_joining_with_integers_keeps_every_value(storage, device):
    pieces = [qa.quantize([1, 2], storage), qa.QArray([100001, 257], 1)]
    with qa.options(result=storage):
        assert_is(np.concatenate(pieces), "float32", [1, 2, 100001, 257])
    assert_is(np.stack(pieces), "float32", [[1, 2], [100001, 257]])


@every_storage
def test_sorting_keeps_the_signs_of_zeros(storage):
    q = qa.quantize([1, 0.0, -0.0, -0.0, -1], storage)
    assert np.signbit(np.sort(q, kind="stable").dequantize()).tolist() == [True, False, True, True, False]
    assert np.signbit(np.partition(q, 2).dequantize()).sum() == 3


@every_storage
def test_floats_are_not_calibrated(storage):
    with pytest.raises(ValueError, match=f"{storage} holds values as they are"):
        qa.Calibrator(storage)
