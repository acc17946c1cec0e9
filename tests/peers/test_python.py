"""kernlet.torch beside bitsandbytes, on the CPU. The Python package must be installed."""

from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import kernlet.torch as kt
from kernlet.transformers import KernletConfig, from_pretrained

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
THEIRS = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)


def load(folder, config=None, dtype="auto"):
    options = {"quantization_config": config} if config else {}  # None would clear the folder's own.
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=dtype, **options)


@torch.no_grad()
def perplexity(model, folder, tokens=512):
    ids = AutoTokenizer.from_pretrained(folder)(" ".join(TEXT.split()), return_tensors="pt").input_ids[:, :tokens]
    return float(model(ids, labels=ids).loss.exp())


def test_nf4_has_their_perplexity_and_generates(smollm):
    ours = load(smollm, KernletConfig("nf4", search=False))
    found = [perplexity(model, smollm) for model in (ours, load(smollm, THEIRS), load(smollm))]
    print("perplexity: kernlet {:.4f}, bitsandbytes {:.4f}, bf16 {:.4f}".format(*found))
    assert found[0] == pytest.approx(found[1], rel=0.01)
    assert found[0] != pytest.approx(found[2], rel=0.01)

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(ours.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


def test_saved_models_pass_both_ways(smollm, tmp_path):
    """In f32, where the rounding of sums cannot hide a wrong weight."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    theirs = load(smollm, config, torch.float32)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="50MB")
    ours = from_pretrained(tmp_path / "theirs")
    wanted = perplexity(theirs, smollm, 64)
    assert perplexity(ours, smollm, 64) == pytest.approx(wanted, rel=1e-4)
    ours.config.quantization_config = config
    ours.save_pretrained(tmp_path / "ours")
    assert perplexity(load(tmp_path / "ours"), smollm, 64) == wanted


def test_they_load_a_model_with_merged_layers(smollm, tmp_path):
    model = load(smollm, KernletConfig("nf4"), torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).merge_and_unload()
    model.config.quantization_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model.save_pretrained(tmp_path)
    assert perplexity(load(tmp_path), smollm, 64) == pytest.approx(perplexity(model, smollm, 64), rel=1e-4)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("format", ["nf4", "fp4"])
@torch.no_grad()
def test_a_4_bit_layers_state_passes_both_ways(format, nested):
    x, settings = torch.randn(5, 192), {"compress_statistics": nested, "quant_type": format}
    theirs, ours = bnb.nn.Linear4bit(192, 40, **settings).to("cpu"), kt.Linear4bit(192, 40, **settings).to("cpu")

    state = ours.state_dict()
    bias = state.pop("bias")
    weight = bnb.nn.Params4bit.from_prequantized(state.pop("weight"), state, device="cpu")
    torch.testing.assert_close(ours(x), x @ bnb.functional.dequantize_4bit(weight.data, weight.quant_state).T + bias)

    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


@torch.no_grad()
def test_an_8_bit_layers_state_passes_both_ways():
    """On the CPU bitsandbytes' product differs from its GPU's, so the decoded weights are compared."""
    for loads_theirs in (True, False):
        theirs, ours = (each.Linear8bitLt(192, 40, False, has_fp16_weights=False).to("cpu") for each in (bnb.nn, kt))
        (ours if loads_theirs else theirs).load_state_dict((theirs if loads_theirs else ours).state_dict())
        wanted = bnb.functional.int8_vectorwise_dequant(theirs.weight.data, theirs.weight.SCB)
        assert torch.equal(kt.dequantize(ours.quantized(), torch.float32), wanted)
