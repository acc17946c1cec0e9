"""Adapters for the array libraries. None of them is imported here: a caller who has their arrays already has."""

import sys
from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import numpy

from kernlet._errors import InvalidArgumentError
from kernlet._views import FP8, Array, Shape, View, numpy_name, view_by_dlpack

Like = Any  # An array whose library and device to use, or a PyTorch device such as "cuda:1".


def refuse_mask(name: str, array: Array) -> None:
    """Refuses a masked array. NumPy's, Astropy's and most others have a `mask` attribute; in pandas it is a method."""
    if is_instance(array, "torch", "Tensor"):  # Pruning tools hang a `mask` on plain parameters.
        is_masked = is_instance(array, "torch.masked", "MaskedTensor")
    else:
        mask = getattr(array, "mask", None)
        is_masked = mask is not None and not callable(mask)
    if is_masked:
        raise TypeError(
            f"{name} is a masked array ({type(array).__name__}), whose mask would be lost; fill its masked values, "
            "as with filled(nan) or to_tensor(nan)"
        )


class Place(ABC):
    """A library, and one of its devices."""

    library: str
    gpu: int | None = None
    shares_its_stream = True  # If the library does not expose its stream, a call must finish before it returns.

    def __str__(self) -> str:
        return "the CPU" if self.gpu is None else f"GPU {self.gpu}"

    @abstractmethod
    def view(self, name: str, array: Array) -> View: ...

    @abstractmethod
    def packed_copy(self, array: Array) -> Array: ...

    @abstractmethod
    def allocate(self, shape: Shape, dtype: str) -> Array: ...

    def empty(self, shape: Shape, dtype: str) -> View:
        return self.view("the result", self.allocate(shape, dtype))

    def stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def needs_gradient(self, array: Array) -> bool:
        return False


