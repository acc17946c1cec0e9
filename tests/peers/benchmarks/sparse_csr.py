"""The CSR cases, beside the fastest of cuSPARSE's algorithms."""

import contextlib
import dataclasses
import os
from pathlib import Path

import torch
from binding import describe
from cusparse import ALGORITHMS, Cusparse
from sparse_measure import ALLOWED, NAMES, cell, our_cells, random_values
from timing import checked_rows

import kernlet
from kernlet._c import Sparse

LENGTHS = (1, 32, 128, 512)
MILLION = 1 << 20


def pattern_of(shape, rows, columns):
    places = (rows * shape[1] + columns).unique()
    offsets = torch.searchsorted(places, torch.arange(shape[0] + 1, device="cuda") * shape[1])
    return kernlet.Sparse(shape, offsets.int(), (places % shape[1]).int())


def uniform(side, in_row):
    return pattern_of((side, side), *torch.randint(side, (2, side * in_row), device="cuda"))


def rmat():
    """Graph500's generator, with the hubs among the first rows."""
    rows, columns = torch.zeros(2, 16 * MILLION, dtype=torch.int64, device="cuda")
    for _ in range(20):
        quarter = torch.bucketize(torch.rand(len(rows), device="cuda"), torch.tensor([0.57, 0.76, 0.95], device="cuda"))
        rows, columns = 2 * rows + quarter // 2, 2 * columns + quarter % 2
    return pattern_of((MILLION, MILLION), rows, columns)


def zipf():
    """The degrees follow a power law with exponent 2.25, in any order of the rows."""
    ends = (torch.rand(2, 10 * MILLION, device="cuda", dtype=torch.float64) ** 5 * MILLION).long()
    return pattern_of((MILLION, MILLION), *torch.randperm(MILLION, device="cuda")[ends])


def one_long_row():
    every = torch.arange(MILLION, device="cuda")
    rows, columns = torch.randint(MILLION, (2, MILLION), device="cuda")
    return pattern_of((MILLION, MILLION), torch.cat([rows, every * 0 + MILLION // 2]), torch.cat([columns, every]))


def stored(path):
    if path.suffix == ".mtx":
        import scipy.io

        matrix = scipy.io.mmread(path)
        return pattern_of(matrix.shape, *(torch.tensor(each, device="cuda").long() for each in matrix.coords))
    sizes, *arrays = path.read_text().split("\n")[:3]
    offsets, indices = (torch.tensor(list(map(int, each.split())), dtype=torch.int32, device="cuda") for each in arrays)
    return kernlet.Sparse(tuple(map(int, sizes.split(",")[:2])), offsets, indices)


def patterns():
    for side, in_row in ((4096, 430), (4096, 82), (200_000, 20), (500_000, 3)):
        yield f"uniform, {side} x {in_row}", uniform(side, in_row)
    yield from ((make.__name__, make()) for make in (rmat, zipf, one_long_row))
    if "KERNLET_TEST_DATA" in os.environ:
        yield from (
            (path.name, stored(path)) for path in sorted(Path(os.environ["KERNLET_TEST_DATA"]).glob("sparse/*mtx"))
        )


def described(a):
    arrays = {name: describe(getattr(a, name)) for name in ("offsets", "indices", "values")}
    return Sparse(rows=a.shape[0], columns=a.shape[1], **arrays)


def exact_rows(a, b):
    spans = checked_rows(torch.stack([a.offsets[:-1], a.offsets[1:]], 1)).tolist()
    return torch.stack([a.values[begin:end].double() @ b[a.indices[begin:end]].double() for begin, end in spans])


def fastest_of_cusparse(peer, case, name, operands, output, exact):
    cells = []
    for algorithm in ALGORITHMS[name]:
        with contextlib.suppress(RuntimeError):
            run = peer.product(name, algorithm, output.dtype, *operands)
            # Some of its algorithms round partial sums to the output's type.
            cells.append(cell(case, "cuSPARSE", lambda run=run: (run(), output)[1], exact, 20 * ALLOWED[output.dtype]))
    return sorted(cells, key=lambda each: each["us"])[:1]


def with_values(library, every_kernel, operation, dtypes):
    """Yields the name of each case, its matrix, its length and the kernels to force."""
    for name, pattern in patterns():
        for dtype in dtypes:
            a = dataclasses.replace(pattern, values=random_values(dtype, len(pattern.indices)))
            kernels = [each for each in library.kernels(operation) if every_kernel and f"_{NAMES[dtype]}_" in each]
            for length in LENGTHS if len(a.indices) else ():
                yield f"{name} | {NAMES[dtype]} | {length}", a, length, kernels


def csr(library, every_kernel, dtypes=(torch.float32,)):
    peer = Cusparse()
    for case, a, length, kernels in with_values(library, every_kernel, "spmm", dtypes):
        b = random_values(a.values.dtype, a.shape[1], length)
        c, exact = b.new_empty(a.shape[0], length), exact_rows(a, b)
        arguments = ("kl_spmm", described(a), describe(b), describe(c), None)
        yield from our_cells(library, case, "kernlet", arguments, c, exact, ALLOWED[b.dtype], kernels)
        name, operands = ("SpMV", (a, b[:, 0], c[:, 0])) if length == 1 else ("SpMM", (a, b, c))
        yield from fastest_of_cusparse(peer, case, name, operands, c, exact)


def other_types(library, every_kernel):
    return csr(library, every_kernel, (torch.float64, torch.float16, torch.bfloat16))


def sampled(library, every_kernel):
    peer = Cusparse()
    for case, c, length, kernels in with_values(library, every_kernel, "sddmm", (torch.float32,)):
        a, b = (random_values(c.values.dtype, side, length) for side in c.shape)
        entries = checked_rows(torch.arange(len(c.indices), device="cuda", dtype=torch.int32))
        rows = torch.searchsorted(c.offsets, entries, right=True) - 1
        exact = (a[rows].double() * b[c.indices[entries]].double()).sum(1)
        arguments = ("kl_sddmm", describe(a), describe(b), described(c), None)
        yield from our_cells(library, case, "kernlet", arguments, c.values, exact, ALLOWED[a.dtype], kernels)
        yield from fastest_of_cusparse(peer, case, "SDDMM", (a, b, c), c.values, exact)
