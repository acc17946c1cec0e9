"""Sparse matrices: reading those of other libraries, converting and expanding."""

from collections.abc import Callable
from ctypes import byref, pointer
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

from kernlet import _c as c
from kernlet._calls import Call, from_the_host, moved
from kernlet._errors import InvalidArgumentError
from kernlet._places import HOST, Like, Place, is_instance, place_like, place_of
from kernlet._views import NUMBERS, Array, DType, Shape, View, dtype_name, host_buffer, shape_of

Matrix = Any  # A Sparse, or a sparse matrix of SciPy or PyTorch.

_TENSORS = ("offsets", "indices", "values", "scales")
_NIBBLES = ("int4", "uint4")
_DEVICE_ALIGNMENT = 16


@dataclass(frozen=True, eq=False, repr=False)
class Sparse:
    """A sparse matrix, as `to_sparse` returns it. It is plain data, and can be pickled.

    Each entry is one column of V neighbouring rows, so with V = 1 the layout is CSR. Without `offsets` it is 2:4.
    docs/reference/sparse-layouts.md specifies both.

    Attributes:
        shape: The numbers of rows and columns.
        offsets: Where the entries of each V rows start, or None for 2:4.
        indices: Each entry's column. For 2:4, the packed positions of the values.
        values: An array `[..., entries, V]`, or `[entries]` if V is 1. None in a pattern, which has only positions.
        scales: A float32 factor for each row, or None. 2:4 with 4-bit values has one for each 256 columns of a row.
        vector_length: V, which is 1, 2, 4 or 8.
        nibbles: "int4" or "uint4" if the values have 4 bits. `values` is then uint8 `[..., entries, ceil(V / 2)]`,
            or for 2:4 has half as many columns.
    """

    shape: tuple[int, int]
    offsets: Array | None
    indices: Array
    values: Array | None = None
    scales: Array | None = None
    vector_length: int = 1
    nibbles: str | None = None

    def to(self, like: Like) -> "Sparse":
        """Returns the matrix in the library and on the device of `like`. Arrays already there are not copied."""
        place = place_like(like)
        present = {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}
        return replace(self, **{name: moved(name, array, place) for name, array in present.items()})

    def __repr__(self) -> str:
        layout = "2:4" if self.offsets is None else f"vector_length={self.vector_length}"
        return f"Sparse(shape={self.shape}, {layout})"


def is_of_scipy(a: Matrix) -> bool:
    return is_instance(a, "scipy.sparse", "sparray") or is_instance(a, "scipy.sparse", "spmatrix")


def _is_of_torch(a: Matrix) -> bool:
    return is_instance(a, "torch", "Tensor") and "sparse" in str(a.layout)


def as_sparse(name: str, a: Matrix) -> Sparse:
    """Returns a matrix of any library as a Sparse. A CSR matrix is not copied."""
    if isinstance(a, Sparse):
        c.require(f"{name}.shape", a.shape, tuple)
        for field in _TENSORS:
            array = getattr(a, field)
            if (array is not None or field == "indices") and not getattr(array, "ndim", 0):
                raise TypeError(f"{name}.{field} is {array!r}; expected an array with at least one axis")
        return a
    if not is_of_scipy(a) and not _is_of_torch(a):
        raise TypeError(
            f"{name} is of type {type(a).__name__}; expected Sparse, or a sparse matrix of SciPy or PyTorch"
        )
    if a.ndim != 2 or (_is_of_torch(a) and a.dense_dim()):
        raise InvalidArgumentError(f"{name} has shape {tuple(a.shape)}; expected a matrix with two sparse axes")
    if is_of_scipy(a):
        a = a.tocsr()
        entries = a.nnz
        return Sparse(a.shape, a.indptr, a.indices[:entries], a.data[:entries])
    a = a.to_sparse_csr()
    return Sparse((a.shape[0], a.shape[1]), a.crow_indices(), a.col_indices(), a.values())


def in_kind_of(original: Matrix, result: Sparse) -> Matrix:
    """Converts `result` to the class of `original`. One with scales stays a Sparse, since no other class holds them."""
    if isinstance(original, Sparse) or result.scales is not None:
        return result
    if not is_of_scipy(original):
        return import_module("torch").sparse_csr_tensor(
            result.offsets, result.indices, result.values, result.shape, check_invariants=False
        )
    scipy = import_module("scipy.sparse")
    kind = scipy.csr_matrix if isinstance(original, scipy.spmatrix) else scipy.csr_array
    arrays = (moved("the result", each, HOST) for each in (result.values, result.indices, result.offsets))
    return kind(tuple(arrays), shape=result.shape, copy=True)  # SciPy sorts indices in place.


