"""Times experts, as a whole layer and as two products, and a dense layer's fused products. Checks the results."""

import argparse
from ctypes import c_int64

import torch
from binding import WEIGHTS_READY, Library, Stored, describe
from models import DENSE, EXPERTS
from timing import copies_of, microseconds
from weights import encode, normal

import kernlet
from kernlet import _c as c

TOKENS = (1, 16, 256, 4096)
DENSE_MODELS = ("Qwen2.5 0.5B", "Llama 3.2 1B", "Llama 3 8B")
CHECKED_TOKENS = 2
FP8_BLOCK = 128
SCRATCH_BYTES = 700_000_000


def check(y, exact, allowed):
    if not (error := float((y.double() - exact).norm() / exact.norm())) <= allowed:
        raise ArithmeticError(f"the error is {error:.2g}")


def gated(x, gate, up):
    return torch.nn.functional.silu(gate.double() @ x.double()) * (up.double() @ x.double())


def expert_layers(library, model, name):
    """Copies of the pair of gate_up and down, and that pair decoded."""
    hidden, inner, count, _ = EXPERTS[model]
    choices = {"block_size": 64} if name == "int4_grouped" and hidden % 128 else {}
    if name == "fp8_e4m3":
        choices = {"block_size": FP8_BLOCK, "block_rows": FP8_BLOCK}
    matrices = [
        encode(library, normal(count * rows, columns, torch.bfloat16).view(count, rows, columns), name, **choices)
        for rows, columns in ((2 * inner, hidden), (hidden, inner))
    ]
    layers = copies_of(matrices, sum(each.nbytes for each in matrices), lambda pair: [each.clone() for each in pair])
    return layers, list(map(library.dequantize, matrices))


def time_products(library, model, name, dtype, x_format=0):
    """The two products of rows that are sorted already. With FP8 weights, x is FP8 already too."""
    _, _, count, slots = EXPERTS[model]
    layers, decoded = expert_layers(library, model, name)
    for tokens in TOKENS:
        xs = [normal(tokens * slots, each.shape[2], dtype, 1.0) for each in decoded]
        ys = [x.new_empty(len(x), each.shape[1]) for x, each in zip(xs, decoded, strict=True)]
        given = [library.quantize(x, name, block_size=FP8_BLOCK) for x in xs] if name == "fp8_e4m3" else xs
        routings = [torch.rand(tokens, count, device="cuda").topk(slots)[1] for _ in range(calls_for(tokens))]
        counts = [torch.bincount(each.flatten(), minlength=count) for each in routings]
        calls = [(layers[call % len(layers)], own) for call, own in enumerate(counts)]

        def run(call, given=given, ys=ys):
            options = c.MatmulOptions(expert_rows=describe(call[1]), x_format=x_format)
            for x, w, y in zip(given, call[0], ys, strict=True):
                library.matmul(x, w, y, options)

        time = microseconds(run, calls, len(calls), samples=7, rest=0.1 if tokens > 256 else 0.02)
        for x, w, y in zip(xs, decoded, ys, strict=True):
            exact = w[routings[-1].max()].double() @ x[-1].double()
            check(y[-1], exact, 5e-2 if x_format or name == "fp8_e4m3" else 6e-3)
        yield time


def time_products_by_fp8(library, model, name, dtype):
    return time_products(library, model, name, dtype, kernlet.formats()["fp8_e4m3"]["id"])


def calls_for(tokens):
    return 32 if tokens < 256 else 4


def time_experts(library, model, name, dtype):
    hidden, _, count, slots = EXPERTS[model]
    layers, (gate_up, down) = expert_layers(library, model, name)
    for tokens in TOKENS:
        x = normal(tokens, hidden, dtype, 1.0)
        y = torch.empty_like(x)
        # Each call has its own uniform routing, so that the cache does not serve its experts.
        calls = [
            (layers[call % len(layers)], *torch.rand(tokens, count, device="cuda").topk(slots))
            for call in range(calls_for(tokens))
        ]

        def run(call, x=x, y=y):
            (first, second), weights, indices = call
            operands = describe(x), describe(indices), describe(weights), first.description, None, second.description
            library.run("kl_experts", *operands, describe(y), None)

        time = microseconds(run, calls, len(calls), samples=7, rest=0.1 if tokens > 256 else 0.02)
        for token in range(min(tokens, CHECKED_TOKENS)):
            chosen = zip(calls[-1][1][token].tolist(), calls[-1][2][token].tolist(), strict=True)
            exact = sum(weight * down[e].double() @ gated(x[token], *gate_up[e].chunk(2)) for weight, e in chosen)
            check(y[token], exact, 3e-5 if dtype == torch.float32 else 1.8e-2)
        yield time


def time_dense(library, model, name, dtype):
    """At one token, chained: Q, K and V apart and fused, then gate and up apart without the gate, and fused."""
    hidden, q, kv, inner, _ = DENSE[model]
    x = normal(1, hidden, dtype, 1.0)
    for lengths in ((q, kv, kv), (inner, inner)):
        matrices = [encode(library, normal(rows, hidden, torch.bfloat16), name) for rows in lengths]
        layers = copies_of(matrices, sum(each.nbytes for each in matrices), lambda own: list(map(Stored.clone, own)))
        results = [x.new_empty(1, rows) for rows in lengths]

        def apart(layer, results=results):
            for w, y in zip(layer, results, strict=True):
                library.matmul(x, w, y, flags=WEIGHTS_READY)

        def fused(layer, results=results):
            w, y = [each.description for each in layer], list(map(describe, results))
            if len(layer) == 2:
                return library.run("kl_matmul_gated", describe(x), *w, y[0], None, flags=WEIGHTS_READY)
            arrays = (c.Quantized * 3)(*w), None, (c.Tensor * 3)(*y), c_int64(3)
            return library.run("kl_matmul_many", describe(x), *arrays, None, flags=WEIGHTS_READY)

        yield from (microseconds(way, layers, max(len(layers), 24), samples=7) for way in (apart, fused))
        decoded = list(map(library.dequantize, matrices))
        exact = gated(x[0], *decoded) if len(decoded) == 2 else decoded[0].double() @ x[0].double()
        check(results[0][0], exact, 2e-5 if dtype == torch.float32 else 1.2e-2)


def column_multiple(name):
    return FP8_BLOCK if name == "fp8_e4m3" else kernlet.formats()[name]["column_multiple"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=("int4_grouped", "q4_k", "mxfp4"))
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    arguments = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    library, dtype = Library(SCRATCH_BYTES), getattr(torch, arguments.dtype)
    by_tokens = "us for {} tokens".format(", ".join(map(str, TOKENS)))
    four_bits = [name for name in arguments.formats if name in ("int4_grouped", "mxfp4")]
    for timer, models, names, heading in (
        (time_experts, EXPERTS, arguments.formats, f"The whole layer, {by_tokens}"),
        (time_products, EXPERTS, (*arguments.formats, "fp8_e4m3"), f"The two products, {by_tokens}"),
        (time_products_by_fp8, EXPERTS, four_bits, "The same, allowed to round x to FP8"),
        (time_dense, DENSE_MODELS, arguments.formats, "us for QKV apart and fused, then for gate and up"),
    ):
        print(heading)
        for model in models:
            for name in names:
                if (EXPERTS | DENSE)[model][0] % column_multiple(name) == 0:
                    print(f"{model:16}{name:14}", *(f"{time:8.1f}" for time in timer(library, model, name, dtype)))


if __name__ == "__main__":
    main()
