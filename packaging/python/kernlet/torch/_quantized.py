"""The operators on quantized tensors. They take a tensor as its parts in the order of their roles, and its encoding."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kernlet import _matmul, _quantized
from kernlet._calls import without_waiting
from kernlet._contexts import formats
from kernlet._encodings import PARTS, Encoding, lay_out, parse, part_sizes
from kernlet._errors import UnsupportedError
from kernlet._quantized import Quantized
from kernlet._sparse import Sparse
from kernlet._views import product_shape
from kernlet.torch._gradients import bias_gradient
from kernlet.torch._joining import register_with_inductor
from kernlet.torch._launches import DENSE, decoded, embedding, linear
from kernlet.torch._operators import name_of, operator, type_named
from kernlet.torch._plans import planned
from kernlet.torch._sparse_matmul import sparse_matmul

_WEIGHTS = "Tensor[] parts, str encoding, SymInt[] shape"


def _encode(inputs: Any, optional: Any, encoding: str) -> list[Tensor]:
    return list(_quantized.encode(inputs[0], parse(encoding), optional[0]).parts.values())


@lru_cache(256)
def _part_names(encoding: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(part_sizes(lay_out("w", parse(encoding), shape)))


@operator("quantize", "(Tensor w, str encoding, Tensor? table) -> Tensor[]")
def quantize_op(w: Tensor, encoding: str, table: Tensor | None) -> list[Tensor]:
    """Returns a vector for every role in PARTS. Those that the format lacks are empty."""
    names = _part_names(encoding, tuple(w.shape))
    if formats()[parse(encoding).format]["encoder"] == "cpu":  # A plan cannot hold the copies to and from the host.
        with without_waiting():
            vectors = _encode((w,), (table,), encoding)
    else:
        vectors = planned(_encode, (w.contiguous(),), (table,), encoding)
    parts = dict(zip(names, vectors, strict=True))
    return [parts[part] if part in parts else w.new_empty(0, dtype=torch.uint8) for part in PARTS]


@quantize_op.register_fake
def _(w: Tensor, encoding: str, table: Tensor | None) -> list[Tensor]:
    sizes = part_sizes(lay_out("w", parse(encoding), [int(extent) for extent in w.shape]))
    return [w.new_empty(sizes.get(part, 0), dtype=torch.uint8) for part in PARTS]


@operator("dequantize", f"({_WEIGHTS}, ScalarType dtype) -> Tensor")
def dequantize_op(parts: list[Tensor], encoding: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
    return decoded(parts, encoding, tuple(shape), dtype)


@dequantize_op.register_fake
def _(parts: list[Tensor], encoding: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


@operator("gather", f"({_WEIGHTS}, Tensor indices, ScalarType dtype) -> Tensor")
def gather_op(parts: list[Tensor], encoding: str, shape: Sequence[int], indices: Tensor, dtype: torch.dtype) -> Any:
    return embedding(parts, encoding, tuple(shape), indices, dtype)


@gather_op.register_fake
def _(parts: list[Tensor], encoding: str, shape: Sequence[int], indices: Tensor, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, shape[-1]), dtype=dtype)


@operator(
    "matmul",
    f"(Tensor x, {_WEIGHTS}, Tensor? bias, Tensor? expert_rows, bool transpose, str? x_format, "
    "float outlier_threshold, ScalarType dtype) -> Tensor",
)
def matmul_op(
    x: Tensor,
    parts: list[Tensor],
    encoding: str,
    shape: Sequence[int],
    bias: Tensor | None,
    expert_rows: Tensor | None,
    transpose: bool,
    x_format: str | None,
    outlier_threshold: float,
    dtype: torch.dtype,
) -> Any:
    choices = _matmul.Choices(transpose, x_format, outlier_threshold, dtype)
    return linear(x, parts, encoding, tuple(shape), bias, choices, expert_rows)


@matmul_op.register_fake
def _(
    x: Tensor,
    parts: list[Tensor],
    encoding: str,
    shape: Sequence[int],
    bias: Tensor | None,
    expert_rows: Tensor | None,
    transpose: bool,
    x_format: str | None,
    outlier_threshold: float,
    dtype: torch.dtype,
) -> Tensor:
    register_with_inductor()
    return x.new_empty(product_shape(x.shape, shape, transpose), dtype=dtype)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, parts, ctx.encoding, ctx.shape, bias, expert_rows, ctx.transpose, *_ = inputs
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(expert_rows, *parts)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """A quantized input gets a straight-through gradient."""
    expert_rows, *parts = ctx.saved_tensors
    needs_x, needs_parts, _, _, needs_bias, *_ = ctx.needs_input_grad
    if any(needs_parts) or (needs_bias and expert_rows is not None):
        raise UnsupportedError("matmul has no gradient for its weights, nor for the bias of experts")
    for_x = for_bias = None
    if needs_x:
        settings = (None, expert_rows, not ctx.transpose, None, 0.0, ctx.x_dtype)
        for_x = matmul_op(gradient.to(ctx.x_dtype), parts, ctx.encoding, ctx.shape, *settings)
    if needs_bias:
        for_bias = bias_gradient(gradient, ctx.bias_dtype)
    return for_x, [None] * len(parts), None, None, for_bias, None, None, None, None, None


matmul_op.register_autograd(_backward, setup_context=_keep_for_backward)


def _flattened(q: Tensor | Quantized) -> tuple[list[Tensor], str, Sequence[int]]:
    if not isinstance(q, Quantized):
        return [q], DENSE, q.shape
    return [q.parts[part] for part in PARTS if part in q.parts], q.encoding.text(), q.shape


def quantize(
    w: Tensor,
    format: str,
    *,
    block_size: int = 0,
    block_rows: int = 0,
    scale_dtype: torch.dtype | None = None,
    nested: bool = False,
    zero_points: bool = False,
    table: Tensor | None = None,
) -> Quantized:
    """As `kernlet.quantize`, as an operator. The GGUF K formats are encoded on the CPU, so they wait for a GPU."""
    scale_name = None if scale_dtype is None else name_of(scale_dtype)
    encoding = Encoding(format, block_size, block_rows, scale_name, nested, zero_points)
    vectors = zip(PARTS, quantize_op(w, encoding.text(), table), strict=True)
    parts = {part: vector for part, vector in vectors if part == "codes" or vector.numel() > 0}
    return Quantized(encoding, tuple(w.shape), name_of(w.dtype), parts)


def dequantize(q: Quantized, dtype: torch.dtype | None = None) -> Tensor:
    """As `kernlet.dequantize`, as an operator. It has no gradient."""
    values: Tensor = dequantize_op(*_flattened(q), dtype or type_named(q.dtype))
    return values


def gather(q: Tensor | Quantized, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As `kernlet.gather`, as an operator. It has no gradient. On a GPU, an index out of range gives a row of NaN."""
    own_type = type_named(q.dtype) if isinstance(q, Quantized) else q.dtype
    rows: Tensor = gather_op(*_flattened(q), indices, dtype or own_type)
    return rows


def matmul(
    x: Tensor,
    w: Tensor | Quantized | Sparse,
    bias: Tensor | None = None,
    *,
    transpose: bool = False,
    expert_rows: Tensor | None = None,
    x_format: str | None = None,
    outlier_threshold: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `kernlet.matmul`, as an operator with gradients for `x` and `bias`.

    A quantized input gets a straight-through gradient. Asking for the gradient of `w`, or of the bias of experts,
    raises `UnsupportedError` in the backward pass. Only the floating-point values of a `Sparse` have one.
    """
    if isinstance(w, Sparse):
        options = {"expert_rows": expert_rows, "x_format": x_format, "outlier_threshold": outlier_threshold}
        _matmul.check_sparse_call(w, bias, transpose=transpose, **options)
        return sparse_matmul(x, w, bias, dtype or x.dtype)
    choices = (transpose, x_format, outlier_threshold, dtype or x.dtype)
    y: Tensor = matmul_op(x, *_flattened(w), bias, expert_rows, *choices)
    return y
