"""Runs the compressor through plans. On a GPU the work is only queued."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kernlet import _c as c
from kernlet._calls import Call, without_waiting
from kernlet._compress import (
    ANY_TYPES,
    compress_all_into,
    compress_into,
    decompress_all_into,
    decompress_into,
    read_stream,
    worst_compressed_size,
)
from kernlet._views import Shape, dtype_name
from kernlet.torch._plans import planned

_LENGTH_BITS = 7  # This gives 64 round lengths in each doubling, so rounding up adds less than 1.6%.
_worst_size = lru_cache(1024)(worst_compressed_size)


def round_length(length: int) -> int:
    """Rounds a stream's length up to one of the few that decompression makes plans for."""
    dropped = max(length.bit_length() - _LENGTH_BITS, 0)
    return -(-length >> dropped) << dropped


def _compress(inputs: Any, _: Any, options: bytes) -> list[Tensor]:
    call = Call()
    values, packed = call.view("a", inputs[0], ANY_TYPES), call.view("out", inputs[1], ["uint8"])
    length = call.result((), "int64")
    compress_into(call, values, packed, length, c.CompressOptions.from_buffer_copy(options))
    return [length.array]


def compress_to(a: Tensor, out: Tensor, options: c.CompressOptions) -> Tensor:
    """Writes the stream to the start of `out`, and returns its length."""
    # As bytes the options make an exact key, even with a fill value of NaN or -0.
    return planned(_compress, (a.contiguous(), out), (), bytes(options))[0]


def _compress_all(inputs: Any, _: Any, options: bytes) -> list[Tensor]:
    call, count = Call(), len(inputs) // 2
    values = [call.view("a", each, ANY_TYPES) for each in inputs[:count]]
    rooms = [call.view("out", each, ["uint8"]) for each in inputs[count:]]
    lengths = call.result((count,), "int64")
    compress_all_into(call, values, rooms, lengths, c.CompressOptions.from_buffer_copy(options))
    return [lengths.array]


def queue_compressions(arrays: Sequence[Tensor], options: c.CompressOptions | bytes) -> tuple[list[Tensor], Tensor]:
    """Compresses each array as a vector. Returns worst-case buffers that start with the streams, and their lengths."""
    rooms = [each.new_empty(_worst_size((each.numel(),), each.dtype), dtype=torch.uint8) for each in arrays]
    vectors = [each.detach().contiguous().view(-1) for each in arrays]
    return rooms, planned(_compress_all, (*vectors, *rooms), (), bytes(options))[0]


def queue_compression(a: Tensor, options: c.CompressOptions) -> tuple[Tensor, Tensor]:
    rooms, lengths = queue_compressions([a], options)
    return rooms[0], lengths[0]


def queue_decompressions(streams: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Decodes each stream to its contiguous output, in one launch."""
    call = Call()
    packed = [read_stream(call, each) for each in streams]
    with without_waiting():
        decompress_all_into(call, packed, [call.view("the result", each, ANY_TYPES) for each in outputs])


def _decompress(inputs: Any, _: Any, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
    call = Call()
    stream = read_stream(call, inputs[0])
    values = call.result(shape, dtype_name("dtype", dtype, ANY_TYPES))
    decompress_into(call, stream, values)
    return [values.array]


def queue_decompression(packed: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Decodes the stream at the start of `packed`.

    A plan fixes the length of `packed`, which is what keeps a damaged stream's reads in bounds, so it serves no other
    length. Streams differ in length at every call, so only round lengths and the worst-case one get plans.
    """
    length = packed.numel()
    if length == round_length(length) or length == _worst_size(shape, dtype):
        return planned(_decompress, (packed,), (), shape, dtype)[0]
    with without_waiting():
        return _decompress((packed,), (), shape, dtype)[0]
