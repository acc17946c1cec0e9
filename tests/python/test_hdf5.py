import os
import re
import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from test_compress_high import field

import kernlet
from kernlet.hdf5 import FILTER_ID, filter_options, plugin_folder, set_filter

FILTER = filter_options(abs=0.05)


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    environment = {**os.environ, "HDF5_PLUGIN_PATH": plugin_folder()}
    return subprocess.run(
        [name, *map(str, arguments)], env=environment, check=True, capture_output=True, text=True
    ).stdout


def check_file(path, x, marker):
    with h5py.File(path) as file:
        back, is_missing = file["t"][...], np.isnan(x)
        assert file["t"].id.get_storage_size() < x.nbytes / 4
    assert np.array_equal(back == marker, is_missing)
    assert 0.04 < np.abs(back - x)[~is_missing].max() <= 0.05


def field_with_gaps():
    x = field(10, 40, 50)
    x[:, 5:15, :20] = np.nan
    return x


def test_missing_values_come_back_from_xarray_through_ncdump_and_h5py(tmp_path):
    x, path = field_with_gaps(), tmp_path / "t.nc"
    encoding = {"t": {**FILTER, "_FillValue": -999.3, "chunksizes": (10, 32, 50)}}
    xr.Dataset({"t": (("z", "y", "x"), x)}).to_netcdf(path, engine="h5netcdf", encoding=encoding)
    check_file(path, x, np.float32(-999.3))
    with xr.open_dataset(path, engine="netcdf4") as dataset:
        np.testing.assert_allclose(dataset.t, x, rtol=0, atol=0.05)
    words = re.findall(r"[^,;}\s]+", tool("ncdump", "-p", "9", path).split("t =")[-1])
    np.testing.assert_allclose(
        np.array([each.replace("_", "nan") for each in words], "float32"), x.ravel(), rtol=0, atol=0.05
    )


@pytest.mark.parametrize("writer", ["netCDF4", "nccopy", "h5repack"])
def test_other_programs_write_it(writer, tmp_path):
    x, plain, packed = field_with_gaps(), tmp_path / "plain.nc", tmp_path / "packed.nc"
    with netCDF4.Dataset(packed if writer == "netCDF4" else plain, "w") as file:
        axes = [file.createDimension(name, length) for name, length in zip("zyx", x.shape, strict=True)]
        variable = file.createVariable("t", "f4", axes, fill_value=-9999, chunksizes=(10, 32, 50))
        if writer == "netCDF4":
            set_filter(variable, abs=0.05)
        variable[...] = np.ma.masked_invalid(x)
    if writer == "nccopy":
        tool("nccopy", "-F", f"t,{FILTER_ID},0.05d,1", plain, packed)
    if writer == "h5repack":
        tool("h5repack", "-f", f"t:UD={FILTER_ID},0,3,{','.join(map(str, FILTER['compression_opts']))}", plain, packed)
    check_file(packed, x, -9999)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", ">f8"])
def test_the_type_and_the_order_of_bytes_come_from_the_dataset(dtype, shuffle, tmp_path):
    x = ((field(9, 40, 50) - 280) / 10).astype(dtype)
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("t", data=x, chunks=(9, 32, 32), shuffle=shuffle, fletcher32=True, **FILTER)
    with h5py.File(tmp_path / "t.h5") as file:
        assert file["t"].id.get_storage_size() < x.nbytes / 3
        assert np.abs(file["t"][...].astype("f8") - x).max() <= 0.05


@pytest.mark.parametrize(
    "x", [np.arange(999), np.arange(99) * (1 + 0.1j), np.array([b"a", b"bc"]), np.longdouble([0.1])]
)
def test_other_types_pass_through(x, tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("t", data=x, **FILTER)
    with h5py.File(tmp_path / "t.h5") as file:
        assert np.array_equal(file["t"][...], x)


def test_rewriting_part_of_a_chunk_adds_up_no_error(tmp_path):
    x = field(40, 300)
    with h5py.File(tmp_path / "t.h5", "w", rdcc_nbytes=0) as file:
        dataset = file.create_dataset("t", x.shape, "f4", chunks=x.shape, fillvalue=291.7, **FILTER)
        for row in range(39):
            dataset[row] = x[row]
            dataset[0, 0] = -100.0 * row
        assert np.abs(dataset[:39, 1:] - x[:39, 1:]).max() <= 0.05
        assert (dataset[39] == np.float32(291.7)).all()
        assert kernlet.stream_info(kernlet.compress(dataset, abs=0.1)).fill == np.float32(291.7)


def test_wrong_parameters_and_damaged_chunks_are_refused(tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        with pytest.raises(ValueError, match="kernlet: expected the low and the high word"):
            file.create_dataset("bad", data=field(9, 9), compression=FILTER_ID, compression_opts=(1,))
        dataset = file.create_dataset("t", (40, 50), "f4", chunks=(40, 50), **FILTER)
        dataset.id.write_direct_chunk((0, 0), bytes(kernlet.compress(field(400, 50), abs=1)))
        with pytest.raises(OSError, match="filter returned failure"):
            dataset[...]
