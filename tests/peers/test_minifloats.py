"""FP8 and MXFP4 against PyTorch's types and transformers' decoder."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@pytest.mark.parametrize("name", TYPES)
def test_fp8_rounds_as_torch_does(kernlet, tmp_path, name):
    largest = torch.finfo(TYPES[name]).max
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    weights = every[every.abs() <= largest].reshape(1, -1)  # The scale is then 1.
    np.save(tmp_path / "w.npy", weights.numpy())
    kernlet("quantize", tmp_path / "w.npy", tmp_path / "q.safetensors", "--format", name)
    stored = load_file(tmp_path / "q.safetensors")
    assert stored["weight.scales"] == 1
    assert torch.equal(stored["weight"], weights[0].to(TYPES[name]).view(torch.uint8))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    ("key", "scales", "block"),
    [("_scale", (), (300, 200)), ("_scale", (300, 1), (1, 200)), ("_scale_inv", (3, 2), (128, 128))],
)
def test_fp8_checkpoints_decode(kernlet, tmp_path, name, key, scales, block):
    torch.manual_seed(1)
    codes = torch.randint(0, 256, (300, 200), dtype=torch.uint8).view(TYPES[name])
    scale = torch.rand(scales).bfloat16()
    save_file({"a.weight": codes, f"a.weight{key}": scale}, tmp_path / "q.safetensors")
    kernlet("dequantize", tmp_path / "q.safetensors", tmp_path / "w.npy")
    wanted = codes.float() * torch.kron(torch.atleast_2d(scale.float()), torch.ones(block))[:300, :200]
    assert np.array_equal(np.load(tmp_path / "w.npy"), wanted.numpy(), equal_nan=True)


def test_mxfp4_decodes_as_transformers_does(kernlet, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(2)
    blocks = torch.randint(0, 256, (3, 40, 5, 16), dtype=torch.uint8)
    scales = torch.randint(100, 150, (3, 40, 5), dtype=torch.uint8)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text(
        '{"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}'
    )
    save_file(
        {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, tmp_path / "in/model.safetensors"
    )
    kernlet("dequantize", tmp_path / "in", tmp_path / "out")
    assert torch.equal(
        load_file(tmp_path / "out/model.safetensors")["experts.down_proj"], convert_moe_packed_tensors(blocks, scales)
    )
