"""Reading checkpoints and sparse matrices, through libkernlet_files."""

import json
import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, c_char, c_char_p, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy

from kernlet import _c as c
from kernlet._calls import copy, widened
from kernlet._encodings import PARTS, encoding_of, part_sizes
from kernlet._errors import InvalidArgumentError
from kernlet._places import HOST, Like, Place, place_like
from kernlet._quantized import Quantized
from kernlet._sparse import sparse_of
from kernlet._views import Array, Shape, View, host_buffer, shape_of

Path = str | bytes | os.PathLike[str]

_STAGED_BYTES = 64 << 20  # A tensor goes to a GPU through a host buffer of this size.

# The lock is reentrant because the garbage collector may end a lease on the thread that holds it. A fork waits for the
# lock, so no child inherits it locked.
_leasing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_leasing.acquire, after_in_parent=_leasing.release, after_in_child=_leasing.release)


class Entry(NamedTuple):
    """Describes one tensor of a `Checkpoint` without reading it.

    Attributes:
        type: The stored type, such as "bf16", the name of a quantized format, or for a pruned weight "2:4 i4".
        shape: The shape of the values.
        nbytes: The size in the file.
        is_quantized: Whether reading it gives a `Quantized`.
        is_sparse: Whether reading it gives a `Sparse`.
    """

    type: str
    shape: Shape
    nbytes: int
    is_quantized: bool
    is_sparse: bool


def _when_dropped(owner: object, release: Callable[[Any], object], argument: object) -> None:
    finalizer: Any = weakref.finalize(owner, release, argument)
    finalizer.atexit = False  # Arrays may still be read while the interpreter ends.


def _path_text(path: Path) -> bytes:
    return c.text("path", os.fsdecode(path))


class _File:
    """A kl_file, which stays open for as long as its checkpoint or any of its mapped arrays lives."""

    def __init__(self, path: Path | Sequence[Path], config: Mapping[str, Any] | None) -> None:
        options = c.FileOptions()
        if not isinstance(path, str | bytes | os.PathLike):
            shards = [_path_text(each) for each in path]
            if not shards:
                raise InvalidArgumentError("path is an empty list; expected at least one shard")
            options.shards, options.shard_count = (c_char_p * len(shards))(*shards), len(shards)
            path = os.path.dirname(shards[0]) or "."
        if config is not None:
            c.require("config", config, Mapping)
            options.quantization_config = json.dumps(dict(config), default=str).encode()
        self.handle = c_void_p()
        c.check(c.files().kl_file_open(_path_text(path), byref(options), byref(self.handle)))
        _when_dropped(self, c.files().kl_file_close, self.handle)
        self.leases: Counter[bytes] = Counter()

    def read(self, address: int, target: View) -> View:
        c.check(
            c.files().kl_file_copy(self.handle, c_void_p(address), c_uint64(target.nbytes), c_void_p(target.address))
        )
        return target

    def end_lease(self, name: bytes) -> None:
        with _leasing:
            self.leases[name] -= 1
            if not self.leases[name]:
                c.check(c.files().kl_file_release(self.handle, name))


class _Lease:
    """Keeps one tensor's memory, which the file may have made by converting it."""

    def __init__(self, file: _File, name: bytes, place: Place, mapped: bool) -> None:
        self._file, self._place, self._mapped = file, place, mapped
        with _leasing:
            file.leases[name] += 1
        _when_dropped(self, file.end_lease, name)

    def array(self, view: View) -> Array:
        if self._place is HOST and view.dtype == "bfloat16":
            return widened(view if self._mapped else self._file.read(view.address, host_buffer(view.shape, view.dtype)))
        return self._viewed(view) if self._mapped and view.nbytes else self._copied(view)

    def _copied(self, view: View) -> Array:
        target = self._place.empty(view.shape, view.dtype)
        if self._place.gpu is None:
            return self._file.read(view.address, target).array
        for at in range(0, view.nbytes, _STAGED_BYTES):
            staged = self._file.read(view.address + at, host_buffer((min(_STAGED_BYTES, view.nbytes - at),), "uint8"))
            copy(staged, target.as_bytes()._replace(address=target.address + at, shape=staged.shape), self._place)
        return target.array

    def _viewed(self, view: View) -> Array:
        memory: Any = (c_char * view.nbytes).from_address(view.address)
        memory.lease = self
        # The mapping cannot be written. Over a read-only buffer NumPy will not let the flag be set either.
        return numpy.frombuffer(memoryview(memory).toreadonly(), view.dtype).reshape(view.shape)


