import copy
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA, command, distance, same
from torch import nn

import kernlet
import kernlet.torch as kt

MODULES = {
    "nf4": lambda: kt.LinearNF4(256, 24),
    "fp4": lambda: kt.Linear4bit(256, 24, False, compress_statistics=False, quant_storage=torch.bfloat16),
    "int8": lambda: kt.Linear8bitLt(256, 24, has_fp16_weights=False, threshold=6.0),
    "grouped": lambda: kt.Linear(256, 24, format="int4_grouped", scale_dtype=torch.bfloat16, zero_points=True),
    "fp8": lambda: kt.Linear(256, 24, format="fp8_e4m3", block_size=128, block_rows=128, x_format="fp8_e4m3"),
    "mxfp4": lambda: kt.Linear(256, 24, format="mxfp4"),
    "map8": lambda: kt.Linear(256, 24, format="map8"),
    "q4_k": lambda: kt.Linear(256, 24, format="q4_k"),
    "embedding": lambda: kt.EmbeddingNF4(24, 256),
    "embedding8": lambda: kt.Embedding8bit(24, 256),
}


def input_for(module, device, dtype=torch.float32):
    if isinstance(module, nn.Embedding):
        return torch.tensor([[0, 23, 5]], device=device)
    return torch.randn(3, 256, generator=torch.Generator().manual_seed(1)).to(device, dtype)


@pytest.fixture(params=MODULES)
def make(request):
    return MODULES[request.param]


@torch.no_grad()
def test_a_module_computes_what_its_floats_did(make, device):
    module = make()
    plain = nn.Embedding(24, 256) if isinstance(module, nn.Embedding) else nn.Linear(256, 24, module.bias is not None)
    module.load_state_dict(plain.state_dict())
    assert not module.is_quantized
    x = input_for(module, device)
    y = module.to(device)(x)
    assert module.is_quantized
    assert 0 < distance(y, plain.to(device)(x)) < 0.15
    with torch.enable_grad():
        same(module(x), y)
    plain.reset_parameters()
    address = module.weight.data_ptr()
    module.load_state_dict(plain.state_dict())
    assert module.weight.data_ptr() == address
    assert distance(module(x), plain(x)) < 0.15


@torch.no_grad()
def test_copies_casts_and_moves(make, device):
    module = make()
    x = input_for(module, device)
    y = module(x.cpu()) if device == "cpu" else module.to(device)(x)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), copy.deepcopy(module).cpu().to(device)):
        assert other.weight.data_ptr() != module.weight.data_ptr()
        same(other(x), y)
    decoded = kernlet.dequantize(module.quantized())
    narrow = module.bfloat16()(input_for(module, device, torch.bfloat16))
    assert narrow.dtype == torch.bfloat16
    assert distance(narrow, y) < 0.03
    same(kernlet.dequantize(module.quantized()), decoded)


@torch.no_grad()
def test_a_state_dict_loads_here_and_in_the_file_reader(make, device, tmp_path):
    model = nn.Sequential(make()).to(device)
    x = input_for(model[0], device)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    same(
        kernlet.dequantize(kernlet.Checkpoint(tmp_path)["0.weight"], "float32"),
        kernlet.dequantize(model[0].quantized()),
    )

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    with torch.device("meta"):
        hollow = nn.Sequential(make())
    for other, assign in ((nn.Sequential(make()), False), (nn.Sequential(make()).to(device), False), (hollow, True)):
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
        same(other.to(device)(x), model(x))


