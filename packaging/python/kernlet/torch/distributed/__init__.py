"""Compressed collectives and tensor-parallel layers, on top of `torch.distributed`. See docs/distributed.md.

The collectives take float16, bfloat16, float32 or float64, and exactly one of the error bounds `abs`, `rel` and `rms`
of `kernlet.compress`. `group` and `tag` are as in `torch.distributed`. Each call waits for the GPU.
"""

from kernlet.torch.distributed._collectives import Transfer, all_gather, all_reduce, recv, send
from kernlet.torch.distributed._hook import HookState, compression_hook
from kernlet.torch.distributed._layers import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "ColumnParallelLinear", "HookState", "RowParallelLinear", "Transfer", "all_gather", "all_reduce",
    "compression_hook", "recv", "send",
]  # fmt: skip
