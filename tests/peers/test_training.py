"""Fine-tuning on the CPU, and optimizer state beside bitsandbytes'. The Python package must be installed."""

import copy
import io
import statistics
from contextlib import nullcontext
from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernlet.torch as kt
from kernlet.transformers import KernletConfig

TEXT = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, STOP, LENGTH = 24, 21, 64


def fine_tune(make, context, saved=None):
    torch.manual_seed(0)
    config = KernletConfig("nf4", nested=True)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, quantization_config=config, dtype=torch.float32, use_cache=False
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    optimizer = make([each for each in model.parameters() if each.requires_grad], lr=5e-4)
    pieces = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.unfold(1, LENGTH, LENGTH)
    if saved:
        adapter, state = torch.load(io.BytesIO(saved))
        peft.set_peft_model_state_dict(model, adapter)
        optimizer.load_state_dict(state)
    losses, file = [], io.BytesIO()
    for step in range(STOP if saved else 0, STEPS):
        if step == STOP:
            torch.save((peft.get_peft_model_state_dict(model), optimizer.state_dict()), file)
        with context():
            loss = model(pieces[:, step % 12], labels=pieces[:, step % 12]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, file.getvalue()


def test_qlora_ends_at_the_loss_of_32_bits_and_resumes():
    def compressed():
        return kt.compressed_activations(min_values=4096)

    exact, _ = fine_tune(torch.optim.AdamW, nullcontext)
    ours, saved = fine_tune(kt.optim.AdamW8bit, compressed)
    first, wanted, got = (statistics.mean(each) for each in (exact[:12], exact[12:], ours[12:]))
    print(f"loss: first pass {first:.4f}; second {wanted:.4f} with 32 bits, {got:.4f} with 8 and compression")
    print(f"last step: {exact[-1]:.4f}, {ours[-1]:.4f}")
    assert wanted < 0.9 * first
    assert got == pytest.approx(wanted, rel=0.02)
    assert fine_tune(kt.optim.AdamW8bit, compressed, saved)[0] == ours[STOP:]


@pytest.mark.parametrize(
    ("name", "options", "ours_first"),
    [("AdamW8bit", {}, True), ("AdamW8bit", {}, False), ("Lion8bit", {}, False), ("SGD8bit", {"momentum": 0.9}, False)],
)
def test_one_optimizer_goes_on_from_the_others_state(name, options, ours_first):
    torch.manual_seed(0)
    start, gradients = torch.randn(3, 2000), torch.randn(4, 3, 2000)
    parameters = [torch.nn.Parameter(start.clone()) for _ in range(2)]
    libraries = (kt.optim, bnb.optim) if ours_first else (bnb.optim, kt.optim)
    first, second = (
        getattr(each, name)([p], lr=0.01, **options) for each, p in zip(libraries, parameters, strict=True)
    )
    for gradient in gradients[:3]:
        parameters[0].grad = gradient.clone()
        first.step()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for parameter, optimizer in zip(parameters, (first, second), strict=True):
        parameter.data, parameter.grad = start.clone(), gradients[3].clone()
        optimizer.step()
    assert (parameters[0] - parameters[1]).norm() < 0.01 * (parameters[0] - start).norm()
