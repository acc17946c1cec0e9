"""Times optimizers, QLoRA and compressed activations on a GPU, and trains a small Llama.

The Python package must be installed. The contestants take turns, and each figure is the median of its rounds.
See docs/reference/benchmarks.md.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

import kernlet.torch as kt
from kernlet.transformers import KernletConfig

LAYERS_OF_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
ROUNDS = 5


def llama(dtype, **sizes):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False, **sizes), dtype=dtype)


def milliseconds(steps, repeats):
    def once(step, repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / repeats

    rounds = [
        {name: once(step, repeats if index else 2) for name, step in steps.items()} for index in range(ROUNDS + 1)
    ]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in steps}


def megabytes_of(call):
    """What the call leaves allocated while its result is held, and its peak."""
    torch.cuda.reset_peak_memory_stats()
    before, _held = torch.cuda.memory_allocated(), call()
    return (torch.cuda.memory_allocated() - before) / 1e6, (torch.cuda.max_memory_allocated() - before) / 1e6


def say(title, figures):
    print(f"{title}:", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)


def optimizers():
    makers = {
        "kernlet": kt.optim.AdamW8bit,
        "paged": kt.optim.PagedAdamW8bit,
        "Lion": kt.optim.Lion8bit,
        "SGD": partial(kt.optim.SGD8bit, momentum=0.9),
        "bitsandbytes": bnb.optim.AdamW8bit,
        "fused": partial(torch.optim.AdamW, fused=True),
    }
    parameters = [torch.randn(1 << 22, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(64)]
    for each in parameters:
        each.grad = torch.randn_like(each)
    steps = {name: make(parameters).step for name, make in makers.items()}
    say("state, bytes a value", {name: megabytes_of(step)[0] * 1e6 / (1 << 28) for name, step in steps.items()})
    say("a step, ms", milliseconds(steps, 10))


def qlora():
    theirs = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    configs = {"kernlet": (KernletConfig("nf4", nested=True), kt.optim), "bitsandbytes": (theirs, bnb.optim)}
    models, optimizers, held = {}, {}, {}

    def load(name, folder):
        config, optim = configs[name]
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", quantization_config=config)
        torch.manual_seed(0)
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        models[name] = get_peft_model(model, adapter).train()
        optimizers[name] = optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], lr=1e-5)

    def step(name, tokens, updates=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = models[name](tokens, labels=tokens).loss
        loss.backward()
        if updates:
            optimizers[name].step()
        optimizers[name].zero_grad()
        return loss.detach()

    with tempfile.TemporaryDirectory() as folder:
        llama(torch.bfloat16, num_hidden_layers=4, vocab_size=1024, **LAYERS_OF_8B).save_pretrained(folder)
        held = {name: megabytes_of(partial(load, name, folder))[0] for name in configs}
    for count in (256, 2048):
        steps = {name: partial(step, name, torch.arange(count, device="cuda")[None] % 1024) for name in configs}
        say(f"{count} tokens, ms", milliseconds(steps, 4))
        say("  without the optimizer", milliseconds({name: partial(each, False) for name, each in steps.items()}, 4))
        say("  peak MB", {name: held[name] + megabytes_of(each)[1] for name, each in steps.items()})
        say("  loss", {name: float(each(False)) for name, each in steps.items()})


def activations():
    model = llama(torch.bfloat16, num_hidden_layers=4, vocab_size=32000, **LAYERS_OF_8B)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    contexts = {
        "bf16": nullcontext,
        "compressed": kt.compressed_activations,
        "offloaded": partial(kt.compressed_activations, offload=True),
    }

    def forward(name):
        with contexts[name]():
            return model(tokens, labels=tokens).loss

    def gradient(name):
        return torch.autograd.grad(forward(name), list(model.parameters()))

    def step(name):
        forward(name).backward()
        optimizer.step()
        optimizer.zero_grad()

    def dot(ones, others):
        return sum(float((one.float() * other).sum()) for one, other in zip(ones, others, strict=True))

    for batch in (1, 4):
        tokens = torch.randint(32000, (batch, 2048), device="cuda")
        say(f"{batch} x 2048 tokens, ms", milliseconds({name: partial(step, name) for name in contexts}, 2))
        say("  without the optimizer", milliseconds({name: partial(gradient, name) for name in list(contexts)[:2]}, 2))
        say("  MB saved for backward", {name: megabytes_of(partial(forward, name))[0] for name in contexts})
        say("  peak MB of a step", {name: megabytes_of(partial(step, name))[1] for name in contexts})
        exact, got = gradient("bf16"), gradient("compressed")
        print(f"  cosine: {dot(exact, got) / (dot(exact, exact) * dot(got, got)) ** 0.5:.5f}", flush=True)


def scratch():
    """On the bytes of Python's standard library."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    text = b"".join(each.read_bytes() for each in sorted(Path(os.__file__).parent.glob("*.py")))
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).cuda().unfold(0, 256, 256)
    batches = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].long().split(32)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "vocab_size": 256}

    def train(make, context, start=0, saved=None):
        model, losses = llama(torch.float32, num_hidden_layers=4, **sizes), []
        optimizer = make(model.parameters(), betas=(0.9, 0.95))
        for each, state in zip((model, optimizer), saved or (), strict=False):
            each.load_state_dict(state)
        for step in range(start, 300):
            if step == 280:
                saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 30, (300 - step) / 270)
            with context(), torch.autocast("cuda", torch.bfloat16):
                loss = model(batches[step], labels=batches[step]).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).tolist(), saved

    exact, _ = train(torch.optim.AdamW, nullcontext)
    ours, saved = train(kt.optim.AdamW8bit, kt.compressed_activations)
    resumed, _ = train(kt.optim.AdamW8bit, kt.compressed_activations, 280, saved)
    ends = {"32 bits": statistics.mean(exact[280:]), "8 bits, compressed": statistics.mean(ours[280:])}
    say(f"loss from {exact[0]:.3f} to, in the last 20 steps", ends)
    print("resuming gives the same losses:", resumed == ours[280:], flush=True)


PARTS = {each.__name__: each for each in (optimizers, qlora, activations, scratch)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="+", choices=PARTS)
if __name__ == "__main__":
    for part in parser.parse_args().parts:
        PARTS[part]()
        torch.cuda.empty_cache()
