"""Quantized tensors: making them, and decoding them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernlet import _c as c
from kernlet._calls import Call, moved
from kernlet._encodings import PARTS, Encoding, encoding_of, lay_out, part_sizes
from kernlet._errors import InvalidArgumentError
from kernlet._places import HOST, Like, place_like
from kernlet._views import FLOATS, INDICES, Array, DType, Shape, dtype_name, shape_of


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A quantized tensor, as `quantize` and `Checkpoint` return it. It is plain data, and can be pickled.

    Attributes:
        encoding: The format and its options, as an `Encoding`.
        shape: The shape of the values.
        dtype: The name of the type that the values had before they were quantized.
        parts: The buffers by name, such as "codes" and "scales". Each is a vector of uint8, laid out as
            docs/reference/formats.md says.
    """

    encoding: Encoding
    shape: Shape
    dtype: str
    parts: Mapping[str, Array]

    @property
    def format(self) -> str:
        """The format's name, such as "nf4"."""
        return self.encoding.format

    @property
    def nbytes(self) -> int:
        """The size of all parts together, in bytes."""
        return sum(int(part.nbytes) for part in self.parts.values())

    def to(self, like: Like) -> "Quantized":
        """Returns the tensor in the library and on the device of `like`. Parts already there are not copied."""
        place = place_like(like)
        return replace(self, parts={name: moved(name, part, place) for name, part in self.parts.items()})

    def __repr__(self) -> str:
        return f"Quantized({self.encoding}, shape={self.shape}, dtype={self.dtype})"


def read_quantized(call: Call, name: str, q: Quantized) -> c.Quantized:
    c.require(name, q, Quantized)
    c.require(f"{name}.shape", q.shape, tuple)
    c.require(f"{name}.parts", q.parts, Mapping)
    layout = lay_out(name, q.encoding, q.shape, q.dtype)
    sizes = part_sizes(layout)
    if sizes.keys() != q.parts.keys():
        raise InvalidArgumentError(f"{name} has the parts {', '.join(q.parts)}; expected {', '.join(sizes)}")
    for part, size in sizes.items():
        view = call.view(f"{name}.parts['{part}']", q.parts[part], ["uint8"])
        if view.nbytes != size:
            raise InvalidArgumentError(f"{name}.parts['{part}'] has {view.nbytes} bytes; expected {size}")
        layout.parts[PARTS.index(part)].data = view.address
    if call.place.gpu is not None:
        layout.view.device, layout.view.device_id = c.CUDA, call.place.gpu
    return layout


def decoded_type(call: Call, q: Quantized, dtype: DType | None) -> str:
    if dtype is not None:
        return dtype_name("dtype", dtype, FLOATS)
    original = dtype_name("q.dtype", q.dtype, FLOATS)
    return "float32" if original == "bfloat16" and call.place is HOST else original


def encode(
    w: Array, encoding: Encoding, table: Array | None = None, *, search: bool = False, importance: Array | None = None
) -> Quantized:
    call = Call()
    values = call.view("w", w, FLOATS)
    layout = lay_out("w", encoding, values.shape, values.dtype)
    options = c.QuantizeOptions(
        flags=c.QUANTIZE_SEARCH if c.flag("search", search) else 0,
        table=call.optional("table", table, ["float32"]),
        importance=call.optional("importance", importance, ["float32"]),
    )
    parts = {part: call.result((size,), "uint8") for part, size in part_sizes(layout).items()}
    for part, view in parts.items():
        layout.parts[PARTS.index(part)].data = view.address
    layout.view = values.tensor("w")
    call.run("kl_quantize", layout.view, layout, options)
    return Quantized(
        encoding_of(layout), values.shape, values.dtype, {part: view.array for part, view in parts.items()}
    )


def round_columns(q: Quantized, x: Array, columns: Array, feedback: Array) -> Array:
    """Runs kl_round_columns, which changes the codes of `q` in place, and returns its y."""
    call = Call()
    values = call.view("x", x, ["float32"])
    inputs = (call.view("columns", columns, ["int32"]), call.view("feedback", feedback, ["float32"]))
    layout, y = read_quantized(call, "q", q), call.result(values.shape, "float32")
    call.run("kl_round_columns", *(each.tensor() for each in (values, *inputs)), layout, y.tensor(), None)
    return y.array


def quantize(
    w: Array,
    format: str,
    *,
    block_size: int = 0,
    block_rows: int = 0,
    scale_dtype: DType | None = None,
    nested: bool = False,
    zero_points: bool = False,
    table: Array | None = None,
    search: bool = False,
    importance: Array | None = None,
) -> Quantized:
    """Quantizes `w`, an array of float32, float16 or bfloat16, and returns a `Quantized` on the same device.

    `format` is a name from `formats()`, such as "nf4" or "q4_k". Blocks run along the last axis. `table` is for "map8"
    alone: 256 rising float32 levels between -1 and 1, in place of the default ones. `Encoding` describes the other
    options. Raises `BadDataError` if a value is NaN, infinite or too large for the format.

    Args:
        search: Search for the scales of least squared error, if the format has a search. The bytes are then no longer
            those of bitsandbytes or llama.cpp. GGUF's K and IQ types always search.
        importance: What each column's squared error counts for in that search, as float32. For `w[..., N, K]` it is
            `[K]`, or `[..., K]` with a row for each matrix. It implies `search`.
    """
    encoding = Encoding(format, block_size, block_rows, scale_dtype, nested, zero_points)
    return encode(w, encoding, table, search=search, importance=importance)


def dequantize(q: Quantized, dtype: DType | None = None) -> Array:
    """Decodes `q` to an array of float32, float16 or bfloat16.

    The default `dtype` is the type that was quantized, except that NumPy gets float32 in place of bfloat16.
    """
    call = Call()
    layout = read_quantized(call, "q", q)
    y = call.result(tuple(q.shape), decoded_type(call, q, dtype))
    call.run("kl_dequantize", layout, y.tensor(), None, can_fault=q.encoding.reordered)
    return y.array


def gather(q: Quantized | Array, indices: Array, dtype: DType | None = None) -> Array:
    """Looks up rows of the matrix `q[N, K]`, as an embedding does, and returns an array of shape `[*indices.shape, K]`.

    `q` is a `Quantized` or a plain array, and only the rows that you name are decoded. `indices` is int32 or int64, and
    `dtype` defaults as in `dequantize`. Raises `BadDataError` if an index is outside 0 to N - 1.
    """
    call = Call(is_differentiable=True)
    rows = call.view("indices", indices, INDICES)
    if isinstance(q, Quantized):
        layout, result_type = read_quantized(call, "q", q), decoded_type(call, q, dtype)
    else:
        plain = call.view("q", q, FLOATS)
        layout = c.Quantized(view=plain.tensor("q"))
        result_type = plain.dtype if dtype is None else dtype_name("dtype", dtype, FLOATS)
    y = call.result((*rows.shape, *shape_of(layout.view)[-1:]), result_type)
    call.run("kl_gather", layout, rows.tensor("indices"), y.tensor(), None)
    return y.array
