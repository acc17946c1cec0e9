"""The compressor's operators. No size depends on the data, so the host never waits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernlet._compress import options_for
from kernlet._errors import InvalidArgumentError
from kernlet.torch._operators import operator
from kernlet.torch._streams import compress_to, queue_decompression


@operator(
    "compress",
    '(Tensor a, Tensor(a!) out, float? abs, float? rel, float? rms, float? fill, str level="fast") -> Tensor',
    ("out",),
)
def compress_op(
    a: Tensor,
    out: Tensor,
    abs: float | None,
    rel: float | None,
    rms: float | None,
    fill: float | None,
    level: str = "fast",
) -> Any:
    if out.dim() != 1 or not out.is_contiguous():
        raise InvalidArgumentError("out is not a contiguous vector")
    return compress_to(a, out, options_for(abs, rel, rms, fill, level))


@compress_op.register_fake
def _(a: Tensor, *_: Any) -> Tensor:
    return a.new_empty((), dtype=torch.int64)


@operator("decompress", "(Tensor packed, SymInt[] shape, ScalarType dtype) -> Tensor")
def decompress_op(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Any:
    return queue_decompression(packed, tuple(shape), dtype)


@decompress_op.register_fake
def _(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return packed.new_empty(shape, dtype=dtype)


def compress(
    a: Tensor,
    out: Tensor,
    *,
    abs: float | None = None,
    rel: float | None = None,
    rms: float | None = None,
    fill: float | None = None,
    level: str = "fast",
) -> Tensor:
    """Compresses `a` to the start of `out`, and returns the stream's length as an int64 tensor on the same device.

    Output shapes must be static, so you provide `out`, a contiguous vector of uint8. `kernlet.worst_compressed_size`
    bytes are always enough. If the stream does not fit, that is a `BadDataError`, and the length is the size that it
    needs. The bounds, `fill` and `level` are those of `kernlet.compress`.
    """
    size: Tensor = compress_op(a.detach(), out, abs, rel, rms, fill, level)
    return size


def decompress(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Decodes the stream at the start of `packed` to a tensor of this `shape` and `dtype`.

    The stream must have that type and as many values as the shape. `packed` may be longer than the stream.
    """
    values: Tensor = decompress_op(packed, shape, dtype)
    return values
