"""SmolLM2 both ways between the command and llama.cpp, whose programs must be on the PATH."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

MIXES = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K_M",
    "Q4_K_S",
    "Q4_K_M",
    "Q5_K_M",
    "Q6_K",
    "IQ4_XS",
    "IQ3_M",
]
TEXT = Path(__file__).parents[2] / "LICENSE"


def run(*arguments):
    done = subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def decoded(path):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def types(path):
    return {each.name: each.tensor_type for each in gguf.GGUFReader(path).tensors}


def perplexity(path):
    done = run("llama-perplexity", "-m", path, "-f", TEXT, "-c", 256, "--chunks", 2)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in vocabulary]
    )
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_add_bos_token(False)


@pytest.fixture(scope="module")
def f16(smollm, tmp_path_factory):
    """The model as an f16 GGUF file."""
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    config = json.loads((smollm / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    add_tokenizer(writer, smollm)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(smollm / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            values = values.reshape(-1, 2, half_head, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(
            names.get_name(name, (".weight",)), values.astype(np.float16 if values.ndim == 2 else np.float32)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_q4_k_m_file_decodes_exactly(kernlet, f16, tmp_path):
    run("llama-quantize", f16, tmp_path / "theirs.gguf", "Q4_K_M")
    formats = {tensor["format"] for tensor in kernlet("inspect", tmp_path / "theirs.gguf")["tensors"]}
    assert formats == {None, "q4_k", "q6_k", "q5_0", "q8_0"}
    kernlet("dequantize", tmp_path / "theirs.gguf", tmp_path / "back.gguf")
    ours, theirs = decoded(tmp_path / "back.gguf"), decoded(tmp_path / "theirs.gguf")
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert np.array_equal(ours[name].view(np.uint32), values.view(np.uint32)), name
    assert perplexity(tmp_path / "back.gguf") == pytest.approx(perplexity(tmp_path / "theirs.gguf"), rel=0.02)


@pytest.mark.parametrize("name", MIXES)
def test_our_mix_has_their_types_and_is_as_close(kernlet, f16, tmp_path, name):
    report = kernlet("quantize", f16, tmp_path / "ours.gguf", "--format", name)
    run("llama-quantize", f16, tmp_path / "theirs.gguf", name)
    assert types(tmp_path / "ours.gguf") == types(tmp_path / "theirs.gguf")
    original, ours, theirs = decoded(f16), decoded(tmp_path / "ours.gguf"), decoded(tmp_path / "theirs.gguf")
    ratios = [
        np.linalg.norm(ours[key] - original[key]) / np.linalg.norm(theirs[key] - original[key])
        for key in (tensor["name"] for tensor in report["tensors"] if not tensor["kept"])
    ]
    print(f"{name}: RMS error {min(ratios):.3f} to {max(ratios):.3f} of llama.cpp's")
    assert len(ratios) == 211
    assert max(ratios) <= 1.02


def test_our_file_from_their_importance_is_as_good(kernlet, f16, tmp_path):
    importance = tmp_path / "importance.gguf"
    run("llama-imatrix", "-m", f16, "-f", TEXT, "-c", 256, "-o", importance)
    kernlet("quantize", f16, tmp_path / "ours.gguf", "--format", "q3_k_m", "--imatrix", importance)
    run("llama-quantize", "--imatrix", importance, f16, tmp_path / "theirs.gguf", "Q3_K_M")
    assert types(tmp_path / "ours.gguf") == types(tmp_path / "theirs.gguf")
    size = (tmp_path / "theirs.gguf").stat().st_size
    kernlet("quantize", f16, tmp_path / "fitted.gguf", "--size", size, "--imatrix", importance)
    ours, fitted, theirs = (perplexity(tmp_path / f"{name}.gguf") for name in ("ours", "fitted", "theirs"))
    assert ours <= 1.03 * theirs
    assert fitted <= theirs


def test_our_file_answers(kernlet, f16, tmp_path):
    kernlet("quantize", f16, tmp_path / "ours.gguf", "--format", "q4_k", "--include", "token_embd.weight")
    done = run("llama-simple", "-m", tmp_path / "ours.gguf", "-n", 8, "The capital of France is")
    assert "Paris" in done.stdout
