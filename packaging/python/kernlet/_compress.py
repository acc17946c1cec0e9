"""Error-bounded compression."""

from collections.abc import Sequence
from ctypes import byref, c_int64, c_uint64, c_void_p, pointer
from math import isfinite, nextafter, prod, sqrt
from types import EllipsisType
from typing import Any, NamedTuple

import numpy

from kernlet import _c as c
from kernlet._calls import Call, copy, from_the_host, on_the_host, widened
from kernlet._errors import InvalidArgumentError
from kernlet._fields import COMPLEX_OF, is_complex, joined_parts, marker_in, plain_array, stacked_parts
from kernlet._places import HOST, Like, place_like
from kernlet._views import FLOATS, FP8, Array, DType, Shape, View, describe, dtype_name, host_buffer, shape_of

TYPES = (*FLOATS, "float64")
ANY_TYPES = (*TYPES, *FP8)
_PART_SHARE = nextafter(sqrt(0.5), 0) * (1 - 2**-50)  # Of a complex value's bound, for each of its parts.
Index = slice | int | EllipsisType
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


def options_for(
    abs: float | None, rel: float | None, rms: float | None, fill: float | None, level: str = "fast"
) -> c.CompressOptions:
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
    if level not in ("fast", "high"):
        raise InvalidArgumentError(f"level is {level!r}; expected 'fast' or 'high'")
    options.flags |= c.COMPRESS_HIGH if level == "high" else 0
    return options


def worst_compressed_size(shape: Sequence[int], dtype: DType) -> int:
    """Returns the most bytes that `compress` can produce for an array of this shape and type, whatever the bound."""
    size = c_uint64()
    array = describe("shape", shape, dtype_name("dtype", dtype, ANY_TYPES))
    c.check(c.core().kl_compress_worst_size(byref(array), None, byref(size)))
    return size.value


def compress_into(call: Call, values: View, packed: View, size: View, options: c.CompressOptions) -> None:
    call.run("kl_compress", _ONE, values.tensor("a"), packed.tensor("out"), size.tensor(), options)


def _tensors(name: str, views: Sequence[View]) -> Any:
    return (c.Tensor * len(views))(*(each.tensor(name) for each in views))


def compress_all_into(
    call: Call, values: Sequence[View], packed: Sequence[View], sizes: View, options: c.CompressOptions
) -> None:
    call.run(
        "kl_compress", c_int64(len(values)), _tensors("a", values), _tensors("out", packed), sizes.tensor(), options
    )


def decompress_all_into(call: Call, streams: Sequence[View], outputs: Sequence[View]) -> None:
    call.run("kl_decompress", c_int64(len(streams)), _tensors("packed", streams), _tensors("the result", outputs), None)


def _trimmed(call: Call, room: View, length: int) -> View:
    packed = call.place.empty((length,), "uint8")
    copy(room._replace(shape=packed.shape), packed, call.place)
    return packed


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
    a: Array,
    *,
    abs: float | None = None,
    rel: float | None = None,
    rms: float | None = None,
    fill: float | None = None,
    level: str = "fast",
) -> Array:
    """Compresses `a` within an error bound, and returns the stream as a vector of uint8 on the same device.

    Give exactly one of the three bounds. Every finite value comes back within it, and NaN and infinities come back bit
    for bit.

    Args:
        a: An array of float16, bfloat16, float32, float64, complex64 or complex128, or of FP8, which loses nothing. An
            xarray `DataArray` or an h5py dataset gives its values, and its own fill value unless you pass one. For
            complex values the bound holds for the error's modulus, and the range and RMS are those of the parts.
        abs: The largest absolute error. 0 is lossless.
        rel: The largest error as a fraction of the range, which is the largest value minus the smallest.
        rms: The largest error as a fraction of the root mean square.
        fill: The value that marks missing data. It comes back exactly, and does not count towards the range or the RMS.
            With `rel` or `rms`, a `fill` that does not occur in `a` is refused if a few values lie far from all others,
            because one of those is probably the real marker.
        level: "fast", or "high" for smaller streams.
    """
    a, declared = plain_array(a)
    options = options_for(abs, rel, rms, marker_in(a, declared) if fill is None else fill, level)
    if is_complex(a):
        a = stacked_parts(a)
        options.flags |= c.COMPRESS_COMPLEX
        options.bound *= _PART_SHARE
    call = Call()
    values = call.view("a", a, ANY_TYPES)
    room = call.place.empty((worst_compressed_size(values.shape, values.dtype),), "uint8")
    size = HOST.empty((), "int64")
    compress_into(call, values, room, size, options)
    packed = _trimmed(call, room, int(size.array))
    if abs is None and fill is not None and isfinite(options.fill) and values.dtype not in FP8:
        _refuse_a_missed_marker(call, values, _info_of(call, packed)[0].fill or 0.0)
    return packed.array


