"""Code that knows nothing of kernlet meets a quantized weight: it gets the values, or a refusal."""

import copy
import io
import pickle

import accelerate
import pytest
import torch
from safetensors.torch import load, save
from support import DATA, distance, same
from torch import nn
from torch.nn.utils import parametrize, prune

import kernlet
import kernlet.torch as kt

CHOICES = {"nf4": {"nested": True}, "int8": {}, "int4_grouped": {"block_size": 32, "zero_points": True}, "q8_0": {}}


@pytest.fixture(params=CHOICES)
def layer(request, device):
    return kt.Linear(64, 24, format=request.param, **CHOICES[request.param]).to(device)


def values_of(layer):
    return kt.dequantize(layer.quantized(), torch.float32)


def input_for(layer):
    return torch.randn(3, 64, generator=torch.Generator().manual_seed(1)).to(layer.weight.device)


def test_it_has_the_shape_of_its_values_and_the_memory_of_its_codes(layer):
    weight, codes = layer.weight, layer.state_dict()["weight"]
    assert (weight.shape, weight.size(1), weight.ndim, len(weight), torch.numel(weight)) == ((24, 64), 64, 2, 24, 1536)
    assert sum(each.numel() for each in layer.parameters()) == 24 * 65
    assert weight.numel() * weight.element_size() == codes.nbytes
    assert (weight.dtype, weight.data_ptr(), type(codes)) == (codes.dtype, codes.data_ptr(), torch.Tensor)
    assert torch.equal(weight, codes)
    assert torch.equal(weight.view(codes.dtype), codes)


@torch.no_grad()
def test_reading_gives_the_values(layer):
    x, values = input_for(layer), values_of(layer)
    for read in (
        lambda w: w.float(),
        lambda w: w.data.type(torch.float64),
        lambda w: w.detach().cpu().clone().half(),
        lambda w: x @ w.T,
        lambda w: nn.functional.linear(x, weight=w),
        lambda w: torch.cat([w, 2 * w]),
        lambda w: w[3, 8:].abs().max() + w.t()[0],
        lambda w: torch.empty_like(values).copy_(w),
        lambda w: x.type_as(w),
        lambda w: kt.matmul(x, w),
        lambda w: kt.dequantize(kt.quantize(w, "fp4")),
        lambda w: w.cpu().numpy(),
    ):
        same(read(layer.weight), read(values))
    assert layer.is_quantized


def test_equal_weights_have_equal_scales(layer):
    other = copy.deepcopy(layer)
    assert torch.equal(layer.weight, other.half().weight)
    other.load_state_dict({"weight": 2 * values_of(layer)}, strict=False)
    assert not torch.equal(layer.weight, other.weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.div_(4),
        lambda w: w.data.add_(0.001),
        lambda w: nn.init.constant_(w, 0.3),
        lambda w: nn.init.eye_(w),
        lambda w: w.data.__setitem__(2, 0),
        lambda w: torch._foreach_mul_([w], 3),
    ],
)
def test_a_write_is_kept_in_floats(layer, write, mode):
    x, wanted = input_for(layer), values_of(layer)
    write(wanted)
    with mode():
        layer(x)
        with pytest.warns(UserWarning, match="holds floats"):
            write(layer.weight)
        assert distance(layer(x), x @ wanted.T + layer.bias) < 1e-6
    same(layer.to(x.device).state_dict()["weight"], wanted)
    layer.quantize()
    assert layer.is_quantized
    assert distance(values_of(layer), wanted) < 0.15


def test_a_write_into_a_clone_has_a_gradient_and_leaves_the_layer(layer):
    values = values_of(layer)
    change = torch.ones_like(values, requires_grad=True)
    changed = layer.weight.data.clone()
    changed += change
    changed.square().sum().backward()
    same(change.grad, 2 * (values + 1))
    assert layer.is_quantized


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer: layer.weight[0].zero_(), "zero_ writes into a view"),
        (lambda layer: layer.weight.data.T[1:].data.mul_(2), "mul_ writes into a view"),
        (lambda layer: layer.weight.data.copy_(layer.state_dict()["weight"]), "copy_ mixes"),
        (lambda layer: layer.weight + torch.ones(64).to(layer.weight.dtype), "add mixes"),
        (lambda layer: layer.weight.long(), "cannot be cast to torch.int64"),
        (lambda layer: layer.requires_grad_(), "no gradient"),
        (lambda layer: setattr(layer.weight, "data", layer.state_dict()["weight"]), "set_quantized"),
        (lambda layer: setattr(layer, "weight", nn.Parameter(layer.state_dict()["weight"], False)), "their scales"),
    ],
)
def test_what_cannot_be_right_is_refused(layer, misuse, message):
    before = values_of(layer)
    with pytest.raises(kernlet.UnsupportedError, match=message):
        misuse(layer)
    assert layer.is_quantized
    same(values_of(layer), before)


@torch.no_grad()
def test_casts_of_a_module_leave_its_weight(layer):
    x, before = input_for(layer), values_of(layer)
    y = layer(x)
    for dtype in (torch.float64, torch.float32):
        assert layer.type(dtype).is_quantized
        assert layer.bias.dtype == layer.weight.T.dtype == dtype
    same(layer(x), y)
    assert copy.deepcopy(layer).to("meta").weight.shape == (24, 64)
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(torch.bfloat16)
    assert (layer.is_quantized, layer.dtype) == (True, torch.bfloat16)
    same(values_of(layer), before)
    layer.weight.data = 2 * before
    same(layer.weight, 2 * before)


