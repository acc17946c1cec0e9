"""Times the CPU backend beside its peers, in one process and on the same cores. See docs/reference/benchmarks.md.

The Python package must be installed. The contestants take turns, and every result is checked.
"""

import argparse
import copy
import itertools
import os
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

import kernlet
from kernlet import _c, _calls, _contexts

ROTATED_BYTES = 600_000_000
SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336))
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def check(got, wanted, tolerance):
    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def milliseconds(contestants):
    """Each is a list of calls, which run in turn. The median of its rounds, each of about 50 ms."""
    cycles = {name: itertools.cycle(calls) for name, calls in contestants.items()}

    def once(cycle):
        time.sleep(options.rest)  # The threads of the one before stop spinning.
        next(cycle)()
        start, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < 0.05:
            next(cycle)()
            count += 1
        return 1e3 * spent / count

    rounds = [{name: once(cycle) for name, cycle in cycles.items()} for _ in range(options.rounds)]
    return {name: statistics.median(each[name] for each in rounds) for name in contestants}


def say(title, contestants):
    times = milliseconds(contestants)
    ours = times.pop("kernlet")
    peers = ", ".join(f"{name} {each:.3g} ({each / ours:.2f}x)" for name, each in times.items())
    print(f"{title}: {ours:.3g} ms; {peers}", flush=True)


