"""What users stored with a release opens, whole, in every later one."""

import pickle

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import load_file
from support import DATA, command, distance, same
from transformers import AutoModelForCausalLM

import kernlet
import kernlet.torch as kt
import kernlet.transformers

SAMPLES = sorted(path for path in (DATA / "released").glob("*/*") if path.name != "expected.safetensors")
untried = set(SAMPLES)


def samples(pattern):
    paths = [path for path in SAMPLES if path.match(pattern)]
    assert paths
    untried.difference_update(paths)
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def expected(path, part=""):
    return load_file(path.parent / "expected.safetensors")[path.name + part]


@samples("*.klz")
def test_streams(path, device, tmp_path):
    wanted = expected(path)
    values = kernlet.decompress(path.read_bytes(), like=device)
    assert values.dtype == wanted.dtype
    same(values.view(torch.uint8), wanted.view(torch.uint8))
    command("decompress", path, tmp_path / "a.npy")
    same(np.load(tmp_path / "a.npy"), wanted)


@samples("*.safetensors")
def test_quantized_weights(path, device):
    with kernlet.Checkpoint(path, like=device) as checkpoint:
        assert list(checkpoint) == ["l.weight"]
        assert checkpoint["l.weight"].format == path.stem
        same(kernlet.dequantize(checkpoint["l.weight"], "float32"), expected(path))


@samples("*.safetensors")
def test_quantized_weights_in_the_command(path, tmp_path):
    command("dequantize", path, tmp_path / "w.npy", "--tensor", "l.weight", "--dtype", "f32")
    same(np.load(tmp_path / "w.npy"), expected(path))


@samples("model")
def test_a_saved_model(path, device):
    model, report = AutoModelForCausalLM.from_pretrained(path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        logits = model(torch.arange(3, 11, device=device)[None]).logits
    assert distance(logits, expected(path)) < 1e-5


@samples("*.zarr")
def test_zarr_arrays(path):
    same(zarr.open_array(path, mode="r")[:], expected(path))


@samples("objects.pickle")
def test_pickles(path):
    objects = pickle.loads(path.read_bytes())
    same(kernlet.dequantize(objects["quantized"]), expected(path, ":quantized"))
    same(kernlet.to_dense(objects["sparse"]), expected(path, ":sparse"))


@samples("adamw8bit.pt")
def test_an_optimizer_resumes(path, device):
    stored = torch.load(path)
    values = torch.nn.Parameter(stored["values"].to(device, copy=True))
    optimizer = kt.optim.AdamW8bit([values])
    optimizer.load_state_dict(stored["optimizer"])
    values.grad = (torch.arange(len(values)).cos() + 1.5).to(device)
    optimizer.step()
    assert distance(values.cpu() - stored["values"], expected(path) - stored["values"]) < 1e-4


def test_every_sample_has_a_test():
    assert not untried
