"""The sparse transformer of Magicube's paper, end to end, beside the dense model in PyTorch.

It classifies a sequence of bytes. Each layer attends over a fixed random mask of 8 x 1 vectors. The weights are random,
so the program checks each sparse model against the dense one with the same mask, and then times them.
"""

import argparse
import functools
import statistics
import time

import torch
from torch import nn

import kernlet
import kernlet.torch as kt

HEAD_SIZE = 64


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        width = heads * HEAD_SIZE
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x, attend):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(*qkv).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Classifier(nn.Module):
    def __init__(self, length, heads, layers):
        super().__init__()
        width = heads * HEAD_SIZE
        self.tokens, self.positions = nn.Embedding(257, width), nn.Parameter(torch.randn(length, width))
        self.blocks = nn.ModuleList(Block(heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 2)

    def forward(self, tokens, attend):
        """Returns the logits, and the last hidden states."""
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return self.head(self.norm(x).mean(1)), x


def quantized_rows(x, bits):
    """Returns codes in int8, and a scale for each row. An H100 multiplies no narrower integers."""
    scales = x.abs().amax(-1).float().clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return (x / scales[..., None]).round().to(torch.int8), scales


def in_three_steps(q, k, v, mask, probability_bits, bits):
    """SDDMM, softmax and SpMM on integers, as in the paper."""
    (q, q_scales), (k, k_scales), (v, v_scales) = (quantized_rows(each, bits) for each in (q, k, v))
    scores = kt.sddmm(q, k, mask, scale=HEAD_SIZE**-0.5, a_scales=q_scales, b_scales=k_scales, dtype=torch.float16)
    p = kt.sparse_softmax(scores, column_factors=v_scales, dtype=torch.uint8)
    if probability_bits == 4:  # 255 is 15 times 17.
        codes = (p.values.clamp(max=247) + 8) // 17
        p = kernlet.Sparse(p.shape, p.offsets, p.indices, codes, 17 * p.scales, p.vector_length)
    return kt.spmm(p, v, dtype=torch.float16)


def precisions(mask):
    """The paper names them by the bits of the probabilities, and then those of q, k and v. The first two are fused."""
    yield "f16", functools.partial(kt.sparse_attention, mask=mask)
    yield "16b-8b", functools.partial(kt.sparse_attention, mask=mask, bits=8)
    for probability_bits, bits in ((8, 8), (8, 4), (4, 4)):
        attend = functools.partial(in_three_steps, mask=mask, probability_bits=probability_bits, bits=bits)
        yield f"{probability_bits}b-{bits}b", attend


def milliseconds(run, device):
    """The median of 11 runs. On a GPU they are replays of a graph."""
    run()
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    times = []
    for _ in range(11):
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def compare(options, length, sparsity):
    device = options.device
    model = Classifier(length, options.heads, options.layers).to(device, torch.float16)
    tokens = torch.randint(257, (options.batch, length), device=device)
    seen = (torch.rand(length // 8, length, device=device) >= sparsity).repeat_interleave(8, 0)
    vectors = kernlet.to_sparse(seen, vector_length=8)
    mask = kernlet.Sparse(vectors.shape, vectors.offsets, vectors.indices, vector_length=8)  # Every vector is full.

    dense = nn.functional.scaled_dot_product_attention
    wanted = model(tokens, functools.partial(dense, attn_mask=seen))[1].float()
    dense_time = milliseconds(functools.partial(model, tokens, dense), device)
    print(f"{length} tokens, sparsity {sparsity}: dense with no mask {dense_time:.2f} ms")
    for name, attend in precisions(mask):
        error = (model(tokens, attend)[1] - wanted).norm() / wanted.norm()
        own = milliseconds(functools.partial(model, tokens, attend), device)
        print(f"  {name:7} {own:7.2f} ms, {dense_time / own:.2f} times as fast, error {error:.1e}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--length", type=int, nargs="+", default=[4096, 8192], help="multiples of 8")
parser.add_argument("--sparsity", type=float, nargs="+", default=[0.9, 0.95])
parser.add_argument("--heads", type=int, default=4, help="the paper has 4 and 8")
parser.add_argument("--batch", type=int, default=2, help="the paper has 2 and 8")
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()
torch.manual_seed(0)
with torch.no_grad():
    for each_length in arguments.length:
        for each_sparsity in arguments.sparsity:
            compare(arguments, each_length, each_sparsity)
