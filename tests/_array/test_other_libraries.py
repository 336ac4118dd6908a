"""Code that was not written for qarray takes QArrays unchanged."""

import operator
import pickle

import numpy as np
import pytest
from children import script
from truth import assert_equal, assert_within_half_a_step, values

import qarray as qa

Q = qa.quantize(np.random.default_rng(0).normal(size=(60, 8)) + np.arange(60)[:, None] // 20 * 5, "int8", axis=0)
X = values(Q)


def test_scikit_learn():
    pytest.importorskip("sklearn")
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    np.testing.assert_allclose(PCA(2).fit_transform(Q), PCA(2).fit_transform(X), atol=1e-4)
    assert_equal(KMeans(3, random_state=0).fit_predict(Q), KMeans(3, random_state=0).fit_predict(X))


def test_scipy():
    ndimage, signal = pytest.importorskip("scipy.ndimage"), pytest.importorskip("scipy.signal")
    assert_equal(ndimage.gaussian_filter(Q, 1), ndimage.gaussian_filter(X, 1))
    assert_equal(signal.lfilter([1, 1], [2], Q), signal.lfilter([1, 1], [2], X))


def test_pandas():
    pandas = pytest.importorskip("pandas")
    assert pandas.DataFrame(Q).equals(pandas.DataFrame(X))
    assert pandas.DataFrame({"first": Q[:, 0]}).equals(pandas.DataFrame({"first": X[:, 0]}))


def test_matplotlib():
    figures = pytest.importorskip("matplotlib.figure")
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    def pixels(array):
        canvas = FigureCanvasAgg(figures.Figure((2, 2)))
        canvas.figure.subplots().imshow(array)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())

    assert_equal(pixels(Q), pixels(X))


def test_xarray():
    xarray = pytest.importorskip("xarray")
    ours, plain = (xarray.DataArray(x, {"time": np.arange(60) * 10}, ("time", "band")) for x in (Q, X))
    for select in (lambda a: a.sel(time=slice(100, 200)), lambda a: a.isel(band=[3, 1]), lambda a: a.T, lambda a: a[4]):
        assert isinstance(select(ours).data, qa.QArray)
        assert_equal(select(ours).values, select(plain).values)
    for name in ("mean", "sum", "max", "min", "std", "var", "argmax", "median"):
        np.testing.assert_allclose(getattr(ours, name)("band"), getattr(plain, name)("band"), atol=1e-5, err_msg=name)
    assert float(ours.mean()) == pytest.approx(float(plain.mean()))
    assert float(ours.where(ours > 5).mean()) == pytest.approx(X[X > 5].mean())
    assert_within_half_a_step((ours * ours).data, X * X)
    assert "QArray" in repr(ours)


def test_dask():
    da = pytest.importorskip("dask.array")
    chunked = da.from_array(Q, (25, 5))
    assert chunked.name == da.from_array(Q.copy(), (25, 5)).name != da.from_array(Q * 2, (25, 5)).name
    for call in (lambda a: a, lambda a: a[10:50:3, ::-1].T, lambda a: np.concatenate([a, a])):
        result = call(chunked).rechunk(7).compute()
        assert isinstance(result, qa.QArray) and result.qtype.storage == "int8"
        assert_equal(values(result), call(X))
    assert chunked[5:5].compute().qtype.storage == "int8"
    for call in (lambda a: a.sum(0), lambda a: a.mean(), lambda a: a.max(1), lambda a: a.std(0), lambda a: a.argmax(1)):
        np.testing.assert_allclose(call(chunked).compute(), call(X), atol=1e-3)
    np.testing.assert_allclose(chunked.dot(np.ones(8)).compute(), X.sum(1), atol=1e-3)
    np.testing.assert_allclose((chunked @ chunked.T).compute(), X @ X.T, atol=1e-3)
    assert_within_half_a_step((chunked + Q).compute()[:, :5].requantize(qa.QType("int16", 0.5)), 2 * X[:, :5], 0.01)


def test_dask_chunks_with_their_own_scales_join():
    da = pytest.importorskip("dask.array")
    joined = da.from_array(X, (20, 8)).map_blocks(qa.quantize, "int16").compute()
    np.testing.assert_allclose(joined, X, atol=1e-3)


def test_dask_may_be_imported_later_and_is_never_imported_for_nothing():
    pytest.importorskip("dask.array")
    shown = script("""
        import sys, qarray as qa
        q = qa.quantize([1, 2], scale=1)
        print("dask" in sys.modules)
        import dask.array as da
        print((da.ones(2) + q).compute())
    """)
    assert shown.split("\n")[:2] == ["False", "[2. 3.]"]


def test_workers_exchange_codes():
    protocol, sizes = pytest.importorskip("distributed.protocol"), pytest.importorskip("dask.sizeof")
    q = qa.quantize(np.ones((1000, 384)), axis=0)
    header, frames = protocol.serialize(q)
    assert q.nbytes <= sum(memoryview(frame).nbytes for frame in frames) < 1.01 * q.nbytes
    assert len(pickle.dumps(q)) < 1.01 * q.nbytes and q.nbytes <= sizes.sizeof(q) < 1.01 * q.nbytes
    assert_equal(protocol.deserialize(header, frames).codes, q.codes)


@pytest.mark.parametrize("op", [operator.matmul, operator.mul, operator.add, operator.sub])
@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix"])
def test_sparse_matrices(op, kind):
    sparse = getattr(pytest.importorskip("scipy.sparse"), kind)(np.eye(8, k=1))
    for call in (lambda a: op(a, sparse), lambda a: op(sparse, a)):
        ours, theirs = call(Q[:8]), call(X[:8])
        assert type(ours) is type(theirs) and abs(ours - theirs).max() == 0


