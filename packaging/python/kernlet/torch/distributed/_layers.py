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
    """One move for the values, and its adjoint for their gradient."""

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
    """`local` is this rank's part, and `sizes` are the features of each rank's."""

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
    """Each rank computes some of the layer's outputs, from the same input. Every rank passes the same `layer`."""

    def __init__(self, layer: Linear, group: Group = None, *, gather_output: bool = True, multiple: int = 1) -> None:
        super().__init__(layer, ROWS, group, multiple)
        self.gather_output = gather_output
        if layer.bias is not None:
            self.local.bias = nn.Parameter(self._own_part(layer.bias.detach()).clone(), layer.bias.requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.local(_communicate(input, _same, self._summed))
        return _communicate(y, self._gathered, self._own_part) if self.gather_output else y


class RowParallelLinear(_Parallel):
    """Each rank multiplies some of the layer's inputs, and all get the sum. Every rank passes the same `layer`."""

    def __init__(
        self, layer: Linear, group: Group = None, *, input_is_parallel: bool = False, multiple: int = 1
    ) -> None:
        super().__init__(layer, COLUMNS, group, multiple)
        self.input_is_parallel = input_is_parallel
        bias = layer.bias
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.input_is_parallel else _communicate(input, self._own_part, self._gathered)
        y = _communicate(self.local(x), self._summed, _same)
        return y if self.bias is None else y + self.bias.to(y.dtype)
