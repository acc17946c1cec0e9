"""What scientists hold their fields in, as the plain arrays of real numbers that the compressor takes."""

from importlib import import_module

import numpy

from kernlet._errors import UnsupportedError
from kernlet._places import HOST, is_instance, place_of, refuse_mask
from kernlet._views import Array

COMPLEX_OF = {"float32": "complex64", "float64": "complex128"}
_USERS_FILL = 2  # HDF5's H5D_FILL_VALUE_USER_DEFINED.


def plain_array(a: Array) -> tuple[Array, list[float]]:
    """Returns the values of an xarray or h5py object, and the finite markers of missing data that it declares."""
    if is_instance(a, "xarray", "DataArray") or is_instance(a, "xarray", "Variable"):
        values, declared = a.data if place_of("a", a.data) is not HOST else a.values, []
    elif is_instance(a, "h5py", "Dataset"):
        values = numpy.asarray(a[()])
        declared = [a.fillvalue] if a.id.get_create_plist().fill_value_defined() == _USERS_FILL else []
    else:
        return a, []
    declared += [a.attrs[name] for name in ("_FillValue", "missing_value") if name in a.attrs]
    numbers = [
        each for marker in declared for each in numpy.ravel(marker) if isinstance(each, numpy.integer | numpy.floating)
    ]
    return values, list(dict.fromkeys(float(each) for each in numbers if numpy.isfinite(each)))


def marker_in(values: Array, declared: list[float]) -> float | None:
    """Returns the one declared marker that occurs, or else the first."""
    found = [each for each in declared if (values == each).any()] if len(declared) > 1 else declared
    if len({float(numpy.float32(each)) for each in found}) > 1:
        raise UnsupportedError(f"a marks missing data by each of {found}, and a stream keeps one; make the others NaN")
    return next(iter(found + declared), None)


def _library_of(a: Array) -> Array:
    return import_module(
        {"PyTorch": "torch", "CuPy": "cupy", "JAX": "jax.numpy", "NumPy": "numpy"}[place_of("a", a).library]
    )


def is_complex(a: Array) -> bool:
    dtype = getattr(a, "dtype", None)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.") in COMPLEX_OF.values()


def stacked_parts(a: Array) -> Array:
    refuse_mask("a", a)
    return _library_of(a).stack([a.real, a.imag])


def joined_parts(real: Array, imaginary: Array) -> Array:
    """Arithmetic would turn the partner of an infinity into NaN, so the parts are only moved."""
    library = _library_of(real)
    if library.__name__ == "torch":
        return library.complex(real, imaginary)
    pairs = library.stack([real, imaginary], axis=-1)
    return pairs.view(COMPLEX_OF[pairs.dtype.name]).reshape(real.shape)
