"""SpMM, SDDMM, sparse softmax and sparse attention."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from kernlet import _c as c
from kernlet._calls import Call
from kernlet._errors import InvalidArgumentError
from kernlet._sparse import Matrix, Sparse, as_sparse, batch_of, in_kind_of, is_of_scipy, read_sparse, to_sparse
from kernlet._spmv import spmv
from kernlet._views import FLOATS, INDICES, Array, DType, Shape, dtype_name, numpy_name, product_shape

_REALS = (*FLOATS, "float64")
_OPERANDS = (*_REALS, "int8", "uint8", "int16", "uint16")
_CODES = ("uint8", "uint16")
_SCALES = ("float32",)


def result_type(operand: str, scales: Sequence[object], dtype: DType | None) -> str:
    if dtype is not None:
        return dtype_name("dtype", dtype, _REALS + INDICES)
    return operand if operand in _REALS else "int64" if all(each is None for each in scales) else "float32"


def softmax_type(values: str, dtype: DType | None) -> str:
    if dtype is not None:
        return dtype_name("dtype", dtype, FLOATS + _CODES)
    return values if values in FLOATS else "float32"


def values_of(name: str, a: Sparse) -> Array:
    if a.values is None:
        raise InvalidArgumentError(f"{name} is a pattern; expected values")
    return a.values


def _require_matrices(name: str, shape: Sequence[int]) -> None:
    if len(shape) < 2:
        raise InvalidArgumentError(f"{name} has shape {tuple(shape)}; expected a matrix, or a batch of them")


def spmm_shape(a: Sparse, b: Sequence[int]) -> Shape:
    if len(b) == 1:
        return (*batch_of(a), a.shape[0])
    _require_matrices("b", b)
    return (*(batch_of(a) or b[:-2]), a.shape[0], b[-1])


def sddmm_shape(a: Sequence[int], b: Sequence[int], pattern: Sparse) -> Shape:
    batch, entries = a[:-2] or b[:-2], pattern.indices.shape[0]
    return (*batch, entries, pattern.vector_length) if batch or pattern.vector_length > 1 else (entries,)


def attention_shape(q: Sequence[int], v: Sequence[int]) -> Shape:
    _require_matrices("q", q)
    _require_matrices("v", v)
    return (*q[:-1], v[-1])


def _scale(scale: float | None) -> float:
    """Checks a scale. The core reads 0 as "use the default", so an explicit 0 is refused."""
    if scale is not None and c.real("scale", scale) == 0:
        raise InvalidArgumentError("scale is 0; expected another number, or None")
    return float(scale or 0)


def as_mask(values: Array | None) -> Array | None:
    """Returns a mask's values as bool or uint8, which is what the core takes."""
    return values if values is None or str(values.dtype).endswith(("bool", "uint8")) else values != 0


def _without_duplicates(name: str, a: Matrix) -> Sparse:
    """Sums a SciPy matrix's duplicate entries, as SciPy means them. A softmax would count each one separately."""
    if is_of_scipy(a) and a.ndim == 2:
        a = a.tocsr()
        if not a.has_canonical_format:
            a = a.copy()
            a.sum_duplicates()
    return as_sparse(name, a)


def spmm(
    a: Matrix, b: Array, *, scale: float | None = None, b_scales: Array | None = None, dtype: DType | None = None
) -> Array:
    """Returns the dense product of the sparse matrix `a[M, K]` and the dense `b[..., K, N]` or `b[K]`.

    Args:
        a: A `Sparse`, or a sparse matrix of SciPy or PyTorch. A SciPy matrix is rounded to the floating-point type of
            `b`.
        b: Floats of the same type as the values of `a`, or integers of 8 or 16 bits if those are integers. Floats of up
            to 32 bits also take integers of 4 or 8 bits in `a`, and float32 takes 16-bit floats.
        scale: A factor for every output.
        b_scales: A float32 factor for each column of `b`.
        dtype: The result's type. By default floats keep their type, and integers give exact int64, or float32 if there
            is any scale.
    """
    if scale is None and b_scales is None and dtype is None and (product := spmv(a, b)) is not None:
        return product
    call = Call(is_differentiable=True)
    dense = call.view("b", b, _OPERANDS, by_columns=True)
    if is_of_scipy(a) and dense.dtype in _REALS and numpy_name(a.dtype) != dense.dtype and dense.gpu is None:
        a = to_sparse(a, dtype=dense.dtype, like=b)
    a = as_sparse("a", a)
    matrix = read_sparse(call, "a", a)
    options = c.SpmmOptions(scale=_scale(scale), b_scales=call.optional("b_scales", b_scales, _SCALES))
    dtype = result_type(dense.dtype, (scale, b_scales, a.scales), dtype)
    y = call.result(spmm_shape(a, dense.shape), dtype)
    columns = [
        each._replace(shape=(*each.shape, 1), strides=None) if len(dense.shape) == 1 else each for each in (dense, y)
    ]
    call.run("kl_spmm", matrix, columns[0].tensor("b"), columns[1].tensor(), options)
    return y.array


