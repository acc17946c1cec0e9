"""Calls that repeat are planned once, and a plan gives what the plain call does."""

import copy
import gc
import os
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from support import same
from torch import nn

import kernlet
import kernlet.torch as kt
from kernlet._calls import Call
from kernlet.torch import _plans, _streams


@pytest.fixture
def made(monkeypatch):
    """The function of each plan that is made, and "plain" with that of each call that runs without one."""
    names, make, run = [], _plans.Plan.__init__, Call.run

    def make_and_note(plan, request, count):
        names.append(request.function)
        make(plan, request, count)

    def run_and_note(call, function, *arguments, **named):
        if kernlet._calls._dry_run.get() is None:
            names.append(f"plain {function}")
        run(call, function, *arguments, **named)

    monkeypatch.setattr(_plans.Plan, "__init__", make_and_note)
    monkeypatch.setattr(Call, "run", run_and_note)
    _plans.cache.clear()
    return names


def calls_with_every_operand(library, device):
    """Operands of one shape have different values, so addresses in a wrong order change the result."""

    def random(*shape):
        return torch.rand(shape, device=device) + 0.5

    w, x, other, bias = random(32, 32), random(32, 32), random(32, 32), random(32)
    q, experts = kernlet.quantize(w, "nf4", nested=True), kernlet.quantize(w.view(2, 16, 32), "q8_0")
    table = torch.linspace(-1, 1, 256, device=device) * random(1).clamp(max=1)
    indices, counts = torch.randperm(32, device=device), torch.tensor([12, 20], device=device)
    kept = torch.eye(32, device=device).roll(int(indices[0]), 0) + torch.eye(32, device=device).roll(int(indices[1]), 0)
    a = replace(kernlet.to_sparse(w, mask=kept > 0), scales=random(32))
    plain, by_row, by_column = replace(a, scales=None), random(32), random(32)
    codes = {"mask": random(64, 1) > 0.7, "column_factors": by_column, "dtype": torch.uint8}
    return {
        "kl_quantize": lambda: list(library.quantize(w, "map8", table=table).parts.values()),
        "kl_dequantize": lambda: [library.dequantize(q)],
        "kl_gather": lambda: [library.gather(q, indices), library.gather(w, indices)],
        "kl_matmul": lambda: [
            library.matmul(x, q, bias),
            library.matmul(x, q, bias, transpose=True),
            library.matmul(x.T, w),
            library.matmul(x, experts, bias.view(2, 16), expert_rows=counts),
        ],
        "kl_spmm": lambda: [library.spmm(a, b, scale=2.0, b_scales=by_column) for b in (x, x.T)],
        "kl_sddmm": lambda: [library.sddmm(x, other, a, a_scales=by_row, b_scales=by_column).values],
        "kl_sparse_softmax": lambda: [
            getattr(library.sparse_softmax(a, **codes), each) for each in ("values", "scales")
        ],
        "kl_sparse_attention": lambda: [library.sparse_attention(x, w.T, other, plain)],
    }


@pytest.mark.parametrize("function", calls_with_every_operand(kt, "cpu"))
def test_an_operator_plans_once_and_follows_its_operands(function, device, made):
    for seed in range(3):
        calls = []
        for library in (kernlet, kt):
            torch.manual_seed(seed)
            calls.append(calls_with_every_operand(library, device)[function])
        wanted = calls[0]()
        made.clear()
        for pair in zip(calls[1](), wanted, strict=True):
            same(*pair)
        assert set(made) == ({function} if seed == 0 else set())


def test_operands_that_must_be_copied_and_empty_ones_take_the_plain_call(device, made):
    x, w = torch.randn(32, 32, device=device), torch.randn(32, 32, device=device)
    for arguments in ((x, x.T), (x, w, w[:, 0]), (x[:0], w)):
        wanted = kernlet.matmul(*arguments)
        made.clear()
        for _ in range(2):
            same(kt.matmul(*arguments), wanted)
        assert made == ["plain kl_matmul"] * 2


@pytest.mark.parametrize("first", [0, 1])
@torch.no_grad()
def test_a_layer_takes_inputs_at_any_address(first, device):
    layer, values = kt.LinearNF4(256, 24).half().to(device), torch.randn(300, device=device).half()
    for start in (first, 0, 1, 8, 3, 0):
        x = values[start : start + 256]
        same(layer(x), kernlet.matmul(x, layer.quantized(), layer.bias))


