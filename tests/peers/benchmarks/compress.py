"""Times the compressor's levels, on a GPU or beside SZ3 on one core. See docs/reference/benchmarks.md."""

import argparse
import json
import statistics
import timeit
from functools import partial
from itertools import product
from pathlib import Path

import numpy

import kernlet

SHARES = (1e-2, 1e-3, 1e-4)
LEVELS = ("fast", "high")
# The ratio on the ECHAM field at 1e-3 of its range, and GB/s to compress on an H100, from runs of their own.
GPU_PEERS = {"cuSZp": (7.28, 680), "nvCOMP Bitcomp": (5.2, 930), "cuSZ-Hi": (10.1, 92)}


def fields(folder):
    """Yields each field's name, values, and range without the fill value."""
    for path in sorted(folder.glob("*.f??")):
        shape = [int(each) for each in path.stem.split("_")[-1].split("x")]
        x = numpy.fromfile(path, f"float{path.suffix[2:]}").reshape(shape)
        yield path.stem.split("_")[0], x, float(numpy.ptp(x[x < 1e30]))


def codecs_for(x, bound):
    """Gives each codec's name its two calls."""
    from pysz import sz, szConfig, szErrorBoundMode

    config = szConfig()
    config.errorBoundMode, config.absErrorBound = szErrorBoundMode.ABS, bound
    ours = {level: (partial(kernlet.compress, x, abs=bound, level=level), kernlet.decompress) for level in LEVELS}
    return {"SZ3": (lambda: sz.compress(x, config)[0], lambda packed: sz.decompress(packed, x.dtype, x.shape))} | ours


def on_one_core(folder):
    """The codecs take turns, and each call counts with its best time."""
    kernlet.configure(threads=1)
    for (name, x, span), share in product(fields(folder), SHARES):
        codecs = codecs_for(x, share * span)
        streams = {codec: compress() for codec, (compress, _) in codecs.items()}
        runs = [run for codec, (there, back) in codecs.items() for run in (there, partial(back, streams[codec]))]
        seconds = numpy.min([[min(timeit.repeat(run, number=1, repeat=2)) for run in runs] for _ in range(60)], 0)
        for (codec, packed), rates in zip(streams.items(), x.nbytes / seconds.reshape(-1, 2) / 1e9, strict=True):
            cell = {"part": "cpu", "field": name, "share": share, "codec": codec}
            yield cell | {"ratio": x.nbytes / len(packed), "gb_per_s": rates.tolist()}


def on_a_gpu(name, arrays, bound, level):
    """Times one call for all arrays, in a graph, and checks what comes back."""
    import torch

    from kernlet._calls import Call, without_waiting
    from kernlet._compress import ANY_TYPES, compress_all_into, options_for
    from kernlet.torch._streams import queue_decompressions

    rooms = [
        each.new_empty(kernlet.worst_compressed_size(each.shape, each.dtype), dtype=torch.uint8) for each in arrays
    ]
    sizes, outputs = rooms[0].new_empty(len(rooms), dtype=torch.int64), [torch.empty_like(each) for each in arrays]

    def compress():
        call = Call()
        views = [call.view("a", each, ANY_TYPES) for each in arrays], [call.view("out", each) for each in rooms]
        with without_waiting():
            compress_all_into(call, *views, call.view("sizes", sizes), options_for(bound, None, None, None, level))

    def seconds(run):
        run()
        graph, times = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            run()
        for _ in range(9):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times)

    nbytes = sum(each.nbytes for each in arrays)
    rates = [nbytes / seconds(run) / 1e9 for run in (compress, lambda: queue_decompressions(rooms, outputs))]
    kernlet.synchronize()
    for x, y in zip(arrays, outputs, strict=True):
        assert (x - y).abs().max() <= bound if bound else torch.equal(x.view(torch.uint8), y.view(torch.uint8))
    return {"part": "gpu", "field": name, "codec": level, "ratio": nbytes / int(sizes.sum()), "gb_per_s": rates}


def gpu_cells(folder, weights):
    import torch

    def repeated(x, nbytes):
        return x.cuda().repeat(nbytes // x.nbytes, *[1] * (x.dim() - 1))

    for name, x, span in fields(folder):
        large = repeated(torch.from_numpy(x), 2 << 30)
        yield from (on_a_gpu(name, [large], 1e-3 * span, level) for level in LEVELS)
        if name == "vorticity":
            yield on_a_gpu("256 x 1 MiB", large.view(-1)[: 1 << 26].view(256, -1).unbind(), 1e-3 * span, "fast")
    if weights:
        stored = torch.from_numpy(numpy.fromfile(weights, numpy.int16, 1 << 26, offset=weights.stat().st_size % 2))
        bf16 = repeated(stored[-(1 << 22) :].view(torch.bfloat16), 2 << 30)
        yield from (on_a_gpu("bf16 weights", [bf16], 0, level) for level in LEVELS)
        yield on_a_gpu("f16 weights", [bf16.half()], 0, "high")
        yield on_a_gpu("FP8 weights", [(bf16 * 64).to(torch.float8_e4m3fn)], 0, "high")


def draw_chart(cells, path):
    import matplotlib.pyplot as plt

    chosen = [each for each in cells if each["field"] == "echam" and each.get("share", 1e-3) == 1e-3]
    points = [(each["codec"], each["part"], each["ratio"], each["gb_per_s"][0]) for each in chosen]
    plt.rcParams["svg.fonttype"], plt.rcParams["svg.hashsalt"] = "none", "kernlet"
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for codec, part, ratio, rate in points + [(name, "gpu", *figures) for name, figures in GPU_PEERS.items()]:
        is_ours = codec in LEVELS
        axes.scatter(rate, ratio, color="tab:blue" if is_ours else "grey", marker="o" if part == "gpu" else "s")
        axes.annotate(
            f"kernlet {codec}" if is_ours else codec, (rate, ratio), (0, 6), textcoords="offset points", ha="center"
        )
    axes.set(
        xscale="log",
        xlim=(0.05, 6000),
        ylim=(0, 18),
        ylabel="Ratio",
        title="ECHAM temperature within 1e-3 of its range",
    )
    axes.set_xlabel("GB/s to compress: squares on one CPU core, and circles on an H100")
    figure.savefig(path, metadata={"Date": None})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path, help="a JSON line for each cell; new ones are added")
parser.add_argument(
    "--cpu", type=Path, metavar="FIELDS", help="a folder of raw fields, named as in NAME_41x128x128.f32"
)
parser.add_argument("--gpu", type=Path, metavar="FIELDS")
parser.add_argument("--weights", type=Path, help="for --gpu: a safetensors file of bf16")
parser.add_argument("--chart", type=Path, help="an SVG file to draw")
arguments = parser.parse_args()
with arguments.results.open("a") as results:
    for measured in (
        arguments.cpu and on_one_core(arguments.cpu),
        arguments.gpu and gpu_cells(arguments.gpu, arguments.weights),
    ):
        for each in measured or ():
            print(json.dumps(each), file=results, flush=True)
if arguments.chart:
    draw_chart([json.loads(line) for line in arguments.results.read_text().splitlines()], arguments.chart)