def compress_many(
    arrays: Sequence[Array],
    *,
    abs: float | None = None,
    rel: float | None = None,
    rms: float | None = None,
    level: str = "fast",
) -> list[Array]:
    """Returns the streams of many real arrays on one device, as `compress` would. Small ones share a GPU launch."""
    options = options_for(abs, rel, rms, None, level)
    call = Call()
    values = [call.view(f"arrays[{i}]", each, ANY_TYPES) for i, each in enumerate(arrays)]
    rooms = [call.place.empty((worst_compressed_size(each.shape, each.dtype),), "uint8") for each in values]
    sizes = (HOST if call.place.gpu is None else call.place).empty((len(values),), "int64")
    compress_all_into(call, values, rooms, sizes, options)
    lengths = from_the_host(on_the_host(sizes, call.place), HOST).tolist()
    return [_trimmed(call, room, length).array for room, length in zip(rooms, lengths, strict=True)]


def read_stream(call: Call, packed: Array) -> View:
    return call.view("packed", packed, ["uint8"], alignment=_DEVICE_ALIGNMENT).as_bytes()


def _info_of(call: Call, stream: View) -> tuple[StreamInfo, bool]:
    """Describes the real array in a stream, and says whether that holds the parts of a complex one."""
    header = on_the_host(stream._replace(shape=(min(stream.nbytes, c.LARGEST_STREAM_HEADER),)), call.place)
    info = c.CompressedInfo()
    c.check(c.core().kl_compressed_describe(c_void_p(header.address), c_uint64(stream.nbytes), byref(info)))
    fill = info.fill if info.flags & c.COMPRESS_FILL else None
    found = StreamInfo(shape_of(info.view), c.DTYPE_NAMES[info.view.dtype], info.bound, fill, info.stream_bytes)
    return found, bool(info.flags & c.COMPRESS_COMPLEX)


def stream_info(packed: Array) -> StreamInfo:
    """Reads the header of a compressed stream, and returns a `StreamInfo`.

    Raises `BadDataError` if `packed` is not a stream, is cut short, or has a damaged header.
    """
    call = Call()
    info, has_parts = _info_of(call, read_stream(call, packed))
    if has_parts:
        return info._replace(shape=info.shape[1:], dtype=COMPLEX_OF[info.dtype], bound=info.bound / _PART_SHARE)
    return info


def decompress_into(call: Call, stream: View, y: View, start: int | None = None, box: c.Box | None = None) -> None:
    options = c.DecompressOptions(
        starts=None if start is None else pointer(c_int64(start)), boxes=None if box is None else pointer(box)
    )
    call.run("kl_decompress", _ONE, stream.tensor(), y.tensor(), options)


def _output_for(call: Call, shape: Shape, dtype: str) -> View:
    return host_buffer(shape, dtype) if dtype == "bfloat16" and call.place is HOST else call.place.empty(shape, dtype)


