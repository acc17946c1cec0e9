import gc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import DATA, normal, same

import kernlet


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("path", "name", "decoded"),
    [
        ("gptq", "ordered4.weight", "ordered4.decoded"),
        ("awq", "zeros4.weight", "zeros4.decoded"),
        ("gguf/cases.gguf", "Q4_K.random", "Q4_K.decoded"),
        ("bitsandbytes/cases_4bit.safetensors", "main_f16_nf4_b64_nested.weight", "main_f16_nf4_b64_nested.dequant"),
    ],
)
def test_tensors_outlive_their_checkpoint_and_each_other(path, name, decoded):
    with kernlet.Checkpoint(DATA / path) as checkpoint:
        q, wanted = checkpoint[name], checkpoint[decoded]
        assert checkpoint.entries[name][:2] == (checkpoint[name].format, wanted.shape)
    with pytest.raises(ValueError, match="closed"):
        checkpoint[name]
    del checkpoint
    gc.collect()
    same(kernlet.dequantize(q, wanted.dtype), wanted)


def test_mapped_arrays_cannot_be_made_writable(tmp_path):
    np.save(tmp_path / "重み.npy", normal(3, 5))
    values = kernlet.Checkpoint(tmp_path / "重み.npy")["weight"]
    same(values, normal(3, 5))
    with pytest.raises(ValueError, match="WRITEABLE"):
        values.flags.writeable = True


def test_another_library_gets_copies(device):
    folder = DATA / "bitsandbytes/tiny_llama_bf16"
    stored, ours, widened = (
        load_file(folder / "model.safetensors"),
        kernlet.Checkpoint(folder, device),
        kernlet.Checkpoint(folder),
    )
    assert list(ours) == sorted(stored)
    for name, wanted in stored.items():
        ours[name].zero_()
        assert torch.equal(ours[name].cpu(), wanted)
        same(widened[name], wanted)


def test_a_sparse_file(tmp_path):
    (tmp_path / "a.mtx").write_text("%%MatrixMarket matrix coordinate real symmetric\n2 2 2\n1 1 3\n2 1 -1.5\n")
    same(kernlet.spmm(kernlet.Checkpoint(tmp_path / "a.mtx")["weight"], np.array([1.0, 2.0])), [0, -1.5])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_refusals(tmp_path):
    with pytest.raises(kernlet.KernletError, match="absent"):
        kernlet.Checkpoint(tmp_path / "absent")
    with pytest.raises(ValueError, match="NUL"):
        kernlet.Checkpoint(f"{DATA}/awq\0")
    checkpoint = kernlet.Checkpoint(DATA / "gptq")
    assert checkpoint.get("absent") is None
    assert "three.weight" in checkpoint
    with pytest.raises(kernlet.UnsupportedError, match="3 bits"):
        checkpoint["three.weight"]
