"""The transposed product of a backward pass, and the patterns that are kept for it between steps."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from kernlet._sparse import Sparse, Transposed
from kernlet.torch._sparse_gradients import rows_of
from kernlet.torch._tracing import is_traced

_FEWEST_KEPT_ON_GPU = 1 << 16  # Fewer values are sorted in less time than a wait for the GPU may cost.


def _sorted_by_columns(a: Sparse) -> Transposed:
    """Padding goes to an extra last row, which the caller drops."""
    rows, columns = a.shape
    row = rows_of(a)
    column = torch.where(row < rows, a.indices.unsqueeze(-1).clamp(max=columns), columns)
    column, order = column.flatten().sort(stable=True)
    offsets = torch.searchsorted(column, torch.arange(columns + 2, device=column.device, dtype=column.dtype))
    index = torch.int32 if max(rows, len(order)) < 2**31 else torch.int64
    indices = row.flatten()[order].clamp(max=rows - 1)
    return Transposed(Sparse((columns + 1, rows), offsets.to(index), indices.to(index)), order.to(index))


class _Kept(NamedTuple):
    """A transpose, and a copy of the pattern that it was made of. Not every write to a tensor changes its version."""

    original: Sparse
    transposed: Transposed

    def is_of(self, a: Sparse) -> bool:
        own = self.original
        if (own.shape, own.vector_length) != (a.shape, a.vector_length):
            return False
        return all(torch.equal(getattr(own, name), getattr(a, name)) for name in ("offsets", "indices"))


_kept: WeakKeyDictionary[torch.UntypedStorage, _Kept] = WeakKeyDictionary()


def _may_keep(a: Sparse) -> bool:
    if is_traced(a.indices) or torch._C._functorch.is_functorch_wrapped_tensor(a.indices):
        return False
    if not a.indices.is_cuda:
        return True
    with torch.cuda.device(a.indices.device):
        return len(a.indices) * a.vector_length >= _FEWEST_KEPT_ON_GPU and not torch.cuda.is_current_stream_capturing()


def _pattern_for(a: Sparse) -> Transposed:
    if not _may_keep(a):
        return _sorted_by_columns(a)
    storage = a.indices.untyped_storage()
    if (kept := _kept.get(storage)) is None or not kept.is_of(a):
        assert a.offsets is not None
        original = Sparse(a.shape, a.offsets.clone(), a.indices.clone(), vector_length=a.vector_length)
        kept = _kept[storage] = _Kept(original, _sorted_by_columns(a))
    return kept.transposed


def transposed(a: Sparse, given: Transposed | None) -> Sparse:
    """Returns the transpose as CSR, without scales. It may have one row too many."""
    assert a.values is not None
    pattern, order = given or _pattern_for(a)
    return replace(pattern, values=a.values.flatten(-2).index_select(-1, order).unsqueeze(-1))