def _array_of(call: Call, y: View) -> Array:
    return widened(y) if y.dtype == "bfloat16" and call.place is HOST else y.array


def _ranges_of(box: Index | tuple[Index, ...], shape: Shape) -> list[range | int]:
    """Reads a box as NumPy reads an index of slices and integers."""
    given = list(box) if isinstance(box, tuple) else [box]
    at = next((i for i, each in enumerate(given) if each is Ellipsis), len(given))
    given[at : at + 1] = [slice(None)] * (len(shape) - len(given) + (at < len(given)))
    try:
        ranges: list[range | int] = [range(extent)[each] for extent, each in zip(shape, given, strict=True)]  # type: ignore[index]
    except (IndexError, ValueError):
        raise InvalidArgumentError(f"box is {box}, which does not fit the shape {shape}") from None
    if any(isinstance(each, range) and each.step != 1 for each in ranges):
        raise InvalidArgumentError(f"box is {box}; expected slices without a step")
    return ranges


def decompress(
    packed: Array,
    *,
    start: int | None = None,
    stop: int | None = None,
    box: Index | tuple[Index, ...] | None = None,
    like: Like | None = None,
) -> Array:
    """Decodes a stream that `compress` made, and returns an array of the original shape and type.

    `packed` is a vector of uint8, or bytes. The result is in its library (NumPy for bytes) and on its device, unless
    `like` names others. NumPy gets float32 in place of bfloat16. With `start` or `stop`, only that range of the
    flattened array is decoded, and the result is a vector. With `box`, such as `numpy.s_[3, 10:20]`, only that part is
    decoded. Raises `BadDataError` if the stream is damaged.
    """
    call = Call()
    stream = read_stream(call, packed)
    (whole, dtype, _, _, size), has_parts = _info_of(call, stream)
    if like is not None:
        source, call = call.place, Call()
        call.place = place_like(like)
        if source.gpu is not None or call.place.gpu is not None:
            stream = on_the_host(stream._replace(shape=(size,)), source)
            stream = read_stream(call, from_the_host(stream, call.place))

    def decoded(shape: Shape, start: int | None = None, box: c.Box | None = None) -> Array:
        y = _output_for(call, shape, dtype)
        decompress_into(call, stream, y, start, box)
        return _array_of(call, y)

    if start is not None or stop is not None:
        if box is not None:
            raise TypeError("expected a box or a range, and not both")
        count = prod(whole[has_parts:])
        start = 0 if start is None else c.integer("start", start, 64)
        stop = count if stop is None else c.integer("stop", stop, 64)
        if not 0 <= start <= stop <= count:
            raise InvalidArgumentError(f"start is {start} and stop is {stop}; expected a range of the {count} values")
        parts = [decoded((stop - start,), start + part * count) for part in range(1 + has_parts)]
        return joined_parts(*parts) if has_parts else parts[0]
    if box is None:
        values = decoded(whole)
    else:
        ranges = [range(2)] * has_parts + _ranges_of(box, whole[has_parts:])
        place = c.Box(whole, tuple(each.start if isinstance(each, range) else each for each in ranges))
        values = decoded(tuple(len(each) if isinstance(each, range) else 1 for each in ranges), None, place)
        values = values.reshape([len(each) for each in ranges if isinstance(each, range)])
    return joined_parts(values[0], values[1]) if has_parts else values


def decompress_many(streams: Sequence[Array]) -> list[Array]:
    """Returns the real arrays of many streams on one device, as `decompress` would. A GPU takes them in one launch."""
    call = Call()
    views = [read_stream(call, each) for each in streams]
    infos = [_info_of(call, each) for each in views]
    if any(has_parts for _, has_parts in infos):
        raise InvalidArgumentError("a stream holds a complex array; pass it to decompress")
    outputs = [_output_for(call, info.shape, info.dtype) for info, _ in infos]
    decompress_all_into(call, views, outputs)
    return [_array_of(call, each) for each in outputs]