@pytest.mark.parametrize("format", ["int8_grouped", "fp8_e5m2", "q4_0", "mxfp4", "nvfp4"])
def test_the_commands_files_load(format, tmp_path):
    w = torch.randn(24, 256)
    save_file({"0.weight": w}, tmp_path / "in.safetensors")
    command("quantize", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--format", format)
    model = nn.Sequential(kt.Linear(256, 24, False))
    model.load_state_dict(load_file(tmp_path / "out.safetensors"))
    same(kernlet.dequantize(model[0].quantized()), kernlet.dequantize(kernlet.quantize(w, format, search=True)))


@pytest.mark.parametrize("format", [name for name, each in kernlet.formats().items() if each["encoder"]])
def test_every_format_comes_back_whole_from_a_file(format, tmp_path):
    layer = kt.Linear(256, 8, False, format=format).to("cpu")
    wanted = kernlet.dequantize(layer.quantized(), torch.float32)
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    same(kernlet.dequantize(kernlet.Checkpoint(tmp_path / "layer.safetensors", "cpu")["weight"], torch.float32), wanted)
    other = kt.Linear(256, 8, False)
    other.load_state_dict(load_file(tmp_path / "layer.safetensors"))
    same(kernlet.dequantize(other.quantized(), torch.float32), wanted)


def golden(file, case, device="cpu"):
    stored = load_file(DATA / f"bitsandbytes/{file}.safetensors", device=device)
    own = {key.removeprefix(case + "."): value for key, value in stored.items() if key.startswith(case + ".")}
    return stored, own, {key: value for key, value in own.items() if key.startswith(("weight", "SCB"))}


def assert_same_state(got, wanted):
    assert got.keys() == wanted.keys()
    for key, value in wanted.items():
        assert (got[key].dtype, got[key].shape) == (value.dtype, value.shape), key
        assert torch.equal(*(each.cpu().reshape(-1).view(torch.uint8) for each in (got[key], value))), key


@pytest.mark.parametrize("case", ["nf4_b64_plain", "nf4_b64_nested", "fp4_b64_nested", "nf4_b64_nested_storebf16"])
def test_the_4_bit_state_of_bitsandbytes_goes_both_ways(case, device):
    stored, own, state = golden("cases_4bit", f"main_bf16_{case}", device)
    layer = kt.Linear4bit(384, 48, False, quant_storage=state["weight"].dtype, device=device)
    layer.load_state_dict(state)
    assert_same_state(layer.state_dict(), state)
    wanted = own.get("y", stored["main_bf16_nf4_b64_nested.y"])
    assert distance(layer(stored["input.x_bf16"]), wanted) < 1e-2


def test_so_does_its_8_bit_state(device):
    stored, own, state = golden("cases_8bit", "int8_f16", device)
    layer = kt.Linear8bitLt(192, 32, False, False, 6.0, device=device)
    layer.load_state_dict(state)
    assert_same_state(layer.state_dict(), state)
    assert distance(layer(stored["input.x_f16"]), own["y_threshold6"]) < 2e-3


def with_json(state, **changes):
    key = "weight.quant_state.bitsandbytes__nf4"
    text = json.dumps(json.loads(bytes(state[key].tolist())) | changes)
    return state | {key: torch.tensor(list(text.encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {"weight": state["weight"]}, "has no quant_state"),
        (lambda state: {key: state[key] for key in state if key != "weight.absmax"}, "weight.absmax is missing"),
        (lambda state: state | {"weight": state["weight"][1:]}, "9215 bytes"),
        (lambda state: state | {"weight.nested_absmax": state["weight.nested_absmax"].half()}, "is torch.float16"),
        (lambda state: state | {"weight.quant_map": -state["weight.quant_map"]}, "not the table of nf4"),
        (lambda state: state | {"weight.quant_state.bitsandbytes__nf4": state["weight"][:9, 0]}, "damaged"),
        (lambda state: with_json(state, shape=[384, 48]), r"expected \(48, 384\)"),
        (lambda state: with_json(state, nested_blocksize=128), "nested blocks of 128"),
        (lambda state: with_json(state, blocksize="64"), "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_the_weight_kept(spoil, message):
    layer = kt.Linear4bit(384, 48, False).cpu()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(spoil(golden("cases_4bit", "main_bf16_nf4_b64_nested")[2]), strict=False)
    assert_same_state(layer.state_dict(), before)


@torch.no_grad()
def test_repeated_calls_follow_their_operands(device):
    layer = kt.Linear(64, 8, format="nf4").to(device)
    for _ in range(2):
        layer.weight = nn.Parameter(torch.randn(8, 64, device=device))
        layer.bias = nn.Parameter(torch.randn(16, device=device)[::2])
        for x in (
            torch.randn(64, 5, device=device).T,
            torch.randn(5, 64, device=device),
            torch.ones(0, 64, device=device),
        ):
            same(layer(x), kernlet.matmul(x, layer.quantized(), layer.bias))
    with pytest.raises(ValueError, match="x has shape"):
        layer(torch.ones(5, 32, device=device))
    with pytest.raises(TypeError, match="x's type is float64"):
        layer(x.double())
    layer.scales = layer.scales[:4]
    with pytest.raises(ValueError, match="scales"):
        layer(x)


def cast_the_bias_in_place(layer):
    layer.bias.data = layer.bias.data.view(torch.float16)


def swap_the_codes(layer):
    layer.weight.data = layer.weight.flip(0)


def swap_the_scales(layer):
    layer._buffers["scales"] = (layer.scales.view(torch.float32) * 2).view(torch.uint8)


def stride_the_bias(layer):
    layer.bias.data = torch.randn_like(layer.bias.repeat(2))[::2]


def drop_the_bias(layer):
    layer._parameters["bias"] = None


def compute_in_f16(layer):
    layer.compute_dtype = torch.float16


@pytest.mark.parametrize(
    "change", [cast_the_bias_in_place, swap_the_codes, swap_the_scales, stride_the_bias, drop_the_bias, compute_in_f16]
)
@torch.no_grad()
def test_a_repeated_call_sees_a_change_of_its_layer(change, device):
    layer = kt.LinearNF4(256, 24, compress_statistics=False).bfloat16().to(device)
    layer.bias.data *= 1e-6  # At this size, f16 loses bits.
    x = input_for(layer, device, torch.bfloat16) * 1e-6
    first = layer(x)
    same(layer(x), first)
    change(layer)
    wanted = copy.deepcopy(layer)(x)
    assert not torch.equal(wanted, first)
    for _ in range(2):
        same(layer(x), wanted)


def test_a_repeated_call_sees_a_change_of_its_input(device):
    layer = kt.LinearNF4(64, 8, bias=False).to(device)
    x = torch.randn(64, 64, device=device)
    for other in (x + 1, x.T, x.half(), torch._neg_view(x)):
        layer(x)
        same(layer(other), kernlet.matmul(other, layer.quantized()))
    layer(x)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    assert layer(x).dtype == torch.float32
    assert layer(x.clone().requires_grad_()).requires_grad
    with pytest.raises((ValueError, RuntimeError), match="meta"):
        layer(x.to("meta")).cpu()


@torch.no_grad()
def test_threads_share_a_layer(device):
    layer, inputs = kt.LinearNF4(256, 24).to(device), torch.randn(400, 3, 256, device=device)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(layer.forward), inputs))
    same(torch.stack(outputs), torch.stack([kernlet.matmul(x, layer.quantized(), layer.bias) for x in inputs]))


def test_types_of_computation(device):
    layer, x = kt.Linear4bit(64, 8, compute_dtype=torch.bfloat16).to(device), torch.randn(3, 64, device=device)
    same(layer(x), kernlet.matmul(x.bfloat16(), layer.quantized(), layer.bias.detach(), dtype="float32"))
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


def test_trainable_8_bit_weights(device):
    layer, x = kt.Linear8bitLt(64, 8).to(device), torch.randn(3, 64, device=device)
    layer(x).sum().backward()
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert distance(layer.weight.grad, x.sum(0).expand(8, 64)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_compilers_and_tracers_see_the_product(device):
    model = nn.Sequential(kt.Embedding4bit(9, 64), kt.LinearNF4(64, 64), kt.Linear8bitLt(64, 8, True, False)).to(device)
    example, other = torch.tensor([1, 2], device=device), torch.tensor([7, 3], device=device)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
        for traced in (compiled, torch.export.export(model, (example,)).module()):
            same(traced(other), model(other))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 64)
        self.attention = nn.MultiheadAttention(64, 2)
        self.blocks = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 64), nn.Linear(64, 64), nn.Linear(64, 64))
        self.again = self.blocks[2]
        self.tied = nn.Linear(64, 10)
        self.tied.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.tied(self.again(self.blocks(self.attention(x, x, x)[0])))


def test_quantize_model(device):
    model, tokens = Network().to(device), torch.arange(10, device=device)
    wanted = model(tokens)
    with pytest.warns(UserWarning, match="blocks.1, stay unquantized"):
        assert kt.quantize_model(model, "q8_0", skip=["blocks.3"]) is model
    assert [name for name, each in model.named_modules() if isinstance(each, kt.Linear)] == ["blocks.0", "blocks.2"]
    assert model.again is model.blocks[2]
    assert 0 < distance(model(tokens), wanted) < 0.01


def test_a_failure_leaves_the_model_as_it_was():
    model = Network()
    model.blocks[3].weight.detach()[0, 0] = torch.nan
    with pytest.raises(kernlet.BadDataError, match=r"blocks\.3: .*NaN"):
        kt.quantize_model(model, "nf4")
    with pytest.raises(kernlet.UnsupportedError, match="cannot quantize"):
        kt.quantize_model(model, "iq2_s")
    assert not any(isinstance(each, kt.Linear) for each in model.modules())
