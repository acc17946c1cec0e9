"""Runs the sparse products through plans. Each function lists its tensors in the order of the C function's buffers."""

from typing import Any

import torch
from torch import Tensor

from kernlet import _sparse_products as products
from kernlet._sparse import Sparse
from kernlet.torch._plans import Operands, planned


def _layout_of(a: Sparse) -> tuple[Any, ...]:
    """Returns the fields that are not tensors."""
    return a.shape, a.vector_length, a.nibbles


def _matrix(layout: tuple[Any, ...], offsets: Any, indices: Any, values: Any = None, scales: Any = None) -> Sparse:
    shape, vector_length, nibbles = layout
    return Sparse(shape, offsets, indices, values, scales, vector_length, nibbles)


def _by_rows_or_columns(dense: Tensor) -> Tensor:
    """Copies a dense operand only if the core could not read it in place."""
    return dense if dense.is_contiguous() or (dense.dim() > 1 and dense.mT.is_contiguous()) else dense.contiguous()


def _spmm(inputs: Any, optional: Any, layout: tuple[Any, ...], scale: float | None, dtype: Any) -> list[Tensor]:
    *fields, b = inputs
    return [products.spmm(_matrix(layout, *fields), b, scale=scale, b_scales=optional[0], dtype=dtype)]


def planned_spmm(a: Sparse, b: Tensor, b_scales: Tensor | None, scale: float | None, dtype: Any) -> Tensor:
    inputs = (a.offsets, a.indices, a.values, a.scales, _by_rows_or_columns(b))
    return planned(_spmm, inputs, (b_scales,), _layout_of(a), scale, dtype)[0]


def _layer(inputs: Any, _: Any, layout: tuple[Any, ...], dtype: Any) -> list[Tensor]:
    *fields, x = inputs
    return [products.layer_product(x, _matrix(layout, *fields), dtype)]


def planned_layer(x: Tensor, w: Sparse, dtype: Any) -> Tensor:
    return planned(_layer, (w.offsets, w.indices, w.values, w.scales, x.contiguous()), (), _layout_of(w), dtype)[0]


def _sddmm(inputs: Any, optional: Any, layout: tuple[Any, ...], scale: float | None, dtype: Any) -> list[Tensor]:
    (a, b, *fields), (a_scales, b_scales) = inputs, optional
    pattern = _matrix(layout, *fields)
    return [products.sddmm(a, b, pattern, scale=scale, a_scales=a_scales, b_scales=b_scales, dtype=dtype).values]


def planned_sddmm(a: Tensor, b: Tensor, pattern: Sparse, scales: Operands, scale: float | None, dtype: Any) -> Tensor:
    inputs = (_by_rows_or_columns(a), _by_rows_or_columns(b), pattern.offsets, pattern.indices)
    return planned(_sddmm, inputs, scales, _layout_of(pattern), scale, dtype)[0]


def _softmax(inputs: Any, optional: Any, layout: tuple[Any, ...], scale: float | None, dtype: Any) -> list[Tensor]:
    mask, factors = optional
    y = products.sparse_softmax(_matrix(layout, *inputs), scale=scale, mask=mask, column_factors=factors, dtype=dtype)
    return [y.values] if y.scales is None else [y.values, y.scales]


def planned_softmax(x: Sparse, mask_and_factors: Operands, scale: float | None, dtype: Any) -> list[Tensor]:
    """Returns the values, and the scales if the values are codes."""
    return planned(_softmax, (x.offsets, x.indices, x.values, x.scales), mask_and_factors, _layout_of(x), scale, dtype)


def _attention(inputs: Any, _: Any, layout: tuple[Any, ...], scale: float | None, *bits: int) -> list[Tensor]:
    q, k, v, *fields = inputs
    mask = _matrix(layout, *fields)
    return [products.sparse_attention(q, k, v, mask, scale=scale, bits=bits[0], probability_bits=bits[1])]


def _packed(x: Tensor) -> Tensor:
    """Heads are mostly a view of a projection. PyTorch copies it several times as fast in elements of 16 bytes."""
    if x.is_contiguous():
        return x
    size = x.element_size()
    lengths = (x.data_ptr(), x.storage_offset() * size, x.shape[-1] * size, *(each * size for each in x.stride()[:-1]))
    if x.stride(-1) != 1 or any(each % 16 for each in lengths):
        return x.contiguous()
    return x.view(torch.complex128).contiguous().view(x.dtype)


def planned_attention(q: Tensor, k: Tensor, v: Tensor, mask: Sparse, scale: float | None, *bits: int) -> Tensor:
    """`bits` are `bits` and `probability_bits`."""
    inputs = (_packed(q), _packed(k), _packed(v), mask.offsets, mask.indices, products.as_mask(mask.values))
    return planned(_attention, inputs, (), _layout_of(mask), scale, *bits)[0]
