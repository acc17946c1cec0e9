"""Times the twins beside sm90 and cuBLAS, in one process, and checks the results. See docs/reference/benchmarks.md."""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path

from models import every_shape

FORMATS = ("int4_grouped", "nf4", "q4_0", "q4_k", "q6_k", "q8_0", "dense")
PLUGINS = ("sm90", "sm80-twin", "sm89-twin", "sm75-twin", "sm61-twin")
LARGE = ((14336, 4096), (4096, 14336))


def measure(arguments):
    import matmul_contestants as make
    import torch
    from binding import Library
    from matmul_measure import time_cell
    from weights import normal

    import kernlet
    from kernlet._contexts import context_on

    torch.cuda.set_stream(torch.cuda.Stream())
    contexts = {}
    for plugin in arguments.plugins:
        kernlet.configure(plugin=plugin, tuning="none")
        contexts[plugin] = context_on("cuda")
    library, dtype = Library(), getattr(torch, arguments.dtype)
    for rows, columns in LARGE if arguments.large else every_shape()[:: arguments.step]:
        weights = normal(rows, columns, dtype)
        for name in arguments.formats:
            if name != "dense" and columns % kernlet.formats()[name]["column_multiple"]:
                continue
            contestants = dict.fromkeys(contexts, make.ours(library, weights, name))
            if name == "dense":
                contestants["cuBLAS"] = make.cublas(weights)
            for tokens, (plugin, contestant) in itertools.product(arguments.tokens, contestants.items()):
                if plugin == "sm61-twin" and tokens > 1:
                    continue
                library.context = contexts.get(plugin, library.context)
                times = time_cell(plugin, contestant, normal(tokens, columns, dtype, 1.0), ("alone",), samples=5)
                yield {"plugin": plugin, "name": name, "n": rows, "k": columns, "m": tokens, "us": times["alone"]}


def yardstick_of(plugin, name):
    """What a twin is compared with, and the ratio that it should keep to."""
    if plugin == "sm75-twin":
        return "sm80-twin", 1.3
    if plugin == "sm61-twin":
        return "sm90", 2.5
    return ("cuBLAS", 1.1) if name == "dense" else ("sm90", 1.15)


def print_ratios(times):
    groups = defaultdict(list)
    for (plugin, name, rows, columns, tokens), own in times.items():
        other = times.get((yardstick_of(plugin, name)[0], name, rows, columns, tokens))
        if plugin.endswith("twin") and other:
            groups[plugin, tokens, name].append((own / other, rows, columns))
    print("| Twin | M | Weights | Over | Geometric mean | Within the goal | Worst |\n" + "|---" * 7 + "|")
    for (plugin, tokens, name), ratios in sorted(groups.items()):
        other, goal = yardstick_of(plugin, name)
        met, mean = sum(each[0] <= goal for each in ratios), statistics.geometric_mean(each[0] for each in ratios)
        worst = "{:.2f} at {} x {}".format(*max(ratios))
        print(f"| {plugin} | {tokens} | {name} | {other} | {mean:.2f} | {met} of {len(ratios)} | {worst} |")


def print_times(times):
    rows = defaultdict(dict)
    for (plugin, name, *_, tokens), own in times.items():
        rows[plugin, name].setdefault(tokens, []).append(f"{own:.1f}")
    counts = sorted({key[-1] for key in times})
    print(
        "| Plugin | Weights |", " | ".join(f"M = {count}" for count in counts), "|\n" + "|---" * (len(counts) + 2) + "|"
    )
    for (plugin, name), own in sorted(rows.items()):
        print(f"| {plugin} | {name} |", " | ".join(" / ".join(own.get(count, ())) for count in counts), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON line for each cell; measured unless it exists")
    parser.add_argument("--plugins", nargs="+", default=PLUGINS, help="KERNLET_PLUGIN_PATH must lead to the twins")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 16))
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--step", type=int, default=1, help="take only every so many real layers, in order of size")
    parser.add_argument("--large", action="store_true", help="take 14336 x 4096 and its transpose, and print times")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        with arguments.results.open("x") as results:
            for cell in measure(arguments):
                print(json.dumps(cell), file=results, flush=True)
    cells = map(json.loads, arguments.results.read_text().splitlines())
    times = {tuple(cell[key] for key in ("plugin", "name", "n", "k", "m")): cell["us"] for cell in cells}
    (print_times if arguments.large else print_ratios)(times)


if __name__ == "__main__":
    main()
