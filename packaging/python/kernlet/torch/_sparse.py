"""The sparse operators. Each takes the fields of a Sparse, and then the arguments of its namesake in `kernlet`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernlet import _sparse_products as products
from kernlet._errors import InvalidArgumentError
from kernlet._sparse import Sparse, Transposed, batch_of
from kernlet.torch._operators import name_of, operator, type_named
from kernlet.torch._sparse_arguments import FIELDS, MATRIX, VALUES, flattened, keep_for_backward, kept, split
from kernlet.torch._sparse_gradients import as_floats, as_vectors, scaled, without_padding
from kernlet.torch._sparse_launches import planned_attention, planned_sddmm, planned_softmax, planned_spmm
from kernlet.torch._sparse_transposes import transposed

_TRANSPOSED = "Tensor? transposed_offsets=None, Tensor? transposed_indices=None, Tensor? order=None"


def _transposed_fields(a: Sparse, given: Transposed | None) -> tuple[Any, ...]:
    if given is None:
        return None, None, None
    pattern, order = given
    if a.offsets is None or a.vector_length != 1 or (pattern.shape[::-1], len(order)) != (a.shape, len(a.indices)):
        raise InvalidArgumentError(f"transposed is {pattern} with {len(order)} entries, and is not of the matrix, {a}")
    return pattern.offsets, pattern.indices, order


@operator("spmm", f"({MATRIX}, Tensor b, float? scale, Tensor? b_scales, ScalarType? dtype, {_TRANSPOSED}) -> Tensor")
def spmm_op(*arguments: Any) -> Any:
    a, (b, scale, b_scales, dtype, *_) = split(arguments)
    return planned_spmm(a, b, b_scales, scale, dtype)


@spmm_op.register_fake
def _(*arguments: Any) -> Any:
    a, (b, scale, b_scales, dtype, *_) = split(arguments)
    result = products.result_type(name_of(b.dtype), (scale, b_scales, a.scales), dtype)
    return b.new_empty(products.spmm_shape(a, b.shape), dtype=type_named(result))


@operator(
    "sddmm",
    f"({MATRIX}, Tensor a, Tensor b, float? scale, Tensor? a_scales, Tensor? b_scales, ScalarType? dtype, "
    f"{_TRANSPOSED}) -> Tensor",
)
def sddmm_op(*arguments: Any) -> Any:
    pattern, (a, b, scale, a_scales, b_scales, dtype, *_) = split(arguments)
    return planned_sddmm(a, b, pattern, (a_scales, b_scales), scale, dtype)


@sddmm_op.register_fake
def _(*arguments: Any) -> Any:
    pattern, (a, b, scale, a_scales, b_scales, dtype, *_) = split(arguments)
    result = products.result_type(name_of(a.dtype), (scale, a_scales, b_scales), dtype)
    return a.new_empty(products.sddmm_shape(a.shape, b.shape, pattern), dtype=type_named(result))


@operator(
    "sparse_softmax",
    f"({MATRIX}, float? scale, Tensor? mask, Tensor? column_factors, ScalarType? dtype) -> (Tensor, Tensor)",
)
def sparse_softmax_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the values and the scales. The scales are empty unless the values are codes."""
    x, (scale, mask, column_factors, dtype) = split(arguments)
    values, *scales = planned_softmax(x, (mask, column_factors), scale, dtype)
    return values, scales[0] if scales else values.new_empty(0, dtype=torch.float32)


@sparse_softmax_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, (*_, dtype) = split(arguments)
    values = products.values_of("x", x)
    result = type_named(products.softmax_type(name_of(values.dtype), dtype))
    scales = (0,) if result.is_floating_point else (*batch_of(x), x.shape[0])
    return values.new_empty(values.shape, dtype=result), values.new_empty(scales, dtype=torch.float32)


@operator(
    "sparse_attention",
    f"({MATRIX}, Tensor q, Tensor k, Tensor v, float? scale, int bits, int probability_bits) -> Tensor",
)
def sparse_attention_op(*arguments: Any) -> Any:
    mask, (q, k, v, scale, bits, probability_bits) = split(arguments)
    return planned_attention(q, k, v, mask, scale, bits, probability_bits)


@sparse_attention_op.register_fake
def _(*arguments: Any) -> Any:
    _, (q, _, v, *_) = split(arguments)
    return q.new_empty(products.attention_shape(q.shape, v.shape))


