"""GGUF's types against the gguf package, which llama.cpp's authors keep."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType
LINEAR = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
DECODED = [*LINEAR, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"]
DECODED += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]


def write_gguf(path, tensors, raw_type=None):
    writer = gguf.GGUFWriter(path, "llama")
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", DECODED)
def test_random_blocks_decode_bit_for_bit(kernlet, tmp_path, name):
    block_bytes = gguf.GGML_QUANT_SIZES[Type[name]][1]
    blocks = np.random.default_rng(1).integers(0, 256, (1000, 7 * block_bytes), dtype=np.uint8)
    kernlet("dequantize", write_gguf(tmp_path / "in.gguf", {"w": blocks}, Type[name]), tmp_path / "out.npy")
    ours = np.load(tmp_path / "out.npy")
    theirs = gguf.dequantize(blocks, Type[name])
    assert ours.shape == theirs.shape
    assert np.all((ours.view(np.uint32) == theirs.view(np.uint32)) | (np.isnan(ours) & np.isnan(theirs)))


@pytest.mark.parametrize("name", LINEAR)
def test_linear_encoders_give_the_same_bytes(kernlet, tmp_path, name):
    random = np.random.default_rng(2)
    weights = (random.standard_normal((600, 256)) * 10.0 ** random.uniform(-6, 3, (600, 1))).astype(np.float16)
    weights[:100] = random.integers(-254, 255, (100, 256)) / 2  # Ties.
    weights[100] = 0
    kernlet(
        "quantize",
        write_gguf(tmp_path / "in.gguf", {"w.weight": weights}),
        tmp_path / "out.gguf",
        "--format",
        name,
        "--no-search",
    )
    (tensor,) = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    assert tensor.tensor_type == Type[name]
    assert np.array_equal(tensor.data, gguf.quantize(weights.astype(np.float32), Type[name]))


def test_experts_are_quantized_and_the_router_is_named(kernlet, tmp_path):
    random = np.random.default_rng(3)
    experts = random.standard_normal((4, 24, 512)).astype(np.float16)
    tensors = {"blk.0.ffn_up_exps.weight": experts, "blk.0.ffn_gate_inp.weight": experts[0, :4]}
    report = kernlet("quantize", write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf", "--format", "q6_k")
    assert [tensor["kept"] for tensor in report["tensors"]] == ["a router of experts", None]

    kernlet("dequantize", tmp_path / "out.gguf", tmp_path / "back.safetensors")
    stored = gguf.GGUFReader(tmp_path / "out.gguf").tensors[0]
    theirs = gguf.dequantize(stored.data, stored.tensor_type)
    assert np.array_equal(load_file(tmp_path / "back.safetensors")[stored.name], theirs)
    error = np.linalg.norm(theirs - experts) / np.linalg.norm(experts.astype(np.float32))
    assert report["tensors"][1]["error"] == pytest.approx(error, rel=1e-4)
    assert error < 0.02
