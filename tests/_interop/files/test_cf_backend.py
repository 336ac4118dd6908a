"""`engine="qarray"` and `to_cf`, against xarray's own decoding and netCDF4's."""

import pickle
import warnings

import numpy as np
import pytest
from children import ROOT
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import qarray as qa

xr = pytest.importorskip("xarray")
pytest.importorskip("dask.array")
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "numpy.ndarray size changed")
    netCDF4 = pytest.importorskip("netCDF4")
pytestmark = [pytest.mark.usefixtures("host"), pytest.mark.filterwarnings("ignore:Consolidated metadata")]

SHARED = ROOT.parent / "shared/cases/netcdf"
USUAL = {"scale_factor": 0.01, "add_offset": 270.0, "_FillValue": np.int16(-32767)}
LIMITS = {"valid_range", "valid_min", "valid_max"}


def written(path, **variables):
    """Each is its stored numbers along `x`, and its attributes."""
    with netCDF4.Dataset(path, "w") as file:
        for name, (data, attrs) in variables.items():
            if not file.dimensions:
                file.createDimension("x", len(data))
            variable = file.createVariable(name, data.dtype, "x", fill_value=attrs.get("_FillValue"))
            variable.set_auto_maskandscale(False)
            variable.setncatts({key: x for key, x in attrs.items() if key != "_FillValue"})
            variable[:] = data
    return path


