"""The codec for Zarr's format 2, and for other users of numcodecs."""

from typing import Any

import numpy
from numcodecs.abc import Codec
from numcodecs.compat import ensure_contiguous_ndarray, ensure_ndarray, ndarray_copy

from kernlet._places import refuse_mask
from kernlet.codecs._chunks import decode_chunk, encode_chunk
from kernlet.codecs._settings import stored_settings

# Zarr does not tell the decoder the array's byte order, so a big-endian chunk starts with this mark.
_BIG_ENDIAN = b"\x89KLB"


class KernletCodec(Codec):  # type: ignore[misc]
    """Compresses chunks of float16, float32 or float64 within an error bound. Pass it as an array's `compressor`.

    Args:
        abs: The largest absolute error. It applies to the values that reach the codec, after any filter or
            `scale_factor`.
        fill: A value that marks missing data and must come back exactly. NaN and customary markers such as -9999 do so
            anyway, so name only a marker that lies among your real values.
        level: "fast", or "high" for smaller chunks, which the first release cannot read.
    """

    codec_id = "kernlet"

    def __init__(self, abs: float, fill: float | None = None, level: str = "fast") -> None:
        self.abs, self.fill = stored_settings(abs, fill, level)
        self.level = level

    def get_config(self) -> dict[str, Any]:
        """Returns the codec's entry for an array's metadata."""
        return {key: value for key, value in super().get_config().items() if (key, value) != ("level", "fast")}

    def encode(self, buf: Any) -> bytes:
        """Compresses one chunk, taking its values in memory order, and returns bytes."""
        refuse_mask("the chunk", buf)
        values = ensure_ndarray(buf)
        chunk = encode_chunk(values.T if numpy.isfortran(values) else values, self.abs, self.fill, self.level)
        return chunk if values.dtype.isnative else _BIG_ENDIAN + chunk

    def decode(self, buf: Any, out: Any = None) -> Any:
        """Decodes one chunk, into `out` if that is given. Raises `BadDataError` if the chunk is damaged."""
        packed = ensure_contiguous_ndarray(buf).view(numpy.uint8)
        if packed[: len(_BIG_ENDIAN)].tobytes() == _BIG_ENDIAN:
            values = decode_chunk(packed[len(_BIG_ENDIAN) :])
            values = values.astype(values.dtype.newbyteorder(">"))
        else:
            values = decode_chunk(packed)
        return ndarray_copy(values.reshape(-1), out)