def copies_of(q):
    """Enough that no cache serves them."""
    count = -(-ROTATED_BYTES // q.nbytes)
    return [kernlet.Quantized(q.encoding, q.shape, q.dtype, copy.deepcopy(q.parts)) for _ in range(count)]


def layers_of(copies, x, **settings):
    import torch

    import kernlet.torch as kt

    layers = [kt.Linear(*q.shape[::-1], False, "meta", format=q.format, **settings) for q in copies]
    for layer, q in zip(layers, copies, strict=True):
        layer.set_quantized(q)
    return [partial(layer, torch.as_tensor(x)) for layer in layers]


def bare_product(q, x):
    """A call of the C API with its arguments ready, as ggml's is, and its output."""
    request = _calls.dry_run(partial(kernlet.matmul, x, q, x_format="q8_0"))
    arguments = _calls.by_reference(request.arguments)
    multiply = partial(_c.core().kl_matmul, _contexts.context_for(None), *arguments, None)

    def call():
        _c.check(multiply())
        return request.results[0].array

    return call


def gguf():
    from ggml_cpu import Ggml

    ggml = Ggml(options.ggml, options.threads)
    for format, shape in itertools.product(("q4_0", "q4_k", "q8_0"), SHAPES[: options.shapes]):
        q = kernlet.quantize(normal(256, shape[1]), format)
        decoded = kernlet.dequantize(q)
        q = kernlet.Quantized(q.encoding, shape, q.dtype, {"codes": np.tile(q.parts["codes"], shape[0] // 256)})
        for tokens in (1, 64):
            x, copies = normal(tokens, shape[1]), copies_of(q)[: None if tokens == 1 else 4]
            contestants = {"kernlet": layers_of(copies, x, x_format="q8_0"), "f32 input": layers_of(copies, x)}
            contestants["C API"] = [bare_product(each, x) for each in copies]
            for name in ("kernlet", "C API"):
                check(np.asarray(contestants[name][0]())[:, -256:], x @ decoded.T, 0.01)
            for layout in ggml.layouts:
                if (first := ggml.product(layout, format, q.parts["codes"], shape, x)) is not None:
                    first[0]()
                    check(first[1]()[:, -256:], x @ decoded.T, 0.02)
                    contestants[layout] = [ggml.product(layout, format, q.parts["codes"], shape, x)[0] for _ in copies]
            say(f"{format} {shape}, M = {tokens}", contestants)
            ggml.free()


def nf4():
    import bitsandbytes as bnb
    import torch

    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    for shape in SHAPES[: options.shapes]:
        w, x = torch.from_numpy(normal(*shape)).bfloat16(), torch.from_numpy(normal(1, shape[1])).bfloat16()
        theirs = partial(bnb.functional.quantize_4bit, w, quant_type="nf4")
        assert (theirs()[0].flatten() != kernlet.quantize(w, "nf4").parts["codes"]).float().mean() < 0.01
        say(f"NF4 quantize {shape}", {"kernlet": [partial(kernlet.quantize, w, "nf4")], "bitsandbytes": [theirs]})
        ours = layers_of(copies_of(kernlet.quantize(w, "nf4")), x)
        (codes, state), layers = theirs(), []
        for _ in ours:
            layers.append(bnb.nn.LinearNF4(shape[1], shape[0], False, torch.bfloat16, False, device="meta").eval())
            parts = {key: each.clone() for key, each in state.as_dict(packed=True).items()}
            layers[-1].weight = bnb.nn.Params4bit.from_prequantized(
                codes.clone(), parts, device="cpu", module=layers[-1]
            )
            check(layers[-1](x).float(), ours[0]().float(), 0.02)  # Its first call repacks the weight.
        say(f"NF4 {shape}, M = 1", {"kernlet": ours, "bitsandbytes": [partial(each, x) for each in layers]})


def dense():
    from threadpoolctl import threadpool_limits

    threadpool_limits(options.threads)
    for shape in SHAPES[: options.shapes]:
        w, x = normal(*shape), normal(512, shape[1])
        check(kernlet.matmul(x, w), x @ w.T, 1e-5)
        calls = {"kernlet": partial(kernlet.matmul, x, w), "OpenBLAS": partial(np.matmul, x, w.T)}
        calls["ours from NF4"] = partial(kernlet.matmul, x, kernlet.quantize(w, "nf4"))
        say(f"f32 {shape}, M = 512", {name: [call] for name, call in calls.items()})


def compress():
    """The peers run on one thread, so ours does too."""
    import zfpy
    from pysz import sz, szConfig, szErrorBoundMode

    kernlet.configure(threads=1)
    for path in sorted(options.fields.glob("*.f[36][24]")):
        shape = [int(extent) for extent in path.stem.rpartition("_")[2].split("x")]
        field = np.fromfile(path, "float" + path.suffix[2:]).reshape(shape)
        if field.max() > 1e30:  # Neither peer knows fill values.
            continue
        field = np.concatenate([field] * (16_000_000 // field.nbytes))
        bound, config = 1e-3 * float(np.ptp(field)), szConfig()
        config.errorBoundMode, config.absErrorBound = szErrorBoundMode.ABS, bound
        packers = {
            "kernlet": partial(kernlet.compress, field, abs=bound),
            "SZ3": lambda field=field, config=config: sz.compress(field, config)[0],
            "zfp": partial(zfpy.compress_numpy, field, tolerance=bound),
        }
        streams = {name: pack() for name, pack in packers.items()}
        unpackers = {
            "kernlet": partial(kernlet.decompress, streams["kernlet"]),
            "SZ3": lambda given=(streams["SZ3"], field.dtype.type, field.shape): sz.decompress(*given)[0],
            "zfp": partial(zfpy.decompress_numpy, streams["zfp"]),
        }
        assert all(np.abs(unpack() - field).max() <= bound * 1.001 for unpack in unpackers.values())
        say(f"compress {path.stem}, {field.nbytes / 1e6:.1f} MB", {name: [each] for name, each in packers.items()})
        say("  decompress", {name: [each] for name, each in unpackers.items()})
    kernlet.configure(threads=options.threads)


def random_sparse(size, density):
    import scipy.sparse

    return scipy.sparse.random_array((size, size), density=density, format="csr", dtype=np.float32, rng=RANDOM)


def sparse():
    """SciPy runs on one thread, so ours does too."""
    kernlet.configure(threads=1)
    for size, density in ((4096, 0.1), (4096, 0.02), (50_000, 0.0004)):
        a = random_sparse(size, density)
        for columns in (1, 32, 512):
            b = normal(size, columns)
            check(kernlet.spmm(a, b), a @ b, 1e-5)
            contestants = {"kernlet": [partial(kernlet.spmm, a, b)], "SciPy": [partial(a.dot, b)]}
            say(f"SpMM {size}, density {density}, N = {columns}", contestants)
    kernlet.configure(threads=options.threads)


def scaling():
    import torch

    import kernlet.torch as kt

    w, x, a, b = normal(14336, 4096), normal(512, 4096), random_sparse(4096, 0.1), normal(4096, 512)
    q, parameter = kernlet.quantize(w, "q4_0"), torch.nn.Parameter(torch.from_numpy(w[:4096].copy()))
    parameter.grad, room = parameter.detach().clone(), torch.empty(w.nbytes * 2, dtype=torch.uint8)
    calls = {
        "f32 matmul, M = 512": [partial(kernlet.matmul, x, w)],
        "q4_0 matmul, M = 64": layers_of([q], x[:64], x_format="q8_0"),
        "q4_0 matmul, M = 1": layers_of(copies_of(q), x[:1], x_format="q8_0"),
        "NF4 quantize": [partial(kernlet.quantize, w, "nf4")],
        "compress": [partial(kt.compress, torch.from_numpy(w), room, abs=0.01)],
        "SpMM": [partial(kernlet.spmm, a, b)],
        "SDDMM": [partial(kernlet.sddmm, b, b, a)],
        "AdamW8bit, 2^24 values": [kt.optim.AdamW8bit([parameter]).step],
    }
    counts = [count for count in (1, 2, 4, 8, 16) if count <= options.threads]

    def on_threads(count, call):
        if current != [count]:
            kernlet.configure(threads=count)
            current[:] = [count]
        call()

    current = []
    for title, own in calls.items():
        times = milliseconds({count: [partial(on_threads, count, call) for call in own] for count in counts})
        print(
            f"{title}: {times[1]:.3g} ms;",
            *(f"{count}: {times[1] / times[count]:.2f}x" for count in counts[1:]),
            flush=True,
        )


PARTS = {each.__name__: each for each in (gguf, nf4, dense, compress, sparse, scaling)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="+", choices=PARTS)
parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--rest", type=float, default=0.02, help="seconds before each turn")
parser.add_argument("--shapes", type=int, default=len(SHAPES), help="only the first so many")
parser.add_argument("--ggml", type=Path, help="the folder of libggml-cpu.so, for gguf")
parser.add_argument("--fields", type=Path, help="a folder of raw fields named as NAME_41x128x128.f32, for compress")
options = parser.parse_args()
kernlet.configure(threads=options.threads)
for part in options.parts:
    PARTS[part]()
