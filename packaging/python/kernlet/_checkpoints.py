"""Reading checkpoints and sparse matrices, through libkernlet_files."""

import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_char, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy

from kernlet import _c as c
from kernlet._calls import from_the_host, widened
from kernlet._encodings import PARTS, encoding_of, part_sizes
from kernlet._errors import InvalidArgumentError
from kernlet._places import HOST, Like, Place, place_like
from kernlet._quantized import Quantized
from kernlet._sparse import Sparse
from kernlet._views import Array, Shape, View, shape_of


class Entry(NamedTuple):
    type: str  # Such as "bf16", or a format's name.
    shape: Shape
    nbytes: int  # As stored.
    is_quantized: bool
    is_sparse: bool


def _when_dropped(owner: object, release: Callable[[Any], object], argument: object) -> None:
    finalizer: Any = weakref.finalize(owner, release, argument)
    finalizer.atexit = False  # Arrays may still be read while the interpreter ends.


class _File:
    """Open for as long as a checkpoint or any array of it lives."""

    def __init__(self, path: bytes) -> None:
        self.handle = c_void_p()
        c.check(c.files().kl_file_open(path, None, byref(self.handle)))
        _when_dropped(self, c.files().kl_file_close, self.handle)
        self.leases: Counter[bytes] = Counter()
        self.lock = threading.RLock()  # The collector may end a lease on the thread that holds it.

    def end_lease(self, name: bytes) -> None:
        with self.lock:
            self.leases[name] -= 1
            if not self.leases[name]:
                c.check(c.files().kl_file_release(self.handle, name))


class _Lease:
    """Keeps one tensor's memory, which the file may have made by converting it."""

    def __init__(self, file: _File, name: bytes) -> None:
        with file.lock:
            file.leases[name] += 1
        _when_dropped(self, file.end_lease, name)

    def array(self, view: View, place: Place) -> Array:
        if place is HOST and view.dtype == "bfloat16":
            return widened(view)
        if place is not HOST or view.nbytes == 0:
            return from_the_host(view, place)
        memory: Any = (c_char * view.nbytes).from_address(view.address)
        memory.lease = self
        # The mapping cannot be written. Over a read-only buffer NumPy will not let the flag be set either.
        return numpy.frombuffer(memoryview(memory).toreadonly(), view.dtype).reshape(view.shape)


def _view_of(tensor: c.Tensor) -> View:
    return View(None, tensor.data or 0, c.DTYPE_NAMES[tensor.dtype], shape_of(tensor))


class Checkpoint(Mapping[str, Any]):
    """A safetensors, GGUF, npy, Matrix Market or smtx file, or a model's folder, as a mapping from names to tensors.

    A tensor is an array, a Quantized or a Sparse. By default it is of NumPy, read-only and not copied, and bfloat16 is
    widened to float32. With `like` it is a copy in that library and on that device. Tensors outlive the checkpoint.
    """

    def __init__(self, path: str | bytes | os.PathLike[str], like: Like | None = None) -> None:
        self._place = HOST if like is None else place_like(like)
        self._file: _File | None = _File(c.text("path", os.fsdecode(path)))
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
        lease = _Lease(file, key)
        if entry.is_quantized:
            q = c.Quantized()
            c.check(c.files().kl_file_quantized(file.handle, key, byref(q)))
            parts = {
                part: lease.array(View(None, q.parts[PARTS.index(part)].data or 0, "uint8", (size,)), self._place)
                for part, size in part_sizes(q).items()
            }
            return Quantized(encoding_of(q), shape_of(q.view), c.DTYPE_NAMES[q.view.dtype], parts)
        if entry.is_sparse:
            a = c.Sparse()
            c.check(c.files().kl_file_sparse(file.handle, key, byref(a)))
            offsets, indices, values = (
                lease.array(_view_of(each), self._place) for each in (a.offsets, a.indices, a.values)
            )
            return Sparse((a.rows, a.columns), offsets, indices, values)
        tensor = c.Tensor()
        c.check(c.files().kl_file_tensor(file.handle, key, byref(tensor)))
        return lease.array(_view_of(tensor), self._place)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def close(self) -> None:
        self._file = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
