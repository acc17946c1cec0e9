"""Models that are offloaded to the CPU or the disk, against the same models on one device."""

import copy

import accelerate
import peft
import pytest
import torch
from pretrained import GOLDEN, PLAIN, STORED, assert_survives_saving, loaded, logits
from support import same
from test_experts import plain
from transformers import AutoConfig, AutoModelForCausalLM

import kernlet
import kernlet.torch as kt
from kernlet.transformers import KernletConfig, from_pretrained


@pytest.fixture(params=["disk", "cpu"])
def spread(request, device, tmp_path):
    """The options that offload the decoder's layers."""
    if request.param == device:
        pytest.skip("only a GPU offloads to the CPU")
    main = 0 if device == "cuda" else device
    rest = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), main)
    return {"device_map": rest | {"model.layers": request.param}, "offload_folder": tmp_path / "offloaded"}


def offloaded(load, folder, spread, **options):
    return loaded(load, folder, spread["device_map"], offload_folder=spread["offload_folder"], **options)


def assert_rests_off_the_device(model, spread):
    weights = [each.weight for each in model.model.layers.modules() if getattr(each, "is_quantized", False)]
    assert weights
    assert all(part.is_cpu for each in weights for part in each.parts())
    if "disk" in spread["device_map"].values():
        folder = str(spread["offload_folder"])
        with open("/proc/self/maps") as maps:
            ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if folder in line]
        large = [each.data_ptr() for each in weights if each.codes.nbytes >= 4096]
        assert large
        assert all(any(low <= each < high for low, high in ranges) for each in large)


@pytest.mark.filterwarnings("ignore:Attempting to save")
@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", KernletConfig(nested=True)), ("llama", KernletConfig("int8")), ("gpt_oss", KernletConfig("mxfp4")),
     ("qwen3_moe", KernletConfig("int4_grouped", block_size=32))],
)  # fmt: skip
def test_a_device_map_offloads(kind, config, spread, device, tmp_path):
    folder = PLAIN
    if kind != "llama":
        plain(kind).save_pretrained(folder := tmp_path / "plain")
    load = AutoModelForCausalLM.from_pretrained
    whole = loaded(load, folder, device, quantization_config=config)
    whole.save_pretrained(tmp_path / "whole")
    for model in (
        offloaded(load, folder, spread, quantization_config=config),
        offloaded(from_pretrained, tmp_path / "whole", spread),
    ):
        for _ in range(2):
            same(logits(model), logits(whole))
        assert_rests_off_the_device(model, spread)
        assert_survives_saving(model, tmp_path / "again", device)
        with pytest.raises(kernlet.UnsupportedError, match="offloaded"):
            model.dequantize()
    assert not list(spread["offload_folder"].glob("*quantized*"))


def test_the_automatic_map_counts_quantized_sizes(tmp_path):
    whole = from_pretrained(GOLDEN / "tiny_llama_nf4")
    size = sum(each.nbytes for each in whole.state_dict().values())
    for load, folder, options in (
        (from_pretrained, GOLDEN / "tiny_llama_nf4", {}),
        (AutoModelForCausalLM.from_pretrained, PLAIN, {"quantization_config": whole.config.quantization_config}),
    ):
        for share, offloads in ((0.8, True), (1.5, False)):
            limits = {"max_memory": {"cpu": int(size * share)}, "offload_folder": tmp_path}
            model = loaded(load, folder, "auto", **limits, **options)
            assert ("disk" in getattr(model, "hf_device_map", {}).values()) == offloads
            same(model(STORED["input_ids"]).logits, logits(whole))


def test_lora_trains_on_offloaded_layers(spread, device):
    gradients = []
    for model in (
        loaded(from_pretrained, GOLDEN / "tiny_llama_nf4", device),
        offloaded(from_pretrained, GOLDEN / "tiny_llama_nf4", spread),
    ):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        tokens = STORED["input_ids"].to(device)
        model(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    torch.testing.assert_close(*gradients, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_accelerate_offloads_a_quantized_model(kind, device, tmp_path):
    whole = kt.quantize_model(plain(kind), "nf4", nested=True)
    models = [accelerate.cpu_offload(copy.deepcopy(whole), device)]
    models += [accelerate.disk_offload(copy.deepcopy(whole), tmp_path, device)]
    tokens = STORED["input_ids"].to(device)
    with torch.no_grad():
        for model in models * 2:
            same(model(tokens).logits, logits(whole.to(device)))


def empty(folder, format):
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    with accelerate.init_empty_weights():
        return kt.quantize_model(AutoModelForCausalLM.from_config(config).eval(), format)


@pytest.mark.parametrize("format", ["nf4", "int8", "q8_0"])
def test_accelerate_fills_an_empty_model_from_floats(format, spread, device):
    wanted = logits(kt.quantize_model(AutoModelForCausalLM.from_pretrained(PLAIN), format).to(device))
    model = accelerate.load_checkpoint_and_dispatch(empty(PLAIN, format), PLAIN, **spread)
    for _ in range(2):
        same(logits(model), wanted)
    assert_rests_off_the_device(model, spread)


def test_a_layer_that_its_hook_moves_is_quantized_once(spread, device, monkeypatch):
    """accelerate does this to a Linear8bitLt whenever it computes on a GPU."""
    put = accelerate.hooks.set_module_tensor_to_device

    def put_and_move(module, name, place, *arguments, **named):
        put(module, name, place, *arguments, **named)
        if isinstance(module, kt.Linear8bitLt) and place != "meta":
            module.to(place)

    monkeypatch.setattr(accelerate.hooks, "set_module_tensor_to_device", put_and_move)
    test_accelerate_fills_an_empty_model_from_floats("int8", spread, device)


@pytest.mark.parametrize("config", [peft.LoraConfig, peft.LoHaConfig])
def test_an_adapter_goes_to_where_its_layer_computes(config, spread, monkeypatch):
    model = offloaded(from_pretrained, GOLDEN / "tiny_llama_nf4", spread)
    for layer in model.model.layers:
        layer.self_attn.q_proj._hf_hook.execution_device = "cuda:3"
    places = {}

    def note_move(module, device, **_):
        places.update(dict.fromkeys(module.parameters(), str(device)))
        return module

    monkeypatch.setattr(torch.nn.Module, "to", note_move)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, **_: places.update({tensor: str(device)}) or tensor)
    model = peft.get_peft_model(model, config(target_modules=["q_proj"]))
    assert {places[each] for each in model.parameters() if each.requires_grad} == {"cuda:3"}


def test_int8_codes_are_never_taken_for_values(spread, device):
    folder = GOLDEN / "tiny_llama_int8"
    model = accelerate.load_checkpoint_and_dispatch(empty(folder, "int8"), folder, {"": device})
    same(logits(model), logits(from_pretrained(folder, device_map=device)))
    if "disk" in spread["device_map"].values():  # accelerate drops the scales.
        for dtype in (None, torch.bfloat16):
            model = accelerate.load_checkpoint_and_dispatch(empty(folder, "int8"), folder, dtype=dtype, **spread)
            with pytest.raises(kernlet.BadDataError, match="without their scales"):
                logits(model)
