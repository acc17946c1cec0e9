"""Pruned layers in bf16, beside dense int4 and cuBLAS. The weights rotate, as in the benchmark of matmul."""

import dataclasses
import functools

import torch
from sparse_measure import ALLOWED, Vectors, random_two_of_four
from timing import copies_of, exact_product, microseconds, relative_error

import kernlet
import kernlet.torch as kt

TOKENS = (1, 4, 16, 64, 256, 4096)


def arrays_of(w):
    if isinstance(w, kernlet.Sparse):
        return {name: each for name, each in vars(w).items() if isinstance(each, torch.Tensor)}
    return w.parts if isinstance(w, kernlet.Quantized) else {"": w}


def clone(w):
    copies = {name: each.clone() for name, each in arrays_of(w).items()}
    if isinstance(w, kernlet.Sparse):
        return dataclasses.replace(w, **copies)
    return dataclasses.replace(w, parts=copies) if isinstance(w, kernlet.Quantized) else copies[""]


def weights(rows, columns):
    """Yields each contestant's name, weight, and that weight as floats."""
    shape = (rows, columns)
    values, words, dense = random_two_of_four(torch.bfloat16, *shape)
    yield "cuBLAS", dense, dense
    int4 = kernlet.quantize(dense, "int4_grouped")
    yield "dense int4", int4, kernlet.dequantize(int4, "float32")

    codes = torch.randint(-128, 128, values.shape, dtype=torch.int8, device="cuda")
    scales = torch.rand(rows, columns // 256, device="cuda") + 0.5
    pruned = {
        "2:4, 16 bits": kernlet.Sparse(shape, None, words, values),
        "2:4, 8 bits": kernlet.Sparse(shape, None, words, codes, scales[:, 0].clone()),
        "2:4, 4 bits": kernlet.Sparse(shape, None, words, codes[:, ::2].contiguous(), scales, nibbles="int4"),
    }
    for sparsity in (0.8, 0.9):
        pattern = Vectors(rows, columns, sparsity)
        kept = torch.randn(len(pattern.indices), 8, device="cuda", dtype=torch.bfloat16)
        pruned[f"V = 8, {sparsity:.0%}, 16 bits"] = kernlet.Sparse(
            shape, pattern.offsets, pattern.indices, kept, None, 8
        )
    for name, w in pruned.items():
        yield name, w, kt.SparseLinear(w).dense()


def layers(_library, _every_kernel):
    for rows, columns in ((14336, 4096), (4096, 14336), (4096, 4096)):
        for name, w, dense in weights(rows, columns):
            copies = copies_of(w, sum(each.nbytes for each in arrays_of(w).values()), clone)
            for tokens in TOKENS:
                x = torch.randn(tokens, columns, device="cuda", dtype=torch.bfloat16)
                multiply = functools.partial(torch.nn.functional.linear if name == "cuBLAS" else kt.matmul, x)
                error = relative_error(multiply(w), exact_product(x, dense))
                assert error <= ALLOWED[x.dtype], f"{name} has an error of {error}"
                is_long = tokens > 256
                time = microseconds(multiply, copies, 3 if is_long else len(copies), rest=0.1 * is_long)
                yield {"case": f"{rows} x {columns} | {tokens}", "name": name, "us": time, "error": error}
