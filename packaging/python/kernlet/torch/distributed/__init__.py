"""Compressed collectives and parallel layers, over torch.distributed. See docs/distributed.md."""

from kernlet.torch.distributed._collectives import Transfer, all_gather, all_reduce, recv, send
from kernlet.torch.distributed._hook import HookState, compression_hook
from kernlet.torch.distributed._layers import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "ColumnParallelLinear", "HookState", "RowParallelLinear", "Transfer", "all_gather", "all_reduce",
    "compression_hook", "recv", "send",
]  # fmt: skip
