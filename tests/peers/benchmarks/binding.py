"""Calls of the C API with the flags, kernels and outputs that the Python package leaves no choice of."""

from ctypes import byref

import torch

from kernlet import _c as c
from kernlet._calls import by_reference
from kernlet._contexts import context_on
from kernlet._places import place_of

WEIGHTS_READY = 2


def describe(tensor):
    return place_of("it", tensor).view("it", tensor).tensor()


class Stored:
    """A quantized tensor, and the memory of its parts by role."""

    def __init__(self, description, parts):
        self.description = c.Quantized.from_buffer_copy(description)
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
    def __init__(self, scratch_bytes=64_000_000):
        self.context = context_on("cuda")
        self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device="cuda")

    def run(self, name, *arguments, flags=0, kernel=None):
        scratch = c.Buffer(self.scratch.data_ptr(), self.scratch.nbytes)
        call = c.Call(flags=flags, stream=torch.cuda.current_stream().cuda_stream, scratch=scratch, kernel=kernel)
        c.check(getattr(c.core(), name)(self.context, *by_reference((*arguments, call))))

    def kernels(self, operation):
        described = c.read_json(c.core().kl_describe, self.context, b"context")
        return [each["name"] for each in described["kernels"] if each["operation"] == operation]

    def allocate(self, like, name, **choices):
        description = c.Quantized(view=describe(like), **choices)
        c.check(c.core().kl_quantized_init(byref(description), name.encode()))
        sizes = {role: part.bytes for role, part in enumerate(description.parts) if part.bytes}
        return Stored(description, {role: like.new_empty(size, dtype=torch.uint8) for role, size in sizes.items()})

    def quantize(self, values, name, **choices):
        if name == "dense":
            return Stored(c.Quantized(view=describe(values)), {0: values})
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
