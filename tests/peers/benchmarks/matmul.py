"""Times kernlet's products beside its peers' in one process, and checks them. See docs/reference/benchmarks.md."""

import argparse
import json
import re
from pathlib import Path

import matmul_report as report


def measure_cells(arguments):
    import matmul_measure as measure
    import torch
    from binding import Library

    torch.cuda.set_stream(torch.cuda.Stream())
    library = Library()
    wanted = re.compile(arguments.only).search
    dtypes = [getattr(torch, name) for name in arguments.dtypes]
    with torch.no_grad(), arguments.results.open("x") as results:
        if arguments.cliffs:
            cells = measure.sweep(library, wanted)
        else:
            cells = measure.turns(library, dtypes) if arguments.turns else measure.table(library, dtypes, wanted)
        for cell in cells:
            print(json.dumps(cell), file=results, flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path, help="a JSON line for each cell; measured unless it exists")
parser.add_argument("--only", default="", help="a pattern for the contestants' names")
parser.add_argument("--dtypes", nargs="+", choices=("bfloat16", "float16"), default=("bfloat16", "float16"))
parser.add_argument("--cliffs", action="store_true", help="sweep our kernels over real models' sizes instead")
parser.add_argument("--turns", action="store_true", help="time only dense M = 4096, in turns with cuBLAS")
parser.add_argument("--chart", type=Path, help="an SVG file to draw")
arguments = parser.parse_args()

if not arguments.results.exists():
    measure_cells(arguments)
cells = [json.loads(line) for line in arguments.results.read_text().splitlines()]
(report.print_cliffs if arguments.cliffs else report.print_table)(cells)
if arguments.chart:
    report.draw_chart(cells, arguments.chart)
