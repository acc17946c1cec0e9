"""The checks of FSDP that on_each_rank.py runs. Each has an unsharded twin, which every rank trains on all inputs."""

import copy
import os
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pretrained import PLAIN, STORED
from support import distance, same
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

import kernlet
import kernlet.torch as kt

WHOLE = StateDictOptions(full_state_dict=True)


def sharded(model, blocks, device, group=None, **options):
    mesh = DeviceMesh.from_group(group or dist.group.WORLD, device)
    for each in (*blocks, model):
        fully_shard(each, mesh=mesh, **options)
    return model


def qlora(format, device, **choices):
    torch.manual_seed(0)
    model = kt.quantize_model(AutoModelForCausalLM.from_pretrained(PLAIN, dtype=torch.float32), format, **choices)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).to(device)


def tokens_of(rank, device):
    return STORED["input_ids"].roll(rank).to(device)


def check_qlora(rank, ranks, device):
    for format, choices in (("nf4", {"nested": True}), ("int8", {}), ("q8_0", {})):
        twin, model = (qlora(format, device, **choices) for _ in range(2))
        sharded(model, model.get_decoder().layers, device)
        for each in range(ranks):
            (twin(tokens_of(each, device), labels=tokens_of(each, device)).loss / ranks).backward()
        for _ in range(2):
            model.zero_grad()
            output = model(tokens_of(rank, device), labels=tokens_of(rank, device))
            output.loss.backward()
        same(output.logits, twin(tokens_of(rank, device)).logits)
        for got, wanted in zip(model.parameters(), twin.parameters(), strict=True):
            if wanted.requires_grad:
                assert distance(got.grad.full_tensor(), wanted.grad) < 1e-5
        layer, whole = (each.get_decoder().layers[0].mlp.up_proj.base_layer for each in (model, twin))
        assert layer.weight.to_local().nbytes * ranks == whole.weight.codes.nbytes
        torch.testing.assert_close(get_model_state_dict(model, options=WHOLE), twin.state_dict(), rtol=0, atol=0)
        with pytest.raises(kernlet.UnsupportedError, match="FSDP has sharded"):
            layer.dequantize()


def small(seed, device):
    torch.manual_seed(seed)
    layers = kt.Embedding(11, 64, format="int8"), kt.LinearNF4(64, 32), kt.Linear(32, 3, format="q8_0")
    return nn.Sequential(*layers).to(device)


def check_loading_a_whole_state(rank, ranks, device):
    twin, tokens = small(0, device), torch.arange(11, device=device)
    for model in (small(1, device), small(1, device).to("meta")):
        sharded(model, model, device)
        set_model_state_dict(model, twin.state_dict(), options=WHOLE)
        same(model(tokens), twin(tokens))
    with pytest.raises(RuntimeError, match="only one of the layer and the state is sharded"):
        model.load_state_dict(twin.state_dict())
    other = kt.Linear(64, 32, bias=False, format="fp4").to(device)
    with pytest.raises(RuntimeError, match="only weights in its own format"):
        model[1].load_state_dict(sharded(other, [], device).state_dict())
    same(model(tokens), twin(tokens))


def check_mixed_precision(rank, ranks, device):
    twin, x = small(0, device)[1:], torch.randn(5, 64, device=device)
    model = copy.deepcopy(twin)
    sharded(model, model, device, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    same(model(x), twin.bfloat16()(x.bfloat16()))


def trainable(seed, device):
    """The rows of the second layer are whole blocks of moments. The last has fewer rows than there are ranks."""
    torch.manual_seed(seed)
    layers = nn.Linear(100, 256), nn.Linear(256, 30), kt.Linear(30, 300, nested=True), nn.Linear(300, 1)
    return nn.Sequential(*layers).to(device)


def train(model, optimizer, steps, device):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(16, 100, generator=torch.Generator().manual_seed(step)).to(device)).square().mean().backward()
        optimizer.step()


def trained_values(model):
    wanted = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([(each.full_tensor() if hasattr(each, "placements") else each).flatten() for each in wanted])


def optimizer_for(kind, model):
    return kind([each for each in model.parameters() if each.requires_grad], lr=1e-3, min_8bit_size=256)


def check_optimizers(rank, ranks, device):
    for kind, limit in ((kt.optim.AdamW, 1e-4), (kt.optim.AdamW8bit, 0.03), (kt.optim.RMSprop8bit, 0.03)):
        twin, model = trainable(0, device), trainable(0, device)
        start = trained_values(twin)
        sharded(model, model, device)
        for each in (twin, model):
            train(each, optimizer := optimizer_for(kind, each), range(4), device)
        assert distance(trained_values(model) - start, trained_values(twin) - start) < limit
    own = optimizer.state[model[0].weight]["state1"]
    assert (own.dtype, own.numel()) == (torch.uint8, model[0].weight.numel() // ranks)


def states_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def check_resuming_on_fewer_ranks(rank, ranks, device):
    fewer = dist.new_group(range(max(ranks - 1, 1)))
    for kind in (kt.optim.AdamW8bit, kt.optim.AdEMAMix8bit):
        folder = Path(os.environ["SHARED_FOLDER"], kind.__name__)
        model = trainable(0, device)
        train(sharded(model, model, device), optimizer := optimizer_for(kind, model), range(3), device)
        dcp.save(states_of(model, optimizer), checkpoint_id=folder)
        # With one rank the whole state is the optimizer's own.
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=WHOLE)["state"])
        start = trained_values(model)
        train(model, optimizer, range(3, 5), device)
        wanted = trained_values(model) - start
        if rank >= max(ranks - 1, 1):
            continue
        model = trainable(1, device)
        optimizer = optimizer_for(kind, sharded(model, model, device, fewer))
        dcp.load(states := states_of(model, optimizer), checkpoint_id=folder, process_group=fewer)
        set_state_dict(model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"])
        assert all(optimizer.state[model[index].weight]["state1"].dtype == torch.uint8 for index in (0, 1, 3))
        loaded = get_optimizer_state_dict(model, optimizer, options=WHOLE)["state"]
        torch.testing.assert_close(loaded["1.weight"], saved["1.weight"], rtol=0, atol=0)
        assert max(distance(loaded["0.weight"][key], saved["0.weight"][key]) for key in ("state1", "state2")) < 0.02
        train(model, optimizer, range(3, 5), device)
        assert distance(trained_values(model) - start, wanted) < 0.03
