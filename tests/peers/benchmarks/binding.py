"""As much of the C API as the benchmarks need, on PyTorch's tensors."""

import ctypes as c
import json

import torch

WEIGHTS_READY = 2
TRANSPOSE = 1
ZERO_POINTS = 2
NESTED = 1
WHOLE = -1
TWO_OF_FOUR = 1
DTYPES = {
    torch.float16: 0x11002,
    torch.bfloat16: 0x11004,
    torch.float32: 0x12002,
    torch.int8: 0x10800,
    torch.int32: 0x12000,
    torch.uint32: 0x12001,
}


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        *((name, c.c_int32) for name in ("device", "device_id", "dtype")),
        *((name, c.c_int16) for name in ("rank", "strided")),
        *((name, c.c_int64 * 8) for name in ("shape", "strides")),
    )


class Buffer(c.Structure):
    _fields_ = (("data", c.c_void_p), ("bytes", c.c_uint64))


class Sized(c.Structure):
    _fields_ = (("size", c.c_uint32), ("flags", c.c_uint32))

    def __init__(self, **fields):
        super().__init__(size=c.sizeof(self), **fields)


class Quantized(Sized):
    _fields_ = (
        *((name, c.c_int32) for name in ("format", "block_size", "block_rows", "scale_dtype")),
        ("view", Tensor),
        ("parts", Buffer * 12),
    )


class MatmulOptions(Sized):
    _fields_ = (("bias", Tensor), ("expert_rows", Tensor), ("x_format", c.c_int32), ("outlier_threshold", c.c_float))


class Sparse(Sized):
    _fields_ = (
        *((name, c.c_int32) for name in ("layout", "vector_length")),
        *((name, c.c_int64) for name in ("rows", "columns")),
        *((name, Tensor) for name in ("offsets", "indices", "values", "scales")),
    )


class AttentionOptions(Sized):
    _fields_ = (("scale", c.c_double), ("bits", c.c_int32), ("probability_bits", c.c_int32))


class ContextOptions(Sized):
    _fields_ = (("device", c.c_char_p),)


class Call(Sized):
    _fields_ = (("stream", c.c_void_p), ("scratch", Buffer), ("report", c.c_void_p), ("kernel", c.c_char_p))


def describe(tensor):
    shape, strides = ((c.c_int64 * 8)(*each) for each in (tensor.shape, tensor.stride()))
    place = (tensor.data_ptr(), 2, tensor.device.index)
    return Tensor(*place, DTYPES[tensor.dtype], tensor.dim(), not tensor.is_contiguous(), shape, strides)


class Stored:
    """A quantized tensor, and the memory of its parts by role."""

    def __init__(self, description, parts):
        self.description = Quantized.from_buffer_copy(description)
        self.parts = parts
        for role, part in parts.items():
            self.description.parts[role].data = part.data_ptr()
        if description.format == 0:
            self.description.view.data = parts[0].data_ptr()
            self.description.parts[0].data = None

    @property
    def nbytes(self):
        return sum(part.nbytes for part in self.parts.values())

    def clone(self):
        return Stored(self.description, {role: part.clone() for role, part in self.parts.items()})


class Library:
    def __init__(self, path):
        self.core = c.CDLL(str(path))
        self.core.kl_last_error.restype = c.c_char_p
        self.context = c.c_void_p()
        self.check(self.core.kl_context_create(c.byref(ContextOptions(device=b"cuda")), c.byref(self.context)))
        self.scratch = torch.empty(64_000_000, dtype=torch.uint8, device="cuda")

    def check(self, status):
        if status != 0:
            raise RuntimeError(self.core.kl_last_error().decode())

    def run(self, name, *arguments, flags=0, kernel=None):
        scratch = Buffer(self.scratch.data_ptr(), self.scratch.nbytes)
        call = Call(flags=flags, stream=torch.cuda.current_stream().cuda_stream, scratch=scratch, kernel=kernel)
        pointers = (None if each is None else c.byref(each) for each in (*arguments, call))
        self.check(getattr(self.core, name)(self.context, *pointers))

    def kernels(self, operation):
        text, needed = c.create_string_buffer(1 << 20), c.c_uint64()
        self.check(self.core.kl_describe(self.context, b"context", text, c.c_uint64(len(text)), c.byref(needed)))
        return [each["name"] for each in json.loads(text.value)["kernels"] if each["operation"] == operation]

    def allocate(self, like, name, **choices):
        description = Quantized(view=describe(like), **choices)
        self.check(self.core.kl_quantized_init(c.byref(description), name.encode()))
        sizes = {role: part.bytes for role, part in enumerate(description.parts) if part.bytes}
        return Stored(description, {role: like.new_empty(size, dtype=torch.uint8) for role, size in sizes.items()})

    def quantize(self, values, name, **choices):
        if name == "dense":
            return Stored(Quantized(view=describe(values)), {0: values})
        stored = self.allocate(values, name, **choices)
        self.run("kl_quantize", describe(values), stored.description, None)
        return stored

    def dequantize(self, stored):
        if stored.description.format == 0:
            return stored.parts[0].float()
        view = stored.description.view
        values = torch.empty(view.shape[: view.rank], device="cuda")
        self.run("kl_dequantize", stored.description, describe(values), None)
        return values

    def matmul(self, x, w, y, options=None, **settings):
        if isinstance(x, Stored):
            self.run("kl_matmul_quantized", x.description, w.description, describe(y), options, **settings)
        else:
            self.run("kl_matmul", describe(x), w.description, describe(y), options, **settings)