def test_training_steps_make_no_plan_after_the_first(device, made):
    model = nn.Sequential(kt.EmbeddingNF4(9, 64), nn.Linear(64, 64), kt.LinearNF4(64, 64), nn.Linear(64, 8)).to(device)
    optimizer = kt.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad])
    for step in range(3):
        made.clear()
        optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
        optimizer.zero_grad()
        model(torch.randint(9, (5,), device=device)).square().sum().backward()
        optimizer.step()
        assert made == (["kl_gather", "kl_matmul", "kl_matmul", "kl_optimize"] if step == 0 else [])


def test_streams_of_many_lengths_share_few_plans(device, made):
    lengths = set()
    for _ in range(40):
        x = torch.randn(1 << 16, device=device, requires_grad=True)
        weight = torch.ones(1 << 16, 1, device=device, requires_grad=True)
        with kt.compressed_activations(abs=0.01) as report:
            loss = (x + 0).view(1, -1) @ weight
        loss.backward()
        assert 0 < (weight.grad.flatten() - x).abs().max() <= 0.01
        lengths.add(report.compressed_bytes)
    assert len(lengths) > 10
    assert made in (["kl_compress"] + ["kl_decompress"] * count for count in (1, 2))


def test_a_plan_never_serves_a_shorter_stream(device, made):
    x = torch.randn(5000, device=device)
    room = torch.empty(kernlet.worst_compressed_size(x.shape, x.dtype), dtype=torch.uint8, device=device)
    for _ in range(2):
        length = int(kt.compress(x, room, abs=0.0, fill=float("nan")))
        same(kt.decompress(room, x.shape, x.dtype), x)
    odd = length | 1
    same(kt.decompress(room[:odd], x.shape, x.dtype), x)
    assert made == ["kl_compress", "kl_decompress", "plain kl_decompress"]
    for cut in (4096, 4097):
        with pytest.raises(kernlet.BadDataError):  # noqa: PT012
            kt.decompress(room[:cut], x.shape, x.dtype)
            kernlet.synchronize(device)


def test_rounding_a_length_adds_little():
    assert all(0 <= _streams.round_length(each) - each <= each / 64 for each in range(0, 1 << 20, 97))


@torch.no_grad()
def test_new_settings_get_new_plans(made):
    layer, x = kt.LinearNF4(64, 8).cpu(), torch.randn(2, 64)
    made.clear()
    try:
        for threads in (1, 2):
            kernlet.configure(threads=threads)
            layer(x), layer(x)
    finally:
        kernlet.configure()
    assert made == ["kl_matmul"] * 2


@torch.no_grad()
def test_the_cache_is_bounded_and_a_plan_is_destroyed_with_its_last_user(monkeypatch, made):
    destroyed, destroy = [], _plans.Plan._destroy
    layer, x = kt.LinearNF4(64, 8).cpu(), torch.randn(40, 64)
    wanted = layer(x)
    own = weakref.ref(layer._repetitions[0].plan)
    gc.collect()
    monkeypatch.setattr(_plans.Plan, "_destroy", staticmethod(lambda plan: destroyed.append(destroy(plan))))
    monkeypatch.setattr(_plans.cache, "_CAPACITY", 4 * _plans.cache._SIZE_OF_A_PLAN)
    for rows in range(1, 31):
        kt.matmul(x[:rows], layer.quantized())
    assert len(_plans.cache) <= 4
    assert destroyed == [0] * (30 - len(_plans.cache))
    same(layer(x), wanted)
    layer.bias = None
    assert own() is None


@torch.no_grad()
def test_a_layer_that_has_plans_can_be_copied(device):
    layer, x = kt.LinearNF4(64, 8).to(device), torch.randn(2, 64, device=device)
    wanted = layer(x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.scales.zero_()
    for other in copies:
        same(other(x), wanted)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_a_forked_child_uses_its_parents_layer():
    layer, x = kt.LinearNF4(64, 8).cpu(), torch.randn(2, 64)
    wanted = layer(x)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not torch.equal(layer(x), wanted)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("make", [lambda: kt.LinearNF4(256, 64), lambda: kt.Linear8bitLt(256, 64, True, False, 6.0)])
@torch.no_grad()
def test_a_graph_outlives_the_plan_that_it_captured(make):
    layer, x, graph = make().half().cuda(), torch.randn(3, 256, device="cuda").half(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        captured = layer(x)
    layer._repetitions.clear()
    _plans.cache.clear()
    x.normal_()
    graph.replay()
    same(captured, layer(x))
