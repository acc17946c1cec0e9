"""A layer's shortest path skips nothing that nn.Module or the dispatcher would have done."""

from unittest import mock

import pytest
import torch
from support import same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kernlet
import kernlet.torch as kt
from kernlet.torch import _modules


class Doubling(nn.Module):
    def __call__(self, x):
        return 2 * super().__call__(x)


def double_the_output(_, __, y):
    return 2 * y


def double_the_input(_, arguments):
    return 2 * arguments[0]


def doubled(forward):
    return lambda *arguments: 2 * forward(*arguments)


@pytest.mark.parametrize(
    "intercept",
    [
        lambda layer: layer.register_forward_hook(double_the_output),
        lambda layer: layer.register_forward_pre_hook(double_the_input),
        lambda _: nn.modules.module.register_module_forward_hook(double_the_output),
        lambda _: nn.modules.module.register_module_forward_pre_hook(double_the_input),
        lambda layer: mock.patch.object(layer, "forward", doubled(layer.forward)),
        lambda layer: mock.patch.object(layer, "_compiled_call_impl", doubled(layer.forward)),
        lambda _: mock.patch.object(kt.Linear, "forward", doubled(kt.Linear.forward)),
    ],
)
@torch.no_grad()
def test_a_repeated_call_runs_hooks_and_patches(intercept, device):
    layer, x = kt.LinearNF4(64, 8, bias=False).to(device), torch.randn(2, 64, device=device)
    plain = layer(x)
    same(layer(input=x), plain)
    with intercept(layer):
        for _ in range(3):
            same(layer(x), 2 * plain)
    same(layer(x), plain)


@torch.no_grad()
def test_a_repeated_call_runs_that_of_another_base_class():
    layer, x = type("Mixed", (kt.Linear, Doubling), {})(64, 8).cpu(), torch.randn(2, 64)
    for _ in range(3):
        same(layer(x), 2 * kernlet.matmul(x, layer.quantized(), layer.bias))


@torch.no_grad()
def test_a_repeated_call_gives_way_to_a_dispatch_mode(device):
    layer, x, seen = kt.LinearNF4(64, 8, bias=False).to(device), torch.randn(2, 64, device=device), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            seen.append(function.name())
            return function(*arguments, **(named or {}))

    layer(x)
    with Recorder():
        layer(x)
    assert "kernlet::matmul" in seen


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="it needs torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_repeated_call_gives_way_to_a_trace():
    layer, x = kt.LinearNF4(64, 8, bias=False).cpu(), torch.randn(2, 64)
    layer(x)
    with mock.patch.object(_modules, "matmul_op", lambda x, *_: -x):
        same(torch.jit.trace(lambda x: layer(x), x, check_trace=False)(x), -x)


@torch.no_grad()
def test_shapes_that_take_turns_are_all_repeated(monkeypatch):
    layer, inputs = kt.LinearNF4(64, 8).cpu(), [torch.randn(shape) for shape in (64, (1, 64), (3, 64), (1, 3, 64))]
    wanted = [layer(x) for x in inputs]
    monkeypatch.setattr(kt.Linear, "_multiply", None)
    for index in (0, 2, 2, 1, 3, 0):
        same(layer(inputs[index]), wanted[index])
    same(layer(inputs[1].as_strided((1, 64), (7, 1))), wanted[1])


@torch.no_grad()
def test_a_call_under_autocast_is_repeated_only_under_the_same(device, monkeypatch):
    layer = kt.LinearNF4(64, 8, bias=False, compute_dtype=torch.float16).to(device)
    x = 1e6 * torch.randn(2, 64, device=device).bfloat16()  # It overflows float16.
    with torch.autocast(device, torch.bfloat16):
        wanted = layer(x)
        with monkeypatch.context() as patch:
            patch.setattr(kt.Linear, "_multiply", None)
            same(layer(x), wanted)
    assert wanted.isfinite().all()
    assert not layer(x).isfinite().any()
    with torch.autocast(device, torch.float16):
        assert layer(x).dtype == torch.float16
