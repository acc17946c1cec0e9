"""The codec for Zarr's format 3. It needs Zarr 3.1 or later."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any

import numpy
import zarr

from kernlet._compress import stream_info
from kernlet._errors import BadDataError
from kernlet._places import refuse_mask
from kernlet.codecs._chunks import check_type, decode_chunk, encode_chunk
from kernlet.codecs._settings import stored_settings

if [int(each) for each in re.findall(r"\d+", zarr.__version__)] < [3, 1]:
    raise ImportError(
        f"kernlet's codec for format 3 needs Zarr 3.1 or later, and this is Zarr {zarr.__version__}; upgrade it, or "
        "write format 2 with kernlet.codecs.numcodecs"
    )

from zarr.abc.codec import ArrayBytesCodec


@dataclass(frozen=True)
class KernletCodec(ArrayBytesCodec):  # type: ignore[misc]
    """Compresses chunks of float16, float32 or float64 within an error bound. Pass it as an array's `serializer`.

    Args:
        abs: The largest absolute error. It applies to the values that reach the codec, after any filter or
            `scale_factor`.
        fill: A value that marks missing data and must come back exactly. NaN, the array's fill value and customary
            markers such as -9999 do so anyway, so name only a marker that lies among your real values.
        level: "fast", or "high" for smaller chunks, which the first release cannot read.
    """

    abs: float
    fill: float | None = None
    level: str = "fast"
    is_fixed_size = False

    def __post_init__(self) -> None:
        bound, fill = stored_settings(self.abs, self.fill, self.level)
        object.__setattr__(self, "abs", bound)
        object.__setattr__(self, "fill", fill)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "KernletCodec":
        """Makes the codec from its entry in an array's metadata."""
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        """Returns the codec's entry for an array's metadata."""
        fill = {} if self.fill is None else {"fill": self.fill}
        level = {} if self.level == "fast" else {"level": self.level}
        return {"name": "kernlet", "configuration": {"abs": self.abs, **fill, **level}}

    def validate(self, *, dtype: Any, **_: Any) -> None:
        """Raises `TypeError` unless the array holds float16, float32 or float64. Zarr calls it."""
        check_type(dtype.to_native_dtype())

    def compute_encoded_size(self, *_: Any) -> int:
        """Raises `NotImplementedError`, because a chunk's size depends on its values."""
        raise NotImplementedError

    async def _encode_single(self, chunk: Any, spec: Any) -> Any:
        refuse_mask("the chunk", chunk.as_ndarray_like())
        packed = await asyncio.to_thread(
            encode_chunk, chunk.as_numpy_array(), self.abs, self.fill, self.level, [spec.fill_value]
        )
        return spec.prototype.buffer.from_bytes(packed)

    async def _decode_single(self, chunk: Any, spec: Any) -> Any:
        packed = chunk.as_numpy_array().view(numpy.uint8)
        found, expected = stream_info(packed)[:2], (tuple(spec.shape), spec.dtype.to_native_dtype().name)
        if found != expected:
            raise BadDataError(f"a chunk has the shape and type {found}; expected {expected}")
        return spec.prototype.nd_buffer.from_numpy_array(await asyncio.to_thread(decode_chunk, packed))
