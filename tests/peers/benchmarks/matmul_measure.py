"""The cells of the table, and the sweep that looks for cliffs."""

import itertools
import statistics
import sys
import time
from functools import partial

import matmul_contestants as make
import torch
from timing import ROTATED_BYTES, exact_product, microseconds, relative_error
from weights import normal

from kernlet._encodings import WHOLE

SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))
TOKENS = (1, 4, 16, 32, 64, 256, 4096)
FUSED = ("int4_grouped", "nf4", "fp4", "mxfp4", "q4_0", "q4_k", "q6_k", "q8_0")
OTHERS = (
    "map8",
    "int8",
    "int8_grouped",
    "fp8_e4m3",
    "fp8_e5m2",
    "q4_1",
    "q5_0",
    "q5_1",
    "q2_k",
    "q3_k",
    "q5_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4_gguf",
)
OUTLIER_COLUMNS = 8
LONG_CALL = 512  # Tokens.

SWEPT_LENGTHS = (576, 1536, 7392, 10944, 11008, 128256)
SWEPT_TOKENS = (1, 8, 9, 16, 17, 32, 33, 64, 65, 96, 128, 129, 192, 256, 257, 384, 512)
SWEPT_FORMATS = ("int4_grouped", "nf4", "q4_0", "q4_k", "q6_k", "q8_0", "q5_0", "dense")


def entries(library, dtype):
    """Each contestant's name, its maker and its numbers of tokens. Those that start with a format's name are ours."""
    ours = partial(make.ours, library)
    yield "cuBLAS", make.cublas, TOKENS
    for name in ("dense", *FUSED):
        yield name, partial(ours, name=name), TOKENS
    for name in OTHERS:
        yield name, partial(ours, name=name), (1, 4096)
    if dtype == torch.float16:
        yield "bitsandbytes LLM.int8", make.bitsandbytes_int8, (1, 16, 4096)
        yield "int8 LLM.int8", partial(ours, name="int8", outliers=True), (1, 16, 4096)
        return
    yield "cuBLASLt int8", make.cublas_lt_int8, (4096,)
    yield "int8 by int8", partial(ours, name="int8", stored_input=True), (16, 4096)
    yield "cuBLASLt FP8", make.cublas_lt_fp8, (16, 4096)
    yield "fp8_e4m3 by FP8", partial(ours, name="fp8_e4m3", stored_input=True, block_rows=WHOLE), (16, 4096)
    yield "cuBLASLt FP8, blocks", make.cublas_lt_fp8_blocks, (16, 4096)
    yield (
        "fp8_e4m3 by FP8, blocks",
        partial(ours, name="fp8_e4m3", stored_input=True, block_size=128, block_rows=128),
        (16, 4096),
    )
    yield "int4_grouped by FP8", partial(ours, name="int4_grouped", allows_fp8=True), (256, 4096)
    yield "torch int4", make.torch_int4, TOKENS[:-1]
    yield "bitsandbytes NF4", make.bitsandbytes_nf4, TOKENS
    yield "humming int4", make.humming_int4, TOKENS


def time_cell(name, contestant, x, modes, samples=11):
    """Every contestant makes the same number of calls after the same rest, since the clock falls as the card warms."""
    seen, functions = contestant.prepare(x)
    exact = exact_product(seen, contestant.decoded)
    count = max(2 * ROTATED_BYTES // contestant.decoded.numel(), 4)
    count = count if len(x) > LONG_CALL else max(len(contestant.layers), 24)
    rest = 0.1 if len(x) > LONG_CALL else 0.02 if len(x) * contestant.decoded.numel() > 3e9 else 0.002
    times = {}
    for mode in functions.keys() & modes:
        times[mode] = microseconds(functions[mode], contestant.layers, count, samples, rest, contestant.capturable)
        error = relative_error(functions[mode](contestant.layers[-1]), exact)
        if not error <= (
            1e-5 if x.dtype == torch.float32 and not contestant.rounds_input else contestant.allowed_error
        ):
            raise ArithmeticError(
                f"{name} has an error of {error:.2g} at M={len(x)}, {tuple(contestant.decoded.shape)}"
            )
    return times | {"error": error}


def rest_after_long_calls():
    """The clock takes this long to rise again."""
    torch.cuda.synchronize()
    time.sleep(0.1)


def table(library, dtypes, wanted):
    for dtype, (rows, columns) in itertools.product(dtypes, SHAPES):
        weights = normal(rows, columns, dtype)
        for name, maker, counts in entries(library, dtype):
            if not wanted(name):
                continue
            try:
                contestant = maker(weights)
            except ImportError as missing:
                print(f"Left out {name}: {missing}", file=sys.stderr)
                continue
            rest_after_long_calls()
            for tokens in counts:
                x = normal(tokens, columns, dtype, 1.0)
                if "LLM.int8" in name:
                    x.clamp_(-5, 5)[:, :: columns // OUTLIER_COLUMNS] = 8
                cell = {"name": name, "dtype": str(dtype).removeprefix("torch."), "n": rows, "k": columns, "m": tokens}
                # Long calls gain nothing by overlapping, so only int4 is timed both ways there.
                modes = ("chained", "alone") if tokens <= LONG_CALL or name == "int4_grouped" else ("alone",)
                yield cell | time_cell(name, contestant, x, modes)


def turns(library, dtypes):
    """The longest dense products, ours and cuBLAS's in turns, since the clock drifts by more than they differ."""
    for dtype, (rows, columns) in itertools.product(dtypes, SHAPES):
        weights, x = normal(rows, columns, dtype), normal(TOKENS[-1], columns, dtype, 1.0)
        both = {"cuBLAS": make.cublas(weights), "dense": make.ours(library, weights, "dense")}
        rounds = [
            {name: time_cell(name, each, x, ("alone",))["alone"] for name, each in both.items()} for _ in range(7)
        ]
        for name in both:
            cell = {"name": name, "dtype": str(dtype).removeprefix("torch."), "n": rows, "k": columns, "m": len(x)}
            yield cell | {"alone": statistics.median(each[name] for each in rounds)}


def sweep(library, wanted):
    for name, rows, columns in itertools.product(filter(wanted, SWEPT_FORMATS), SWEPT_LENGTHS, SWEPT_LENGTHS):
        if rows * columns > 2e8 or (name.endswith("_k") and columns % 256 != 0):
            continue
        contestant = make.ours(library, normal(rows, columns, torch.bfloat16), name)
        for tokens in SWEPT_TOKENS:
            times = time_cell(name, contestant, normal(tokens, columns, torch.bfloat16, 1.0), ("chained",), 5)
            yield {"name": name, "dtype": "bfloat16", "n": rows, "k": columns, "m": tokens} | times
