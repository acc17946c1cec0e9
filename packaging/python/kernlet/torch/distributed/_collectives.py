"""Each operation exchanges the lengths of its streams, and then the streams. So the host waits for a GPU."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from kernlet import _c as c
from kernlet._compress import TYPES, options_for, stream_info
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet._faults import synchronize
from kernlet._places import refuse_mask
from kernlet._views import dtype_name
from kernlet.torch._streams import queue_compression, queue_compressions, queue_decompression, queue_decompressions

Group = Any  # A ProcessGroup, or None for the default one.
_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]  # An operation that pauses before and after it starts each transfer of streams.
_ALIGNMENT = 16  # Each stream in a message starts at a multiple of this.


class Transfer(NamedTuple):
    """What a compressed collective returns.

    Attributes:
        bound: The absolute error bound: no finite value of the result is further from the exact one.
        nbytes: The size of the compressed data that this rank sent.
    """

    bound: float
    nbytes: int


def _description(tensor: Tensor) -> list[int]:
    c.require("tensor", tensor, Tensor)
    refuse_mask("tensor", tensor)
    return [tensor.numel(), c.DTYPES[dtype_name("tensor's type", tensor.dtype, TYPES)]]


def _check_alike(tensor: Tensor, rank: int, theirs: Sequence[int]) -> None:
    if list(theirs) != _description(tensor):
        here, there = (f"{count} values of {c.DTYPE_NAMES[dtype]}" for count, dtype in (_description(tensor), theirs))
        raise InvalidArgumentError(f"tensor has {here}, but that of rank {rank} has {there}")


def _finish(tensor: Tensor) -> None:
    """Raises the fault of a damaged stream."""
    if tensor.is_cuda:
        synchronize(tensor)


def _padded(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _completed(steps: Steps[_Result]) -> _Result:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: _Result = end.value
        return result


def _exchange(
    whole: Tensor, outgoing: Sequence[tuple[Tensor, Tensor] | None], group: Group, note: float = 0.0
) -> Steps[tuple[list[Tensor], list[float], int]]:
    """Sends each rank its stream, given as a buffer and a length, or nothing for None.

    Returns each rank's stream and `note`, and the bytes sent. Every rank raises the same error if their tensors `whole`
    differ in size or type.
    """
    none = whole.new_zeros((), dtype=torch.int64)
    own = torch.stack([none if each is None else each[1] for each in outgoing]).double()
    shared = torch.tensor([note, *_description(whole)], dtype=torch.float64, device=whole.device)
    sent = torch.cat([own.unsqueeze(-1), shared.expand(len(outgoing), -1)], -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    ours, theirs = torch.stack([sent, received]).tolist()
    for rank, (_, _, *description) in enumerate(theirs):
        _check_alike(whole, rank, [int(each) for each in description])
    sending, receiving = ([_padded(int(row[0])) for row in rows] for rows in (ours, theirs))
    packed = whole.new_zeros(sum(sending), dtype=torch.uint8)
    for place, each, row in zip(packed.split_with_sizes(sending), outgoing, ours, strict=True):
        if each is not None:
            place[: int(row[0])] = each[0][: int(row[0])]
    streams = whole.new_empty(sum(receiving), dtype=torch.uint8)
    yield
    transfer: Any = dist.all_to_all_single(streams, packed, receiving, sending, group=group, async_op=True)
    yield
    transfer.wait()
    return (
        list(streams.split_with_sizes(receiving)),
        [row[1] for row in theirs],
        sum(sending) - sending[dist.get_rank(group)],
    )


@torch.no_grad()
def send(
    tensor: Tensor,
    dst: int,
    group: Group = None,
    tag: int = 0,
    *,
    abs: float | None = None,
    rel: float | None = None,
    rms: float | None = None,
) -> Transfer:
    """Compresses `tensor` and sends it to the rank `dst`, which calls `recv`. Returns a `Transfer`."""
    description = _description(tensor)
    room, length = queue_compression(tensor, options_for(abs, rel, rms, None))
    stream = room[: int(length)]
    dist.send(torch.tensor([len(stream), *description], device=tensor.device), dst, group, tag)
    dist.send(stream, dst, group, tag)
    return Transfer(stream_info(stream).bound, len(stream))


@torch.no_grad()
def recv(tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0) -> int:
    """Receives into `tensor` what `send` sent from the rank `src`, or from any rank. Returns the sender's rank.

    Raises `InvalidArgumentError` unless `tensor` has the type and the number of values of the sent tensor.
    """
    _description(tensor)
    header = tensor.new_empty(3, dtype=torch.int64)
    sender: int = dist.recv(header, src, group, tag)
    length, *description = header.tolist()
    stream = tensor.new_empty(length, dtype=torch.uint8)
    dist.recv(stream, sender, group, tag)
    _check_alike(tensor, sender, description)
    tensor.copy_(queue_decompression(stream, tensor.shape, tensor.dtype))
    _finish(tensor)
    return sender


@torch.no_grad()
def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: Group = None,
    *,
    abs: float | None = None,
    rel: float | None = None,
    rms: float | None = None,
) -> Transfer:
    """Fills `tensor_list` with every rank's `tensor`, each within the bound. Returns a `Transfer`.

    A rank's own tensor passes through the compressor too, so all ranks get the same values.
    """
    ranks = dist.get_world_size(group)
    if len(tensor_list) != ranks or any(_description(each) != _description(tensor) for each in tensor_list):
        raise InvalidArgumentError(f"tensor_list must have {ranks} tensors, with the type and the size of tensor")
    own = queue_compression(tensor, options_for(abs, rel, rms, None))
    streams, _, nbytes = _completed(_exchange(tensor, [own] * ranks, group))
    places = {each.data_ptr() for each in tensor_list if each.is_contiguous() and each.device == tensor.device}
    if len(places) == ranks:
        queue_decompressions(streams, [each.detach().view(-1) for each in tensor_list])
        increment_version(list(tensor_list))
    else:
        for stream, target in zip(streams, tensor_list, strict=True):
            target.copy_(queue_decompression(stream, target.shape, target.dtype))
    _finish(tensor)
    return Transfer(max(stream_info(stream).bound for stream in streams), nbytes)


@torch.no_grad()
def all_reduce(
    tensor: Tensor,
    op: Any = None,
    group: Group = None,
    *,
    abs: float | None = None,
    rel: float | None = None,
    rms: float | None = None,
) -> Transfer:
    """Replaces `tensor` by its sum over all ranks, or with `op=ReduceOp.AVG` by its mean. Returns a `Transfer`.

    All ranks get the same bits. `abs` bounds the error of the result for any number of ranks, apart from the rounding
    of the sum itself. `rel` and `rms` refer to the values of each message, so read the total from `Transfer.bound`.
    """
    if op not in (None, dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise UnsupportedError(f"op is {op}; expected ReduceOp.SUM or ReduceOp.AVG")
    _description(tensor)
    averages = op is not None and op == dist.ReduceOp.AVG
    return _completed(all_reduce_in_steps(tensor, averages, group, options_for(abs, rel, rms, None)))


def all_reduce_in_steps(tensor: Tensor, averages: bool, group: Group, options: c.CompressOptions) -> Steps[Transfer]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    # Each rank sums one part and sends it to all. So a value is compressed twice, and the two steps share the bound.
    options.bound /= 2 if averages else ranks
    parts = tensor.reshape(-1).tensor_split(ranks)

    outgoing: list[tuple[Tensor, Tensor] | None] = []
    if ranks > 1:
        outgoing += zip(*queue_compressions(parts[:rank] + parts[rank + 1 :], options), strict=True)
    outgoing.insert(rank, None)
    streams, _, scattered = yield from _exchange(tensor, outgoing, group)
    del outgoing, streams[rank]
    total = parts[rank].to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
    terms = tensor.new_empty((ranks - 1, len(total))).unbind()
    queue_decompressions(streams, terms)
    for term in terms:
        total += term
    del terms
    bound = sum(stream_info(stream).bound for stream in streams)
    if averages:
        total, bound = total.div_(ranks), bound / ranks

    own = queue_compression(total.to(tensor.dtype), options)
    bound += stream_info(own[0]).bound
    streams, bounds, gathered = yield from _exchange(tensor, [own] * ranks, group, bound)
    decoded = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.new_empty(tensor.numel())
    queue_decompressions(streams, decoded.tensor_split(ranks))
    if tensor.is_contiguous():
        increment_version(tensor)
    else:
        tensor.copy_(decoded.view(tensor.shape))
    _finish(tensor)
    return Transfer(max(bounds), scattered + gathered)