def batch_of(a: Sparse) -> Shape:
    return () if a.values is None else tuple(a.values.shape[:-2])


def _as_nibbles(name: str, a: Sparse, view: View) -> View:
    count = 2 * view.shape[-1] if a.offsets is None else a.vector_length
    if view.dtype not in ("uint8", "int8") or view.shape[-1] != (count + 1) // 2:
        raise InvalidArgumentError(f"{name}.values must be uint8 [..., entries, ceil(V / 2)] to hold {a.nibbles}")
    dtype = dtype_name(f"{name}.nibbles", a.nibbles, _NIBBLES)
    return view._replace(dtype=dtype, shape=(*view.shape[:-1], count), strides=None)


def read_sparse(call: Call, name: str, a: Sparse, *, on_host: bool = False) -> c.Sparse:
    matrix = c.Sparse(
        layout=c.SPARSE_2_OF_4 if a.offsets is None else 0,
        vector_length=c.integer(f"{name}.vector_length", a.vector_length),
    )
    matrix.rows, matrix.columns = (c.integer(f"an extent of {name}", extent, 64) for extent in a.shape)
    for field in _TENSORS:
        if (array := getattr(a, field)) is None:
            continue
        label = f"{name}.{field}"
        view = call.host_view(label, array) if on_host else call.view(label, array, alignment=_DEVICE_ALIGNMENT)
        if field == "indices" and a.offsets is None and view.dtype == "int32":
            view = view._replace(dtype="uint32")
        if field == "values" and a.nibbles is not None:
            view = _as_nibbles(name, a, view)
        setattr(matrix, field, view.tensor(label))
    return matrix


