"""Error-bounded compression."""

from collections.abc import Sequence
from ctypes import byref, c_int64, c_uint64, c_void_p, pointer
from math import isfinite, prod
from typing import NamedTuple

import numpy

from kernlet import _c as c
from kernlet._calls import Call, copy, from_the_host, on_the_host, widened
from kernlet._errors import InvalidArgumentError
from kernlet._places import HOST, Like, place_like
from kernlet._views import FLOATS, Array, DType, Shape, View, describe, dtype_name, host_buffer, shape_of

TYPES = (*FLOATS, "float64")
_ONE = c_int64(1)
_DEVICE_ALIGNMENT = 4
_MOST_MARKERS = 4  # This many values at each end of an array's range may mark missing data.
_MOST_WIDENING = 10  # Extremes that widen the range by more than this factor are taken for such markers.


class StreamInfo(NamedTuple):
    """What the header of a compressed stream says, as `stream_info` returns it.

    Attributes:
        shape: The shape of the array that was compressed.
        dtype: The name of its type.
        bound: The absolute error bound, also if the stream was made with `rel` or `rms`.
        fill: The fill value, or None.
        nbytes: The length of the stream.
    """

    shape: Shape
    dtype: str
    bound: float
    fill: float | None
    nbytes: int


def options_for(abs: float | None, rel: float | None, rms: float | None, fill: float | None) -> c.CompressOptions:
    bounds = (("abs", abs, 0), ("rel", rel, c.COMPRESS_OF_RANGE), ("rms", rms, c.COMPRESS_OF_RMS))
    given = [each for each in bounds if each[1] is not None]
    if len(given) != 1:
        raise TypeError("expected exactly one of abs, rel and rms")
    name, bound, flags = given[0]
    options = c.CompressOptions(flags=flags, bound=c.real(name, bound))
    if not 0 <= options.bound < float("inf"):
        raise InvalidArgumentError(f"{name} is {bound}; expected a finite number that is not negative")
    if fill is not None:
        options.flags |= c.COMPRESS_FILL
        options.fill = c.real("fill", fill)
    return options


def worst_compressed_size(shape: Sequence[int], dtype: DType) -> int:
    """Returns the most bytes that `compress` can produce for an array of this shape and type, whatever the bound."""
    size = c_uint64()
    array = describe("shape", shape, dtype_name("dtype", dtype, TYPES))
    c.check(c.core().kl_compress_worst_size(byref(array), None, byref(size)))
    return size.value


def compress_into(call: Call, values: View, packed: View, size: View, options: c.CompressOptions) -> None:
    call.run("kl_compress", _ONE, values.tensor("a"), packed.tensor("out"), size.tensor(), options)


