"""The sparse cases. Every call has the same operands, and every result is checked against float64."""

import contextlib

import torch
from binding import describe
from cublas_lt import Int8Product
from timing import checked_rows, microseconds, relative_error

from kernlet._c import SPARSE_2_OF_4, Sparse, SparseAttentionOptions

SPARSITIES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
SUMS = {torch.int8: torch.int32, torch.float16: torch.float16}
NAMES = {torch.int8: "int8", torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
ALLOWED = {torch.int8: 0, torch.float16: 1e-3, torch.bfloat16: 6e-3, torch.float32: 1e-5, torch.float64: 1e-13}


def random_values(dtype, *shape):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device="cuda")
    return torch.randn(shape, dtype=dtype, device="cuda")


def cell(case, name, call, exact, allowed, graph=True):
    """`call` gives a matrix, whose checked rows are `exact`."""
    error = relative_error(call(), exact)
    assert error <= allowed, f"{name} has an error of {error} in {case}"
    once = microseconds(lambda _: call(), [None], 1, samples=1, graph=False)
    count = 50 if once < 40 else 20 if once < 150 else 4 if once < 2000 else 1
    time = microseconds(lambda _: call(), [None], count, rest=0.1 if once > 50 else 0, graph=graph)
    return {"case": case, "name": name, "us": time, "error": error}


def our_cells(library, case, name, arguments, output, exact, allowed, kernels=()):
    """The plugin's own choice, and then each of `kernels` that takes the operands."""

    def call(kernel=None):
        library.run(*arguments, kernel=kernel)
        return output

    output.zero_()
    yield cell(case, name, call, exact, allowed)
    for kernel in (each for each in kernels if "general" not in each):
        output.zero_()
        with contextlib.suppress(RuntimeError):
            yield cell(case, kernel, lambda kernel=kernel: call(kernel.encode()), exact, allowed)


class Vectors:
    """A uniform pattern of 8 x 1 vectors."""

    def __init__(self, rows, columns, sparsity):
        taken = torch.rand(rows // 8, columns, device="cuda") >= sparsity
        self.mask = taken.repeat_interleave(8, 0)
        self.bands, indices = taken.nonzero().T
        self.indices = indices.int().contiguous()
        self.offsets = torch.nn.functional.pad(taken.sum(1).cumsum(0), (1, 0)).int()
        self.description = Sparse(
            vector_length=8, rows=rows, columns=columns, offsets=describe(self.offsets), indices=describe(self.indices)
        )

    def fill(self, dense):
        self.values = dense.unflatten(0, (-1, 8))[self.bands, :, self.indices].contiguous()
        self.description.values = describe(self.values)


def vectors(library, every_kernel):
    side = 4096
    for sparsity in SPARSITIES:
        matrix = Vectors(side, side, sparsity)
        for dtype in SUMS:
            a, b = random_values(dtype, side, side) * matrix.mask, random_values(dtype, side, side)
            c = b.new_empty(b.shape, dtype=SUMS[dtype])
            matrix.fill(a)
            exact, allowed, name = checked_rows(a).double() @ b.double(), ALLOWED[dtype], NAMES[dtype]
            arguments = ("kl_spmm", matrix.description, describe(b), describe(c), None)
            kernels = library.kernels("spmm") if every_kernel else ()
            yield from our_cells(library, sparsity, name, arguments, c, exact, allowed, kernels)
            if dtype == torch.int8:
                turned = b.T.contiguous()
                product = Int8Product(a, turned)
                yield cell(sparsity, "cuBLASLt int8", lambda p=product, w=turned: p(w), exact, 0)
            else:
                csr = a.to_sparse_csr()
                csr = torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), a.shape)
                yield cell(sparsity, "cuBLAS f16", lambda a=a, b=b: a @ b, exact, allowed)
                yield cell(sparsity, "cuSPARSE", lambda a=csr, b=b: a @ b, exact, 0.02, graph=False)