def layer_product(x: Array, w: Sparse, dtype: DType | None) -> Array:
    """Returns `x @ w.T`. That is SpMM with the tokens as the columns of both dense operands."""
    call = Call(is_differentiable=True)
    dense = call.view("x", x, FLOATS)
    matrix = read_sparse(call, "w", w)
    if batch_of(w):
        raise InvalidArgumentError(f"w has a batch of {batch_of(w)}; expected one matrix")
    values_of("w", w)
    y = call.result(product_shape(dense.shape, w.shape, False), dtype_name("dtype", dtype or dense.dtype, FLOATS))
    tokens = prod(dense.shape[:-1])
    columns = [each._replace(shape=(each.shape[-1], tokens), strides=(1, each.shape[-1])) for each in (dense, y)]
    call.run("kl_spmm", matrix, columns[0].tensor("x"), columns[1].tensor(), c.SpmmOptions())
    return y.array


def sddmm(
    a: Array,
    b: Array,
    pattern: Matrix,
    *,
    scale: float | None = None,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    dtype: DType | None = None,
) -> Matrix:
    """Computes `a[..., M, K] @ b[..., N, K].T` only at the entries of the sparse `pattern[M, N]`.

    The pattern's values are not read. The result has the pattern's class, except that a batch, or 16-bit floats with a
    SciPy pattern, give a `Sparse`. `scale` multiplies every output, and `a_scales` and `b_scales` hold a float32 factor
    for each row of `a` and of `b`. The types are as in `spmm`.
    """
    call = Call(is_differentiable=True)
    left, right = (call.view(name, each, _OPERANDS, by_columns=True) for name, each in (("a", a), ("b", b)))
    result = replace(_without_duplicates("pattern", pattern), values=None, scales=None, nibbles=None)
    matrix = read_sparse(call, "pattern", result)
    options = c.SddmmOptions(
        scale=_scale(scale),
        a_scales=call.optional("a_scales", a_scales, _SCALES),
        b_scales=call.optional("b_scales", b_scales, _SCALES),
    )
    dtype = result_type(left.dtype, (scale, a_scales, b_scales), dtype)
    y = call.result(sddmm_shape(left.shape, right.shape, result), dtype)
    matrix.values = y.tensor()
    call.run("kl_sddmm", left.tensor("a"), right.tensor("b"), matrix, options)
    result = replace(result, values=y.array)
    fits = not batch_of(result) and not (is_of_scipy(pattern) and y.dtype.endswith("float16"))
    return in_kind_of(pattern, result) if fits else result


def sparse_softmax(
    x: Matrix,
    *,
    scale: float | None = None,
    mask: Array | None = None,
    column_factors: Array | None = None,
    dtype: DType | None = None,
) -> Matrix:
    """Returns the softmax of each row of the sparse matrix `x` over its stored entries, as a matrix of the same class.

    Args:
        x: A sparse matrix of float32, float16, bfloat16 or int32. A SciPy matrix is converted to float32.
        scale: Multiplies `x` before the softmax.
        mask: An array of bool or uint8 in the shape of the values. Where it is 0, a value counts as minus infinity. A
            row with no value left gives zeros.
        column_factors: A non-negative float32 factor for each column, applied after the softmax.
        dtype: The result's type. "uint8" or "uint16" gives a `Sparse` of codes with a scale for each row.
    """
    call = Call(is_differentiable=True)
    sparse = _without_duplicates("x", x)
    if is_of_scipy(x) and x.dtype.kind in "iuf":
        sparse = replace(sparse, values=values_of("x", sparse).astype("float32", copy=False))
    values = call.view("x.values", values_of("x", sparse), (*FLOATS, "int32"))
    matrix = read_sparse(call, "x", sparse)
    options = c.SparseSoftmaxOptions(
        scale=_scale(scale),
        mask=call.optional("mask", mask, ("bool", "uint8")),
        column_factors=call.optional("column_factors", column_factors, _SCALES),
    )
    y = call.result(values.shape, softmax_type(values.dtype, dtype))
    scales = call.result((*batch_of(sparse), sparse.shape[0]), "float32") if y.dtype in _CODES else None
    call.run("kl_sparse_softmax", matrix, y.tensor(), None if scales is None else scales.tensor(), options)
    result = replace(sparse, values=y.array, scales=None if scales is None else scales.array)
    return result if is_of_scipy(x) and y.dtype.endswith("float16") else in_kind_of(x, result)


def sparse_attention(
    q: Array, k: Array, v: Array, mask: Matrix, *, scale: float | None = None, bits: int = 0, probability_bits: int = 0
) -> Array:
    """Returns `softmax(scale * q @ k.T) @ v`, computed only where the sparse `mask[M, N]` is not zero.

    `q[..., M, D]`, `k[..., N, D]` and `v[..., N, E]` share one floating-point type, and the result is `[..., M, E]`. A
    row that is wholly masked gives zeros.

    Args:
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        bits: 8 quantizes each row of `q`, `k` and `v` first.
        probability_bits: With `bits`, the probabilities' width where no fused kernel applies: 8, or 16 (the default).
    """
    call = Call(is_differentiable=True)
    views = {name: call.view(name, each, FLOATS) for name, each in (("q", q), ("k", k), ("v", v))}
    sparse = _without_duplicates("mask", mask)
    sparse = replace(sparse, values=as_mask(sparse.values), scales=None)
    options = c.SparseAttentionOptions(
        scale=_scale(scale),
        bits=c.integer("bits", bits),
        probability_bits=c.integer("probability_bits", probability_bits),
    )
    matrix = read_sparse(call, "mask", sparse)
    y = call.result(attention_shape(views["q"].shape, views["v"].shape), views["q"].dtype)
    call.run("kl_sparse_attention", *(view.tensor(name) for name, view in views.items()), matrix, y.tensor(), options)
    return y.array
