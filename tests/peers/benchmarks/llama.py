"""Times transformers' Llama, with random weights, in bf16, with bitsandbytes' NF4 and with kernlet's.

The Python package must be installed. All three get the same cache and the same settings of the compiler. They are all
loaded and compiled first, and then take turns, so that a change in the machine's speed falls on each alike.
"""

import argparse
import copy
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
BATCHES = (1, 16)
ROUNDS = 5
CONTEXT = 128  # Tokens in the cache before the first step.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="8b")
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--device", default="cuda")
parser.add_argument("--steps", type=int, default=32)
parser.add_argument("--no-compile", action="store_true")
options = parser.parse_args()
ON_GPU = options.device.startswith("cuda")


def seconds_of(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def decoding(model, forward, batch):
    cache = StaticCache(config=model.config, max_cache_len=CONTEXT + (ROUNDS + 1) * options.steps)
    tokens = torch.ones(batch, CONTEXT, dtype=torch.int64, device=options.device)
    model(tokens, cache=cache, logits_to_keep=1)
    token = tokens[:, :1].clone()

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        token.copy_(forward(token, cache=cache).logits.argmax(-1))

    return lambda: batch / seconds_of(step, options.steps)


def one_layer(library):
    """The layer is so small that the host sets the pace."""
    layer = library.LinearNF4(64, 16, False, torch.bfloat16).to(options.device)
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=options.device)
    return lambda: 1e6 * seconds_of(lambda: layer(x), 2000)


def trials_of(name, model, prompt):
    """By figure, a function that measures one round. Each has had a round to warm up."""
    forwards = {"eager": model.forward}
    if not options.no_compile:
        forwards["graphs"] = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
    trials = {
        f"tokens/s, {mode}, batch {batch}": decoding(model, forward, batch)
        for mode, forward in forwards.items()
        for batch in BATCHES
    }
    trials["ms, prompt of 2048"] = lambda: 1e3 * seconds_of(lambda: model(prompt, logits_to_keep=1), 1)
    if name != "bf16":
        trials["us, an eager layer"] = one_layer(kt if name == "kernlet" else bnb.nn)
    for trial in trials.values():
        trial()
    return trials


def prepare(folder):
    """The trials, the logits of a short prompt and the peak of memory in MB, each by model."""
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=options.layers, num_key_value_heads=8, **SHAPES[options.shape])
    with torch.device(options.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        prompt = torch.randint(config.vocab_size, (1, 2048))
    trials, logits, peaks = {}, {}, {}
    for name, quantization in CONFIGS.items():
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
            held_by_others = torch.cuda.memory_allocated()
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map=options.device, quantization_config=quantization, use_kernels=False
        )
        logits[name] = model(prompt[:, :16]).logits.float().cpu()
        trials[name] = trials_of(name, model, prompt)
        if ON_GPU:
            peaks[name] = (torch.cuda.max_memory_allocated() - held_by_others) / 1e6
    logits["NF4 in f32"] = copy.deepcopy(model).to(torch.float32)(prompt[:, :16]).logits.cpu()
    return trials, logits, peaks


def print_row(title, figures):
    print(f"{title:28}", *(f"{figures[name]:13.1f}" if name in figures else f"{'':13}" for name in CONFIGS), flush=True)


with torch.no_grad():
    with tempfile.TemporaryDirectory() as folder:
        trials, logits, peaks = prepare(folder)
    print(f"{'':28}", *(f"{name:>13}" for name in CONFIGS), flush=True)
    for figure in trials["kernlet"]:
        rounds = [{name: own[figure]() for name, own in trials.items() if figure in own} for _ in range(ROUNDS)]
        print_row(figure, {name: statistics.median(each[name] for each in rounds) for name in rounds[0]})
    print_row("peak MB", peaks)
    for other, theirs in logits.items():
        distances = {name: 100 * float((logits[name] - theirs).norm() / theirs.norm()) for name in CONFIGS}
        print_row(f"logits, % from {other}", distances)