def random_two_of_four(dtype, rows, columns):
    """The values, the words of places as docs/reference/sparse-layouts.md lays them out, and the dense matrix."""
    pairs = torch.combinations(torch.arange(4, device="cuda"))
    places = pairs[torch.randint(len(pairs), (rows, columns // 4), device="cuda")]
    values = random_values(dtype, rows, columns // 2)
    dense = values.new_zeros(rows, columns // 4, 4).scatter_(2, places, values.view(places.shape)).flatten(1)
    shifts = 2 * torch.arange(16, device="cuda").view(2, 1, 1, 1, 8)
    words = (places.view(rows // 16, 2, 8, columns // 64, 4, 8) << shifts).sum((1, 5)).transpose(1, 2)
    return values, words.reshape(rows // 16, columns // 2).int().view(torch.uint32), dense


def cusparselt_cell(case, dense, b, exact, allowed):
    """The fastest of its algorithms."""
    packed = torch._cslt_compress(dense)
    sums = torch.int32 if b.dtype == torch.int8 else None

    def product(algorithm):
        return lambda _=None: torch._cslt_sparse_mm(packed, b, out_dtype=sums, alg_id=algorithm)

    times = {}
    with contextlib.suppress(RuntimeError):
        for algorithm in range(64):
            product(algorithm)()
            times[algorithm] = microseconds(product(algorithm), [None], 2, samples=3, rest=0.02)
    return cell(case, f"cuSPARSELt, best of {len(times)}", product(min(times, key=times.get)), exact, allowed)


def two_of_four(library, every_kernel):
    side = 8192
    kernels = [each for each in library.kernels("spmm") if every_kernel and "two_of_four" in each]
    for dtype in SUMS:
        values, words, dense = random_two_of_four(dtype, side, side)
        a = Sparse(layout=SPARSE_2_OF_4, rows=side, columns=side, indices=describe(words), values=describe(values))
        for columns in (side, 16):
            b = random_values(dtype, columns, side).T
            c = b.new_empty(b.shape, dtype=SUMS[dtype])
            exact, allowed = checked_rows(dense).double() @ b.double(), ALLOWED[dtype]
            case = f"{NAMES[dtype]}, N = {columns}"
            for name, stored, forced in (("b by columns", b, kernels), ("b by rows", b.contiguous(), ())):
                arguments = ("kl_spmm", a, describe(stored), describe(c), None)
                yield from our_cells(library, case, name, arguments, c, exact, allowed, forced)
            yield cusparselt_cell(case, dense, b, exact, allowed)


def attention(library, every_kernel):
    heads, side, depth = 8, 8192, 64
    attend = torch.nn.functional.scaled_dot_product_attention
    mask = Vectors(side, side, 0.95)
    for dtype in (torch.float16, torch.bfloat16):
        q, k, v, y = (random_values(dtype, 1, heads, side, depth) for _ in range(4))
        inputs = (checked_rows(q[0, -1]).double(), k[0, -1].double(), v[0, -1].double())
        exact = attend(*inputs, checked_rows(mask.mask))
        for name, options, allowed in (
            ("as they are", SparseAttentionOptions(), ALLOWED[dtype]),
            ("8 bits", SparseAttentionOptions(bits=8), 0.02),
            ("8 bits, probabilities too", SparseAttentionOptions(bits=8, probability_bits=8), 0.04),
        ):
            arguments = ("kl_sparse_attention", *map(describe, (q, k, v)), mask.description, describe(y), options)
            kernels = library.kernels("sparse_attention") + library.kernels("sparse_softmax") if every_kernel else ()
            yield from our_cells(library, NAMES[dtype], name, arguments, y[0, -1], exact, allowed, kernels)
        dense = lambda q=q, k=k, v=v: attend(q, k, v)[0, -1]  # noqa: E731
        yield cell(NAMES[dtype], "PyTorch, dense", dense, attend(*inputs), ALLOWED[dtype])
