"""Quantized linear layers that are split between the ranks of a group."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kernlet import _c as c
from kernlet._errors import UnsupportedError
from kernlet.torch._modules import Linear
from kernlet.torch.distributed._collectives import Group
from kernlet.torch.distributed._shards import COLUMNS, ROWS, shard, shard_sizes

_Move = Callable[[Tensor], Tensor]


class _Communicate(torch.autograd.Function):
    """Applies a collective to the values, and its adjoint to their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: _Move, adjoint: _Move) -> Tensor:
        ctx.moves = adjoint, move
        return move(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _communicate(gradient, *ctx.moves), None, None


def _communicate(x: Tensor, move: _Move, adjoint: _Move) -> Tensor:
    y: Tensor = _Communicate.apply(x, move, adjoint)
    return y


def _same(x: Tensor) -> Tensor:
    return x


class _Parallel(nn.Module):
    """The base of the parallel layers. `local` is this rank's shard, and `sizes` has each rank's number of features."""

    def __init__(self, layer: Linear, axis: int, group: Group, multiple: int) -> None:
        super().__init__()
        c.require("layer", layer, Linear)
        if layer._keeps_floats:
            raise UnsupportedError("the layer trains its floating-point weights, so it cannot be split")
        if layer._holds_floats():
            raise UnsupportedError("the layer holds floats, as after a merge; call its quantize() before it is split")
        whole = layer.quantized()
        self.group, self.rank = group, dist.get_rank(group)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.sizes = shard_sizes(whole, axis, dist.get_world_size(group), c.integer("multiple", multiple))
        own = shard(whole, axis, sum(self.sizes[: self.rank]), sum(self.sizes[: self.rank + 1]))
        settings = {name: getattr(layer, name) for name in ("compute_dtype", "x_format", "outlier_threshold")}
        self.local = Linear(
            own.shape[COLUMNS], own.shape[ROWS], False, "meta", layer.dtype, format=own.format, **settings
        )
        self.local.set_quantized(own)

    def _summed(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _own_part(self, x: Tensor) -> Tensor:
        return x.split_with_sizes(self.sizes, -1)[self.rank].contiguous()

    def _gathered(self, x: Tensor) -> Tensor:
        padded = nn.functional.pad(x, (0, max(self.sizes) - x.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in self.sizes]
        dist.all_gather(parts, padded, self.group)
        return torch.cat([part[..., :size] for part, size in zip(parts, self.sizes, strict=True)], -1)


class ColumnParallelLinear(_Parallel):
    """Splits a quantized `Linear` by its outputs: each rank computes some of them from the whole input.

    Args:
        layer: The whole layer, the same on every rank. Each rank copies its shard, so you may then drop it.
        gather_output: Return all outputs on every rank. With False, each rank returns only its own.
        multiple: Make every shard but the last a multiple of this size. To feed a `RowParallelLinear` without
            gathering, pass that layer's block size.

    Attributes:
        local: This rank's shard, a `Linear`.
        sizes: The number of outputs on each rank. Shards end between blocks, so they may be uneven.
    """

    def __init__(self, layer: Linear, group: Group = None, *, gather_output: bool = True, multiple: int = 1) -> None:
        super().__init__(layer, ROWS, group, multiple)
        self.gather_output = gather_output
        if layer.bias is not None:
            self.local.bias = nn.Parameter(self._own_part(layer.bias.detach()).clone(), layer.bias.requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        """Returns the layer's output, or this rank's part of it. Every rank must call it with the same input."""
        y: Tensor = self.local(_communicate(input, _same, self._summed))
        return _communicate(y, self._gathered, self._own_part) if self.gather_output else y


class RowParallelLinear(_Parallel):
    """Splits a quantized `Linear` by its inputs: each rank multiplies some of them, and all ranks get the sum.

    With `input_is_parallel`, each rank passes only its own inputs. `layer`, `multiple`, `local` and `sizes` are as in
    `ColumnParallelLinear`. Raises `UnsupportedError` for a weight whose columns are reordered or whose blocks cross
    rows.
    """

    def __init__(
        self, layer: Linear, group: Group = None, *, input_is_parallel: bool = False, multiple: int = 1
    ) -> None:
        super().__init__(layer, COLUMNS, group, multiple)
        self.input_is_parallel = input_is_parallel
        bias = layer.bias
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        """Returns the whole layer's output. Every rank must call it."""
        x = input if self.input_is_parallel else _communicate(input, self._own_part, self._gathered)
        y = _communicate(self.local(x), self._summed, _same)
        return y if self.bias is None else y + self.bias.to(y.dtype)