def _view_of(tensor: c.Tensor) -> View:
    return View(None, tensor.data or 0, c.DTYPE_NAMES[tensor.dtype], shape_of(tensor))


class Checkpoint(Mapping[str, Any]):
    """Opens a model's file or folder as a read-only mapping from names to tensors. It is also a context manager.

    `checkpoint[name]` reads one tensor, and returns an array, a `Quantized` or a `Sparse` that stays valid after the
    checkpoint is closed. A damaged file, or one that was written to after it was opened, raises `BadDataError`.

    Args:
        path: A safetensors, GGUF, npy, Matrix Market or smtx file, or a model's folder. It may also be a list of
            safetensors shards, whose config.json is beside the first.
        like: Where tensors are read to. The default is NumPy, with bfloat16 widened to float32.
        mapped: Return read-only NumPy views of the file in place of copies. Do not write to the file while a view
            lives.
        config: A dict to use in place of the `quantization_config` in config.json.

    Attributes:
        entries: A dict with an `Entry` for each tensor's name.
        kind: The name of the file format.
        metadata: The file's metadata, as a dict.
    """

    def __init__(
        self,
        path: Path | Sequence[Path],
        like: Like | None = None,
        *,
        mapped: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._place = HOST if like is None else place_like(like)
        self._mapped = c.flag("mapped", mapped)
        if self._mapped and self._place is not HOST:
            raise InvalidArgumentError(f"mapped arrays are NumPy's, and like is of {self._place.library}")
        self._file: _File | None = _File(path, config)
        handle = self._file.handle
        described = c.read_json(c.files().kl_file_describe, handle)
        self.kind: str = described["kind"]
        self.metadata: dict[str, Any] = described["metadata"]
        self.entries: dict[str, Entry] = {}
        count, entry = c_uint64(), c.FileEntry()
        c.check(c.files().kl_file_count(handle, byref(count)))
        for index in range(count.value):
            c.check(c.files().kl_file_list(handle, c_uint64(index), byref(entry)))
            kinds = (bool(entry.flags & flag) for flag in (c.FILE_QUANTIZED, c.FILE_SPARSE))
            found = Entry(entry.type.decode(), tuple(entry.shape[: entry.rank]), entry.bytes, *kinds)
            self.entries[entry.name.decode(errors="surrogateescape")] = found
        for warning in described["warnings"]:
            warnings.warn(warning, stacklevel=2)

    def __getitem__(self, name: str) -> Any:
        entry, file = self.entries[name], self._file
        if file is None:
            raise InvalidArgumentError("the checkpoint is closed")
        key = c.text("name", name)
        lease = _Lease(file, key, self._place, self._mapped)
        if entry.is_quantized:
            q = c.Quantized()
            c.check(c.files().kl_file_quantized(file.handle, key, byref(q)))
            parts = {
                part: lease.array(View(None, q.parts[PARTS.index(part)].data or 0, "uint8", (size,)))
                for part, size in part_sizes(q).items()
            }
            return Quantized(encoding_of(q), shape_of(q.view), c.DTYPE_NAMES[q.view.dtype], parts)
        if entry.is_sparse:
            a = c.Sparse()
            c.check(c.files().kl_file_sparse(file.handle, key, byref(a)))
            return sparse_of(a, lease.array)
        tensor = c.Tensor()
        c.check(c.files().kl_file_tensor(file.handle, key, byref(tensor)))
        return lease.array(_view_of(tensor))

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def close(self) -> None:
        """Closes the checkpoint. Tensors that were already read stay valid."""
        self._file = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
