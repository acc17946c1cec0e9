"""For Zarr's format 2."""

from typing import Any

import numpy
from numcodecs.abc import Codec
from numcodecs.compat import ensure_contiguous_ndarray, ensure_ndarray, ndarray_copy

from kernlet._places import refuse_mask
from kernlet.codecs._chunks import decode_chunk, encode_chunk
from kernlet.codecs._settings import stored_settings

# Zarr takes the decoded bytes as they are, and does not tell the decoder their order. So the chunk does.
_BIG_ENDIAN = b"\x89KLB"


class KernletCodec(Codec):  # type: ignore[misc]
    """An array's compressor. A chunk's stream has its values in the order of their memory.

    `abs` bounds the values that the codec is given, which are those after any filter or scale_factor. Missing values
    stay missing; `fill` names a marker that could pass for data. See docs/python.md.
    """

    codec_id = "kernlet"

    def __init__(self, abs: float, fill: float | None = None) -> None:
        self.abs, self.fill = stored_settings(abs, fill)

    def encode(self, buf: Any) -> bytes:
        refuse_mask("the chunk", buf)
        values = ensure_ndarray(buf)
        chunk = encode_chunk(values.T if numpy.isfortran(values) else values, self.abs, self.fill)
        return chunk if values.dtype.isnative else _BIG_ENDIAN + chunk

    def decode(self, buf: Any, out: Any = None) -> Any:
        packed = ensure_contiguous_ndarray(buf).view(numpy.uint8)
        if packed[: len(_BIG_ENDIAN)].tobytes() == _BIG_ENDIAN:
            values = decode_chunk(packed[len(_BIG_ENDIAN) :])
            values = values.astype(values.dtype.newbyteorder(">"))
        else:
            values = decode_chunk(packed)
        return ndarray_copy(values.reshape(-1), out)
