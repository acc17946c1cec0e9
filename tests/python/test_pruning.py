import copy
import json
import pickle
import subprocess
import sys

import language_models as lm
import pytest
import safetensors.torch
import torch
import transformers as tf
from support import distance, same
from torch import nn

import kernlet
import kernlet.torch as kt
import kernlet.transformers

LAYOUTS = [
    {}, {"bits": 8}, {"bits": 4}, {"sparsity": 0.75}, {"sparsity": 0.75, "bits": 4},
    {"sparsity": 0.5, "vector_length": 1, "bits": 8}, {"sparsity": 0.8, "vector_length": 1, "bits": 4},
]  # fmt: skip
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda each: "-".join(map(str, each.values())) or "2:4")


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(300, 70), nn.ReLU(), nn.Linear(70, 13, bias=False)).to(device, dtype)


def inspected(path, *options):
    command = [sys.executable, "-m", "kernlet", "inspect", str(path), *options]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pruned_model_computes_what_its_dense_copy_does(layout, dtype, device):
    model = kt.sparsify_model(network(device, dtype), **layout)
    plain = kt.densify_model(copy.deepcopy(model))
    assert (type(plain[0]), plain[0].weight.dtype, set(plain.state_dict())) == (
        nn.Linear,
        dtype,
        set(network().state_dict()),
    )
    same(
        model[0].dense(),
        kernlet.to_dense(model[0].sparse().to("cpu"), "float32") if layout.get("bits") else plain[0].weight,
    )
    assert (plain[0].weight == 0).float().mean() >= layout.get("sparsity", 0.5) - 0.01
    assert distance(plain[0].weight, network(device, dtype)[0].weight) < 0.9

    limit = 1e-5 if dtype == torch.float32 else 2e-2
    x = torch.randn(2, 5, 300, device=device, dtype=dtype, requires_grad=True)
    results = []
    for each in (model, plain):
        y = each[0](x)
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, each[0].bias))))
    for got, wanted in zip(*results, strict=True):
        assert distance(got, wanted) < limit


@pytest.mark.parametrize("layout", [{}, {"sparsity": 0.75}])
def test_float_values_can_be_trained(layout, device):
    model = kt.sparsify_model(network(device), **layout)
    plain, x = kt.densify_model(copy.deepcopy(model)), torch.randn(9, 300, device=device)
    for each in (model, plain):
        each(x).square().sum().backward()
    with torch.no_grad():
        model[0].weight.copy_(model[0].weight.grad)
    assert distance(model[0].dense(), plain[0].weight.grad * (plain[0].weight != 0)) < 1e-3


def test_the_largest_values_are_kept_as_to_sparse_keeps_them():
    model = network(dtype=torch.float16)
    wanted = kernlet.to_dense(kernlet.to_sparse(model[0].weight.detach(), two_of_four=True, sparsity=0.5))
    same(kt.sparsify_model(model)[0].dense(), wanted)


