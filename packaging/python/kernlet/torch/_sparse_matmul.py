"""The product of a pruned layer, as an operator. Its backward pass multiplies the expanded weight."""

from typing import Any

import torch
from torch import Tensor

from kernlet._sparse import Sparse
from kernlet._sparse_products import values_of
from kernlet._views import product_shape
from kernlet.torch._operators import operator
from kernlet.torch._sparse_arguments import FIELDS, MATRIX, VALUES, flattened, keep_for_backward, kept, split
from kernlet.torch._sparse_gradients import as_floats, as_vectors, rows_of, scaled, without_padding
from kernlet.torch._sparse_launches import planned_layer
from kernlet.torch._tracing import is_traced, wants_gradient


@operator("sparse_matmul", f"({MATRIX}, Tensor x, ScalarType dtype) -> Tensor")
def sparse_matmul_op(*arguments: Any) -> Tensor:
    w, (x, dtype) = split(arguments)
    return planned_layer(x, w, dtype)


@sparse_matmul_op.register_fake
def _(*arguments: Any) -> Any:
    w, (x, dtype) = split(arguments)
    return x.new_empty(product_shape(x.shape, w.shape, False), dtype=dtype)


def sparse_matmul(x: Tensor, w: Sparse, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if is_traced(x) or wants_gradient(x, w.values):
        y: Tensor = sparse_matmul_op(*flattened(w), x, dtype)
    else:
        y = planned_layer(x, w, dtype)
    return y if bias is None else y.add_(bias)


def _places(a: Sparse) -> Tensor:
    """Returns each value's place in the dense matrix. Padding gets one inside it."""
    rows, columns = a.shape
    places: Tensor = rows_of(a).clamp(max=rows - 1) * columns + a.indices.clamp(max=columns - 1).unsqueeze(-1)
    return places


def expanded(w: Sparse, dtype: torch.dtype) -> Tensor:
    """As `kernlet.to_dense`, on the matrix's own device."""
    a = as_vectors(as_floats(w, torch.promote_types(dtype, torch.float32)))
    values = without_padding(a, values_of("w", a))
    dense = values.new_zeros(a.shape[0] * a.shape[1]).index_add(0, _places(a).flatten(), values.flatten())
    return scaled(dense.view(a.shape), dtype, a.scales)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    w, (x, _), gradients = kept(ctx, (VALUES, FIELDS))
    gradient = gradient.to(x.dtype)
    if ctx.needs_input_grad[VALUES]:
        a = as_vectors(w)
        dense = scaled(gradient.reshape(-1, w.shape[0]).T @ x.reshape(-1, w.shape[1]), x.dtype, w.scales)
        gradients[VALUES] = without_padding(a, dense.flatten()[_places(a)]).view(values_of("w", w).shape)
    if ctx.needs_input_grad[FIELDS]:
        gradients[FIELDS] = gradient @ expanded(w, x.dtype)
    return tuple(gradients)


sparse_matmul_op.register_autograd(_backward, setup_context=keep_for_backward)
