"""Random weights in each of our formats."""

import torch

# The GPU has no encoder for these, so they get random bytes. Each has a block's size, and f16 values by their offset.
RANDOM_BLOCKS = {
    "q2_k": (84, {80: 2e-3, 82: 3e-3}),
    "q3_k": (110, {108: 5e-4}),
    "q4_k": (144, {0: 1e-4, 2: 7.5e-4}),
    "q5_k": (176, {0: 6.2e-5, 2: 9.6e-4}),
    "q6_k": (210, {208: 1.5e-5}),
    "iq4_nl": (18, {0: 3e-4}),
    "iq4_xs": (136, {0: 1.6e-5}),
    "mxfp4_gguf": (17, {}),
}


def normal(rows, columns, dtype, deviation=0.02):
    return torch.empty(rows, columns, dtype=dtype, device="cuda").normal_(0, deviation)


def encode(library, values, name, **choices):
    if name not in RANDOM_BLOCKS:
        return library.quantize(values, name, **choices)
    block_bytes, halves = RANDOM_BLOCKS[name]
    stored = library.allocate(values, name)
    blocks = stored.parts[0].random_(256).view(-1, block_bytes)
    for offset, value in halves.items():
        blocks[:, offset : offset + 2] = torch.tensor([value], dtype=torch.float16, device="cuda").view(torch.uint8)
    if not halves:
        blocks[:, 0] = 120  # The exponent.
    return stored
