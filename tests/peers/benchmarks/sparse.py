"""Times kernlet's sparse products and attention beside its peers' in one process. See docs/reference/benchmarks.md."""

import argparse
import json
import re
from pathlib import Path

# Microseconds for Magicube's SpMM at V = 8 and 8 bits on the same case and kind of card, from a run of its own.
MAGICUBE = {0.7: 714, 0.9: 257, 0.98: 78.3}
CHARTED = {
    "int8": ("kernlet int8, V=8", "tab:blue", "-"),
    "f16": ("kernlet f16, V=8", "tab:green", "-"),
    "Magicube": ("Magicube int8, V=8", "tab:orange", "-"),
    "cuSPARSE": ("cuSPARSE f16, CSR", "tab:red", "-"),
    "cuBLASLt int8": ("dense int8", "grey", "--"),
    "cuBLAS f16": ("dense f16", "black", "--"),
}


def measure_cells(arguments):
    import sparse_csr as csr
    import sparse_layers
    import sparse_measure as measure
    import torch
    from binding import Library

    torch.cuda.set_stream(torch.cuda.Stream())
    library = Library()
    with torch.no_grad(), arguments.results.open("x") as results:
        of_csr = (csr.csr, csr.other_types, csr.sampled)
        for part in (*of_csr, measure.vectors, measure.two_of_four, sparse_layers.layers, measure.attention):
            for cell in part(library, arguments.every_kernel) if re.search(arguments.only, part.__name__) else ():
                print(json.dumps({"part": part.__name__, **cell}), file=results, flush=True)


def draw_chart(cells, path):
    import matplotlib.pyplot as plt

    times = {name: {} for name in CHARTED} | {"Magicube": MAGICUBE}
    for cell in cells:
        if cell["part"] == "vectors" and cell["name"] in times:
            times[cell["name"]][cell["case"]] = cell["us"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kernlet", "font.size": 9})
    figure, panel = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for name, (label, colour, style) in CHARTED.items():
        marker = "" if style == "--" else "."
        panel.plot(
            [1 - each for each in times[name]], times[name].values(), style, c=colour, label=label, marker=marker
        )
    panel.set(xscale="log", yscale="log", xlabel="Sparsity", ylabel="Microseconds", title="SpMM, M = K = N = 4096")
    panel.set_xticks([1 - each for each in times["int8"]], [f"{each:.0%}" for each in times["int8"]])
    panel.set_xticks([], minor=True)
    panel.yaxis.set_major_formatter("{x:g}")
    panel.invert_xaxis()
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path, help="a JSON line for each cell; measured unless it exists")
parser.add_argument(
    "--only",
    default="",
    help="a pattern for the parts: csr, other_types, sampled, vectors, two_of_four, layers and attention",
)
parser.add_argument("--every-kernel", action="store_true", help="also time each of ours that uses the tensor cores")
parser.add_argument("--chart", type=Path, help="an SVG file to draw")
arguments = parser.parse_args()

if not arguments.results.exists():
    measure_cells(arguments)
cells = [json.loads(line) for line in arguments.results.read_text().splitlines()]
for cell in cells:
    print(f"{cell['part']} | {cell['case']} | {cell['name']} | {cell['us']:.1f} us | error {cell['error']:.1e}")
if arguments.chart:
    draw_chart(cells, arguments.chart)
