"""A stored chunk: a stream, and corrections where the stream alone would lose or invent a missing value.

docs/reference/stream-format.md has the layout.
"""

import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy

from kernlet._compress import compress, decompress, stream_info
from kernlet._errors import BadDataError
from kernlet._views import Array, DType, dtype_name
from kernlet.codecs._markers import Markers, find_markers, is_among

_TYPES = ("float16", "float32", "float64")
_CORRECTIONS = b"\x89KLC"
_STEP_AT = 32  # The offset of the quantization step in a stream's header.


def check_type(dtype: DType) -> None:
    dtype_name("the array's type", dtype, _TYPES)


@lru_cache
def _step_of(dtype: DType, bound: float) -> float:
    (step,) = struct.unpack_from("<d", compress(numpy.zeros(1, dtype), abs=bound), _STEP_AT)
    return float(step)


@numpy.errstate(over="ignore", under="ignore")
def _stand_ins(values: Array, decoded: Array, markers: Markers, bound: float) -> Array:
    """Returns corrections for wrongly decoded values: a marker gets itself, and a value that became one its neighbour.

    Those neighbours repeat, so they compress far better than the original values would.
    """
    beside = numpy.nextafter(decoded, values)
    smallest = numpy.finfo(values.dtype).smallest_normal
    if float(smallest) <= bound:  # A reader may flush a subnormal to 0.
        beside = numpy.where(decoded == 0, numpy.copysign(smallest, values), beside)
    return numpy.where(is_among(values, markers.exact) | is_among(beside, markers.known), values, beside)


def encode_chunk(values: Array, bound: float, fill: float | None, level: str, declared: Sequence[float] = ()) -> bytes:
    """Encodes a chunk. `fill` is the codec's setting, and `declared` are other values known to mark missing data."""
    check_type(values.dtype)
    values = values.astype(values.dtype.newbyteorder("="), order="C", copy=False)
    step = _step_of(values.dtype, bound)
    if step == 0:  # Nothing is lost.
        return bytes(compress(values, abs=bound, fill=fill, level=level))

    flat = values.reshape(-1)
    markers = find_markers(flat, declared if fill is None else [fill, *declared], step)
    stream = compress(values, abs=bound, fill=markers.fill if fill is None else fill, level=level)
    decoded = decompress(stream).reshape(-1)
    is_wrong = (is_among(flat, markers.exact) | is_among(decoded, markers.reserved)) & (decoded != flat)
    if not is_wrong.any():
        return bytes(stream)
    right = _stand_ins(flat[is_wrong], decoded[is_wrong], markers, bound)
    corrections = numpy.packbits(is_wrong, bitorder="little").tobytes() + right.tobytes()
    return bytes(stream) + _CORRECTIONS + zlib.compress(corrections)


def _correct(flat: Array, tail: bytes) -> None:
    if not tail.startswith(_CORRECTIONS):
        raise BadDataError(f"a chunk has {len(tail)} bytes after its stream that are not corrections")
    mask_bytes, inflater = -(-flat.size // 8), zlib.decompressobj()
    try:
        corrections = inflater.decompress(tail.removeprefix(_CORRECTIONS), mask_bytes + flat.nbytes + 1)
    except zlib.error as error:
        raise BadDataError(f"a chunk's corrections are damaged: {error}") from None
    bits = numpy.frombuffer(corrections[:mask_bytes].ljust(mask_bytes, b"\0"), numpy.uint8)
    is_wrong = numpy.unpackbits(bits, count=flat.size, bitorder="little").view(bool)
    expected = mask_bytes + numpy.count_nonzero(is_wrong) * flat.itemsize
    if not inflater.eof or inflater.unused_data or len(corrections) != expected:
        raise BadDataError("a chunk's corrections are cut short, or do not fit its stream")
    flat[is_wrong] = numpy.frombuffer(corrections, flat.dtype, offset=mask_bytes)


def decode_chunk(packed: Array) -> Array:
    """Decodes a chunk, given as a vector of uint8."""
    values, end = decompress(packed), stream_info(packed).nbytes
    if end < len(packed):
        _correct(values.reshape(-1), packed[end:].tobytes())
    return values
