"""Holds compressed tensors in no more memory than their streams take, with few waits for a GPU."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernlet.torch._plans import current_stream
from kernlet.torch._streams import queue_compressions, queue_decompression, round_length

Restore = Callable[[Tensor], Tensor]

_BATCH_ROOMS = 2  # A batch is closed when it holds this many times the largest buffer so far.
_WAITING_BATCHES = 2  # With fewer batches in flight, the host waits so soon that the GPU goes idle.


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Stored:
    """A compressed tensor. Until the host knows the stream's length, it stays in a buffer of the worst-case size.

    `restore` turns the decoded values into the saved tensor, whose size was `original_bytes`.
    """

    packed: Tensor

    def __init__(self, values: Tensor, original_bytes: int, restore: Restore | None) -> None:
        self.original_bytes, self.compressed_bytes = original_bytes, 0
        self.shape, self.dtype, self.device, self._restore = values.shape, values.dtype, values.device, restore
        self.offloaded: Any = None  # The CUDA event that marks the end of the copy to the host.
        self.readers = 1  # How many times autograd has saved it.
        self._reads = 0
        self._values: Tensor | None = None  # The decoded values, kept from the first reader to the last.

    def decoded(self, shape: torch.Size, axes: list[int] | None) -> Tensor:
        values = self._values
        if values is None:
            packed = self.packed
            if packed.device != self.device:
                torch.cuda.current_stream(self.device).wait_event(self.offloaded)
                packed = packed.to(self.device, non_blocking=True)
            values = queue_decompression(packed, self.shape, self.dtype)
            if self._restore is not None:
                with torch.autocast(self.device.type, enabled=False):
                    values = self._restore(values)
        self._reads += 1
        self._values = values if self._reads % self.readers else None
        shaped = values.view(shape)
        return shaped if axes is None else shaped.permute(axes)


class _Batch(NamedTuple):
    members: list[Stored]
    lengths: Tensor  # A host tensor, valid once the event `ready` has passed.
    ready: Any


class Trimmer:
    """Moves one CUDA stream's compressed tensors into buffers that just fit. It fetches their lengths in batches."""

    def __init__(self, device: torch.device, offloads: bool) -> None:
        self.original_bytes = self.compressed_bytes = 0
        self._queue: Any = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._copier = _copying_stream(device) if offloads and self._queue is not None else None
        self._open: list[Stored] = []
        self._open_lengths: list[Tensor] = []
        self._open_bytes = self._largest_room = 0
        self._waiting: deque[_Batch] = deque()

    def compress(self, members: list[tuple[Stored, Tensor]], options: bytes) -> None:
        """Gives each its stream, of the values beside it."""
        rooms, lengths = queue_compressions([values for _, values in members], options)
        self._open_lengths.append(lengths)
        for (stored, _), room in zip(members, rooms, strict=True):
            stored.packed, size = room, room.numel()
            self._open.append(stored)
            self._open_bytes += size
            self._largest_room = max(self._largest_room, size)
        if self._queue is None or self._open_bytes >= _BATCH_ROOMS * self._largest_room:
            self.trim(0 if self._queue is None else _WAITING_BATCHES)

    def remove(self, stored: Stored) -> None:
        """Takes a stream that nobody will read out of the counts."""
        if stored.compressed_bytes:
            self.original_bytes -= stored.original_bytes
            self.compressed_bytes -= stored.compressed_bytes
        stored.readers = 0

    def trim(self, batches_left: int = 0) -> None:
        is_current = self._queue is None or current_stream(self._queue.device_index) == self._queue.cuda_stream
        with nullcontext() if is_current else torch.cuda.stream(self._queue):
            if self._open:
                lengths = self._open_lengths[0] if len(self._open_lengths) == 1 else torch.cat(self._open_lengths)
                lengths = lengths.to("cpu", non_blocking=True)
                self._waiting.append(_Batch(self._open, lengths, self._queue and self._queue.record_event()))
                self._open, self._open_lengths, self._open_bytes = [], [], 0
            while len(self._waiting) > batches_left:
                self._trim_batch(*self._waiting.popleft())

    def _trim_batch(self, members: list[Stored], lengths: Tensor, ready: Any) -> None:
        if ready is not None:
            ready.synchronize()
        for stored, length in zip(members, lengths.tolist(), strict=True):
            if stored.readers == 0:
                continue
            used, stored.compressed_bytes = stored.packed[: round_length(length)], length
            if self._copier is None:
                stored.packed = used.clone()
            else:
                used.record_stream(self._copier)
                with torch.cuda.stream(self._copier):
                    on_host = used.to("cpu", non_blocking=True)
                stored.offloaded, stored.packed = self._copier.record_event(), on_host
            self.original_bytes += stored.original_bytes
            self.compressed_bytes += length
