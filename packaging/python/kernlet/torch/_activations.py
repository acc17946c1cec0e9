"""Compresses the tensors that autograd saves for the backward pass."""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from kernlet import _c as c
from kernlet._compress import options_for
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet.torch._operators import current_stream
from kernlet.torch._streams import queue_compression, queue_decompression

_DEFAULT_RMS = 0.05
_LOGARITHM_SHARE = 0.25  # Of the bound. A logarithm's absolute error is the relative error of its probability.
_WAITING_ROOMS = 4  # Of the largest size so far. With fewer, the host waits so soon that the GPU runs dry.
_VIEWS_AND_CASTS = ("TBackward", "Transpose", "Permute", "View", "UnsafeView", "Reshape", "Expand", "Alias", "ToCopy")

_Unpack = Callable[[], Tensor]


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@cache
def _stream_of(device: torch.device, handle: int) -> Any:
    """The current one, whose handle that is."""
    return torch.cuda.current_stream(device)


def _is_activation(node: Any) -> bool:
    """Not a constant, such as a mask or a frozen weight, and not a parameter or a view or a cast of one."""
    while node is not None and node.name().startswith(_VIEWS_AND_CASTS):
        node = node.next_functions[0][0]
    return node is not None and not node.name().endswith("AccumulateGrad")


def _kept(tensor: Tensor) -> _Unpack:
    """With hooks in place, autograd leaves this check to them."""
    tensor, version = tensor.detach(), tensor._version

    def unpack() -> Tensor:
        if tensor._version != version:
            raise InvalidArgumentError(f"a saved tensor of shape {tuple(tensor.shape)} was modified in place")
        return tensor

    return unpack


class _Stream:
    """A compressed tensor. Until the host has learnt its length, it stays in a room of the worst size."""

    def __init__(self, values: Tensor, options: c.CompressOptions) -> None:
        # No other storage gets its identity meanwhile.
        self.storage = StorageWeakRef(values.untyped_storage())  # type: ignore[no-untyped-call]
        self.count, self.dtype, self.device = values.numel(), values.dtype, values.device
        self.packed, size = queue_compression(values, options)
        self.room_bytes = self.packed.numel()
        self.size = size.to("cpu", non_blocking=True)
        self.queue = _stream_of(self.device, current_stream(self.device.index)) if values.is_cuda else None
        self.ready: Any = self.queue and self.queue.record_event()
        self.readers = 0  # How often it is saved.
        self._reads = 0
        self._values: Tensor | None = None  # Between the first and the last of those reads.

    def trim(self, offloads: bool) -> int:
        if self.queue is not None:
            self.ready.synchronize()
        length = int(self.size)
        if self.queue is None or (not offloads and self.queue.cuda_stream == current_stream(self.device.index)):
            self.packed = self.packed[:length].clone()
            return length
        used, copier = self.packed[:length], _copying_stream(self.device) if offloads else self.queue
        with torch.cuda.stream(copier):
            trimmed = used.to("cpu", non_blocking=True) if offloads else used.clone()
        used.record_stream(copier)
        self.ready, self.packed = copier.record_event(), trimmed
        return length

    def decoded(self, shape: torch.Size, axes: list[int] | None) -> Tensor:
        values = self._values
        if values is None:
            packed = self.packed
            if packed.device != self.device:
                torch.cuda.current_stream(self.device).wait_event(self.ready)
                packed = packed.to(self.device, non_blocking=True)
            values = queue_decompression(packed, shape, self.dtype)
        self._reads += 1
        self._values = values if self._reads % self.readers else None
        shaped = values.view(shape)
        return shaped if axes is None else shaped.permute(axes)


class compressed_activations(saved_tensors_hooks):
    """Within it, the activations that autograd saves are compressed. The bounds are those of `kernlet.compress`.

    By default the bound is 0.05 of each tensor's RMS. `offload` moves a GPU's streams to pinned host memory. Tensors of
    fewer than `min_values` stay as they are. The counts of bytes are those of the compressed tensors, and are complete
    once the block has ended.
    """

    def __init__(
        self,
        *,
        abs: float | None = None,
        rel: float | None = None,
        rms: float | None = None,
        offload: bool = False,
        min_values: int = 1 << 16,
    ) -> None:
        super().__init__(self._pack, lambda unpack: unpack())
        is_default = abs is None and rel is None and rms is None
        self._options = options_for(abs, rel, _DEFAULT_RMS if is_default else rms, None)
        self._logarithm_options = options_for(self._options.bound * _LOGARITHM_SHARE, None, None, None)
        self._offloads = c.flag("offload", offload)
        self._min_values = c.integer("min_values", min_values, 64)
        self._known: WeakValueDictionary[tuple[Any, ...], _Stream] = WeakValueDictionary()
        self._untrimmed: deque[_Stream] = deque()
        self._untrimmed_bytes = self._largest_room = 0
        self.original_bytes = self.compressed_bytes = 0

    @property
    def saved_bytes(self) -> int:
        return self.original_bytes - self.compressed_bytes

    def __enter__(self) -> "compressed_activations":  # type: ignore[override]
        self.original_bytes = self.compressed_bytes = 0
        super().__enter__()
        return self

    def __exit__(self, *arguments: object) -> None:
        super().__exit__(*arguments)
        self._trim_to(0)

    def paused(self) -> saved_tensors_hooks:
        """A block within which nothing is compressed."""
        return saved_tensors_hooks(_kept, self.unpack_hook)

    def _pack(self, tensor: Tensor) -> _Unpack:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        is_real = is_plain and tensor.is_floating_point() and tensor.element_size() > 1 and not tensor.is_meta
        if (
            not is_real
            or tensor.numel() < self._min_values
            or 0 in tensor.stride()
            or not _is_activation(tensor.grad_fn)
        ):
            return _kept(tensor)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("compressed activations have sizes that depend on the data, so no graph holds them")
        # In the order of memory, a tensor and its reshaped or transposed views share a stream.
        values, axes = tensor, None
        if not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            values, axes = tensor.detach().permute(order), [order.index(axis) for axis in range(len(order))]
        span = values.numel() if values.is_contiguous() else (values.shape, values.stride())
        queue = tensor.is_cuda and current_stream(tensor.get_device())
        key = (values.untyped_storage()._cdata, values.storage_offset(), span, values.dtype, tensor._version, queue)
        if (stream := self._known.get(key)) is None:
            is_logarithm = tensor.grad_fn is not None and tensor.grad_fn.name().startswith("LogSoftmax")
            stream = self._known[key] = _Stream(values, self._logarithm_options if is_logarithm else self._options)
            self._untrimmed.append(stream)
            self._untrimmed_bytes += stream.room_bytes
            self._largest_room = max(self._largest_room, stream.room_bytes)
            self._trim_to(_WAITING_ROOMS * self._largest_room if tensor.is_cuda else 0)
        stream.readers += 1
        return partial(stream.decoded, values.shape, axes)

    def _trim_to(self, most_bytes: int) -> None:
        while self._untrimmed_bytes > most_bytes:
            stream = self._untrimmed.popleft()
            self._untrimmed_bytes -= stream.room_bytes
            self.original_bytes += stream.count * stream.dtype.itemsize
            self.compressed_bytes += stream.trim(self._offloads)
