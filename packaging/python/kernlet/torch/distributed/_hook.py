"""A communication hook for DistributedDataParallel."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from kernlet._compress import options_for
from kernlet.torch.distributed._collectives import Group, all_reduce


@dataclass
class HookState:
    """The settings and the counters of `compression_hook`.

    Attributes:
        rms: The error bound of each averaged gradient, as a fraction of the largest RMS that it has on any rank.
        group: The process group, or None for the default one.
        original_bytes: How much an uncompressed ring all-reduce would have sent from this rank so far.
        compressed_bytes: How much this rank has sent so far.
    """

    rms: float = 0.05
    group: Group = None
    original_bytes: int = field(default=0, init=False)
    compressed_bytes: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        options_for(None, None, self.rms, None)


def compression_hook(state: HookState, bucket: GradBucket) -> Future[Tensor]:
    """A communication hook that compresses the gradients of `DistributedDataParallel`.

    Install it with `model.register_comm_hook(HookState(), compression_hook)`. Each gradient gets a bound relative to
    its own RMS, however small it is beside the others in its bucket. Sparse gradients are sent uncompressed.
    """
    buffer, ranks = bucket.buffer(), dist.get_world_size(state.group)
    done: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
    if buffer.is_sparse:  # The gradient of a sparse embedding, which has a bucket of its own.
        dist.all_reduce(buffer.div_(ranks), group=state.group)
        done.set_result(buffer)
        return done
    wide = buffer.to(torch.promote_types(buffer.dtype, torch.float32))
    gradients = wide.split_with_sizes([each.numel() for each in bucket.gradients()])
    sizes = torch.stack([torch.linalg.vector_norm(each, dtype=torch.float64) / len(each) ** 0.5 for each in gradients])
    sizes = sizes.nan_to_num(0, 0).to(wide.dtype)
    dist.all_reduce(sizes, dist.ReduceOp.MAX, state.group)
    factors = torch.where(sizes > 0, sizes, 1).unbind()
    torch._foreach_div_(gradients, factors)
    state.compressed_bytes += all_reduce(wide, dist.ReduceOp.AVG, state.group, abs=state.rms).nbytes
    state.original_bytes += 2 * buffer.nbytes * (ranks - 1) // ranks
    torch._foreach_mul_(gradients, factors)
    done.set_result(buffer.copy_(wide))
    return done