def _views_of(matrix: c.Sparse) -> dict[str, View]:
    """Returns the tensors that a kl_sparse in host memory has, with 4-bit values as bytes."""
    views = {}
    for field in _TENSORS:
        if (tensor := getattr(matrix, field)).dtype:
            shape, dtype = shape_of(tensor), c.DTYPE_NAMES[tensor.dtype]
            if dtype in _NIBBLES:
                shape, dtype = (shape[0], (shape[1] + 1) // 2), "uint8"
            views[field] = View(None, tensor.data or 0, dtype, shape)
    return views


def sparse_of(matrix: c.Sparse, array_of: Callable[[View], Array]) -> Sparse:
    arrays = {field: array_of(view) for field, view in _views_of(matrix).items()}
    offsets, indices, values, scales = map(arrays.get, _TENSORS)
    nibbles = next((each for each in _NIBBLES if c.DTYPES[each] == matrix.values.dtype), None)
    return Sparse((matrix.rows, matrix.columns), offsets, indices, values, scales, matrix.vector_length, nibbles)


def convert(source: c.SparseSource, matrix: c.Sparse, place: Place) -> Sparse:
    c.check(c.core().kl_sparse_init(byref(source), byref(matrix)))
    buffers = {field: host_buffer(view.shape, view.dtype) for field, view in _views_of(matrix).items()}
    for field, buffer in buffers.items():
        getattr(matrix, field).data = buffer.address
    c.check(c.core().kl_sparse_convert(byref(source), byref(matrix)))
    return sparse_of(matrix, lambda view: from_the_host(view, place))


def to_sparse(
    a: Array | Matrix,
    *,
    vector_length: int = 1,
    two_of_four: bool = False,
    mask: Array | None = None,
    sparsity: float | None = None,
    bits: int = 0,
    dtype: DType | None = None,
    like: Like | None = None,
) -> Sparse:
    """Converts a dense matrix, a `Sparse`, or a sparse matrix of SciPy or PyTorch, and returns a `Sparse`.

    The conversion runs on the CPU. By default it keeps the values that are not zero.

    Args:
        vector_length: How many neighbouring rows form an entry: 1 (CSR), 2, 4 or 8.
        two_of_four: Use the 2:4 layout, which keeps two of every four columns.
        mask: An array of bool or uint8 in the shape of a dense `a`. The values where it is not 0 are kept.
        sparsity: Prune by magnitude until this fraction of the matrix is empty. For 2:4 it must be 0.5.
        bits: Quantize each row to integers of 2 to 16 bits and a scale.
        dtype: The values' type. The default is the type of `a`, or with `bits` the smallest signed integer type.
            2:4 stores 4 bits only with "int4", which multiplies floats but not integers.
        like: Where the result goes. The default is the library and device of `a`.
    """
    call = Call()
    two_of_four = c.flag("two_of_four", two_of_four)
    source = c.SparseSource(bits=c.integer("bits", bits))
    if isinstance(a, Sparse) or is_of_scipy(a) or _is_of_torch(a):
        source.sparse = pointer(read_sparse(call, "a", as_sparse("a", a), on_host=True))
    else:
        source.dense = call.host_view("a", a).tensor("a")
    if mask is not None:
        source.mask = call.host_view("mask", mask).tensor("mask")
    if sparsity is not None:
        sparsity = c.real("sparsity", sparsity)
        if two_of_four and sparsity != 0.5:
            raise InvalidArgumentError(f"sparsity is {sparsity}; 2:4 has 0.5")
        source.flags, source.sparsity = c.CONVERT_PRUNE, 0.0 if two_of_four else sparsity
    matrix = c.Sparse(layout=c.SPARSE_2_OF_4 * two_of_four, vector_length=c.integer("vector_length", vector_length))
    if dtype is not None:
        matrix.values.dtype = c.DTYPES[dtype_name("dtype", dtype, c.DTYPES)]
    return convert(source, matrix, call.place if like is None else place_like(like))


def to_dense(a: Matrix, dtype: DType | None = None) -> Array:
    """Expands a `Sparse`, or a sparse matrix of SciPy or PyTorch, to a dense array on the same device.

    The expansion runs on the CPU, and applies the scales. The default `dtype` is that of the values, or float32 for a
    pattern or a matrix with scales.
    """
    call = Call()
    a = as_sparse("a", a)
    matrix = read_sparse(call, "a", a, on_host=True)
    if dtype is None:
        is_plain = a.values is not None and a.scales is None
        dtype = c.DTYPE_NAMES[matrix.values.dtype].replace("int4", "int8") if is_plain else "float32"
    dense = host_buffer((matrix.rows, matrix.columns), dtype_name("dtype", dtype, NUMBERS))
    c.check(c.core().kl_sparse_expand(byref(matrix), byref(dense.tensor())))
    return from_the_host(dense, place_of("a.indices", a.indices))


class Transposed(NamedTuple):
    """The transpose of a CSR pattern, as `transpose_sparse` returns it.

    Attributes:
        pattern: A `Sparse` without values.
        order: For each of its entries, the entry of the original matrix that it stands for.
    """

    pattern: Sparse
    order: Array

    def with_values(self, values: Array) -> Sparse:
        """Returns the transpose of the matrix that has the original pattern and these values."""
        if tuple(values.shape[-2:]) not in ((len(self.order),), (len(self.order), 1)):
            raise InvalidArgumentError(f"values has shape {tuple(values.shape)}; expected {len(self.order)} entries")
        return replace(self.pattern, values=values[self.order] if values.ndim == 1 else values[..., self.order, :])


def transpose_sparse(a: Matrix) -> Transposed:
    """Transposes the pattern of a CSR matrix once, so that products with the transpose need only new values.

    The sort runs on the CPU, and the result is on the device of `a`. Scales belong to the rows of `a`, so they are not
    carried over: multiply the rows of the dense operand by them.
    """
    call = Call()
    a = replace(as_sparse("a", a), values=None, scales=None, nibbles=None)
    if a.offsets is None or a.vector_length != 1:
        raise InvalidArgumentError(f"a is {a}; expected CSR, which to_sparse(a) gives")
    matrix, entries = read_sparse(call, "a", a, on_host=True), len(a.indices)
    index = "int32" if max(entries, matrix.rows) < 2**31 else "int64"
    buffers = [host_buffer((count,), index) for count in (max(matrix.columns, 0) + 1, entries, entries)]
    offsets, indices, order = (each.tensor() for each in buffers)
    turned = c.Sparse(rows=matrix.columns, columns=matrix.rows, offsets=offsets, indices=indices)
    c.check(c.core().kl_sparse_transpose(byref(matrix), byref(turned), byref(order)))
    arrays = [from_the_host(each, call.place) for each in buffers]
    return Transposed(Sparse((matrix.columns, matrix.rows), *arrays[:2]), arrays[2])
