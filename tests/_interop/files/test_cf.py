"""Packed scientific data, in files that xarray, nibabel and pydicom write."""

import numpy as np
import pytest
from truth import assert_equal

import qarray as qa

xr = pytest.importorskip("xarray")
pytestmark = [
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
]

PACKINGS = {
    "usual": ("i2", {"scale_factor": 0.0015259, "add_offset": 270.0, "_FillValue": np.int16(-32767)}),
    "float32": ("i2", {"scale_factor": np.float32(0.01), "add_offset": np.float32(1e5), "missing_value": np.int16(9)}),
    "falling": ("i2", {"scale_factor": -0.25, "add_offset": 3.5, "_FillValue": np.int16(32767)}),
    "unsigned": ("i1", {"scale_factor": 0.5, "_Unsigned": "true", "_FillValue": np.int8(-1)}),
    "offset only": ("i2", {"add_offset": 100.0}),
}
ENGINES = {"scipy": "scipy", "netcdf4": "netCDF4", "zarr": "zarr"}


def packed(kind):
    dtype, attrs = PACKINGS[kind]
    most = min(np.iinfo(dtype).max, 2**20)
    codes = np.random.default_rng(0).integers(-most - 1, most + 1, (6, 5, 7)).astype(dtype)
    codes[::2, 1, 3] = attrs.get("_FillValue", attrs.get("missing_value", 0))
    variables = {"t": (("time", "y", "x"), codes, attrs | {"units": "K"}), "flag": ("time", np.arange(6, dtype="i2"))}
    return xr.Dataset(variables, {"time": np.arange(6.0)}, {"title": "a field"})