def test_a_moving_average_of_a_model_stays_quantized(layer):
    average = torch.optim.swa_utils.AveragedModel(layer, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        average.update_parameters(layer)
    assert average.module.is_quantized
    assert torch.equal(average.module.weight, layer.weight)


def test_safetensors_reads_no_more_than_the_codes(layer):
    same(load(save(dict(layer.named_parameters())))["weight"], layer.state_dict()["weight"])


@torch.no_grad()
def test_a_snapshot_brings_back_its_scales(layer):
    x, snapshot = input_for(layer), layer.weight.detach().clone()
    y = layer(x)
    for restore in (
        lambda: layer.weight.copy_(snapshot),
        lambda: setattr(layer.weight, "data", snapshot.clone()),
        lambda: layer.load_state_dict({"weight": snapshot}, strict=False),
    ):
        layer.load_state_dict({"weight": torch.randn(24, 64)}, strict=False)
        assert distance(layer(x), y) > 1
        restore()
        same(layer(x), y)


@torch.no_grad()
def test_a_functional_call_takes_the_scales_of_the_weight_that_it_is_given(layer):
    x, other = input_for(layer), copy.deepcopy(layer)
    other.load_state_dict({"weight": torch.randn(24, 64)}, strict=False)
    y = layer(x)
    for _ in range(2):
        same(torch.func.functional_call(layer, dict(other.named_parameters()), x), other(x))
    same(layer(x), y)


def test_reset_parameters_starts_anew(layer):
    before = values_of(layer)
    layer.reset_parameters()
    layer(input_for(layer))
    assert layer.is_quantized
    assert 1 < distance(values_of(layer), before) < 2


@pytest.mark.parametrize("kind", [nn.Linear, kt.LinearFP4])
@torch.no_grad()
def test_tied_modules_stay_tied(kind, device):
    embedding, head = kt.EmbeddingNF4(24, 64).cpu(), kind(64, 24, bias=False).cpu()
    head.weight = embedding.weight
    tied = nn.ModuleList([embedding, head]).to(device)
    for each in (tied, copy.deepcopy(tied), pickle.loads(pickle.dumps(tied))):
        x, rows = input_for(each[0]), torch.arange(24, device=device)
        each[0].load_state_dict({"weight": torch.randn(24, 64)})
        assert each[0].weight is each[1].weight
        assert distance(each[1](x), x @ each[0](rows).T) < 1e-5
    y = head(x)
    embedding.set_quantized(kt.quantize(torch.randn(24, 64, device=device), "nf4"))
    same(head(x), y)
    with pytest.raises(ValueError, match="expected int8"):
        kt.Linear8bitLt(64, 24).weight = embedding.weight


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


@torch.no_grad()
def test_parametrizations_and_pruning_see_the_values(layer):
    x, values = input_for(layer), values_of(layer)
    y = layer(x)
    parametrize.register_parametrization(layer, "weight", Doubling())
    assert distance(layer(x), x @ (2 * values).T + layer.bias) < 1e-6
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    same(layer(x), y)
    prune.random_unstructured(layer, "weight", 0.5)
    pruned = values * layer.weight_mask
    assert distance(layer(x), x @ pruned.T + layer.bias) < 1e-6
    same(prune.remove(layer, "weight").weight, pruned)


@torch.no_grad()
def test_accelerate_moves_and_offloads_it(device):
    model, x = nn.Sequential(kt.LinearNF4(64, 24)).to(device), torch.randn(3, 64, device=device)
    y, values = model(x), values_of(model[0])
    accelerate.utils.set_module_tensor_to_device(model, "0.weight", "cpu")
    with pytest.raises(kernlet.UnsupportedError, match="without its scales"):
        accelerate.utils.set_module_tensor_to_device(model, "0.weight", "cpu", values)
    accelerate.cpu_offload(model.cpu(), device)
    for _ in range(2):
        same(model(x), y)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    same(model[0].weight.float(), values)


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = kt.LinearNF4(64, 64)

    def forward(self, x):
        return self.layer(x) @ self.layer.weight.T / self.layer.weight.shape[0]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it traces no subclass of Parameter")
@torch.no_grad()
def test_compiled_and_exported_code_reads_the_values(device):
    model, x, file = Reading().to(device), torch.randn(3, 64, device=device), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    for traced in (exported, torch.compile(model, fullgraph=True, backend="aot_eager")):
        same(traced(x), model(x))


@torch.no_grad()
def test_modules_that_the_first_release_pickled_load():
    stored = torch.load(DATA / "modules/954fc18.pt", weights_only=False)
    model = stored["model"]
    assert [each.is_quantized for each in model] == [True] * 4 + [False] * 2
    assert sum(each.numel() for each in model[1].parameters()) == 32 * 65
    same(model[1].weight.float(), values_of(model[1]))
    for _ in range(2):
        assert distance(model(torch.arange(8)), stored["output"]) < 0.02
        assert model[5].is_quantized
        model.load_state_dict(stored["state_dict"])