@pytest.mark.parametrize("layout", [{}, {"bits": 4}, {"sparsity": 0.75, "bits": 8}])
def test_casts_autocast_and_compilation(layout, device):
    model, x = kt.sparsify_model(network(device), **layout), torch.randn(5, 300, device=device)
    wanted = model(x)
    with torch.autocast(device, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
        assert distance(model(x), wanted) < 2e-2
    assert distance(copy.deepcopy(model).half().float()(x), wanted) < 2e-3
    same(pickle.loads(pickle.dumps(model))(x), wanted)

    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    x.requires_grad_()
    gradients = [torch.autograd.grad(each(x).square().sum(), x)[0] for each in (compiled, model)]
    assert distance(*gradients) < 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@each_layout
def test_graphs(layout):
    model = kt.sparsify_model(network("cuda", torch.bfloat16), **layout).requires_grad_(False)
    x = torch.randn(5, 300, device="cuda", dtype=torch.bfloat16)
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    same(y, model(x))


@each_layout
def test_state_goes_through_safetensors(layout, device, tmp_path):
    model, path = kt.sparsify_model(network(device, torch.float16), **layout), tmp_path / "pruned.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    state, x = safetensors.torch.load_file(path), torch.randn(3, 300, device=device, dtype=torch.float16)
    same(kt.load_sparse_state(network(device, torch.float16), state)(x), model(x))
    other = kt.sparsify_model(network(device, torch.float16), 0.9, bits=8)
    other.load_state_dict(state)
    same(other(x), model(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        network().load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="not pruned"):
        model.load_state_dict(network().state_dict())

    with kernlet.Checkpoint(path, device) as checkpoint:
        assert sorted(checkpoint) == ["0.bias", "0.weight", "2.weight"]
        same(kernlet.matmul(x, checkpoint["0.weight"], checkpoint["0.bias"]), model[0](x))


def test_the_command_shows_pruned_weights_and_refuses_damaged_ones(tmp_path):
    model, path = network(), tmp_path / "pruned.safetensors"
    kt.sparsify_model(kt.sparsify_model(model, bits=4, skip=["2"]), 0.8)
    safetensors.torch.save_file(state := model.state_dict(), path)
    assert all(each in inspected(path) for each in ("2:4 i4, 50% sparse", "8x1 f32, 80% sparse", "and 2 pruned"))
    listed = {each["name"]: each for each in json.loads(inspected(path, "--json"))["tensors"]}
    assert (listed["0.weight"]["shape"], listed["0.weight"]["layout"]) == ([70, 300], "2:4")
    quantizing = ["quantize", str(path), str(tmp_path / "q.safetensors"), "--format", "nf4"]
    assert (
        "is pruned"
        in subprocess.run(
            [sys.executable, "-m", "kernlet", *quantizing], capture_output=True, text=True, check=False
        ).stderr
    )

    for key in ("0.weight", "0.weight.scales", "0.weight.indices", "2.weight", "2.weight.offsets"):
        safetensors.torch.save_file(state | {key: state[key][:-1].clone()}, path)
        with pytest.raises(kernlet.BadDataError, match="does not fit"):
            kernlet.Checkpoint(path)[key[:8]]
    with pytest.raises(kernlet.BadDataError, match="lacks"):
        kt.load_sparse_state(network(), {key: each for key, each in state.items() if key != "0.weight.indices"})


@pytest.mark.parametrize(("name", "layout"), [("llama", {"bits": 4}), ("tied", {}), ("gpt2", {"sparsity": 0.7})])
def test_transformers_saves_and_loads(name, layout, device, tmp_path):
    model = lm.model_of(name).to(device)
    kt.sparsify_model(model, **layout, skip=["lm_head", "*down_proj"], compute_dtype=torch.bfloat16)
    if name == "llama":
        kt.quantize_model(model, "nf4")
    model.save_pretrained(tmp_path)
    for load in (tf.AutoModelForCausalLM.from_pretrained, kernlet.transformers.from_pretrained):
        loaded, report = load(tmp_path, device_map=device, output_loading_info=True)
        assert not any(report.values())
        same(lm.predictions(loaded), lm.predictions(model))

    kt.densify_model(kt.dequantize_model(loaded)).save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())
    assert lm.divergence(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), model) < 1e-2


@pytest.mark.parametrize("layout", [{}, {"sparsity": 0.6, "vector_length": 4}])
def test_calibration_loses_less_than_magnitude(layout, device):
    original = lm.model_of("llama").to(device)
    by_magnitude = kt.sparsify_model(copy.deepcopy(original), **layout)
    calibrated = kt.sparsify_model(copy.deepcopy(original).train(), **layout, text=lm.TEXT, tokenizer=lm.tokenizer())
    assert calibrated.training
    assert lm.divergence(calibrated.eval(), original) < 0.8 * lm.divergence(by_magnitude, original)


def test_a_failure_leaves_the_model_as_it_was():
    model = network()
    with torch.no_grad():
        model[2].weight[3, 4] = torch.nan
    with pytest.raises(kernlet.BadDataError, match=r"^2: .*NaN"):
        kt.sparsify_model(model)
    assert type(model[0]) is nn.Linear
    for wrong in ({"bits": 3}, {"sparsity": 1}, {"vector_length": 3}, {"text": "a"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            kt.sparsify_model(model, **wrong)
    with pytest.raises(kernlet.UnsupportedError, match="prune before you quantize"):
        kt.sparsify_model(kt.quantize_model(network(), "nf4"))
