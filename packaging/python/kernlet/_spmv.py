"""The shortest path to the core for CSR times a vector of NumPy. A solver makes that call thousands of times."""

from ctypes import addressof, byref, c_char
from functools import lru_cache
from typing import Any

import numpy

from kernlet import _c as c
from kernlet._contexts import context_for
from kernlet._faults import begin_call
from kernlet._places import HOST
from kernlet._sparse import Matrix, Sparse, is_of_scipy
from kernlet._views import INDICES, Array, Shape, describe

_REALS = {numpy.dtype(each): each for each in ("float32", "float64")}
_INDICES = {numpy.dtype(each): each for each in INDICES}


@lru_cache
def _arguments(shape: Shape, lengths: Shape, types: tuple[Any, ...]) -> tuple[bytes, bytes, bytes] | None:
    """Returns a, b and c without their addresses, or None if the types need the usual checks."""
    names = (*map(_INDICES.get, types[:2]), *map(_REALS.get, types[2:]))
    if None in names or names[2] != names[3] or len(shape) != 2:
        return None
    offsets, indices, values = (
        describe("a", (length,), str(name)) for length, name in zip(lengths[:3], names, strict=False)
    )
    b, y = (describe("b", (length, 1), str(names[3])) for length in (lengths[3], shape[0]))
    return (
        bytes(c.Sparse(rows=shape[0], columns=shape[1], offsets=offsets, indices=indices, values=values)),
        bytes(b),
        bytes(y),
    )


def _arrays_of(a: Matrix) -> tuple[Array, ...]:
    if type(a) is Sparse:
        is_csr = a.vector_length == 1 and a.scales is None and a.nibbles is None and type(a.shape) is tuple
        return (a.offsets, a.indices, a.values) if is_csr else ()
    return (a.indptr, a.indices, a.data) if is_of_scipy(a) and a.format == "csr" else ()


def spmv(a: Matrix, b: Array) -> Array | None:
    """Returns None unless the operands are plain, and the core takes them. The usual path then says what is wrong."""
    arrays = (*_arrays_of(a), b) if type(b) is numpy.ndarray and b.ndim == 1 else ()
    if len(arrays) < 4 or any(type(each) is not numpy.ndarray or each.ndim != 1 for each in arrays):
        return None
    try:
        described = _arguments(a.shape, tuple(map(len, arrays)), tuple([each.dtype for each in arrays]))
        if described is None:
            return None
        y = numpy.empty(a.shape[0], b.dtype)
        # This is faster than `ctypes.data`. It refuses an array that is empty, read-only or not contiguous.
        addresses = [addressof(c_char.from_buffer(each)) for each in (*arrays, y)]
    except (TypeError, ValueError):
        return None
    matrix = c.Sparse.from_buffer_copy(described[0])
    dense, result = c.Tensor.from_buffer_copy(described[1]), c.Tensor.from_buffer_copy(described[2])
    matrix.offsets.data, matrix.indices.data, matrix.values.data, dense.data, result.data = addresses
    begin_call(HOST)
    return None if c.core().kl_spmm(context_for(None), byref(matrix), byref(dense), byref(result), None, None) else y
