"""Times every linear layer of real models, and checks the results. See docs/reference/benchmarks.md."""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path

from models import every_shape

MAIN = ("int4_grouped", "nf4", "mxfp4", "nvfp4", "q4_0", "q4_k", "q5_k", "q6_k", "q8_0", "iq4_nl", "iq4_xs")
PEERS = ("torch_int4", "humming_int4")
MOST_TORCH_TOKENS = 16  # With more it is many times slower than the others.
BYTES_PER_MICROSECOND = 3.15e6  # What an H100 reads at best.
# By tokens: the share of that speed that a product should reach, and the microseconds that it may take besides.
GOALS = {1: (0.85, 2), 16: (0.8, 3)}


def measure(arguments):
    import matmul_contestants as make
    import torch
    from binding import Library
    from matmul_measure import time_cell
    from weights import normal

    import kernlet

    torch.cuda.set_stream(torch.cuda.Stream())
    library = Library()
    for rows, columns in every_shape()[:: arguments.step]:
        weights = normal(rows, columns, torch.bfloat16)
        for name in arguments.formats:
            if name in PEERS:
                contestant = getattr(make, name)(weights)
            elif columns % kernlet.formats()[name]["column_multiple"]:
                continue
            else:
                contestant = make.ours(library, weights, name, rounds_input=arguments.round_input)
            for tokens, dtype in itertools.product(arguments.tokens, arguments.dtypes):
                if name == "torch_int4" and tokens > MOST_TORCH_TOKENS:
                    continue
                cell = {"name": name, "dtype": dtype, "n": rows, "k": columns, "m": tokens}
                cell["bytes"] = getattr(contestant.layers[0], "nbytes", 0)
                x = normal(tokens, columns, getattr(torch, dtype), 1.0)
                yield cell | time_cell(name, contestant, x, arguments.modes, samples=5)


def goal_of(cell):
    share, fixed = GOALS[cell["m"]]
    if cell["name"] in MAIN:
        return cell["bytes"] / BYTES_PER_MICROSECOND / share + fixed
    return 1.25 * (max(cell["bytes"], cell["n"] * cell["k"] * 4.5 / 8) / BYTES_PER_MICROSECOND / share + fixed)


def print_goals(cells):
    """For each format, the chained time over its goal."""
    groups = defaultdict(list)
    for cell in cells:
        if "chained" in cell and cell["m"] in GOALS:
            groups[cell["name"], cell["dtype"], cell["m"]].append(
                (cell["chained"] / goal_of(cell), cell["n"], cell["k"])
            )
    print("| Format | x | M | Layers within the goal | Geometric mean | Worst |\n|---|---|---|---|---|---|")
    for (name, dtype, tokens), ratios in groups.items():
        met, mean = sum(each[0] <= 1 for each in ratios), statistics.geometric_mean(each[0] for each in ratios)
        worst = "{:.2f} at {} x {}".format(*max(ratios))
        print(f"| {name} | {dtype} | {tokens} | {met} of {len(ratios)} | {mean:.2f} | {worst} |")


def print_peers(cells):
    """For each number of tokens, the best peer's time over that of int4, alone."""
    peers = defaultdict(list)
    for cell in cells:
        if cell["name"] in PEERS:
            peers[cell["n"], cell["k"], cell["m"]].append(cell["alone"])
    groups = defaultdict(list)
    for cell in cells:
        if cell["name"] == "int4_grouped" and "alone" in cell and (own := peers.get((cell["n"], cell["k"], cell["m"]))):
            groups[cell["m"]].append((min(own) / cell["alone"], cell["n"], cell["k"]))
    print("| M | Layers lost by over 5% | Geometric mean | Worst |\n|---|---|---|---|")
    for tokens, ratios in groups.items():
        lost, mean = sum(each[0] < 1 / 1.05 for each in ratios), statistics.geometric_mean(each[0] for each in ratios)
        print(f"| {tokens} | {lost} of {len(ratios)} | {mean:.2f} |", "{:.2f} at {} x {} |".format(*min(ratios)))


def print_times(cells):
    """For each layer, the microseconds alone, and in brackets chained."""
    columns = list(dict.fromkeys((cell["name"], cell["dtype"], cell["m"]) for cell in cells))
    rows = defaultdict(dict)
    for cell in cells:
        times = [
            form.format(cell[mode]) for mode, form in (("alone", "{:.1f}"), ("chained", "({:.1f})")) if mode in cell
        ]
        rows[cell["n"], cell["k"]][cell["name"], cell["dtype"], cell["m"]] = " ".join(times)
    print(
        "| N x K |",
        " | ".join("{} {} M={}".format(*each) for each in columns),
        "|\n" + "|---" * (len(columns) + 1) + "|",
    )
    for shape, own in rows.items():
        print("| {} x {} |".format(*shape), " | ".join(own.get(each, "") for each in columns), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON line for each cell; measured unless it exists")
    parser.add_argument("--formats", nargs="+", default=MAIN, help="ours, or " + " or ".join(PEERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=tuple(GOALS))
    parser.add_argument("--dtypes", nargs="+", choices=("bfloat16", "float16", "float32"), default=("bfloat16",))
    parser.add_argument("--modes", nargs="+", choices=("alone", "chained"), default=("alone", "chained"))
    parser.add_argument("--round-input", action="store_true", help="allow kernlet to round f32 to bf16")
    parser.add_argument("--step", type=int, default=1, help="take only every so many shapes, in order of size")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        with arguments.results.open("x") as results:
            for cell in measure(arguments):
                print(json.dumps(cell), file=results, flush=True)
    cells = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    print_times(cells)
    print()
    print_goals(cells)
    print()
    print_peers(cells)


if __name__ == "__main__":
    main()