def spmm(
    a: Sparse,
    b: Tensor,
    *,
    scale: float | None = None,
    b_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    transposed: Transposed | None = None,
) -> Tensor:
    """As `kernlet.spmm`, as an operator. `a` must be a `Sparse`. Its values and `b` have gradients.

    `transposed` is `kernlet.transpose_sparse(a)`, which saves the backward pass from sorting the pattern under
    `torch.compile` and in graphs. An eager backward pass keeps it by itself.
    """
    y: Tensor = spmm_op(*flattened(a), b, scale, b_scales, dtype, *_transposed_fields(a, transposed))
    return y


def sddmm(
    a: Tensor,
    b: Tensor,
    pattern: Sparse,
    *,
    scale: float | None = None,
    a_scales: Tensor | None = None,
    b_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    transposed: Transposed | None = None,
) -> Sparse:
    """As `kernlet.sddmm`, as an operator. The pattern and the result are a `Sparse`. `a` and `b` have gradients.

    `transposed` is as in `spmm`.
    """
    settings = (scale, a_scales, b_scales, dtype)
    values = sddmm_op(*flattened(pattern), a, b, *settings, *_transposed_fields(pattern, transposed))
    return Sparse(pattern.shape, pattern.offsets, pattern.indices, values, None, pattern.vector_length)


def sparse_softmax(
    x: Sparse,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    column_factors: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Sparse:
    """As `kernlet.sparse_softmax`, as an operator. `x` and the result are a `Sparse`. It has no gradient."""
    values, scales = sparse_softmax_op(*flattened(x), scale, mask, column_factors, dtype)
    return Sparse(
        x.shape, x.offsets, x.indices, values, None if values.is_floating_point() else scales, x.vector_length
    )


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sparse,
    *,
    scale: float | None = None,
    bits: int = 0,
    probability_bits: int = 0,
) -> Tensor:
    """As `kernlet.sparse_attention`, as an operator. `mask` must be a `Sparse`. It has no gradient."""
    y: Tensor = sparse_attention_op(*flattened(mask), q, k, v, scale, bits, probability_bits)
    return y


def _transposed_product(a: Sparse, b: Tensor, scale: float | None, fields: Sequence[Tensor | None]) -> Tensor:
    offsets, indices, order = fields
    given = None if order is None else Transposed(Sparse((a.shape[1], a.shape[0]), offsets, indices), order)
    return spmm(transposed(a, given), b, scale=scale)[..., : a.shape[1], :]


def _spmm_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    given, (given_b, scale, b_scales, _, *fields), gradients = kept(ctx, (VALUES, FIELDS))
    a, b = as_vectors(as_floats(given, given_b.dtype)), given_b
    if b.dim() == 1:
        b, gradient = b.unsqueeze(-1), gradient.unsqueeze(-1)
    gradient = scaled(gradient, b.dtype, a.scales, b_scales)
    if ctx.needs_input_grad[VALUES]:
        pattern = a if given.offsets is not None else replace(a, indices=a.indices.clamp(max=a.shape[1] - 1))
        sampled = products.values_of("a", as_vectors(sddmm(gradient, b, pattern, scale=scale)))
        summed = without_padding(a, sampled).sum_to_size(products.values_of("a", a).shape)
        gradients[VALUES] = summed.reshape(products.values_of("a", given).shape)
    if ctx.needs_input_grad[FIELDS]:
        gradients[FIELDS] = _transposed_product(a, gradient, scale, fields).sum_to_size(b.shape).reshape(given_b.shape)
    return tuple(gradients)


def _sddmm_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    pattern, (a, b, scale, a_scales, b_scales, _, *fields), gradients = kept(ctx, (VALUES, FIELDS, FIELDS + 1))
    c = as_vectors(replace(pattern, values=gradient.to(a.dtype), scales=None, nibbles=None))
    if ctx.needs_input_grad[FIELDS]:
        for_a = spmm(c, scaled(b, b.dtype, b_scales), scale=scale)
        gradients[FIELDS] = scaled(for_a, a.dtype, a_scales).sum_to_size(a.shape)
    if ctx.needs_input_grad[FIELDS + 1]:
        for_b = _transposed_product(c, scaled(a, a.dtype, a_scales), scale, fields)
        gradients[FIELDS + 1] = scaled(for_b, b.dtype, b_scales).sum_to_size(b.shape)
    return tuple(gradients)


spmm_op.register_autograd(_spmm_backward, setup_context=keep_for_backward)
sddmm_op.register_autograd(_sddmm_backward, setup_context=keep_for_backward)
