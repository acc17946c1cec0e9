"""Tensors that autograd saves. Each is held exactly until its node is known to tolerate compression."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from kernlet import _c as c
from kernlet._compress import options_for
from kernlet._errors import InvalidArgumentError
from kernlet.torch._plans import current_stream
from kernlet.torch._stored import Restore, Stored, Trimmer
from kernlet.torch._tolerance import Role

# Log-probabilities get this fraction of the bound. Their absolute error is the probability's relative error.
_LOGARITHM_SHARE = 0.25
_SMOOTH_SHARE = 0.5  # Inputs of smooth activations get this fraction of a relative bound, as an absolute one.
_LOSSLESS = options_for(0, None, None, None)

# A tensor saved in the key's role can reuse a compressed stream that was made for one of these roles.
_SERVED_BY = {
    Role.PRODUCT: (Role.PRODUCT, Role.FACTOR, Role.SOFTMAX, Role.ATTENTION),
    Role.FACTOR: (Role.PRODUCT, Role.FACTOR, Role.SOFTMAX, Role.ATTENTION),
    Role.LABELS: (Role.LOG_SOFTMAX,),
}
_Groups = dict[tuple[Trimmer, bytes], list[tuple[Stored, Tensor]]]  # The key has the bytes of the options.


def _queue_of(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, current_stream(tensor.get_device()) if tensor.is_cuda else 0


class Kept:
    """A saved tensor that stays as it is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor.detach()
        self.version = tensor._version

    def unpack(self) -> Tensor:
        tensor: Tensor = self.tensor
        if tensor._version != self.version:  # With hooks in place, autograd leaves this check to them.
            raise InvalidArgumentError(f"a saved tensor of shape {tuple(tensor.shape)} was modified in place")
        return tensor


class _Memory:
    """One version of a storage. Once a node needs any of it exactly, compressing the rest saves nothing."""

    def __init__(self, tensor: Tensor) -> None:
        # The weak reference keeps another storage from reusing this one's identity.
        self.storage = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        self.is_kept = False
        self.members: list[ref[Saved]] = []
        self.streams: dict[tuple[Any, ...], tuple[Stored, Trimmer]] = {}


class Saved(Kept):
    """A saved activation. `tensor` is None while it is compressed."""

    def __init__(self, tensor: Tensor, memory: _Memory) -> None:
        super().__init__(tensor)
        self.role = Role.EXACT
        self.axis = 0  # For a softmax, the axis that it runs along.
        self.memory, self.queue = memory, _queue_of(tensor)
        self.decoded: Callable[[], Tensor] | None = None
        self._original = ref(tensor)
        self._geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        memory.members.append(ref(self))

    def unpack(self) -> Tensor:
        return super().unpack() if self.decoded is None else self.decoded()

    def exact_values(self) -> Tensor | None:
        """Returns the exact tensor or None. Even after compression, the original may be alive and unchanged."""
        tensor = self._original() if self.tensor is None else self.tensor
        return tensor if tensor is not None and tensor._version == self.version else None

    def keep(self) -> None:
        """Keeps this tensor exact, with all that share its memory, if its exact values still exist."""
        memory, tensor = self.memory, self.exact_values()
        if memory.is_kept or tensor is None:
            return
        memory.is_kept = True
        for member in alive(memory.members):
            if member.tensor is None:
                member.tensor, member.decoded = tensor.detach().as_strided(*member._geometry), None
        for stored, trimmer in memory.streams.values():
            trimmer.remove(stored)
        memory.streams.clear()


def alive(references: Iterable["ref[Saved]"]) -> list[Saved]:
    return [saved for each in references if (saved := each()) is not None]


def _probabilities(axis: int, dtype: torch.dtype, logarithms: Tensor) -> Tensor:
    """Renormalizes decoded log-probabilities, so that a value near 1 keeps its distance from 1. Masked rows give 0."""
    return logarithms.softmax(axis).nan_to_num_(0).to(dtype)


def _can_have_its_own_stream(role: Role, tensor: Tensor) -> bool:
    if role in (Role.SOFTMAX, Role.LOG_SOFTMAX):
        return tensor.is_contiguous()  # Otherwise the stream has its axes in another order.
    return role is not Role.LABELS


