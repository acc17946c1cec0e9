"""A layer's product for eager autograd. It takes a fraction of the operator's time on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernlet._errors import InvalidArgumentError
from kernlet._matmul import Choices
from kernlet.torch._launches import linear


class Weights(NamedTuple):
    """A layer's weight and options. The autograd context holds this object, so saved-tensor hooks never copy it."""

    parts: list[Tensor]
    encoding: str
    shape: tuple[int, ...]
    choices: Choices

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.parts, self.encoding, self.shape, bias, self.choices)

    def keep(self, ctx: Any, x: Tensor, bias: Tensor | None) -> None:
        """Stores in `ctx` what the backward pass needs. A quantized input gets a straight-through gradient."""
        ctx.weights = self._replace(choices=Choices(not self.choices.transpose, None, 0.0, x.dtype))
        ctx.version = self.parts[0]._version
        ctx.bias_dtype = None if bias is None else bias.dtype


def kept_weights(ctx: Any) -> Weights:
    """Returns the transposed weights, which turn the output's gradient, cast to x's type, into that of x."""
    weights: Weights = ctx.weights
    if weights.parts[0]._version != ctx.version:
        raise InvalidArgumentError("a quantized weight was modified in place between the forward and the backward pass")
    return weights


def bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(dtype)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weights: Weights) -> Tensor:
        weights.keep(ctx, x, bias)
        return weights.multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        needs_x, needs_bias, _ = ctx.needs_input_grad
        for_x = None
        if needs_x:
            weights = kept_weights(ctx)
            narrow = gradient.to(weights.choices.dtype)
            for_x = product(narrow, None, weights) if torch.is_grad_enabled() else weights.multiply(narrow)
        return for_x, bias_gradient(gradient, ctx.bias_dtype) if needs_bias else None, None


def product(x: Tensor, bias: Tensor | None, weights: Weights) -> Tensor:
    y: Tensor = Product.apply(x, bias, weights)
    return y
