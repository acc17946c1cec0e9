"""Times the host's share of an eager layer's call at one row of input, beside nn.Linear.

The layers are so small that the GPU keeps up, and each round ends before its queue could fill. The layers take turns,
and each figure is the median of the rounds. The last column includes the wait for the GPU at the end of a round.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import kernlet
import kernlet.torch as kt

INPUTS, OUTPUTS = 256, 16
LAYERS = {
    "nn.Linear": lambda: nn.Linear(INPUTS, OUTPUTS, False),
    "nn.Linear, bias": lambda: nn.Linear(INPUTS, OUTPUTS),
    "nf4": lambda: kt.Linear(INPUTS, OUTPUTS, False, format="nf4"),
    "nf4, nested, bias": lambda: kt.Linear(INPUTS, OUTPUTS, format="nf4", nested=True),
    "int4_grouped": lambda: kt.Linear(INPUTS, OUTPUTS, False, format="int4_grouped", zero_points=True),
    "q4_k": lambda: kt.Linear(INPUTS, OUTPUTS, False, format="q4_k"),
    "q8_0": lambda: kt.Linear(INPUTS, OUTPUTS, False, format="q8_0"),
    "fp8_e4m3": lambda: kt.Linear(INPUTS, OUTPUTS, False, format="fp8_e4m3"),
    "LLM.int8 (several kernels)": lambda: kt.Linear8bitLt(INPUTS, OUTPUTS, False, False, 6.0),
}


def check(layer, x):
    w = kernlet.dequantize(layer.quantized(), "float32") if isinstance(layer, kt.Linear) else layer.weight.float()
    wanted = x.float() @ w.T + (0 if layer.bias is None else layer.bias)
    for _ in range(3):  # The first call of a layer takes another path than the later ones.
        assert (layer(x) - wanted).norm() < 0.03 * wanted.norm()


def microseconds(layer, x, calls):
    """Returns the time of a call until it is queued, and until the GPU has finished."""
    kernlet.synchronize(x)
    start = time.perf_counter()
    for _ in range(calls):
        layer(x)
    queued = time.perf_counter()
    kernlet.synchronize(x)
    return [(end - start) * 1e6 / calls for end in (queued, time.perf_counter())]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()
    torch.manual_seed(0)
    x = torch.randn(1, INPUTS, device=options.device, dtype=torch.bfloat16)
    layers = {name: make().bfloat16().to(options.device) for name, make in LAYERS.items()}
    for layer in layers.values():
        check(layer, x)
    rounds = [[microseconds(layer, x, options.calls) for layer in layers.values()] for _ in range(options.rounds)]
    print(f"{torch.cuda.get_device_name(x.device) if x.is_cuda else 'CPU'}, PyTorch {torch.__version__}")
    print(f"{'layer':28}{'host, us':>10}{'finished':>10}")
    for name, times in zip(layers, zip(*rounds, strict=True), strict=True):
        host, finished = map(statistics.median, zip(*times, strict=True))
        print(f"{name:28}{host:10.2f}{finished:10.2f}")


if __name__ == "__main__":
    main()