def by_xarray(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return xr.load_dataset(path, **options)


def by_netcdf4(path, name):
    with netCDF4.Dataset(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.ma.filled(np.ma.asarray(file[name][...]).astype(float), np.nan)


def assert_close(ours, theirs, name="", atol=0):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if theirs.dtype.kind == "f":
        assert_allclose(ours, theirs, rtol=4e-7, atol=atol, err_msg=name)
    else:
        assert_array_equal(ours, theirs, name, strict=True)


def routes(path):
    yield xr.open_dataset(path, engine="qarray")
    yield xr.open_dataset(path, engine="qarray", chunks={})
    for options in ({"mask_and_scale": False}, {"decode_cf": False, "chunks": {}}):
        yield qa.from_cf(xr.open_dataset(path, **options))


def check(path, out):
    """The values are xarray's, less what netCDF4 finds outside the valid range. Both read them back."""
    expected = by_xarray(path)
    for name, x in expected.data_vars.items():
        if x.dtype.kind == "f" and x.attrs.keys() & LIMITS:
            expected[name] = x.where(~np.isnan(by_netcdf4(path, name)))
    for ours in routes(path):
        with ours:
            qa.to_cf(ours).to_netcdf(out)
            again = by_xarray(out)
            for name, x in expected.variables.items():
                if x.dtype.kind not in "SUO":
                    assert_close(ours[name], x, name)
                    assert_close(again[name], x, name)
                if x.dtype.kind in "iuf":  # plain integers keep netCDF's default fill, which only netCDF4 masks
                    assert_close(by_netcdf4(out, name), x if x.dtype.kind == "f" else by_netcdf4(path, name), name)


@pytest.mark.parametrize("path", sorted(SHARED.glob("*.nc")), ids=lambda path: path.stem)
def test_other_peoples_files(tmp_path, path):
    check(path, tmp_path / "out.nc")


@st.composite
def variables(draw, is_index=False):
    """Stored numbers and attributes. The numbers take in the ends of the type, and netCDF's default fill."""
    stored = np.dtype(draw(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"])))
    meant, attrs = stored, {}
    if stored.kind == "i" and draw(st.booleans()):
        meant, attrs["_Unsigned"] = np.dtype(f"u{stored.itemsize}"), "true"
    if stored.kind == "f":
        numbers = st.integers(-9999, 9999)
    else:
        low, high = np.iinfo(meant).min, np.iinfo(meant).max
        numbers = st.integers(low, high) | st.sampled_from([low, low + 1, high]) | st.integers(0, 100)
    data = np.array(draw(st.lists(numbers, min_size=6, max_size=6, unique=True)), meant)
    kind = draw(st.sampled_from([np.float32, np.float64]))
    scaling = {"scale_factor": [1e-4, 0.3052037, -0.25, 2], "add_offset": [0, 273.15, -3.2766, 1.3e6]}
    attrs |= {key: kind(draw(st.sampled_from(x))) for key, x in scaling.items() if draw(st.booleans())}
    if kind is np.float32 and stored.itemsize == 4 and "scale_factor" in attrs:
        attrs.setdefault("add_offset", kind(0))  # or xarray would look for the fill among codes rounded to float32
    is_scaled = attrs.keys() & scaling.keys()
    if not is_index:
        gaps = draw(st.sets(st.sampled_from(["_FillValue", "missing_value"])))
        # xarray misses a negative missing_value beside _Unsigned.
        usable = data[data.view(stored) >= 0] if meant != stored else data
        for key in sorted(gaps):
            if (choices := data if key == "_FillValue" else usable).size:
                attrs[key] = choices.view(stored)[draw(st.integers(0, choices.size - 1))]
        ends = np.sort(data)[[1, -2]].view(stored)
        limits = [{}, {"valid_range": ends}, {"valid_min": ends[0]}, {"valid_max": ends[1]}]
        attrs |= draw(st.sampled_from(limits))
    may_be_masked = is_scaled or stored.kind == "f" or attrs.keys() & {"_FillValue", "missing_value"}
    if attrs.keys() & LIMITS or not may_be_masked:
        # netCDF4 masks its default fill and xarray does not, which here would hide what the limits do.
        data[data.view(stored) == netCDF4.default_fillvals[stored.str[1:]]] = 101
    if not may_be_masked:
        attrs = {key: x for key, x in attrs.items() if key not in LIMITS}
    return data.view(stored), attrs


@st.composite
def times(draw):
    data = np.int16(draw(st.lists(st.integers(-999, 999), min_size=6, max_size=6)))
    choices = {"scale_factor": 0.25, "add_offset": 1000.0, "_FillValue": data[0]}
    return data, {"units": "hours since 2001-02-03"} | {key: x for key, x in choices.items() if draw(st.booleans())}


@settings(max_examples=max(settings().max_examples, 15), phases=[Phase.generate])  # shrinking files takes minutes
@given(a=variables(), b=variables(), x=variables(is_index=True), when=times())
def test_drawn_attributes(tmp_path_factory, a, b, x, when):
    folder = tmp_path_factory.mktemp("drawn")
    check(written(folder / "in.nc", a=a, b=b, x=x, when=when), folder / "out.nc")


@pytest.mark.parametrize("kind", ["netcdf4", "scipy", "zarr"])
def test_packed_variables_stay_packed_and_lazy(tmp_path, monkeypatch, kind):
    pytest.importorskip(kind.replace("netcdf4", "netCDF4"))
    codes, path = np.arange(24, dtype="i2").reshape(4, 6), tmp_path / "no suffix"
    raw = xr.Dataset({"t": (("y", "x"), codes, USUAL | {"units": "K"})}, {"x": np.arange(6.0)})
    raw.to_zarr(path, encoding={"t": {"chunks": (2, 6)}}) if kind == "zarr" else raw.to_netcdf(path, engine=kind)
    sizes, original = [], qa.QArray.__init__
    monkeypatch.setattr(qa.QArray, "__init__", lambda q, x, *a, **k: sizes.append(x.size) or original(q, x, *a, **k))
    options, expected = {"reader": "scipy"} if kind == "scipy" else {}, xr.decode_cf(raw).t
    with xr.open_dataset(path, engine="qarray", **options) as ours:
        chunked = xr.open_dataset(path, engine="qarray", chunks={"y": 2}, **options)
        assert ours.t.attrs == {"units": "K"} and "t" in repr(ours) and not any(sizes)
        assert_array_equal(ours.t[1, ::2].data.codes, codes[1, ::2], strict=True)
        assert sum(sizes) == 3
        points = {"y": xr.DataArray([0, 3]), "x": xr.DataArray([5, 1])}
        for t in (ours.t, chunked.t, ours.t.chunk(x=4), pickle.loads(pickle.dumps(ours)).t):
            for view in (lambda t: t, lambda t: t.T, lambda t: t[[0, 3], 1:]):
                assert isinstance(view(t).compute().data, qa.QArray)
                assert_close(view(t), view(expected))
            assert_close(t.isel(points), expected.isel(points))
            assert_close(t[1, 2], expected[1, 2])
            assert_close(t.mean("y"), expected.mean("y"))
        chunked.close()


def test_a_packed_coordinate_stays_a_coordinate(tmp_path):
    codes = np.int16([1, 2])
    path = written(tmp_path / "in.nc", height=(codes, USUAL), t=(codes, USUAL | {"coordinates": "height"}))
    for ours in routes(path):
        with ours:
            assert isinstance(ours.height.compute().data, qa.QArray)
            assert_close(ours.height, [270.01, 270.02])
    assert list(xr.load_dataset(path, engine="qarray").coords) == ["height"]


def test_options_and_groups(tmp_path):
    raw = xr.Dataset({"t": ("x", np.int16([1, 2]), USUAL), "u": ("x", np.int16([3, 4]), USUAL)})
    xr.DataTree.from_dict({"/": raw, "inner": raw}).to_netcdf(path := tmp_path / "tree.nc")
    with xr.open_datatree(path, engine="qarray") as tree:
        assert_array_equal(tree["inner/u"].data.codes, [3, 4])
        assert qa.to_cf(tree)["inner"].to_dataset().identical(raw)
    options = {"group": "inner", "drop_variables": "u", "mask_and_scale": {"t": False}}
    assert xr.load_dataset(path, engine="qarray", **options).identical(raw[["t"]])
    assert xr.load_dataset(path, engine="qarray", decode_cf=False).identical(raw)


def test_each_of_several_files_has_its_own_packing(tmp_path):
    paths = [
        written(tmp_path / f"{i}.nc", x=(np.int32([0, 1, 2]) + 3 * i, {}), t=(np.int16([1, 30000, -32767]), attrs))
        for i, attrs in enumerate([USUAL, USUAL | {"scale_factor": 0.5, "add_offset": 0.0}])
    ]
    expected = [270.01, 570, np.nan, 0.5, 15000, np.nan]
    with xr.open_mfdataset(paths, engine="qarray") as ours:
        assert_close(ours.t[3:], expected[3:])
        assert_close(ours.t.mean(), np.nanmean(expected))
        qa.to_cf(ours).to_netcdf(tmp_path / "out.nc")
    assert_close(by_netcdf4(tmp_path / "out.nc", "t"), expected)
    with xr.open_mfdataset(paths, mask_and_scale=False) as raw, pytest.warns(UserWarning, match="several files"):
        qa.from_cf(raw)


def opened(tmp_path, data, **attrs):
    return xr.load_dataset(written(tmp_path / "in.nc", t=(data, attrs)), engine="qarray").t


def test_the_valid_range(tmp_path):
    t = opened(tmp_path, np.int16([2000, 32700]), scale_factor=1e-4, valid_range=np.int16([0, 10000]))
    assert isinstance(t.data, qa.QArray) and not t.attrs
    assert_close(t, [0.2, np.nan])
    assert_array_equal(qa.to_cf(t).valid_range, [0, 10000])
    in_kelvins = opened(tmp_path, np.int16([2000]), **USUAL, valid_range=np.float32([150, 350]))
    assert_close(in_kelvins, [290.0])


def test_a_packed_zero_is_zero(tmp_path):
    scale, codes = 0.0915 / 65533, np.int16([-32766, -32765, 32767])
    rain = opened(tmp_path, codes, scale_factor=scale, add_offset=32766 * scale)
    assert isinstance(rain.data, qa.QArray)
    assert_close(rain, [0, scale, 0.0915])


@pytest.mark.parametrize(("dtype", "scale", "offset"), [("i4", 1e-4, 1.3e6), ("i2", 1e-4, 1.3e6), ("i4", 1.0, 0.0)])
def test_codes_that_float32_would_merge_are_left_to_xarray(tmp_path, dtype, scale, offset):
    codes = np.iinfo(dtype).max - np.array([0, 1], dtype)
    t = opened(tmp_path, codes, scale_factor=scale, add_offset=offset)
    assert_array_equal(t.data, codes * scale + offset, strict=True)


def test_where_xarray_misses_a_gap_netcdf4_is_followed(tmp_path):
    for codes, attrs in (
        (np.uint32([2**32 - 1, 2**32 - 2]), {"scale_factor": np.float32(2), "_FillValue": np.uint32(2**32 - 1)}),
        (np.int8([-1, -2]), {"scale_factor": 2.0, "_Unsigned": "true", "missing_value": np.int8(-1)}),
    ):
        t = opened(tmp_path, codes, **attrs)
        assert np.isnan(t[0])
        assert_close(t, by_netcdf4(tmp_path / "in.nc", "t"))


def test_signed_codes_in_an_unsigned_type(tmp_path):
    t = opened(tmp_path, np.uint8([255, 128, 1]), scale_factor=2.0, _Unsigned="false", _FillValue=np.uint8(128))
    qa.to_cf(t).to_netcdf(path := tmp_path / "out.nc")
    for found in (t, by_xarray(path).t, by_netcdf4(path, "t")):
        assert_close(found, [-2, np.nan, 2])


@pytest.mark.parametrize("scale", [0.0, np.nan, np.inf, 1e-50, "0.5", [1.0, 2.0]], ids=str)
def test_one_odd_variable_costs_only_itself(tmp_path, scale):
    codes = np.int16([1, 2])
    path = written(tmp_path / "in.nc", odd=(codes, {"scale_factor": scale}), t=(codes, USUAL))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = xr.load_dataset(path, engine="qarray")
    expected = codes * scale if isinstance(scale, float) else codes
    assert isinstance(ours.t.data, qa.QArray) and len(caught) == (expected is codes)
    assert_array_equal(ours.odd, expected)
    qa.to_cf(ours).to_netcdf(tmp_path / "out.nc")
    assert_array_equal(by_xarray(tmp_path / "out.nc", mask_and_scale=expected is not codes).odd, expected)


@pytest.mark.parametrize("chunks", [None, 100])
@pytest.mark.parametrize("codes", [np.int8([-127, 0, 5]), np.arange(256).astype("u1"), np.int16([-32767, 0, -32768])])
def test_no_code_is_taken_for_a_gap(tmp_path, codes, chunks):
    raw = xr.Dataset({"t": ("x", codes, {"scale_factor": 0.5, "_FillValue": np.nan})})
    qa.to_cf(qa.from_cf(raw.chunk(chunks) if chunks else raw)).to_netcdf(path := tmp_path / "out.nc")
    for found in (by_xarray(path).t, by_netcdf4(path, "t")):
        assert_array_equal(found, codes / 2)


@pytest.mark.parametrize("scaling", [{}, {"scale_factor": 1.0}], ids=str)
def test_a_missing_value_alone_does_not_keep_the_default_fill_from_masking(tmp_path, scaling):
    path = written(tmp_path / "in.nc", t=(np.uint16([0, 1, 65535]), scaling | {"missing_value": np.uint16(0)}))
    check(path, tmp_path / "out.nc")


RESULTS = {
    "shifted": lambda t: t - 273.15,
    "product": lambda t: t * t,
    "ndarray": lambda t: t * np.linspace(1, 2, t.size),
    "float32": lambda t: xr.apply_ufunc(lambda x: qa.quantize(x, "float32"), t, dask="parallelized"),
    "constant": lambda t: t * np.zeros(t.size),
    "all gaps": lambda t: t * np.full(t.size, np.nan),
}


@pytest.mark.parametrize("chunks", [None, 7])
@pytest.mark.parametrize("result", RESULTS)
def test_results_are_written_whole_or_packed_when_asked(tmp_path, result, chunks):
    codes = np.r_[np.full(7, -32767), np.arange(13) * 999].astype("i2")
    path = written(tmp_path / "in.nc", t=(codes, USUAL | {"valid_range": np.int16([0, 20000])}))
    with xr.open_dataset(path, engine="qarray", chunks=chunks) as data:
        data["t"] = RESULTS[result](data.t)
        values = np.asarray(data.t, float)
        spread = np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values))
        for storage, steps in ((None, 1e7), ("int16", 65534), ({"t": np.uint8}, 254)):
            qa.to_cf(data, storage).to_netcdf(out := tmp_path / "out.nc")
            again = by_xarray(out).t
            assert storage is None or again.encoding["dtype"] == ("int16" if steps > 254 else "uint8")
            for found in (again, by_netcdf4(out, "t")):
                assert_close(found, values, atol=0.51 * spread / steps)


def test_values_that_outgrew_their_encoding_are_kept(tmp_path):
    with xr.open_dataset(written(tmp_path / "in.nc", t=(np.int16([1, 2]), USUAL)), engine="qarray") as data:
        data.t[0] = 1e4
        qa.to_cf(data).to_netcdf(tmp_path / "out.nc")
    assert_close(by_netcdf4(tmp_path / "out.nc", "t"), [1e4, 270.02])


def test_bad_requests_to_pack():
    data = xr.Dataset({"t": ("x", [1, np.inf]), "word": ("x", ["a", "b"])})
    for storage, cause in (
        ("int16", "'t'.*infinite"),
        ("int4", "storage must be"),
        ({"u": "int8"}, "'u', and there is no such"),
        ({"word": "int8"}, "only numbers"),
    ):
        with pytest.raises(ValueError, match=cause):
            qa.to_cf(data, storage)
