"""Folders both ways between the command and transformers with bitsandbytes, on the CPU."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

TOKENS = torch.arange(5, 17).reshape(1, -1)


def config_for(name, dtype, nested=False):
    if name == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=name, bnb_4bit_use_double_quant=nested, bnb_4bit_compute_dtype=dtype
    )


def load(folder, kind=AutoModelForCausalLM, **options):
    model, loading = kind.from_pretrained(folder, device_map="cpu", output_loading_info=True, **options)
    assert not loading["missing_keys"]
    assert not [key for key in loading["unexpected_keys"] if not key.endswith("attn.bias")]
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    options = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **options).logits.float()


def distance(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(("name", "nested"), [("nf4", False), ("nf4", True), ("fp4", False), ("int8", False)])
def test_our_folder_gives_the_logits_of_their_own(kernlet, smollm, tmp_path, name, nested):
    kernlet("quantize", smollm, tmp_path / "ours", "--format", name, "--no-search", *(["--nested"] if nested else []))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert tokenizer.chat_template
    tokens = tokenizer("The quick brown fox jumps over the lazy dog, and runs home.", return_tensors="pt").input_ids
    ours = load(tmp_path / "ours")
    theirs = load(smollm, quantization_config=config_for(name, torch.bfloat16, nested))
    pairs = [(a.data, b.data) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True)]
    differing = sum(int((a != b).sum()) for a, b in pairs) / sum(a.numel() for a, _ in pairs)
    apart = distance(logits(ours, tokens), logits(theirs, tokens))
    loss = distance(logits(theirs, tokens), logits(load(smollm), tokens))
    print(f"{name}, nested {nested}: {differing:.2g} of bytes differ; logits {apart:.2g} apart, loss {loss:.2g}")
    # Its CPU encoder has other FP4 thresholds than its GPU encoder, and sums the nested mean in another order.
    assert apart <= (loss / 2 if nested or name == "fp4" else 0)


@pytest.mark.parametrize("name", ["nf4", "fp4", "int8"])
def test_their_shards_decode_as_they_decode_them(kernlet, smollm, tmp_path, name):
    import bitsandbytes.functional as bnb

    load(smollm, quantization_config=config_for(name, torch.bfloat16, True)).save_pretrained(
        tmp_path / "theirs", max_shard_size="50MB"
    )
    assert kernlet("inspect", tmp_path / "theirs")["shards"] > 1
    kernlet("dequantize", tmp_path / "theirs", tmp_path / "back")
    back = load(tmp_path / "back")
    assert not hasattr(back.config, "quantization_config")
    layers = [(key, each) for key, each in load(tmp_path / "theirs").named_modules() if key.endswith("_proj")]
    assert len(layers) == 210
    for key, layer in layers:
        if name == "int8":
            wanted = bnb.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB).bfloat16()
        else:
            wanted = bnb.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert torch.equal(back.get_submodule(key).weight, wanted), key


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
    ],
)
def test_other_architectures_go_both_ways(kernlet, download, tmp_path, model, kind):
    folder, kind = download(model), getattr(transformers, kind)
    kernlet("quantize", folder, tmp_path / "ours", "--format", "nf4")
    ours = logits(load(tmp_path / "ours", kind))
    assert distance(ours, logits(load(folder, kind, quantization_config=config_for("nf4", torch.float32)))) < 2e-3
    kernlet("dequantize", tmp_path / "ours", tmp_path / "back")
    assert distance(logits(load(tmp_path / "back", kind)), ours) < 2e-3


@pytest.mark.parametrize("architecture", ["Mixtral", "Qwen2Moe", "GptOss", "Llama"])
def test_what_is_left_alone_still_loads(kernlet, tmp_path, architecture):
    torch.manual_seed(1)
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_local_experts=4,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=64,
        tie_word_embeddings=False,
    )
    original = AutoModelForCausalLM.from_config(config).eval()
    original.save_pretrained(tmp_path / "plain")
    choices = ["--exclude", "*.0.self_attn.q_proj.weight", "--include", "lm_head.weight"]
    choices += [] if architecture == "Llama" else ["--exclude", "*.experts.*"]
    report = kernlet("quantize", tmp_path / "plain", tmp_path / "ours", "--format", "nf4", *choices)
    assert {each["name"] for each in report["tensors"]} == load_file(tmp_path / "plain/model.safetensors").keys()
    ours = load(tmp_path / "ours")
    assert type(ours.model.layers[0].self_attn.q_proj) is torch.nn.Linear
    assert type(ours.lm_head).__name__ == "Linear4bit"
    assert distance(logits(ours), logits(original)) < 0.25
