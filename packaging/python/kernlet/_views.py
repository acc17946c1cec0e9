"""An array of any library, as the core sees it."""

from collections.abc import Collection, Sequence
from ctypes import POINTER, PYFUNCTYPE, Structure, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p, py_object
from ctypes import pythonapi as python
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy

from kernlet import _c as c
from kernlet._errors import InvalidArgumentError

Array = Any  # An array of NumPy, PyTorch, CuPy or JAX, or anything with DLPack or the buffer protocol.
DType = Any  # A name such as "bfloat16", or a type of one of those libraries.
Shape = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
INDICES = ("int32", "int64")
NUMBERS = tuple(name for name in c.DTYPES if not name.endswith("int4") and name not in FP8)


@lru_cache
def numpy_name(dtype: DType) -> str:
    """Returns a NumPy type's name. It is cached because `dtype.name` takes microseconds."""
    return str(dtype.name)


def dtype_name(name: str, dtype: DType, allowed: Collection[str]) -> str:
    known = isinstance(dtype, str) or type(dtype).__module__ == "torch"
    try:
        found = str(dtype).removeprefix("torch.") if known else numpy.dtype(dtype).name
    except (TypeError, ValueError):
        found = repr(dtype)
    if found not in allowed:
        raise TypeError(f"{name} is {found}; expected {', '.join(allowed)}")
    return found


def bytes_of(shape: Sequence[int], dtype: str) -> int:
    return prod(shape) * (c.DTYPES[dtype] >> 8 & 255) // 8


def product_shape(x: Sequence[int], w: Sequence[int], transpose: bool) -> Shape:
    if len(w) < 2:
        raise InvalidArgumentError(f"w has shape {tuple(w)}; expected a matrix, or one for each expert")
    outputs, inputs = (w[-1], w[-2]) if transpose else (w[-2], w[-1])
    if len(x) == 0 or x[-1] != inputs:
        raise InvalidArgumentError(f"x has shape {tuple(x)}; w has {tuple(w)}, so expected it to end in {inputs}")
    return (*x[:-1], outputs)


def describe(name: str, shape: Sequence[int], dtype: str) -> c.Tensor:
    """Returns a kl_tensor that is contiguous, on the host and without data."""
    if len(shape) > c.MAX_RANK:
        raise InvalidArgumentError(f"{name} has {len(shape)} axes; expected at most {c.MAX_RANK}")
    tensor = c.Tensor(device=c.CPU, dtype=c.DTYPES[dtype], rank=len(shape))
    tensor.shape[: len(shape)] = [c.integer(f"an extent of {name}", extent, 64) for extent in shape]
    return tensor


@lru_cache
def _description_of(name: str, shape: Shape, dtype: str) -> bytes:
    """Caches `describe` for a view, whose shape holds plain integers and so can be a key."""
    return bytes(describe(name, shape, dtype))


def shape_of(tensor: c.Tensor) -> Shape:
    return tuple(tensor.shape[: tensor.rank])


def _is_packed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != expected:
            return 0 in shape
        expected *= extent
    return True


class View(NamedTuple):
    array: Array
    address: int
    dtype: str
    shape: Shape
    strides: Shape | None = None  # Strides count elements. None means contiguous.
    gpu: int | None = None
    capsule: object = None  # The DLPack capsule, which keeps the memory alive.

    @property
    def nbytes(self) -> int:
        return bytes_of(self.shape, self.dtype)

    @property
    def is_packed(self) -> bool:
        return self.strides is None or _is_packed(self.shape, self.strides)

    @property
    def is_packed_by_columns(self) -> bool:
        if self.strides is None or len(self.shape) < 2:
            return False
        return _is_packed(*((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides)))

    @property
    def has_packed_rows(self) -> bool:
        return self.strides is None or (self.strides[-1] == 1 and min(self.strides[-2:]) > 0 and min(self.strides) >= 0)

    def as_bytes(self) -> "View":
        return self._replace(dtype="uint8", shape=(self.nbytes,), strides=None)

    def tensor(self, name: str = "the result") -> c.Tensor:
        tensor = c.Tensor.from_buffer_copy(_description_of(name, self.shape, self.dtype))
        tensor.data = self.address
        if self.gpu is not None:
            tensor.device, tensor.device_id = c.CUDA, self.gpu
        if self.strides is not None and not self.is_packed:
            tensor.strided = 1
            tensor.strides[: len(self.shape)] = self.strides
        return tensor


def host_buffer(shape: Shape, dtype: str) -> View:
    """Allocates host memory. The view's array holds bytes, so `dtype` need not be a type that NumPy has."""
    memory = numpy.empty(bytes_of(shape, dtype), numpy.uint8)
    return View(memory, memory.ctypes.data, dtype, shape)


class _DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_DLPACK_HOST = (1, 3)  # kDLCPU and kDLCUDAHost.
_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged.
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))


def view_by_dlpack(name: str, array: Array, **options: int) -> View:
    # The capsule is left unconsumed, so it lets go of the memory when the view does.
    try:
        capsule = array.__dlpack__(**options)
    except Exception as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
    found = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if found.device not in _DLPACK_HOST + _DLPACK_CUDA:
        raise TypeError(f"{name} is on a device of DLPack's type {found.device}; expected the CPU or a CUDA GPU")
    return View(
        array,
        (found.data or 0) + found.byte_offset,
        c.DTYPE_NAMES.get(found.dtype, str(getattr(array, "dtype", "of an unknown type"))),
        tuple(found.shape[: found.rank]),
        tuple(found.strides[: found.rank]) if found.strides else None,
        found.device_id if found.device in _DLPACK_CUDA else None,
        capsule,
    )
