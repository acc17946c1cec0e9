"""Compresses the tensors that autograd saves for the backward pass."""

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kernlet import _c as c
from kernlet._compress import options_for
from kernlet._errors import UnsupportedError
from kernlet.torch._saved import Kept, Store
from kernlet.torch._tolerance import Role, is_activation
from kernlet.torch._watcher import Watcher

_DEFAULT_RMS = 0.05


class compressed_activations(saved_tensors_hooks):
    """A context manager that compresses the activations that autograd saves for the backward pass.

    The forward pass stays exact. A tensor is compressed only if every operation that saves it is known to tolerate the
    error; docs/training.md lists those operations. A CUDA graph cannot capture the block.

    Args:
        abs, rel, rms: The error bound, as for `kernlet.compress`. The default is `rms=0.05`.
        offload: Keep a GPU's compressed tensors in pinned host memory.
        min_values: Tensors with fewer values are not compressed.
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
        super().__init__(self._pack, lambda saved: saved.unpack())
        is_default = abs is None and rel is None and rms is None
        self._options = options_for(abs, rel, _DEFAULT_RMS if is_default else rms, None)
        self._offloads = c.flag("offload", offload)
        self._min_values = c.integer("min_values", min_values, 64)
        self._store = Store(self._options, self._offloads)

    @property
    def original_bytes(self) -> int:
        """The size that the compressed tensors had. The three counts are complete once the block has ended."""
        return sum(each.original_bytes for each in self._store.trimmers.values())

    @property
    def compressed_bytes(self) -> int:
        """The size of those tensors after compression."""
        return sum(each.compressed_bytes for each in self._store.trimmers.values())

    @property
    def saved_bytes(self) -> int:
        """`original_bytes` minus `compressed_bytes`."""
        return self.original_bytes - self.compressed_bytes

    def __enter__(self) -> "compressed_activations":  # type: ignore[override]
        self._store = Store(self._options, self._offloads)
        self._watcher = Watcher(self._store)
        super().__enter__()
        self._watcher.__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *arguments: object) -> None:
        self._watcher.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        super().__exit__(*arguments)
        # Nothing that needs these exactly has followed.
        self._store.compress([saved for saved in self._store.unsettled() if saved.role is Role.PRODUCT])
        self._store.finish()

    def paused(self) -> saved_tensors_hooks:
        """Returns a context manager within which nothing is compressed."""
        return saved_tensors_hooks(Kept, self.unpack_hook)

    def _pack(self, tensor: Tensor) -> Kept:
        with torch._C.DisableTorchFunction():
            if torch._C._current_graph_task_id() != -1:  # A backward pass saves it, for a second derivative.
                self._watcher.forget_unclaimed()
                return Kept(tensor)
            if not self._could_compress(tensor):
                return Kept(tensor)
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                raise UnsupportedError(
                    "compressed activations have sizes that depend on the data, so no graph holds them"
                )
            saved = self._store.save(tensor)
        self._watcher.note(saved)
        return saved

    def _could_compress(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        is_real = is_plain and tensor.is_floating_point() and tensor.element_size() > 1 and not tensor.is_meta
        is_large = is_real and tensor.numel() >= self._min_values and 0 not in tensor.stride()
        return is_large and is_activation(tensor.grad_fn)
