"""A Sparse among an operator's arguments: its fields come first, in their order."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernlet._errors import UnsupportedError
from kernlet._sparse import Sparse

MATRIX = (
    "SymInt[] shape, Tensor? offsets, Tensor indices, Tensor? values, Tensor? scales, int vector_length, str? nibbles"
)
FIELDS = 7
VALUES = 3


def flattened(a: Sparse) -> tuple[Any, ...]:
    if not isinstance(a, Sparse):
        raise TypeError(f"the sparse matrix is of type {type(a).__name__}; expected the Sparse of kernlet.to_sparse")
    return a.shape, a.offsets, a.indices, a.values, a.scales, a.vector_length, a.nibbles


def split(arguments: Sequence[Any]) -> tuple[Sparse, Sequence[Any]]:
    (rows, columns), *fields = arguments[:FIELDS]
    return Sparse((rows, columns), *fields), arguments[FIELDS:]


def keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = [None if isinstance(each, Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))


def kept(ctx: Any, differentiable: tuple[int, ...]) -> tuple[Sparse, Sequence[Any], list[Tensor | None]]:
    """Returns the saved matrix, the other arguments, and a list with a slot for each argument's gradient."""
    if any(needs is True and index not in differentiable for index, needs in enumerate(ctx.needs_input_grad)):
        raise UnsupportedError("the sparse products have no gradients for their scales")
    pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
    return *split([setting if tensor is None else tensor for tensor, setting in pairs]), [None] * len(
        ctx.needs_input_grad
    )
