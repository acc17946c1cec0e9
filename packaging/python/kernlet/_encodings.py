"""A quantized format with its choices, and the parts that a tensor has in it."""

from collections.abc import Sequence
from ctypes import byref
from functools import lru_cache
from typing import NamedTuple

from kernlet import _c as c
from kernlet._contexts import formats
from kernlet._errors import InvalidArgumentError
from kernlet._views import FLOATS, describe, dtype_name

WHOLE = -1
"""As a `block_size` or `block_rows`: the block spans the whole axis."""
# The parts' names, indexed by KL_PART_ value.
PARTS = ("codes", "scales", "scale_scales", "scale_table", "scale_offset", "table", "zeros", "column_order")
_FLAGS = {"nested": c.QUANTIZED_NESTED, "zero_points": c.QUANTIZED_ZERO_POINTS, "reordered": c.QUANTIZED_REORDERED}


class Encoding(NamedTuple):
    """A quantized format together with its options. A field that is 0 or None takes the format's default.

    Attributes:
        format: The format's name, such as "nf4" or "q4_k". docs/formats.md describes each.
        block_size: How many neighbouring values share a scale, or `WHOLE` for one scale in each row.
        block_rows: For FP8 and MXFP8, how many rows share a scale. `WHOLE` gives the tensor one scale. For NVFP4, how
            many rows share a global scale, by default all.
        scale_dtype: For the grouped integer formats, the scales' type: "float16" (the default), "bfloat16" or
            "float32".
        nested: For NF4 and FP4, whether the scales are quantized to 8 bits too (double quantization).
        zero_points: For the grouped integer formats, whether each group has its own zero point.
        reordered: For the grouped integer formats, whether the columns are stored in GPTQ's activation order.
    """

    format: str
    block_size: int = 0
    block_rows: int = 0
    scale_dtype: str | None = None
    nested: bool = False
    zero_points: bool = False
    reordered: bool = False

    def text(self) -> str:
        """Returns the encoding as the operators in `torch.ops.kernlet` take it, such as "nf4,block_size=64,nested"."""
        words = [self.format]
        words += [f"block_size={self.block_size}"] if self.block_size else []
        words += [f"block_rows={self.block_rows}"] if self.block_rows else []
        words += [f"scale_dtype={self.scale_dtype}"] if self.scale_dtype else []
        words += ["nested"] if self.nested else []
        words += ["zero_points"] if self.zero_points else []
        words += ["reordered"] if self.reordered else []
        return ",".join(words)


@lru_cache(256)
def parse(text: str) -> Encoding:
    name, *words = text.split(",")
    choices = dict(word.partition("=")[::2] for word in words)
    try:
        sizes = [int(choices.pop(key, 0)) for key in ("block_size", "block_rows")]
        scale_dtype = choices.pop("scale_dtype", None)
        nested, zero_points, reordered = (choices.pop(key, None) == "" for key in _FLAGS)
        encoding = Encoding(name, sizes[0], sizes[1], scale_dtype, nested, zero_points, reordered)
        if encoding.text() == text:
            return encoding
    except ValueError:
        pass
    raise InvalidArgumentError(f'encoding is "{text}"; expected what Encoding.text() gives')


def lay_out(name: str, encoding: Encoding, shape: Sequence[int], dtype: str = "float32") -> c.Quantized:
    """Returns a kl_quantized without data, with the defaults and the sizes of the parts filled in."""
    c.require(f"{name}.encoding", encoding, Encoding)
    scale_dtype = encoding.scale_dtype
    layout = c.Quantized(
        flags=sum(flag for field, flag in _FLAGS.items() if c.flag(field, getattr(encoding, field))),
        block_size=c.integer("block_size", encoding.block_size),
        block_rows=c.integer("block_rows", encoding.block_rows),
        scale_dtype=0 if scale_dtype is None else c.DTYPES[dtype_name("scale_dtype", scale_dtype, FLOATS)],
        view=describe(name, shape, dtype_name(f"{name}'s type", dtype, FLOATS)),
    )
    c.check(c.core().kl_quantized_init(byref(layout), c.text("format", encoding.format)))
    return layout


def encoding_of(layout: c.Quantized) -> Encoding:
    name = next(name for name, each in formats().items() if each["id"] == layout.format)
    flags = (bool(layout.flags & flag) for flag in _FLAGS.values())
    return Encoding(name, layout.block_size, layout.block_rows, c.DTYPE_NAMES.get(layout.scale_dtype), *flags)


def part_sizes(layout: c.Quantized) -> dict[str, int]:
    """Returns the size in bytes of the codes, and of every other part that is not empty."""
    sizes = {part: layout.parts[role].bytes for role, part in enumerate(PARTS)}
    return {part: size for part, size in sizes.items() if size or part == "codes"}
