"""cuSPARSE's products on CSR, with each of its algorithms. Their preprocessing is done once, and is not timed."""

import ctypes as c
from pathlib import Path

import torch

TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
INT32, BY_ROWS = 2, 2
ALGORITHMS = {"SpMV": (2, 3), "SpMM": (4, 6, 12), "SDDMM": (0,)}


def address(tensor):
    return c.c_void_p(tensor.data_ptr())


class Cusparse:
    def __init__(self):
        lines = Path("/proc/self/maps").read_text().splitlines()
        self.library = c.CDLL(next(line.split()[-1] for line in lines if "libcusparse.so" in line))
        self.handle = self.create("Create")
        self.call("SetStream", self.handle, c.c_void_p(torch.cuda.current_stream().cuda_stream))

    def call(self, name, *arguments):
        if status := getattr(self.library, f"cusparse{name}")(*arguments):
            raise RuntimeError(f"cusparse{name} failed with {status}")

    def create(self, name, *arguments):
        made = c.c_void_p()
        self.call(name, c.byref(made), *arguments)
        return made

    def describe(self, operand):
        if not isinstance(operand, torch.Tensor):
            sizes = map(c.c_int64, (*operand.shape, len(operand.indices)))
            arrays = map(address, (operand.offsets, operand.indices, operand.values))
            return self.create("CreateCsr", *sizes, *arrays, INT32, INT32, 0, TYPES[operand.values.dtype])
        if operand.dim() == 1:
            return self.create("CreateDnVec", c.c_int64(len(operand)), address(operand), TYPES[operand.dtype])
        sizes = map(c.c_int64, (*operand.shape, operand.shape[1]))
        return self.create("CreateDnMat", *sizes, address(operand), TYPES[operand.dtype], BY_ROWS)

    def product(self, name, algorithm, dtype, *operands):
        """Returns a function that queues the product of the first two operands into the third."""
        number, sums = (c.c_double, torch.float64) if dtype == torch.float64 else (c.c_float, torch.float32)
        left, right, result = map(self.describe, operands)
        transposes = {"SpMV": (0,), "SpMM": (0, 0), "SDDMM": (0, 1)}[name]
        one, zero = c.byref(number(1)), c.byref(number(0))
        arguments = (self.handle, *transposes, one, left, right, zero, result, TYPES[sums], algorithm)
        size = c.c_size_t()
        self.call(f"{name}_bufferSize", *arguments, c.byref(size))
        room = torch.empty(size.value + 1, dtype=torch.uint8, device="cuda")
        self.call(f"{name}_preprocess", *arguments, address(room))
        return lambda: self.call(name, *arguments, address(room))
