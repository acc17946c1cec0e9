"""Tables, ratios and the chart, from measured cells."""

from collections import defaultdict
from statistics import geometric_mean

# Ours, and the peers that each is compared with. The fastest of those counts in each cell.
RIVALS = {
    "int4_grouped": ("torch int4", "humming int4"),
    "nf4": ("bitsandbytes NF4",),
    "int8 by int8": ("cuBLASLt int8",),
    "fp8_e4m3 by FP8": ("cuBLASLt FP8",),
    "fp8_e4m3 by FP8, blocks": ("cuBLASLt FP8, blocks",),
    "int8 LLM.int8": ("bitsandbytes LLM.int8",),
}
CHARTED = {
    "int4_grouped": ("kernlet int4", "#0b5cad", "-"),
    "nf4": ("kernlet NF4", "#2e9e6b", "-"),
    "humming int4": ("humming int4", "#8a5fbf", "--"),
    "torch int4": ("PyTorch int4", "#d9822b", "--"),
    "bitsandbytes NF4": ("bitsandbytes NF4", "#c23b3b", "--"),
}


def by_row(cells):
    rows = defaultdict(dict)
    for cell in cells:
        rows[cell["dtype"], cell["n"], cell["k"], cell["name"]][cell["m"]] = cell
    return rows


def print_table(cells):
    rows = by_row(cells)
    print("Microseconds by M: chained/alone, or alone.")
    for (dtype, n, k, name), row in rows.items():
        times = (
            f"{m}: " + "/".join(f"{cell[mode]:.1f}" for mode in ("chained", "alone") if mode in cell)
            for m, cell in row.items()
        )
        print(f"{dtype:8} {n:5}x{k:<5} {name:24}", "  ".join(times))

    ratios = defaultdict(list)
    for (dtype, n, k, name), row in rows.items():
        if not any("chained" in cell for cell in row.values()):
            continue
        for rivals in {RIVALS.get(name, ("cuBLAS",)), ("cuBLAS",)}:
            for m, cell in row.items():
                theirs = [rows.get((dtype, n, k, rival), {}).get(m) for rival in rivals]
                if any(theirs):
                    ratios[name, " or ".join(rivals), m].append(
                        min(each["alone"] for each in theirs if each) / cell["alone"]
                    )
    print("\nTimes as fast, alone, by M: the geometric mean over shapes and types, and the lowest.")
    lines = defaultdict(list)
    for (name, rivals, m), values in sorted(ratios.items()):
        lines[name, rivals].append(f"{m}: {geometric_mean(values):.2f} ({min(values):.2f})")
    for (name, rivals), line in lines.items():
        print(f"{name:24} {rivals:28}", "  ".join(line))


def print_cliffs(cells):
    """For each format, the calls that take longest beside one whose every dimension is at least as large."""
    for name in dict.fromkeys(cell["name"] for cell in cells):
        own = [cell for cell in cells if cell["name"] == name]
        cliffs = []
        for cell in own:
            larger = (other for other in own if all(other[axis] >= cell[axis] for axis in "mnk"))
            best = min(larger, key=lambda other: other["chained"])
            cliffs.append(
                (cell["chained"] / best["chained"], *([each[axis] for axis in "mnk"] for each in (cell, best)))
            )
        cliffs.sort(reverse=True)
        worst = "; ".join(f"{ratio:.2f} for {small} beside {large}" for ratio, small, large in cliffs[:3])
        print(f"{name}: {sum(cliff[0] > 1.25 for cliff in cliffs)} of {len(own)} calls above 1.25. The worst: {worst}")


def draw_chart(cells, path):
    import matplotlib.pyplot as plt

    rows = by_row(cell for cell in cells if cell["dtype"] == "bfloat16")
    shapes = [key[:3] for key in rows if key[3] == "cuBLAS"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kernlet", "font.size": 9})
    figure, panels = plt.subplots(1, len(shapes), figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, shape in zip(panels, shapes, strict=True):
        base = rows[*shape, "cuBLAS"]
        panel.axhline(1, color="grey", linewidth=0.8)
        for name, (label, colour, style) in CHARTED.items():
            if row := rows.get((*shape, name)):
                ratios = [base[m]["alone"] / cell["alone"] for m, cell in row.items()]
                panel.plot(range(len(row)), ratios, style, color=colour, label=label, marker=".")
        panel.set(
            title=f"N={shape[1]}, K={shape[2]}",
            xlabel="M",
            ylim=(0, 4),
            xticks=range(len(base)),
            xticklabels=list(base),
        )
    panels[0].set_ylabel("Times as fast as cuBLAS bf16, alone")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(CHARTED), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
