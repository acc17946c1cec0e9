"""The calls for whole layers, against transformers' own modules."""

import numpy as np
import pytest
import torch
import transformers
from support import distance, normal, same, wide
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import kernlet

X, W = normal(3, 64), normal(4, 6, 64, seed=1)
CHOICES = np.array([[0, 3], [2, 2], [-1, 1]])


def routed(tokens, device):
    weights, indices = torch.randn(tokens, 8, device=device).softmax(1).topk(3)
    return torch.randn(tokens, 128, device=device), indices, weights


def filled(module, device):
    for parameter in module.to(device).requires_grad_(False).parameters():
        parameter.normal_(0, 0.3)
    return module


def quantized_in_place(weights, format):
    q = kernlet.quantize(weights, format)
    weights.copy_(kernlet.dequantize(q))
    return q


@pytest.mark.parametrize("tokens", [1, 2, 50])
def test_experts_are_those_of_qwen(tokens, device):
    config = transformers.Qwen3MoeConfig(
        hidden_size=128, moe_intermediate_size=64, num_experts=8, experts_implementation="eager"
    )
    module, operands = filled(Qwen3MoeExperts(config), device), routed(tokens, device)
    gate_up, down = quantized_in_place(module.gate_up_proj, "q4_0"), quantized_in_place(module.down_proj, "q8_0")
    assert distance(kernlet.experts(*operands, gate_up, None, down), module(*operands)) < 1e-5


@pytest.mark.parametrize("tokens", [1, 50])
def test_experts_are_those_of_gpt_oss(tokens, device):
    config = transformers.GptOssConfig(
        hidden_size=128, intermediate_size=64, num_local_experts=8, experts_implementation="eager"
    )
    module, operands = filled(GptOssExperts(config), device), routed(tokens, device)
    gate_up, down = (quantized_in_place(each.mT, "mxfp4") for each in (module.gate_up_proj, module.down_proj))
    biases = {"gate_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    y = kernlet.experts(*operands, gate_up, None, down, activation="gpt_oss", interleaved=True, **biases)
    assert distance(y, module(*operands)) < 1e-5


@pytest.mark.parametrize(("ours", "theirs"), [("silu", "silu"), ("gelu", "gelu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_a_gate_has_the_activations_of_transformers(ours, theirs, device):
    x, gate, up = (torch.tensor(each, device=device) for each in (X / 4, W[0], W[1]))
    wanted = transformers.activations.ACT2FN[theirs](x @ gate.T) * (x @ up.T)
    assert distance(kernlet.matmul_gated(x, gate, up, activation=ours), wanted) < 1e-5
    assert distance(kernlet.matmul_gated(x, torch.cat([gate, up]), activation=ours), wanted) < 1e-5


def test_many_products_are_those_of_matmul(own):
    weights = [kernlet.quantize(own(W[0]), "q4_0"), kernlet.quantize(own(W[1, :4]), "nvfp4"), own(W[2])]
    biases = [own(normal(6)), None, own(normal(6))]
    for y, w, bias in zip(kernlet.matmul_many(own(X), weights, biases), weights, biases, strict=True):
        assert distance(y, kernlet.matmul(own(X), w, bias)) < 1e-5


def test_a_product_by_index_gives_zeros_for_no_expert(own):
    y = kernlet.matmul_indexed(own(X), own(CHOICES), own(W))
    assert distance(y, np.einsum("tk,tsnk->tsn", X, W[CHOICES]) * (CHOICES >= 0)[..., None]) < 1e-5
    same(wide(y)[2, 0], np.zeros(6))


def test_two_hundred_calls_give_the_same_bits(device):
    gate_up, down = (
        kernlet.quantize(torch.randn(8, *shape, device=device), "int4_grouped") for shape in ((256, 128), (128, 128))
    )
    for operands in (routed(2, device), routed(9, device)):
        first = kernlet.experts(*operands, gate_up, None, down)
        assert all(torch.equal(kernlet.experts(*operands, gate_up, None, down), first) for _ in range(200))


@pytest.mark.parametrize("format", ["int4_grouped", "mxfp4"])
def test_fp8_input_is_only_allowed_for_4_bit_weights(format, device):
    gate_up, down = (torch.randn(8, *shape, device=device) for shape in ((256, 128), (128, 128)))
    operands = *routed(300, device), kernlet.quantize(gate_up, format), None, kernlet.quantize(down, format)
    rounded = kernlet.experts(*operands, x_format="fp8_e4m3")
    assert distance(rounded, kernlet.experts(*operands)) < (0.08 if rounded.is_cuda else 1e-7)
    with pytest.raises(kernlet.UnsupportedError, match="down as int4_grouped or mxfp4"):
        kernlet.experts(*operands[:-1], kernlet.quantize(down, "q4_0"), x_format="fp8_e4m3")


def test_an_index_out_of_range_is_named(own):
    with pytest.raises(kernlet.BadDataError, match="element 1 of the indices"):
        kernlet.matmul_indexed(own(X), own(CHOICES + 1), own(W))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate": W[0]}, r"gate has shape \[6, 64\]; expected \[E, N, 64\]"),
        ({"gate": W[:, :5], "up": None}, "gate has 5 rows; expected an even number"),
        ({"up": W[:3]}, r"up has shape \[3, 6, 64\]; expected \[4, 6, 64\]"),
        ({"down": W}, r"down has shape \[4, 6, 64\]; expected \[4, N, 6\]"),
        ({"indices": CHOICES[:2]}, r"indices has shape \[2, 2\]"),
        ({"routing": normal(3, 3)}, r"routing has shape \[3, 3\]"),
        ({"gate_bias": normal(6)}, r"gate_bias has shape \[6\]; expected \[4, 6\]"),
        ({"interleaved": True}, "so up must be NULL"),
        ({"activation": "relu"}, "expected silu, gelu"),
        ({"alpha": 2}, "alpha is 2"),
        ({"limit": -1}, "limit is -1"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    valid = {"x": X, "indices": CHOICES, "routing": normal(3, 2), "gate": W, "up": W, "down": normal(4, 64, 6)}
    with pytest.raises(kernlet.InvalidArgumentError, match=message):
        kernlet.experts(**valid | changes)
