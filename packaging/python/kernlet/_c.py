"""The C API's structs and constants, named as in its headers, and the libraries."""

import json
import operator
from collections.abc import Sequence
from ctypes import (
    CDLL,
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_double,
    c_float,
    c_int16,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
    create_string_buffer,
    sizeof,
)
from functools import cache
from typing import Any, ClassVar

from kernlet._errors import BY_STATUS, InvalidArgumentError, KernletError
from kernlet._paths import path_of

CPU, CUDA = 1, 2
MAX_RANK = 8
MAX_PARTS = 12
QUANTIZED_NESTED, QUANTIZED_ZERO_POINTS, QUANTIZED_REORDERED = 1, 2, 4
MATMUL_TRANSPOSE, MATMUL_ROUND_INPUT, GATED_INTERLEAVED = 1, 4, 8
CALL_WEIGHTS_READY = 2
QUANTIZE_SEARCH = 1
ACTIVATION_SILU, ACTIVATION_GELU, ACTIVATION_GELU_TANH, ACTIVATION_GPT_OSS = 0, 1, 2, 3
COMPRESS_OF_RANGE, COMPRESS_OF_RMS, COMPRESS_FILL, COMPRESS_HIGH, COMPRESS_COMPLEX = 1, 2, 4, 8, 16
LARGEST_STREAM_HEADER = 112
SPARSE_2_OF_4 = 1
CONVERT_PRUNE = 1
FILE_QUANTIZED, FILE_SPARSE = 1, 2
RULE_ADAM, RULE_ADAMW, RULE_LION, RULE_SGD = 1, 2, 3, 4
OPTIMIZE_MAXIMIZE, OPTIMIZE_NESTEROV = 1, 2
MOMENT_BLOCK = 256

DTYPES = {
    **{f"int{bits}": 0x10000 | bits << 8 for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": 0x10001 | bits << 8 for bits in (4, 8, 16, 32, 64)},
    **{f"float{bits}": 0x10002 | bits << 8 for bits in (16, 32, 64)},
    "bfloat16": 0x11004,
    "bool": 0x10806,
    "float8_e4m3fn": 0x1080A,
    "float8_e5m2": 0x1080C,
}
DTYPE_NAMES = {number: name for name, number in DTYPES.items()}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int32, "device device_id dtype"),
        *_fields(c_int16, "rank strided"),
        *_fields(c_int64 * MAX_RANK, "shape strides"),
    )


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_uint64))


class Report(Structure):
    _fields_ = (*_fields(c_int32, "status cause"), ("position", c_uint64))


class Sized(Structure):
    _fields_: ClassVar[Sequence[Any]] = _fields(c_uint32, "size flags")

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=sizeof(self), **fields)


class ContextOptions(Sized):
    _fields_ = (
        *_fields(c_char_p, "device plugin plugin_path cpu"),
        *_fields(c_uint32, "threads multiprocessors"),
        *_fields(c_char_p, "memory_limit cache_path nvrtc tuning"),
    )


class Call(Sized):
    _fields_ = (
        ("stream", c_void_p),
        ("scratch", Buffer),
        ("report", c_void_p),
        ("kernel", c_char_p),
        *_fields(c_void_p, "progress user"),
    )


class Quantized(Sized):
    _fields_ = (
        *_fields(c_int32, "format block_size block_rows scale_dtype"),
        ("view", Tensor),
        ("parts", Buffer * MAX_PARTS),
    )


class QuantizeOptions(Sized):
    _fields_ = _fields(Tensor, "table importance")


class MatmulOptions(Sized):
    _fields_ = (*_fields(Tensor, "bias expert_rows"), ("x_format", c_int32), ("outlier_threshold", c_float))


class GatedOptions(Sized):
    _fields_ = (
        ("activation", c_int32),
        *_fields(c_float, "alpha limit"),
        ("x_format", c_int32),
        *_fields(Tensor, "gate_bias up_bias down_bias"),
    )


class CompressOptions(Sized):
    _fields_ = (*_fields(c_double, "bound fill"), ("summary", Tensor))


class CompressedInfo(Sized):
    _fields_ = (*_fields(c_uint64, "version stream_bytes"), *_fields(c_double, "bound fill"), ("view", Tensor))


class Box(Structure):
    _fields_ = _fields(c_int64 * MAX_RANK, "shape starts")


class DecompressOptions(Sized):
    _fields_ = (("starts", POINTER(c_int64)), ("boxes", POINTER(Box)))


class Sparse(Sized):
    _fields_ = (
        *_fields(c_int32, "layout vector_length"),
        *_fields(c_int64, "rows columns"),
        *_fields(Tensor, "offsets indices values scales"),
    )


class SparseSource(Sized):
    _fields_ = (*_fields(Tensor, "dense mask"), ("sparse", POINTER(Sparse)), ("sparsity", c_double), ("bits", c_int64))


class SpmmOptions(Sized):
    _fields_ = (("scale", c_double), ("b_scales", Tensor))


class SddmmOptions(Sized):
    _fields_ = (("scale", c_double), *_fields(Tensor, "a_scales b_scales"))


class SparseSoftmaxOptions(Sized):
    _fields_ = (("scale", c_double), *_fields(Tensor, "mask column_factors"))


class SparseAttentionOptions(Sized):
    _fields_ = (("scale", c_double), *_fields(c_int32, "bits probability_bits"))


class Parameter(Sized):
    _fields_ = _fields(Tensor, "values gradient first first_scales second second_scales step")


class OptimizeOptions(Sized):
    _fields_ = (
        *_fields(c_int64, "rule step"),
        *_fields(c_double, "learning_rate beta1 beta2 epsilon weight_decay dampening"),
        *_fields(Tensor, "rate skipped"),
    )


class FileOptions(Sized):
    _fields_ = (("shards", POINTER(c_char_p)), ("shard_count", c_uint64), ("quantization_config", c_char_p))


class FileEntry(Sized):
    _fields_ = (*_fields(c_char_p, "name type"), ("shape", POINTER(c_int64)), ("rank", c_int64), ("bytes", c_uint64))


@cache
def core() -> CDLL:
    library = CDLL(path_of("kernlet"))
    library.kl_last_error.restype = c_char_p
    return library


@cache
def files() -> CDLL:
    core()
    return CDLL(path_of("kernlet_files"))


def check(status: int) -> None:
    if status:
        raise BY_STATUS.get(status, KernletError)(core().kl_last_error().decode(errors="replace"))


def read_json(function: Any, *arguments: Any) -> Any:
    needed = c_uint64()
    check(function(*arguments, None, c_uint64(0), byref(needed)))
    buffer = create_string_buffer(needed.value)
    check(function(*arguments, buffer, needed, byref(needed)))
    return json.loads(buffer.value.decode(errors="replace"))


# The functions below check arguments that ctypes would silently truncate or misread.


def integer(name: str, value: Any, bits: int = 32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if abs(number) >= 1 << bits - 1:
        raise InvalidArgumentError(f"{name} is {number}, which is too large")
    return number


def text(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; expected a string")
    if "\0" in value:
        raise InvalidArgumentError(f"{name} holds a NUL character")
    return value.encode(errors="surrogateescape")


def real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or getattr(value, "ndim", False):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", False) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected {kind.__name__}")
