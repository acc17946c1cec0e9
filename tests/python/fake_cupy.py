"""As much of CuPy as kernlet uses, with memory from the driver that is loaded."""

import ctypes
from types import SimpleNamespace

import numpy as np

from kernlet import _c, _contexts, _views

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
_NAME = ctypes.create_string_buffer(b"dltensor")
entered = []
allocations = []


class Device:
    def __init__(self, id):
        self.id = id

    def __enter__(self):
        entered.append(self)

    def __exit__(self, *_):
        entered.pop()


class ndarray:
    def __init__(self, shape, dtype):
        self.device, self.shape, self.dtype = entered[-1], shape, np.dtype(dtype)
        self.ndim = len(shape)
        self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        allocations.append(self.nbytes)
        data, context = ctypes.c_void_p(), _contexts.context_for(self.device.id)
        _c.check(_c.core().kl_allocate(context, _c.CUDA, ctypes.c_uint64(self.nbytes), ctypes.byref(data)))
        extents = (ctypes.c_int64 * len(shape))(*shape)
        self._tensor = _views._DLTensor(data, _c.CUDA, self.device.id, len(shape), _c.DTYPES[self.dtype.name], extents)

    def __dlpack__(self, stream):
        return _new_capsule(ctypes.addressof(self._tensor), ctypes.addressof(_NAME), None)


empty = ndarray
cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0, is_capturing=lambda: False))