class NumPyPlace(Place):
    library = "NumPy"

    def view(self, name: str, array: Array) -> View:
        refuse_mask(name, array)
        if not isinstance(array, numpy.ndarray):
            array = self._wrap(name, array)
        size = array.itemsize or 1
        address, is_packed = array.ctypes.data, array.flags.c_contiguous
        if not array.dtype.isnative or address % size or (not is_packed and any(each % size for each in array.strides)):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
            address, is_packed = array.ctypes.data, True
        strides = None if is_packed else tuple(stride // size for stride in array.strides)
        return View(array, address, numpy_name(array.dtype), array.shape, strides)

    @staticmethod
    def _wrap(name: str, array: Array) -> Array:
        if isinstance(array, numpy.generic):
            return numpy.asarray(array)
        try:
            return numpy.from_dlpack(array) if hasattr(array, "__dlpack__") else numpy.asarray(memoryview(array))
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise TypeError(
                f"{name} is of type {type(array).__name__}; expected an array of NumPy, PyTorch, CuPy or JAX, or host "
                "memory with DLPack or the buffer protocol"
            ) from error

    def packed_copy(self, array: Array) -> Array:
        return array.copy(order="C")

    def allocate(self, shape: Shape, dtype: str) -> Array:
        return numpy.empty(shape, _numpy_type(dtype))


def _numpy_type(dtype: str) -> Any:
    if dtype != "bfloat16" and dtype not in FP8:
        return dtype
    try:
        return getattr(import_module("ml_dtypes"), dtype)
    except ImportError:
        raise TypeError(f"NumPy has no {dtype}; install ml_dtypes, or ask for float32") from None


def aligned(tensor: Array) -> Array:
    """A tensor that is mapped from an older safetensors file may start at any byte. Such a one is copied."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


class TorchPlace(Place):
    library = "PyTorch"

    def __init__(self, name: str, device: Any) -> None:
        self.torch = import_module("torch")
        try:
            self.device = self.torch.device(device)
        except RuntimeError:
            raise InvalidArgumentError(f"{name} is {device!r}; expected a device of PyTorch") from None
        if self.device.type == "cuda":
            self.gpu = self.torch.cuda.current_device() if self.device.index is None else self.device.index
        elif self.device.type != "cpu":
            raise TypeError(f"{name} is on the device {self.device}; expected the CPU or a CUDA GPU")

    def view(self, name: str, array: Array) -> View:
        refuse_mask(name, array)
        if array.layout != self.torch.strided or array.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
        array = array.resolve_neg()
        if array.numel() and not array.untyped_storage().data_ptr():
            raise TypeError(f"{name} is a tensor with no memory of its own")
        array = aligned(array)
        dtype = str(array.dtype).removeprefix("torch.")
        return View(array, array.data_ptr(), dtype, tuple(array.shape), array.stride(), self.gpu)

    def packed_copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self.torch.contiguous_format)

    def allocate(self, shape: Shape, dtype: str) -> Array:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.device)

    def stream(self) -> int:
        return 0 if self.gpu is None else int(self.torch.cuda.current_stream(self.gpu).cuda_stream)

    def is_capturing(self) -> bool:
        with self.torch.cuda.device(self.gpu):
            return bool(self.torch.cuda.is_current_stream_capturing())

    def needs_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad and self.torch.is_grad_enabled())


class CuPyPlace(Place):
    library = "CuPy"

    def __init__(self, device: Any) -> None:
        self.cupy = import_module("cupy")
        self.device = device
        self.gpu = device.id

    def view(self, name: str, array: Array) -> View:
        with self.device:
            return view_by_dlpack(name, array, stream=-1)  # No wait: the call follows on the same stream.

    def packed_copy(self, array: Array) -> Array:
        with self.device:
            return array.copy(order="C")

    def allocate(self, shape: Shape, dtype: str) -> Array:
        with self.device:
            return self.cupy.empty(shape, _numpy_type(dtype))

    def stream(self) -> int:
        with self.device:
            return int(self.cupy.cuda.get_current_stream().ptr)

    def is_capturing(self) -> bool:
        with self.device:
            return bool(self.cupy.cuda.get_current_stream().is_capturing())


class JaxPlace(Place):
    """JAX arrays are immutable, so a result is written into a new array before any other code has seen it."""

    library = "JAX"
    shares_its_stream = False

    def __init__(self, name: str, array: Array) -> None:
        self.jax = import_module("jax")
        if isinstance(array, self.jax.core.Tracer) or len(array.devices()) != 1:
            raise TypeError(f"{name} is traced or sharded; expected an array with its values on one device")
        (self.device,) = array.devices()
        if self.device.platform != "cpu":
            self.gpu = self.device.local_hardware_id

    def view(self, name: str, array: Array) -> View:
        return view_by_dlpack(name, array.block_until_ready())

    def packed_copy(self, array: Array) -> Array:
        return array.ravel().reshape(array.shape)

    def allocate(self, shape: Shape, dtype: str) -> Array:
        if self.jax.dtypes.canonicalize_dtype(dtype).name != dtype:
            raise TypeError(f"the result is {dtype}, which JAX would narrow; set its jax_enable_x64")
        with self.jax.default_device(self.device):
            return self.jax.device_put(self.jax.numpy.zeros(shape, dtype), self.device)


HOST = NumPyPlace()


def is_instance(value: object, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def place_of(name: str, array: Array) -> Place:
    if isinstance(array, numpy.ndarray):
        return HOST
    if is_instance(array, "torch", "Tensor"):
        return TorchPlace(name, array.device)
    if is_instance(array, "cupy", "ndarray"):
        return CuPyPlace(array.device)
    if is_instance(array, "jax", "Array"):
        return JaxPlace(name, array)
    return HOST


def place_like(like: Like) -> Place:
    if isinstance(like, str) or is_instance(like, "torch", "device"):
        return TorchPlace("like", like)
    place = place_of("like", like)
    if place is HOST:
        HOST.view("like", like)
    return place
