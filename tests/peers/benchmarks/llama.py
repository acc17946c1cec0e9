"""Times transformers' Llama, with random weights, in bf16, with bitsandbytes' NF4 and with kernlet's.

The Python package must be installed. All three get the same cache and the same settings of the compiler.
"""

import argparse
import gc
import statistics
import tempfile
import time

import bitsandbytes as bnb
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, StaticCache

import kernlet.torch as kt
from kernlet.transformers import KernletConfig

SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256},
    "tiny": {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 1024},
}
CONFIGS = {
    "bf16": None,
    "bitsandbytes": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"),
    "kernlet": KernletConfig("nf4"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="8b")
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--device", default="cuda")
parser.add_argument("--steps", type=int, default=32)
parser.add_argument("--no-compile", action="store_true")
options = parser.parse_args()
ON_GPU = options.device.startswith("cuda")


def seconds_of(call, repeats, rounds=5):
    """The median round's time for one call, after a round to warm up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


def tokens_a_second(model, forward, batch):
    cache = StaticCache(config=model.config, max_cache_len=128 + 6 * options.steps)
    tokens = torch.ones(batch, 128, dtype=torch.int64, device=options.device)
    model(tokens, cache=cache)
    token = tokens[:, :1].clone()

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        token.copy_(forward(token, cache=cache).logits.argmax(-1))

    return batch / seconds_of(step, options.steps)


def measure(model, prompt):
    forwards = {"eager": model.forward}
    if not options.no_compile:
        forwards["graphs"] = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
    figures = {
        f"tokens/s, {mode}, batch {batch}": tokens_a_second(model, forward, batch)
        for mode, forward in forwards.items()
        for batch in (1, 16)
    }
    figures["ms, prompt of 2048"] = 1e3 * seconds_of(lambda: model(prompt, logits_to_keep=1), 1)
    if ON_GPU:
        figures["peak MB"] = torch.cuda.max_memory_allocated() / 1e6
    return figures


def layer_microseconds(library):
    """The layer is so small that the host sets the pace."""
    layer = library.LinearNF4(64, 16, False, torch.bfloat16).to(options.device)
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=options.device)
    return 1e6 * seconds_of(lambda: layer(x), 2000)


with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=options.layers, num_key_value_heads=8, **SHAPES[options.shape])
    with torch.device(options.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        prompt = torch.randint(config.vocab_size, (1, 2048))
    columns, logits = {}, {}
    for name, quantization in CONFIGS.items():
        torch.compiler.reset()
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map=options.device, quantization_config=quantization
        )
        logits[name] = model(prompt[:, :16]).logits.float().cpu()
        columns[name] = measure(model, prompt)
        del model

    print(f"{'':28}", *(f"{name:>13}" for name in columns))
    for figure in columns["kernlet"]:
        print(f"{figure:28}", *(f"{column[figure]:13.1f}" for column in columns.values()))
    print(f"{'us, an eager layer':42}", *(f"{layer_microseconds(each):13.1f}" for each in (bnb.nn, kt)))
    for name in ("bitsandbytes", "bf16"):
        print(f"logits from those of {name}: {(logits['kernlet'] - logits[name]).norm() / logits[name].norm():.2g}")
