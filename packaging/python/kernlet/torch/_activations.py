"""Compresses the tensors that autograd saves for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kernlet import _c as c
from kernlet._compress import options_for
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet.torch._operators import current_stream
from kernlet.torch._stored import Stored, Trimmer

_DEFAULT_RMS = 0.05
_LOGARITHM_SHARE = 0.25  # Of the bound. A logarithm's absolute error is the relative error of its probability.
_VIEWS_AND_CASTS = ("TBackward", "Transpose", "Permute", "View", "UnsafeView", "Reshape", "Expand", "Alias", "ToCopy")

_Unpack = Callable[[], Tensor]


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
        self._known: WeakValueDictionary[tuple[Any, ...], Stored] = WeakValueDictionary()
        self._trimmers: dict[tuple[torch.device, int], Trimmer] = {}

    @property
    def original_bytes(self) -> int:
        return sum(each.original_bytes for each in self._trimmers.values())

    @property
    def compressed_bytes(self) -> int:
        return sum(each.compressed_bytes for each in self._trimmers.values())

    @property
    def saved_bytes(self) -> int:
        return self.original_bytes - self.compressed_bytes

    def __enter__(self) -> "compressed_activations":  # type: ignore[override]
        self._trimmers = {}
        super().__enter__()
        return self

    def __exit__(self, *arguments: object) -> None:
        super().__exit__(*arguments)
        for trimmer in self._trimmers.values():
            trimmer.trim()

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
        queue = (tensor.device, current_stream(tensor.get_device()) if tensor.is_cuda else 0)
        key = (values.untyped_storage()._cdata, values.storage_offset(), span, values.dtype, tensor._version, queue)
        if (stored := self._known.get(key)) is None:
            is_logarithm = tensor.grad_fn is not None and tensor.grad_fn.name().startswith("LogSoftmax")
            stored = self._known[key] = Stored(values, self._logarithm_options if is_logarithm else self._options)
            if queue not in self._trimmers:
                self._trimmers[queue] = Trimmer(tensor.device, self._offloads)
            self._trimmers[queue].add(stored)
        stored.readers += 1
        return partial(stored.decoded, values.shape, axes)