def written(dataset, path, engine):
    dataset.to_zarr(path) if engine == "zarr" else dataset.to_netcdf(path, engine=engine)
    return lambda **options: xr.open_dataset(path, engine=engine, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", PACKINGS)
def test_the_round_trip(host, tmp_path, kind, engine):
    pytest.importorskip(ENGINES[engine]), pytest.importorskip("dask.array")
    opened = written(packed(kind), tmp_path / "in", engine)
    with opened() as decoded, opened(mask_and_scale=False) as raw:
        for i, source in enumerate([raw, raw.chunk(time=4), decoded, decoded.chunk(x=3)]):
            ours = qa.from_cf(source)
            assert ours.t.chunks == source.t.chunks and ours.t.attrs == {"units": "K"} and ours.attrs == raw.attrs
            assert isinstance(ours.t.compute().data, qa.QArray) and ours.flag.dtype == np.int16
            np.testing.assert_allclose(ours.t.values, decoded.t.values, rtol=3e-7)
            np.testing.assert_allclose(
                ours.t.mean("time").values, decoded.t.astype(float).mean("time").values, rtol=1e-6, atol=1e-3
            )
            with written(qa.to_cf(ours).compute(), tmp_path / f"out{i}", engine)(mask_and_scale=False) as again:
                xr.testing.assert_identical(again, raw)
                assert again.t.dtype == raw.t.dtype


def test_codes_are_shared_and_dask_stays_lazy(host):
    da, raw = pytest.importorskip("dask.array"), packed("usual")
    ours = qa.from_cf(raw.t)
    raw.t.data[0, 0, 0] = 0
    assert ours[0, 0, 0] == 270 and ours.name == "t" and "scale_factor" in raw.t.attrs
    never = da.zeros(4, dtype="i2", chunks=2).map_blocks(lambda x: 1 / 0, meta=np.int16([]))
    assert qa.to_cf(qa.from_cf(xr.DataArray(never, attrs=PACKINGS["usual"][1]))[1:]).dtype == np.int16


@pytest.mark.parametrize("options", [{"qtype": "uint8"}, {"qtype": "int4"}, {"qtype": "int16", "include_zero": False}])
def test_quantize_keeps_labels_and_packs(host, options):
    source = xr.decode_cf(packed("usual")).t - 260
    ours = qa.quantize(source.assign_attrs(units="C"), missing=True, **options)
    assert (
        ours.dims == source.dims and ours.name == "t" and ours.attrs == {"units": "C"} and ours.time.equals(source.time)
    )
    for array in (ours, -ours * 3):
        decoded = xr.decode_cf(qa.to_cf(array).to_dataset()).t
        np.testing.assert_allclose(decoded, qa.dequantize(array), atol=1e-4)


def test_an_old_packing_never_describes_new_codes(host):
    ours = qa.from_cf(packed("usual").t)
    changed = ours.copy(data=ours.data - 273.15)
    np.testing.assert_allclose(xr.decode_cf(qa.to_cf(changed).to_dataset()).t, changed.values, atol=1e-4)


def test_several_missing_values_all_read_as_nan(host):
    raw = xr.DataArray(
        np.int16([1, -1, -2]), attrs={"scale_factor": 2.0, "_FillValue": -1, "missing_value": [-2, 1e20]}
    )
    assert np.array_equal(qa.from_cf(raw), [2, np.nan, np.nan], equal_nan=True)


def test_what_cannot_be_packed_is_named(host):
    decoded = xr.decode_cf(packed("usual"))
    with pytest.raises(ValueError, match="cannot hold"):
        qa.from_cf(decoded.t.copy(data=decoded.t.data + 500))
    with pytest.raises(TypeError, match="xarray"):
        qa.from_cf(np.int16([1]))


def test_what_no_one_packing_holds_is_written_as_floats(host):
    pytest.importorskip("dask.array")
    t = qa.from_cf(packed("usual")).t
    for array in (t.chunk(time=2) * t.chunk(time=2), qa.quantize(t, axis=0, missing=True)):
        np.testing.assert_allclose(qa.to_cf(array).compute().data, np.asarray(array), rtol=3e-7, strict=True)


def test_from_cf_keeps_what_has_nothing_to_decode(host):
    months = xr.Variable("time", np.arange(6), {"units": "months since 2000-01"})
    raw = packed("usual").assign_coords(time=months).stack(place=("y", "x"))
    ours = qa.from_cf(raw)
    assert ours.coords.identical(raw.coords) and ours.flag.identical(raw.flag) and isinstance(ours.t.data, qa.QArray)
    assert qa.from_cf(ours).t.data is ours.t.data


def test_nifti(host, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    image = nibabel.Nifti1Image(np.random.default_rng(0).normal(1000, 50, (4, 5, 6)), np.eye(4), dtype=np.int16)
    image.to_filename(tmp_path / "scan.nii")
    proxy = nibabel.load(tmp_path / "scan.nii").dataobj
    q = qa.QArray(proxy.get_unscaled(), proxy.slope, intercept=proxy.inter, copy=False)
    np.testing.assert_allclose(q, np.asarray(proxy), rtol=2e-7)


def test_dicom(host):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.Dataset()
    scan.set_pixel_data(np.arange(12, dtype=np.uint16).reshape(3, 4) * 300, "MONOCHROME2", 12)
    scan.RescaleSlope, scan.RescaleIntercept = "1.5", "-1024"
    q = qa.QArray(scan.pixel_array, scan.RescaleSlope, intercept=scan.RescaleIntercept)
    assert_equal(q.dequantize(), pydicom.pixels.apply_rescale(scan.pixel_array, scan).astype(np.float32))


def as_netcdf_reads(dataset, path):
    qa.to_cf(dataset).to_netcdf(path)
    with pytest.importorskip("netCDF4").Dataset(path) as file:
        return np.ma.filled(file["t"][:].astype(float), np.nan)


def test_a_valid_range_is_kept_only_with_its_grid(host, tmp_path):
    attrs = {"scale_factor": 0.5, "add_offset": 270.0, "valid_range": np.int16([0, 100])}
    data = qa.from_cf(raw := xr.Dataset({"t": ("x", np.int16([0, 20, 40]), attrs)}))
    assert qa.to_cf(data).t.identical(raw.t.assign_attrs(_FillValue=-32768))
    with xr.set_options(keep_attrs=True):
        assert_equal(as_netcdf_reads(-data, tmp_path / "t.nc"), np.array([-270.0, -280, -290]))


@pytest.mark.parametrize(("storage", "values"), [("int16", [-5, 1, 5]), ("uint16", [0, 1, 5])])
def test_no_value_lands_on_the_default_fill(host, tmp_path, storage, values):
    data = xr.Dataset({"t": ("x", qa.quantize(values, storage))})
    np.testing.assert_allclose(as_netcdf_reads(data, tmp_path / "t.nc"), values, atol=1e-3)
    every = qa.QArray(np.arange(2**16).astype(storage), 1)
    assert_equal(as_netcdf_reads(xr.Dataset({"t": ("x", every)}), tmp_path / "t.nc"), every.codes.astype(float))


def test_edited_values_are_not_rounded_back(host):
    decoded = xr.decode_cf(packed("usual")).load()
    decoded.t.data += 0.0007
    with pytest.raises(ValueError, match="cannot hold"):
        qa.from_cf(decoded)


def test_arithmetic_on_packed_data_is_numpys(host):
    raw = packed("usual")
    before, data, expected = raw.copy(deep=True), qa.from_cf(raw), xr.decode_cf(raw).t
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(((data.t - 290) ** 0.5).values, (expected - 290) ** 0.5, atol=2e-3)
    data["t"] -= 273.15
    assert data.t.data.qtype.storage == "int16" and raw.identical(before)
    np.testing.assert_allclose(data.t.values, expected - 273.15, atol=1e-4)
    np.testing.assert_allclose(xr.decode_cf(qa.to_cf(data)).t, expected - 273.15, atol=1e-4)
    with pytest.raises(ValueError, match="read-only"):
        data.t.values[0] = 0


def test_chunks_that_were_edited_or_come_from_several_files(host, tmp_path):
    pytest.importorskip("dask.array"), pytest.importorskip("netCDF4")
    paths = [tmp_path / name for name in ("a.nc", "b.nc", "out.nc")]
    packed("usual").to_netcdf(paths[0]), packed("falling").assign_coords(time=np.arange(6.0) + 6).to_netcdf(paths[1])
    with xr.open_dataset(paths[0], engine="qarray", chunks={}) as data:
        data.t[0, 0, 0] = 400.0
        qa.to_cf(data).to_netcdf(paths[2])
        np.testing.assert_allclose(xr.load_dataset(paths[2]).t, data.t.values, atol=1e-4)
    with xr.open_mfdataset(paths[:2]) as both:
        assert_equal(qa.from_cf(both).t.values, both.t.values)
