import dataclasses

import pytest
import torch
from support import distance

import kernlet
import kernlet.torch as kt


def matrix(device, **layout):
    dense = torch.randn(400, 600) * (torch.rand(400, 600) < 0.3)
    return kernlet.to_sparse(dense, **layout).to(device)


def gradient_of(a, b, product=kt.spmm):
    return torch.autograd.grad(product(a, b).float().square().sum(), b)[0]


def exact_gradient(a, b):
    dense = kernlet.to_dense(a, "float64")
    return 2 * dense.T @ dense @ b.double()


@pytest.mark.parametrize("vector_length", [1, 8])
def test_the_pattern_is_sorted_again_only_once_it_has_changed(vector_length, device, monkeypatch):
    sorts, sort = [], torch.Tensor.sort
    monkeypatch.setattr(torch.Tensor, "sort", lambda *each, **named: (sorts.append(1), sort(*each, **named))[1])
    a, b = matrix(device, vector_length=vector_length), torch.randn(600, 3, device=device, requires_grad=True)
    for _ in range(3):
        a.values.mul_(2)
        assert distance(gradient_of(a, b), exact_gradient(a, b)) < 1e-5
    assert len(sorts) == 1
    a.indices.data.copy_(599 - a.indices)  # PyTorch does not count this as a change.
    assert distance(gradient_of(a, b), exact_gradient(a, b)) < 1e-5
    assert len(sorts) == 2


def test_a_given_transpose_is_used_under_compilation(device):
    a, b = matrix(device), torch.randn(600, 3, device=device, requires_grad=True)
    turned = kernlet.transpose_sparse(a)
    product = torch.compile(lambda a, b: kt.spmm(a, b, transposed=turned), fullgraph=True, backend="aot_eager")
    with torch.profiler.profile() as profile:
        assert distance(gradient_of(a, b, product), exact_gradient(a, b)) < 1e-5
    assert not any("sort" in each.name for each in profile.events())

    left = torch.randn(400, 3, device=device)
    sampled = [kt.sddmm(left, b, a, transposed=each).values.square().sum() for each in (None, turned)]
    assert distance(*(torch.autograd.grad(each, b)[0] for each in sampled)) < 1e-6
    with pytest.raises(ValueError, match="is not of the matrix"):
        kt.spmm(dataclasses.replace(a, shape=(400, 601)), b, transposed=turned)


@pytest.mark.parametrize(
    "layout",
    [{"bits": 8}, {"bits": 4, "vector_length": 2}, {"bits": 4, "dtype": "int4", "two_of_four": True, "sparsity": 0.5}],
)
def test_floats_by_integer_values_have_a_gradient(layout, device):
    a, b = matrix(device, **layout), torch.randn(600, 3, device=device, requires_grad=True)
    assert distance(gradient_of(a, b), exact_gradient(a, b)) < 1e-5
