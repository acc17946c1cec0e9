"""Times a decoding step of transformers' models, with random weights. See docs/reference/benchmarks.md.

One block is compiled, every layer runs that code, and the whole step is captured as a CUDA graph.
"""

import argparse
import copy
import inspect
import statistics
import tempfile

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel, Qwen3MoeConfig

import kernlet.torch as kt
from kernlet.transformers import KernletConfig

CONFIGS = {
    "llama": lambda layers: LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=layers
    ),
    "qwen": lambda layers: Qwen3MoeConfig(head_dim=128, num_hidden_layers=layers),
}
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
CONTEXT = 128
ROUNDS, STEPS = 5, 20


class LayerCache:
    """A static cache of one layer, whose last place each step writes."""

    def __init__(self, shape):
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16) for _ in range(2))
        self.place = torch.tensor([CONTEXT - 1])

    def update(self, keys, values, *_, **__):
        return self.keys.index_copy_(2, self.place, keys), self.values.index_copy_(2, self.place, values)


@torch.compile(fullgraph=True, dynamic=False)
def block(layer, hidden, mask, rotation, cache):
    return layer(hidden, attention_mask=mask, position_embeddings=rotation, **{CACHE: cache})


def step_of(model, batch):
    base, config = model.model, model.config
    caches = [LayerCache((batch, config.num_key_value_heads, CONTEXT, config.head_dim)) for _ in base.layers]
    tokens = torch.randint(config.vocab_size, (batch, 1), generator=torch.Generator(model.device).manual_seed(0))
    mask = torch.ones(batch, 1, 1, CONTEXT, dtype=torch.bool)
    rotation = base.rotary_emb(base.embed_tokens(tokens), torch.full_like(tokens, CONTEXT - 1))
    for layer in base.layers:
        layer.self_attn.layer_idx = 0  # Otherwise each layer would be compiled anew.

    def step():
        hidden = base.embed_tokens(tokens)
        for layer, cache in zip(base.layers, caches, strict=True):
            hidden = block(layer, hidden, mask, rotation, cache)
        return model.lm_head(base.norm(hidden)).argmax(-1)

    return step


def tokens_per_second(step, batch):
    wanted, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chosen = step()
    times = []
    for _ in range(ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(STEPS):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    assert torch.equal(chosen, wanted)
    return 1e3 * batch * STEPS / statistics.median(times)


def with_bitsandbytes(model):
    from bitsandbytes.nn import LinearNF4, Params4bit

    for module in list(model.model.layers.modules()):
        for name, layer in module.named_children():
            if type(layer) is nn.Linear:
                new = LinearNF4(layer.in_features, layer.out_features, False, torch.bfloat16, False, device="meta")
                new.weight = Params4bit(layer.weight.data, False, compress_statistics=False, quant_type="nf4")
                setattr(module, name, new.to(model.device))
    return model


def contestant(model, name):
    """`name` is bitsandbytes, a format of kernlet's, or bf16 with the name of transformers' path for experts."""
    if name.startswith("bf16"):
        if path := name.partition(":")[2]:
            model.set_experts_implementation(path)
        return model
    shared = {id(each): each for each in model.parameters()}
    own = copy.deepcopy(model, shared)
    return with_bitsandbytes(own) if name == "bitsandbytes" else kt.quantize_model(own, name)


def megabytes(model):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e6


def loading_peak(model, name):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loaded = AutoModelForCausalLM.from_pretrained(
            folder, device_map="cuda", quantization_config=KernletConfig(name)
        )
    peak = (torch.cuda.max_memory_allocated() - before) / 1e6
    print(f"bf16 is {megabytes(model):.0f} MB. {name} is {megabytes(loaded):.0f} MB, and {peak:.0f} while it loads.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("contestants", nargs="+", help="such as bf16, bf16:grouped_mm, bitsandbytes or nf4")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batches", type=int, nargs="+", default=(1, 16))
    parser.add_argument("--loading", action="store_true", help="measure the memory of from_pretrained instead")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            CONFIGS[arguments.model](arguments.layers), dtype=torch.bfloat16
        ).eval()
    for name in arguments.contestants:
        if arguments.loading:
            loading_peak(model, name)
            continue
        own = contestant(model, name)
        for batch in arguments.batches:
            torch.compiler.reset()
            with torch.device("cuda"):
                step = step_of(own, batch)
            print(f"{name}, {megabytes(own):.0f} MB, batch {batch}: {tokens_per_second(step, batch):.0f} tokens/s")


with torch.no_grad():
    main()
