import gc

import pytest
import torch
from support import distance, same
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import LlamaConfig, LlamaForCausalLM

import kernlet
import kernlet.torch as kt
from kernlet.torch import _stored


def saved_and_restored(x, **options):
    with kt.compressed_activations(min_values=1, **options) as report:
        y = x.sin()
    return y.grad_fn._saved_self, report


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[:, 1::2, 3:]])
def test_a_saved_tensor_comes_back_within_the_bound(view, dtype, offload, device):
    values = torch.randn(6, 50, 70, device=device, dtype=dtype)
    values[1, 1, 5] = torch.inf
    x = view(values.requires_grad_() * 1)
    back, report = saved_and_restored(x, abs=0.125, offload=offload)
    assert 0.1 < (back - x).nan_to_num(0).abs().max() <= 0.125
    same(back.isinf(), x.isinf())
    assert report.original_bytes == x.numel() * dtype.itemsize
    assert 0 < report.compressed_bytes < report.saved_bytes


def test_the_original_is_let_go_and_its_views_share_a_stream(device):
    start = torch.randn(256, 256, device=device, requires_grad=True)
    with kt.compressed_activations() as report:
        x = start * 1
        y = x.sin().sum() + x.T.cos().sum() + x.view(-1).sin().sum()
    assert report.original_bytes == x.nbytes
    storage = StorageWeakRef(x.untyped_storage())
    del x
    gc.collect()
    assert storage.expired()
    first, second = (torch.autograd.grad(y, start, retain_graph=True)[0] for _ in range(2))
    same(first, second)
    assert distance(first, 2 * start.cos() - start.sin()) < 0.05


def test_a_tensor_that_changed_or_whose_memory_is_reused_is_compressed_again(device):
    start = torch.randn(300, 300, device=device, requires_grad=True)
    with kt.compressed_activations(abs=0):
        x = start * 1
        outputs = [x.sin(), x.mul_(2).sin(), *[(start * factor).sin() for factor in (3, 4, 5)]]
    for factor, y in enumerate(outputs, 1):
        same(y.grad_fn._saved_self, start * factor)


def test_the_tensors_that_one_call_settles_are_compressed_together(device, monkeypatch):
    counts = []
    queue = _stored.queue_compressions
    monkeypatch.setattr(_stored, "queue_compressions", lambda *given: counts.append(len(given[0])) or queue(*given))
    start = torch.randn(2, 300, 300, device=device, requires_grad=True)
    weight = torch.randn(300, 300, device=device, requires_grad=True)
    with kt.compressed_activations(abs=0.125) as report:
        left, right = start[0] * 1, start[1] * 100
        product = left * right
        y = product @ weight
        exact = [each.detach().clone() for each in (left, right, product)]
        with torch.no_grad():
            for each in (left, right, product):
                each.zero_()
    assert counts == [3]
    assert report.original_bytes == 3 * weight.nbytes
    of_product = y.grad_fn.next_functions[0][0]
    for back, x in zip((of_product._saved_self, of_product._saved_other, y.grad_fn._saved_self), exact, strict=True):
        assert 0.1 < (back - x).abs().max() <= 0.125


def test_weights_constants_and_small_tensors_stay_exact(device):
    layer, constant = nn.Linear(512, 512, device=device), torch.randn(512, 512, device=device)
    with kt.compressed_activations() as report, torch.autocast(device, torch.bfloat16):
        layer(torch.randn(3, 512, device=device, requires_grad=True) * 1)
        hidden = layer(constant) * constant
        with report.paused():
            hidden.sin()
    assert report.original_bytes == 0


def test_a_change_in_place_is_still_noticed():
    with kt.compressed_activations():
        y = torch.ones(4, requires_grad=True).exp()
    with pytest.raises(kernlet.InvalidArgumentError, match="modified in place"):
        y.add_(1).sum().backward()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_llamas_gradients(checkpoints, device):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 512}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)).to(device)
    if checkpoints:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(512, (2, 64), device=device)

    def gradient(loss):
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    with kt.compressed_activations(min_values=4096) as report:
        loss = model(tokens, labels=tokens).loss
    exact = model(tokens, labels=tokens).loss
    same(loss, exact)
    assert 1e-4 < distance(gradient(loss), gradient(exact)) < 0.1
    assert report.compressed_bytes < report.original_bytes / 3


def test_bad_bounds_are_refused_at_once():
    with pytest.raises(TypeError, match="exactly one"):
        kt.compressed_activations(abs=1, rms=1)
    with pytest.raises(ValueError, match="rms is -1"):
        kt.compressed_activations(rms=-1)
