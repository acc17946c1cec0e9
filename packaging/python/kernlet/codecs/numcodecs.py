"""For Zarr's format 2."""

from typing import Any

import numpy
from numcodecs.abc import Codec
from numcodecs.compat import ensure_contiguous_ndarray, ensure_ndarray, ndarray_copy

from kernlet._compress import compress, decompress
from kernlet.codecs._settings import stored_settings


class KernletCodec(Codec):  # type: ignore[misc]
    """An array's compressor. Each chunk is one stream, of its values in the order of their memory."""

    codec_id = "kernlet"

    def __init__(self, abs: float, fill: float | None = None) -> None:
        self.abs, self.fill = stored_settings(abs, fill)

    def encode(self, buf: Any) -> bytes:
        values = ensure_ndarray(buf)
        if not values.dtype.isnative:
            raise TypeError(f"the array's type is {values.dtype}; expected this machine's byte order")
        return bytes(compress(values.T if numpy.isfortran(values) else values, abs=self.abs, fill=self.fill))

    def decode(self, buf: Any, out: Any = None) -> Any:
        return ndarray_copy(decompress(ensure_contiguous_ndarray(buf).view(numpy.uint8)).reshape(-1), out)
