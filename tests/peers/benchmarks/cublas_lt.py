"""cuBLASLt's int8 product with the fastest of its suggested algorithms. PyTorch's own call to it is much slower."""

import ctypes as c
from pathlib import Path

import torch
from timing import microseconds

INT8, INT32, COMPUTE_INT32 = 3, 10, 72
TRANSPOSE_A, MOST_WORKSPACE = 3, 1
SUGGESTIONS = 6


class Suggestion(c.Structure):
    _fields_ = (("algorithm", c.c_uint64 * 8), ("workspace", c.c_size_t), ("others", c.c_int32 * 6))


def loaded_library():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return c.CDLL(next(line.split()[-1] for line in lines if "libcublasLt.so" in line))


class Int8Product:
    def __init__(self, x, weights):
        self.library = loaded_library()
        self.x = x
        self.y = x.new_empty((len(x), len(weights)), dtype=torch.int32)
        self.workspace = x.new_empty(32 << 20)
        self.handle = self.create("cublasLtCreate")
        self.product = self.create("cublasLtMatmulDescCreate", COMPUTE_INT32, INT32)
        self.set("cublasLtMatmulDescSetAttribute", self.product, TRANSPOSE_A, c.c_int32(1))
        # Its matrices are column-major.
        self.layouts = [
            self.create("cublasLtMatrixLayoutCreate", dtype, *map(c.c_int64, (each.shape[1], len(each), each.shape[1])))
            for each, dtype in ((weights, INT8), (x, INT8), (self.y, INT32))
        ]
        preference = self.create("cublasLtMatmulPreferenceCreate")
        self.set("cublasLtMatmulPreferenceSetAttribute", preference, MOST_WORKSPACE, c.c_uint64(len(self.workspace)))
        found, count = (Suggestion * SUGGESTIONS)(), c.c_int()
        layouts = (*self.layouts, self.layouts[2])
        self.call(
            "cublasLtMatmulAlgoGetHeuristic",
            self.handle,
            self.product,
            *layouts,
            preference,
            SUGGESTIONS,
            found,
            c.byref(count),
        )

        def time_of(suggestion):
            self.suggestion = suggestion
            return microseconds(self, [weights], 2, samples=3, rest=0.02)

        self.suggestion = min(found[: count.value], key=time_of)

    def call(self, name, *arguments):
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} failed with {status}")

    def create(self, name, *arguments):
        made = c.c_void_p()
        self.call(name, c.byref(made), *arguments)
        return made

    def set(self, name, target, attribute, value):
        self.call(name, target, attribute, c.byref(value), c.c_size_t(c.sizeof(value)))

    def __call__(self, weights):
        a, b, y, workspace = (c.c_void_p(each.data_ptr()) for each in (weights, self.x, self.y, self.workspace))
        one, zero = c.byref(c.c_int32(1)), c.byref(c.c_int32(0))
        operands = (one, a, self.layouts[0], b, self.layouts[1], zero, y, self.layouts[2], y, self.layouts[2])
        stream = c.c_void_p(torch.cuda.current_stream().cuda_stream)
        room = (workspace, c.c_size_t(len(self.workspace)))
        self.call("cublasLtMatmul", self.handle, self.product, *operands, c.byref(self.suggestion), *room, stream)
        return self.y
