"""Missing values stay missing, and real ones real, with the documented call and no other argument."""

import importlib
import sys

import numpy as np
import pytest
import torch
import xarray
import zarr
from support import normal, same

import kernlet
from kernlet.codecs import numcodecs as format_2
from kernlet.codecs import zarr as format_3

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated", "ignore:The PyTorch API of MaskedTensors")
BOUND = 0.03
ANOMALIES = np.cumsum(normal(24, 300), axis=1) / 8
versions = pytest.mark.parametrize("version", [2, 3])


def codec_arguments(version, **settings):
    if version == 3:
        return {"serializer": format_3.KernletCodec(BOUND, **settings), "compressors": None}
    return {"compressors": [format_2.KernletCodec(BOUND, **settings)]}


def dataset(values):
    return xarray.Dataset({"t": (("y", "x"), values)})


def read(store):
    return xarray.open_zarr(store, chunks=None).t.values


def assert_kept(back, field, bound=BOUND):
    same(np.isnan(back), np.isnan(field))
    assert np.nanmax(np.abs(back.astype("float64") - field)) <= bound


def with_gaps(field, marker):
    """It has a coast, single gaps, and rows with none. A value that equals the marker would be missing by right."""
    field = np.where(field == field.dtype.type(marker), np.nan, field)
    field[:8, 40:130] = field[9, 7] = field[12, 290] = np.nan
    return field


def through_the_codec(values, bound=BOUND, **settings):
    codec = format_2.KernletCodec(bound, **settings)
    chunk = codec.encode(values)
    return codec.decode(chunk).reshape(values.shape), chunk


@versions
@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
@pytest.mark.parametrize("marker", [-9999, -999.9, 9.96921e36, 1e20, 0, -1, 2.5, -1234.5678])
def test_xarray_keeps_missing_values(tmp_path, version, key, marker):
    field = with_gaps(ANOMALIES, marker)
    encoding = {**codec_arguments(version), "chunks": (8, 160), "_FillValue": None, key: marker}
    dataset(field).to_zarr(tmp_path, encoding={"t": encoding}, zarr_format=version)
    assert_kept(read(tmp_path), field)
    assert zarr.open_array(tmp_path / "t").nbytes_stored() < field.nbytes / 2.5


@pytest.mark.parametrize(("version", "options"), [(2, {}), (3, {}), (3, {"shards": (32, 320)})])
@pytest.mark.parametrize(("dtype", "marker"), [("float32", -9999), ("float64", -999.9), ("float16", 0)])
def test_appending_and_regions(tmp_path, version, options, dtype, marker):
    field = with_gaps(ANOMALIES.astype(dtype), marker)
    encoding = {**codec_arguments(version), "chunks": (16, 160), "_FillValue": marker, **options}
    dataset(field[:5]).to_zarr(tmp_path, encoding={"t": encoding}, zarr_format=version)
    for rows in (slice(5, 11), slice(11, None)):
        dataset(field[rows]).to_zarr(tmp_path, append_dim="y")
    field[3:19, 100:200] = field[:16, :100].copy()
    dataset(field[3:19, 100:200]).to_zarr(tmp_path, region={"y": slice(3, 19), "x": slice(100, 200)})
    assert_kept(read(tmp_path), field)


@versions
@pytest.mark.parametrize("fill_value", [-9999, 0, 0.7371, 12345.678])
def test_unwritten_cells_keep_the_fill_value(tmp_path, version, fill_value):
    arguments = {"shape": ANOMALIES.shape, "chunks": (16, 160), "dtype": "float32", "fill_value": fill_value}
    stored = zarr.create_array(tmp_path, zarr_format=version, **arguments, **codec_arguments(version))
    field = np.full_like(ANOMALIES, np.nan)
    for part in (np.s_[2:5], np.s_[:, 100:140], np.s_[6:22, :150]):
        stored[part] = field[part] = ANOMALIES[part]
        assert_kept(np.where(stored[:] == np.float32(fill_value), np.nan, stored[:]), field)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_drizzle_does_not_become_zero_and_still_compresses(dtype):
    rain = np.where(normal(40_000) > 0, np.exp(2 * normal(40_000, seed=1) - 6), 0).astype(dtype)
    rain[5000:15_000] = -9999
    back, chunk = through_the_codec(rain)
    for marker in (0, rain[5000]):
        same(back == marker, rain == marker)
    assert_kept(back, rain)
    assert len(chunk) < rain.size / 2


def test_a_named_fill_value_that_could_pass_for_data_is_kept():
    field = normal(5000)
    same(through_the_codec(field, fill=float(field[7]))[0] == field[7], field == field[7])


def test_a_plain_chunk_is_one_stream():
    field = np.where(ANOMALIES > 2, -9999, 280 + ANOMALIES.astype("float64"))
    assert through_the_codec(field)[1] == bytes(kernlet.compress(field, abs=BOUND, fill=-9999))