def test_pandas_arithmetic():
    frame = pytest.importorskip("pandas").DataFrame(X[::-1])
    for call in (lambda a: frame - a, lambda a: a - frame, lambda a: frame > a, lambda a: frame - a[0]):
        assert call(Q).equals(call(X))
    assert (frame[0] * Q[:, 0]).equals(frame[0] * X[:, 0])


@pytest.mark.parametrize("ufunc", [np.subtract, np.greater, np.maximum, np.hypot, np.arctan2])
def test_ufuncs_with_a_series(ufunc):
    series = pytest.importorskip("pandas").Series(X[:, 1], index=np.arange(60)[::-1])
    assert ufunc(Q[:, 0], series).equals(ufunc(X[:, 0], series))
    assert ufunc(series, Q[:, 0]).equals(ufunc(series, X[:, 0]))


def test_a_series_is_added_in_place():
    q = qa.quantize([1.0, 2.0], "float32")
    view = q[:]
    q += pytest.importorskip("pandas").Series([10.0, 20.0])
    assert np.array(view).tolist() == np.array(q).tolist() == [11, 22]


class Masked(np.ndarray):
    """As astropy's is: no MaskedArray, but with a mask where `numpy.ma` looks for one."""

    _mask = np.array([False, True, False])


ROW = np.ma.masked_equal([1, -9999, 3], -9999)


@pytest.mark.parametrize("x", [ROW.data.view(Masked), [ROW, ROW], (ROW, [1, 2, 3]), [[ROW * 1.0], [ROW * 1.0]]])
def test_no_mask_is_dropped(x):
    expected = np.where(np.asarray(x) < 0, np.nan, np.asarray(x))
    np.testing.assert_allclose(qa.quantize(x, missing=True), expected, atol=0.02)
    (calibrator := qa.Calibrator(qa.QType("int8", missing=True))).update(x)
    assert calibrator.qtype.scale < 0.03
    if np.asarray(x).dtype.kind == "i":
        np.testing.assert_array_equal(qa.QArray(x, 1, storage="int16"), expected)
    with pytest.raises(TypeError, match="has masked elements"):
        qa.quantize(x)


def test_xarray_indexes_by_points_and_writes_outer_products():
    xarray = pytest.importorskip("xarray")
    ours, plain = (xarray.DataArray(x.copy(), dims=("time", "band")) for x in (Q, X))
    points = {"time": xarray.DataArray([1, 5], dims="p"), "band": xarray.DataArray([2, 0], dims="p")}
    assert_equal(ours.isel(points).values, plain.isel(points).values)
    ours[[0, 1], [2, 3]] = plain[[0, 1], [2, 3]] = 0
    assert_equal(ours.values, plain.values)


def test_dask_percentiles():
    da = pytest.importorskip("dask.array")
    assert_equal(*(da.percentile(da.from_array(a[:, 0], 25), [10, 50]).compute() for a in (Q, X)))


@pytest.mark.filterwarnings("ignore:__array_wrap__ must accept")  # as with an ndarray
def test_pytorch():
    torch = pytest.importorskip("torch")
    assert_equal(torch.from_dlpack(Q).numpy(), X)
    assert_equal(np.asarray(Q * torch.ones(8)), X)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        parameter = torch.nn.Parameter(torch.tensor([1.0, -3.0], dtype=dtype))
        assert_equal(qa.quantize(parameter, scale=0.5).codes, np.int8([2, -6]))


def test_the_array_api():
    xp = Q.__array_namespace__(api_version="2022.12")
    assert xp == X.__array_namespace__() and isinstance(xp.permute_dims(xp.concat([Q, Q]), (1, 0)), qa.QArray)
    assert_equal(xp.asarray(Q, device=Q.device) + xp.zeros(8, dtype=Q.dtype, device=Q.device), X)
    assert_equal(xp.from_dlpack(Q), X)
    assert xp.finfo(Q.dtype).bits == 32 and xp.linalg.vector_norm(Q) == pytest.approx(np.linalg.norm(X))
    with pytest.raises(ValueError, match="1999"):
        Q.__array_namespace__(api_version="1999.12")


def test_scikit_learn_and_scipy_with_their_array_api_switch_on():
    pytest.importorskip("sklearn")
    shown = script(
        """
        import numpy as np, qarray as qa, sklearn
        from scipy import signal, special, stats
        from sklearn import decomposition, linear_model, metrics, preprocessing
        sklearn.set_config(array_api_dispatch=True)
        q = qa.quantize(np.random.default_rng(0).normal(size=(60, 8)), "int16")
        x, y = np.asarray(q), np.arange(60.0)
        for call in (
            lambda a: decomposition.PCA(2, svd_solver="full").fit_transform(a),
            lambda a: linear_model.Ridge(solver="svd").fit(a, y).predict(a),
            lambda a: preprocessing.StandardScaler().fit(a).transform(a),
            lambda a: metrics.r2_score(x[:, 0], a[:, 1]),
            lambda a: signal.fftconvolve(x, a),
            stats.zscore,
            special.softmax,
        ):
            print(np.allclose(call(q), call(x), atol=1e-3))
        """,
        SCIPY_ARRAY_API="1",
        QARRAY_DEVICE="numpy",
    )
    assert shown.split() == ["True"] * 7