def _refuse_a_missed_marker(call: Call, values: View, fill: float) -> None:
    """If `fill` misses the value that marks missing data, that value sets a relative bound and wipes out the others."""
    if (values.array == fill).any():
        return
    host = on_the_host(values, call.place)
    numbers = widened(host) if host.dtype == "bfloat16" else from_the_host(host, HOST)
    distinct = numpy.unique(numbers[numpy.isfinite(numbers)]).astype("float64")
    if (outer := min(_MOST_MARKERS, (len(distinct) - 1) // 3)) <= 0:
        return
    low, inner_low, inner_high, high = distinct[[0, outer, -1 - outer, -1]].tolist()
    if high - low > _MOST_WIDENING * (inner_high - inner_low):
        raise InvalidArgumentError(
            f"no value of a is the fill value {fill:.9g}, and its extremes would set the bound; if "
            f"{max(low, high, key=abs)} marks missing data, pass it as fill, and if none is missing, leave fill out"
        )


def compress(
    a: Array, *, abs: float | None = None, rel: float | None = None, rms: float | None = None, fill: float | None = None
) -> Array:
    """Compresses `a` within an error bound, and returns the stream as a vector of uint8 on the same device.

    Give exactly one of the three bounds. Every finite value comes back within it, and NaN and infinities come back bit
    for bit.

    Args:
        a: An array of float16, bfloat16, float32 or float64.
        abs: The largest absolute error. 0 is lossless.
        rel: The largest error as a fraction of the range, which is the largest value minus the smallest.
        rms: The largest error as a fraction of the root mean square.
        fill: The value that marks missing data. It comes back exactly, and does not count towards the range or the RMS.
            With `rel` or `rms`, a `fill` that does not occur in `a` is refused if a few values lie far from all others,
            because one of those is probably the real marker.
    """
    options = options_for(abs, rel, rms, fill)
    call = Call()
    values = call.view("a", a, TYPES)
    room = call.place.empty((worst_compressed_size(values.shape, values.dtype),), "uint8")
    size = HOST.empty((), "int64")
    compress_into(call, values, room, size, options)
    packed = call.place.empty((int(size.array),), "uint8")
    copy(room._replace(shape=packed.shape), packed, call.place)
    if abs is None and fill is not None and isfinite(options.fill):
        _refuse_a_missed_marker(call, values, _info_of(call, packed).fill or 0.0)
    return packed.array


def read_stream(call: Call, packed: Array) -> View:
    return call.view("packed", packed, ["uint8"], alignment=_DEVICE_ALIGNMENT).as_bytes()


def _info_of(call: Call, stream: View) -> StreamInfo:
    header = on_the_host(stream._replace(shape=(min(stream.nbytes, c.LARGEST_STREAM_HEADER),)), call.place)
    info = c.CompressedInfo()
    c.check(c.core().kl_compressed_describe(c_void_p(header.address), c_uint64(stream.nbytes), byref(info)))
    fill = info.fill if info.flags & c.COMPRESS_FILL else None
    return StreamInfo(shape_of(info.view), c.DTYPE_NAMES[info.view.dtype], info.bound, fill, info.stream_bytes)


def stream_info(packed: Array) -> StreamInfo:
    """Reads the header of a compressed stream, and returns a `StreamInfo`.

    Raises `BadDataError` if `packed` is not a stream, is cut short, or has a damaged header.
    """
    call = Call()
    return _info_of(call, read_stream(call, packed))


def decompress_into(call: Call, stream: View, y: View, start: int | None = None) -> None:
    options = c.DecompressOptions(starts=None if start is None else pointer(c_int64(start)))
    call.run("kl_decompress", _ONE, stream.tensor(), y.tensor(), options)


def decompress(packed: Array, *, start: int | None = None, stop: int | None = None, like: Like | None = None) -> Array:
    """Decodes a stream that `compress` made, and returns an array of the original shape and type.

    `packed` is a vector of uint8, or bytes. The result is in its library (NumPy for bytes) and on its device, unless
    `like` names others. NumPy gets float32 in place of bfloat16. With `start` or `stop`, only that range of the
    flattened array is decoded, and the result is a vector. Raises `BadDataError` if the stream is damaged.
    """
    call = Call()
    stream = read_stream(call, packed)
    shape, dtype, _, _, size = _info_of(call, stream)
    if like is not None:
        source, call = call.place, Call()
        call.place = place_like(like)
        if source.gpu is not None or call.place.gpu is not None:
            stream = on_the_host(stream._replace(shape=(size,)), source)
            stream = read_stream(call, from_the_host(stream, call.place))
    if start is not None or stop is not None:
        count = prod(shape)
        start = 0 if start is None else c.integer("start", start, 64)
        stop = count if stop is None else c.integer("stop", stop, 64)
        if not 0 <= start <= stop <= count:
            raise InvalidArgumentError(f"start is {start} and stop is {stop}; expected a range of the {count} values")
        shape = (stop - start,)
    widens = dtype == "bfloat16" and call.place is HOST
    y = host_buffer(shape, dtype) if widens else call.place.empty(shape, dtype)
    decompress_into(call, stream, y, start)
    return widened(y) if widens else y.array
