"""What the sparse products' gradients need. No size depends on the data."""

from dataclasses import replace

import torch
from torch import Tensor

from kernlet._sparse import Sparse

_SCALED_SLOTS = 128  # The 4-bit values of 2:4 that share a scale.


def as_floats(a: Sparse, dtype: torch.dtype) -> Sparse:
    """Returns the matrix with its values in `dtype`. The scales of blocks are applied, and those of rows are kept."""
    assert a.values is not None
    values, scales = a.values, a.scales
    if a.nibbles is not None:
        halves = torch.stack([values << 4, values], -1).flatten(-2)
        values = halves.view(torch.int8 if a.nibbles == "int4" else torch.uint8) >> 4
        if a.offsets is not None:
            values = values[..., : a.vector_length]
        elif scales is not None:
            values, scales = values * scales.repeat_interleave(_SCALED_SLOTS, -1)[..., : values.shape[-1]], None
    return replace(a, values=values.to(dtype), scales=scales, nibbles=None)


def as_vectors(a: Sparse) -> Sparse:
    """Returns the matrix with values [..., entries, V]. Every 2:4 slot becomes an entry, even past the last column."""
    if a.offsets is not None:
        return a if a.values is None or a.values.dim() > 1 else replace(a, values=a.values.unsqueeze(-1))
    rows, slots = a.shape[0], a.indices.shape[-1]
    row = torch.arange(rows, device=a.indices.device).unsqueeze(-1)
    slot = torch.arange(slots, device=row.device)
    words = a.indices.view(torch.int32)[row // 16, slot // 32 * 32 + row % 8 * 4 + slot // 8 % 4]
    columns = slot // 2 * 4 + (words >> (row // 8 % 2 * 16 + slot % 8 * 2) & 3)
    offsets = torch.arange(rows + 1, device=row.device) * slots
    values = None if a.values is None else a.values.flatten(-2).unsqueeze(-1)
    return Sparse(a.shape, offsets, columns.flatten(), values, a.scales)


def rows_of(a: Sparse) -> Tensor:
    """Returns the row of each value, as [entries, V]."""
    assert a.offsets is not None
    entries = torch.arange(a.indices.shape[0], device=a.indices.device, dtype=a.offsets.dtype)
    bands = torch.searchsorted(a.offsets.contiguous(), entries, right=True) - 1
    return bands.unsqueeze(-1) * a.vector_length + torch.arange(a.vector_length, device=bands.device)


def without_padding(a: Sparse, values: Tensor) -> Tensor:
    """Returns `values` with zeros at the positions that lie outside the matrix."""
    return values.masked_fill((rows_of(a) >= a.shape[0]) | (a.indices.unsqueeze(-1) >= a.shape[1]), 0)


def scaled(x: Tensor, dtype: torch.dtype, by_row: Tensor | None, by_column: Tensor | None = None) -> Tensor:
    if by_row is not None:
        x = x * by_row.unsqueeze(-1)
    if by_column is not None:
        x = x * by_column.unsqueeze(-2)
    return x.to(dtype)