class Store:
    """The saved activations of one block."""

    def __init__(self, options: c.CompressOptions, offloads: bool) -> None:
        self.trimmers: dict[tuple[torch.device, int], Trimmer] = {}
        self._options, self._offloads = options, offloads
        smooth = options.bound * (_SMOOTH_SHARE if options.flags else 1)
        self._smooth_options = options_for(smooth, None, None, None)
        self._logarithm_options = options_for(options.bound * _LOGARITHM_SHARE, None, None, None)
        self._memories: WeakValueDictionary[tuple[Any, ...], _Memory] = WeakValueDictionary()

    def save(self, tensor: Tensor) -> Saved:
        key = (tensor.untyped_storage()._cdata, tensor.dtype, tensor._version)
        if (memory := self._memories.get(key)) is None:
            memory = self._memories[key] = _Memory(tensor)
        return Saved(tensor, memory)

    def unsettled(self) -> list[Saved]:
        memories = [each for each in self._memories.values() if not each.is_kept]
        return [saved for memory in memories for saved in alive(memory.members) if saved.tensor is not None]

    def compress(self, tensors: Iterable[Saved]) -> None:
        """Compresses in one call those that share their options. None can wait longer, since it might be changed."""
        groups: _Groups = {}
        for saved in tensors:
            self._add(saved, groups)
        for (trimmer, options), members in groups.items():
            trimmer.compress(members, options)

    def _add(self, saved: Saved, groups: _Groups) -> None:
        tensor, memory = saved.tensor, saved.memory
        if tensor is None or memory.is_kept or tensor._version != saved.version:
            return
        # In the order of memory, a tensor and its reshaped or transposed views share a stream.
        values, axes = tensor, None
        if not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            values, axes = tensor.permute(order), [order.index(axis) for axis in range(len(order))]
        span = values.numel() if values.is_contiguous() else (values.shape, values.stride())
        queue = _queue_of(tensor)
        place = (values.storage_offset(), span, queue)
        roles = [role for role in _SERVED_BY.get(saved.role, (saved.role,)) if (place, role) in memory.streams]
        if roles:
            stored, _ = memory.streams[place, roles[0]]
            stored.readers += 1
        # On another CUDA stream the compressor could still be reading when the tensor's memory is reused.
        elif queue == saved.queue and _can_have_its_own_stream(saved.role, tensor):
            if queue not in self.trimmers:
                self.trimmers[queue] = Trimmer(tensor.device, self._offloads)
            coded, options, restore = self._coding(values, saved)
            stored, trimmer = Stored(coded, values.nbytes, restore), self.trimmers[queue]
            memory.streams[place, saved.role] = stored, trimmer
            groups.setdefault((trimmer, bytes(options)), []).append((stored, coded))
        else:
            saved.keep()
            return
        saved.tensor, saved.decoded = None, partial(stored.decoded, values.shape, axes)

    def _coding(self, values: Tensor, saved: Saved) -> tuple[Tensor, c.CompressOptions, Restore | None]:
        """Returns what to compress and how, and what turns that back into the values."""
        if self._options.bound == 0 or saved.role in (Role.PRODUCT, Role.FACTOR):
            return values, self._options, None
        if saved.role is Role.ATTENTION:
            return values, _LOSSLESS, None
        if saved.role is Role.LOG_SOFTMAX:
            return values, self._logarithm_options, partial(torch.log_softmax, dim=saved.axis)
        if saved.role is Role.SOFTMAX:
            logarithms = values.to(torch.promote_types(values.dtype, torch.float32)).log()
            return logarithms, self._logarithm_options, partial(_probabilities, saved.axis, values.dtype)
        if saved.role is Role.PERIODIC and self._options.flags:
            rms = float(torch.linalg.vector_norm(values, dtype=torch.float64)) / values.numel() ** 0.5
            return values, self._options if rms < _SMOOTH_SHARE else self._smooth_options, None
        return values, self._smooth_options, None

    def finish(self) -> None:
        for saved in self.unsettled():
            saved.keep()
        for trimmer in self.trimmers.values():
            trimmer.trim()
