"""Random weights in each of our formats."""

import torch

import kernlet

CANDIDATE_BLOCKS = 16384


def normal(rows, columns, dtype, deviation=0.02):
    return torch.empty(rows, columns, dtype=dtype, device="cuda").normal_(0, deviation)


def encode(library, values, name, **choices):
    """A format that a GPU cannot encode gets random blocks instead, of those whose values are ordinary."""
    if name == "dense" or kernlet.formats()[name]["encoder"] == "everywhere":
        return library.quantize(values, name, **choices)
    candidates = library.allocate(values.new_empty(CANDIDATE_BLOCKS, kernlet.formats()[name]["column_multiple"]), name)
    blocks = candidates.parts[0].random_(256).view(CANDIDATE_BLOCKS, -1)
    largest = library.dequantize(candidates).abs().amax(1)
    ordinary = blocks[(largest > 0.02) & (largest < 0.2)]
    stored = library.allocate(values, name)
    wanted = stored.parts[0].view(-1, blocks.shape[1])
    torch.index_select(ordinary, 0, torch.randint(len(ordinary), (len(wanted),), device="cuda"), out=wanted)
    return stored
