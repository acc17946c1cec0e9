"""Queues the compressor for a tensor's values in row-major order. It runs for every activation, so each kind of call is
described once, and later ones only fill in their addresses.
"""

from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernlet import _c as c
from kernlet._calls import scratch_of
from kernlet._compress import TYPES, worst_compressed_size
from kernlet._contexts import Settings, context_for
from kernlet._faults import begin_call
from kernlet._places import Place, TorchPlace
from kernlet._views import dtype_name
from kernlet.torch._operators import current_stream, vector_of

_ONE = c_int64(1)
_MOST_PLANS = 4096


class _Plan(NamedTuple):
    tensors: list[bytes]
    scratch: int
    context: c_void_p
    place: Place


_plans: dict[tuple[Any, ...], _Plan] = {}
_worst_sizes: dict[tuple[int, torch.dtype], int] = {}


def _queue(function: str, values: Tensor, tensors: Sequence[Tensor], options: Any) -> None:
    """`values` is the one of the packed `tensors` that decides the scratch."""
    gpu = values.device.index
    key = (function, values.numel(), values.dtype, gpu, options and options.flags, Settings.changes)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
            _worst_sizes.clear()
        described, context = [vector_of("tensor", each) for each in tensors], context_for(gpu)
        needed = 0 if gpu is None else scratch_of(function, context, _ONE, *described, options)
        plan = _plans[key] = _Plan(
            [bytes(each) for each in described], needed, context, TorchPlace("tensor", values.device)
        )
    arguments = []
    for template, tensor in zip(plan.tensors, tensors, strict=True):
        vector = c.Tensor.from_buffer_copy(template)
        vector.data, vector.shape[0] = tensor.data_ptr(), tensor.numel()
        arguments.append(byref(vector))
    call = c.Call(stream=0 if gpu is None else current_stream(gpu), report=begin_call(plan.place))
    if plan.scratch:
        scratch = values.new_empty(plan.scratch, dtype=torch.uint8)
        call.scratch = c.Buffer(scratch.data_ptr(), plan.scratch)
    c.check(getattr(c.core(), function)(plan.context, _ONE, *arguments, options and byref(options), byref(call)))


def queue_compression(a: Tensor, options: c.CompressOptions) -> tuple[Tensor, Tensor]:
    """Gives a room of the worst size that starts with the stream, and the stream's length."""
    values, kind = a.resolve_neg().contiguous(), (a.numel(), a.dtype)
    if (worst := _worst_sizes.get(kind)) is None:
        worst = _worst_sizes[kind] = worst_compressed_size(kind[:1], dtype_name("tensor's type", a.dtype, TYPES))
    room, length = a.new_empty(worst, dtype=torch.uint8), a.new_empty((), dtype=torch.int64)
    _queue("kl_compress", values, (values, room, length), options)
    return room, length


def queue_decompression(stream: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    values = stream.new_empty(shape, dtype=dtype)
    _queue("kl_decompress", values, (stream, values), None)
    return values
