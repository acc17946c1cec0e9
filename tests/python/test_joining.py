"""What Inductor makes of a model's products."""

import pytest
import torch
from torch import nn

import kernlet.torch as kt
from kernlet.torch import _joining


@pytest.fixture
def calls(monkeypatch):
    """The joint calls, as the rows of their weights and whether they may overlap."""
    seen, planned = [], _joining.planned

    def note(work, inputs, optional, counts, encodings, rows, dtype, flags):
        seen.append((rows, flags != 0))
        return planned(work, inputs, optional, counts, encodings, rows, dtype, flags=flags)

    monkeypatch.setattr(_joining, "planned", note)
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield seen


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = kt.Linear(64, 64, format="nf4", nested=True), kt.Linear(64, 32, False, format="q4_0")
        self.v = kt.Linear(64, 16, format="int4_grouped", block_size=32)
        self.gate, self.up, self.down = kt.Linear(64, 128, False), kt.Linear(64, 128, False), kt.Linear(128, 64)
        self.rounding = kt.Linear(64, 8, format="int8", x_format="int8")

    def forward(self, x):
        q, rounded, k, v = self.q(x), self.rounding(x), self.k(x), self.v(x)
        return self.gate(q), self.down(self.up(q)), k, v, rounded


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_of_one_input_are_joined_and_all_but_the_first_overlap(device, calls, dynamic):
    model = Block().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        for tokens in (3, 40) if dynamic else (1,):
            x = torch.randn(tokens, 64, device=device)
            calls.clear()
            torch.testing.assert_close(compiled(x), model(x))
            assert calls == [((64, 32, 16), False), ((128, 128), True), ((64,), True)]


def test_joined_products_have_gradients(device, calls):
    model, x = Block().to(device), torch.randn(5, 64, device=device, requires_grad=True)
    gradients = []
    for run in (model, torch.compile(model, fullgraph=True)):
        outputs = run(x)
        gradients.append(torch.autograd.grad(outputs, x, [each.detach() for each in outputs]))
    torch.testing.assert_close(*gradients)
    assert calls[0] == ((64, 32, 16), False)


def test_a_weight_that_the_graph_makes_does_not_overlap(device, calls):
    def run(x, stored, floats):
        return kt.matmul(kt.matmul(kt.matmul(x, stored), kt.quantize(floats, "nf4")), stored)

    x, floats = torch.randn(2, 64, device=device), torch.randn(64, 64, device=device)
    stored = kt.quantize(floats, "q8_0")
    torch.testing.assert_close(torch.compile(run, fullgraph=True)(x, stored, floats), run(x, stored, floats))
    assert calls == [((64,), True)]


def test_a_weight_that_the_graph_writes_does_not_overlap(device, calls):
    def run(x, first, second):
        h = kt.matmul(x, first)
        second.neg_()
        return kt.matmul(h, second), kt.matmul(h, first)

    x, first, second = (torch.randn(rows, 64, device=device) for rows in (2, 64, 32))
    torch.testing.assert_close(torch.compile(run, fullgraph=True)(x, first, second.clone()), run(x, first, second))
    assert calls == [((64,), True)]
