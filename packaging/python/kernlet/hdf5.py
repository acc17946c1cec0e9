"""The HDF5 filter, for h5py, netCDF4 and xarray. Importing this module lets them read its chunks. See docs/hdf5.md."""

import os
import struct
from ctypes import CDLL, c_char_p, c_size_t, c_uint
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kernlet._compress import options_for
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet._paths import install_prefix

__all__ = ["FILTER_ID", "filter_options", "plugin_folder", "set_filter"]

FILTER_ID = 51276
"""The filter's id, from the range that HDF5 keeps for private filters."""


def plugin_folder() -> str:
    """Returns the folder that holds the filter, as `HDF5_PLUGIN_PATH` takes it."""
    return os.path.join(install_prefix(), "lib", "kernlet-hdf5")


def filter_options(*, abs: float, level: str = "high") -> dict[str, Any]:
    """Returns the keywords for h5py's `create_dataset`, which are also an `encoding` for xarray's h5netcdf engine.

    Args:
        abs: The largest absolute error. 0 is lossless.
        level: "high" or "fast".
    """
    bound = options_for(abs, None, None, None, level).bound
    return {
        "compression": FILTER_ID,
        "compression_opts": (*struct.unpack("<2I", struct.pack("<d", bound)), int(level == "high")),
    }


def _netcdf() -> CDLL:
    """Returns the extension of netCDF4, through which the libraries that it links are found."""
    return CDLL(import_module("netCDF4._netCDF4").__file__)


def set_filter(variable: Any, *, abs: float, level: str = "high") -> None:
    """Makes a new variable of netCDF4 use the filter. Call it before anything is written to the file."""
    values = filter_options(abs=abs, level=level)["compression_opts"]
    netcdf = _netcdf()
    status = netcdf.nc_def_var_filter(
        variable._grpid, variable._varid, FILTER_ID, c_size_t(len(values)), (c_uint * len(values))(*values)
    )
    if status != 0:
        netcdf.nc_strerror.restype = c_char_p
        raise InvalidArgumentError(
            f"the variable {variable.name} takes no filter: {netcdf.nc_strerror(status).decode()}"
        )


def _register() -> None:
    """h5py and netCDF4 may each have an HDF5 of their own."""
    if not os.path.isdir(plugin_folder()):
        raise UnsupportedError("this build of kernlet has no HDF5 filter; there is none for Windows")
    folder = os.fsencode(plugin_folder())
    if find_spec("h5py"):
        import_module("h5py").h5pl.prepend(folder)
    if find_spec("netCDF4"):
        _netcdf().H5PLprepend(folder)


_register()