@pytest.mark.parametrize("seed", range(60))
def test_any_marker_outside_the_data_survives_rewriting(seed):
    random = np.random.default_rng(seed)
    dtype, size = np.dtype(random.choice(["float16", "float32", "float64"])), int(random.choice([3, 50, 9000]))
    scale = 10 ** random.uniform(-3, 3)
    bound = scale * 10 ** random.uniform(-7, 0)
    field = ((normal(size, seed=seed).clip(-3, 3) + random.choice([0, 3])) * scale).astype(dtype)
    marker = dtype.type(scale * random.uniform(12, 50) * random.choice([-1, 1]))
    is_missing = random.random(size) < random.choice([0, 0.01, 0.5])
    is_missing[0] = True
    field[is_missing] = marker
    stored = np.full(size, marker)
    is_written = np.zeros(size, bool)
    for part in np.array_split(random.permutation(size), 5):
        stored[part], is_written[part] = field[part], True
        stored, _ = through_the_codec(stored, bound)
        same(stored == marker, is_missing | ~is_written)
        same((stored == 0)[is_written], (field == 0)[is_written])
        assert np.abs(stored.astype("float64") - field)[is_written].max() <= bound


def test_damaged_corrections_are_refused():
    _, chunk = through_the_codec(np.where(ANOMALIES > 2, -9999, ANOMALIES))
    end = kernlet.stream_info(chunk).nbytes
    flipped = chunk[:-9] + bytes([chunk[-9] ^ 1]) + chunk[-8:]
    for bad in (chunk[:-1], chunk[: end + 2], chunk[: end + 4], chunk + b"\0", flipped):
        with pytest.raises(kernlet.BadDataError, match="corrections"):
            format_2.KernletCodec(BOUND).decode(bad)


@versions
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8"])
def test_big_endian_arrays(tmp_path, version, order, dtype):
    field = with_gaps(ANOMALIES, -999)
    field = np.where(np.isnan(field), -999, field).astype(dtype)
    layout = {"order": order} if version == 2 else {"config": {"order": order}}
    arguments = {"shape": field.shape, "chunks": (8, 300), "dtype": dtype, **layout, **codec_arguments(version)}
    stored = zarr.create_array(tmp_path, zarr_format=version, **arguments)
    stored[:11], stored[11:] = field[:11], field[11:]
    for back in (stored[:], zarr.open_array(tmp_path)[:]):
        assert_kept(back, field)
        same(back == -999, field == -999)


@versions
def test_the_bound_is_that_of_the_scaled_values(tmp_path, version):
    field = with_gaps(ANOMALIES.astype("float64") * 100, -9999)
    encoding = {**codec_arguments(version), "scale_factor": 10.0, "_FillValue": -9999.0}
    dataset(field).to_zarr(tmp_path, encoding={"t": encoding}, zarr_format=version)
    assert_kept(read(tmp_path), field, 10 * BOUND)


class Field(np.ma.MaskedArray):
    pass


class Flagged(np.ndarray):
    """As Astropy's Masked, which is no MaskedArray."""

    mask = ANOMALIES > 2


@pytest.mark.parametrize(
    "masked",
    [
        lambda: Field(ANOMALIES, mask=ANOMALIES > 2),
        lambda: ANOMALIES.view(Flagged),
        lambda: torch.masked.masked_tensor(torch.tensor(ANOMALIES), torch.tensor(ANOMALIES > 2)),
    ],
)
def test_a_mask_is_not_dropped(masked):
    calls = (
        lambda a: kernlet.compress(a, abs=0),
        lambda a: kernlet.quantize(a, "int8"),
        lambda a: kernlet.matmul(ANOMALIES, a),
        kernlet.to_sparse,
        format_2.KernletCodec(BOUND).encode,
    )
    for call in calls:
        with pytest.raises(TypeError, match="mask would be lost"):
            call(masked())


@versions
def test_nor_by_a_codec_that_zarr_hands_it_to(tmp_path, version):
    arguments = {"shape": ANOMALIES.shape, "chunks": ANOMALIES.shape, "dtype": "float32"}
    stored = zarr.create_array(tmp_path, zarr_format=version, **arguments, **codec_arguments(version))
    with pytest.raises(TypeError, match="mask would be lost"):
        stored[:] = np.ma.masked_greater(ANOMALIES, 2)


@pytest.mark.parametrize("old", ["2.18.7", "3.0.10"])
def test_an_old_zarr_is_refused_by_name(monkeypatch, old):
    monkeypatch.setattr(zarr, "__version__", old)
    monkeypatch.delitem(sys.modules, "kernlet.codecs.zarr")
    with pytest.raises(ImportError, match=f"needs Zarr 3.1 or later, and this is Zarr {old}"):
        importlib.import_module("kernlet.codecs.zarr")
