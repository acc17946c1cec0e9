"""Cuts a quantized matrix between its blocks, so that a shard decodes to the very values that it had in the whole."""

from dataclasses import replace
from math import gcd, lcm

import torch
from torch import Tensor

from kernlet._contexts import formats
from kernlet._encodings import WHOLE
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet._quantized import Quantized

ROWS, COLUMNS = 0, 1
# The fewest columns that fill whole bytes.
_COLUMNS_OF_A_CODE = {"nf4": 2, "fp4": 2, "int2_grouped": 32, "int3_grouped": 32, "int4_grouped": 32}
_SMALLEST_BLOCK = 32
_NESTED_BLOCK = 256


def _blocks_cross_rows(q: Quantized) -> bool:
    return bool(formats()[q.format]["blocks_cross_rows"])


def _block_of(q: Quantized) -> tuple[int, int]:
    """Returns the numbers of rows and of columns that share a scale."""
    fixed = formats()[q.format]["column_multiple"]
    columns = fixed if fixed > 1 else q.encoding.block_size or WHOLE
    return q.encoding.block_rows or 1, columns


def _step_of(q: Quantized, axis: int) -> int:
    rows, columns = _block_of(q)
    if axis == ROWS:
        return columns // gcd(columns, q.shape[COLUMNS]) if _blocks_cross_rows(q) else max(rows, 1)
    if q.encoding.reordered:
        raise UnsupportedError("the weight's columns are reordered, so its groups cannot be split by columns")
    if _blocks_cross_rows(q) and q.shape[COLUMNS] % columns:
        raise UnsupportedError(f"the weight's blocks of {columns} cross its rows of {q.shape[COLUMNS]} columns")
    return lcm(max(columns, _SMALLEST_BLOCK), formats()[q.format]["column_multiple"])


def shard_sizes(q: Quantized, axis: int, count: int, multiple: int) -> list[int]:
    """Returns sizes as even as the blocks allow. All but the last are also multiples of `multiple`."""
    if multiple < 1:
        raise InvalidArgumentError(f"multiple is {multiple}; expected at least 1")
    extent, step = q.shape[axis], lcm(_step_of(q, axis), multiple)
    steps = -(-extent // step)
    if steps < count:
        name = "rows" if axis == ROWS else "columns"
        raise InvalidArgumentError(f"the weight's {extent} {name} in steps of {step} are too few for {count} ranks")
    ends = [min(steps * index // count * step, extent) for index in range(count + 1)]
    return [ends[index + 1] - ends[index] for index in range(count)]


def _unnested(q: Quantized) -> Quantized:
    """Decodes nested scales to plain ones, because a group of nested scales may span several shards."""
    table, groups, offset = (q.parts[f"scale_{each}"].view(torch.float32) for each in ("table", "scales", "offset"))
    codes = q.parts["scales"].long()
    scales = table[codes] * groups.repeat_interleave(_NESTED_BLOCK)[: len(codes)] + offset
    parts = {"codes": q.parts["codes"], "scales": scales.view(torch.uint8)}
    return replace(q, encoding=q.encoding._replace(nested=False), parts=parts)


def shard(q: Quantized, axis: int, start: int, stop: int) -> Quantized:
    """Returns a copy of the rows or columns from `start` to `stop`, which are boundaries that `shard_sizes` gave."""
    q = _unnested(q) if q.encoding.nested else q
    shape = (stop - start, q.shape[COLUMNS]) if axis == ROWS else (q.shape[ROWS], stop - start)
    extents = q.shape
    if axis == ROWS and _blocks_cross_rows(q):
        width = q.shape[COLUMNS]
        extents, axis, start, stop = (1, q.shape[ROWS] * width), COLUMNS, start * width, stop * width

    def cut(part: Tensor, cell: tuple[int, int]) -> Tensor:
        """The part is a grid, with the same number of bytes for each cell of the matrix."""
        if cell[axis] == WHOLE:
            return part.clone()
        cells = [1 if size == WHOLE else -(-extent // size) for extent, size in zip(extents, cell, strict=True)]
        first, last = start // cell[axis], -(-stop // cell[axis])
        return part.view(*cells, -1).narrow(axis, first, last - first).flatten().clone()

    code_columns = _COLUMNS_OF_A_CODE.get(q.format, formats()[q.format]["column_multiple"])
    cells = {"codes": (1, code_columns), "scales": _block_of(q), "zeros": _block_of(q)}
    if q.format == "nvfp4":
        cells |= {"scales": (1, code_columns), "scale_scales": (_block_of(q)[ROWS], WHOLE)}
    parts = {name: cut(part, cells.get(name, (WHOLE, WHOLE))) for name, part in q.parts.items()}
    return replace(q, shape=shape, parts=parts)
