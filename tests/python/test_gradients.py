from dataclasses import replace

import pytest
import torch
from support import distance, same
from torch import nn
from torch.utils.checkpoint import checkpoint

import kernlet
import kernlet.torch as kt


def gradients_of(y, *inputs, **options):
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return torch.autograd.grad((y * y * weights).sum(), inputs, **options)


def assert_near(got, wanted, tolerance):
    for one, other in zip(got, wanted, strict=True):
        assert one.dtype == other.dtype
        assert distance(one, other) < tolerance


@pytest.mark.parametrize("mode", ["plain", "autocast", "compute_dtype", "checkpoint", "reentrant"])
@pytest.mark.parametrize("format", ["nf4", "int4_grouped", "q4_k"])
def test_a_layer_has_the_gradients_of_its_decoded_weight(format, mode, device):
    compute_dtype = torch.bfloat16 if mode == "compute_dtype" else None
    layer = kt.Linear(256, 40, format=format, compute_dtype=compute_dtype).to(device)
    x = torch.randn(2, 3, 256, device=device, requires_grad=True)
    nn.functional.linear(x, kt.dequantize(layer.quantized()), layer.bias).square().sum().backward()
    wanted, x.grad, layer.bias.grad = (x.grad, layer.bias.grad), None, None
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        y = checkpoint(layer, x, use_reentrant=mode == "reentrant") if mode in ("checkpoint", "reentrant") else layer(x)
    y.float().square().sum().backward()
    assert_near((x.grad, layer.bias.grad), wanted, 0.01 if mode in ("autocast", "compute_dtype") else 1e-5)


def test_a_layer_saves_nothing_and_has_second_derivatives(device):
    layer, x = kt.LinearNF4(64, 8).to(device), torch.randn(3, 64, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("it saved a tensor"), lambda _: None):
        y = layer(x)
    plain = nn.functional.linear(x, kt.dequantize(layer.quantized()), layer.bias)
    got, wanted = (gradients_of(gradients_of(each, x, create_graph=True)[0], x) for each in (y, plain))
    assert_near(got, wanted, 1e-5)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    layer = kt.LinearNF4(64, 8).to("cpu")
    y = layer(torch.ones(64, requires_grad=True))
    layer.load_state_dict(kt.LinearNF4(64, 8).state_dict())
    with pytest.raises(ValueError, match="modified in place"):
        y.sum().backward()


def pruned(device, dtype, **layout):
    """With the place in the dense matrix of each value, from 1, and 0 for padding."""
    places = torch.arange(1, 11 * 22 + 1).view(11, 22).to(dtype)
    mask = (torch.arange(22) + torch.arange(11)[:, None]) % 4 < 2
    mask[:, 20:] = True
    if "vector_length" in layout:
        mask = (torch.rand(11, 22) < 0.4)[torch.arange(11) // layout["vector_length"]]
    a = kernlet.to_sparse(places * mask, like=device, **layout)
    return a, a.values.long()


def expanded(values, places):
    batch = values.shape[: values.dim() - places.dim()]
    dense = values.new_zeros(*batch, 11 * 22 + 1).index_add(-1, places.flatten(), values.reshape(*batch, -1))
    return dense[..., 1:].unflatten(-1, (11, 22))


@pytest.mark.parametrize(("a_batch", "b_shape"), [((), (22, 5)), ((), (22,)), ((), (2, 22, 5)), ((2,), (22, 5))])
@pytest.mark.parametrize("layout", [{"vector_length": 1}, {"vector_length": 4}, {"two_of_four": True}])
def test_spmm(layout, a_batch, b_shape, device):
    dtype, tolerance = (torch.float16, 5e-3) if "two_of_four" in layout else (torch.float32, 1e-5)
    if a_batch and "two_of_four" in layout:
        pytest.skip("2:4 has no batches of its own")
    a, places = pruned(device, dtype, **layout)
    places = places.view(-1, 1) if a_batch and places.dim() == 1 else places
    values = (torch.randn(*a_batch, *places.shape, device=device) * (places > 0)).to(dtype).requires_grad_()
    b = torch.randn(b_shape, device=device).to(dtype).requires_grad_()
    scales = torch.rand(*a_batch, 11, device=device)
    b_scales = torch.rand(*b_shape[:-2], 5, device=device) if len(b_shape) > 1 else None
    y = kt.spmm(replace(a, values=values, scales=scales), b, scale=0.5, b_scales=b_scales)
    plain = 0.5 * (expanded(values.float(), places) * scales[..., None]) @ b.float()
    plain = plain if b_scales is None else plain * b_scales.unsqueeze(-2)
    assert_near(gradients_of(y, values, b), gradients_of(plain, values, b), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2,), ()), ((2,), (2,))])
@pytest.mark.parametrize("vector_length", [1, 8])
def test_sddmm(vector_length, a_batch, b_batch, dtype, device):
    pattern, places = pruned(device, torch.float32, vector_length=vector_length)
    a, b = (
        torch.randn(shape, device=device).to(dtype).requires_grad_()
        for shape in [(*a_batch, 11, 16), (*b_batch, 22, 16)]
    )
    a_scales, b_scales = torch.rand(*a_batch, 11, device=device), torch.rand(*b_batch, 22, device=device)
    y = kt.sddmm(a, b, pattern, scale=2.0, a_scales=a_scales, b_scales=b_scales).values
    dense = 2 * (a * a_scales[..., None]) @ (b * b_scales[..., None]).mT
    plain = nn.functional.pad(dense.flatten(-2), (1, 0))[..., places].view(y.shape)
    assert_near(gradients_of(y, a, b), gradients_of(plain, a, b), 1e-5 if dtype == torch.float32 else 0.02)


def test_sparse_gradients_compile_and_leave_out_the_scales():
    a, _ = pruned("cpu", torch.float32, vector_length=2)
    a.values.requires_grad_()
    b = torch.randn(22, 3, requires_grad=True)
    compiled = torch.compile(lambda b: kt.spmm(a, b), fullgraph=True, backend="aot_eager")
    for got, wanted in zip(
        gradients_of(compiled(b), a.values, b), gradients_of(kt.spmm(a, b), a.values, b), strict=True
    ):
        same(got, wanted)
    with pytest.raises(kernlet.UnsupportedError, match="no gradients for their scales"):
        kt.spmm(a, b, b_scales=torch.ones(3, requires_grad=True)).sum().backward()


def test_an_infinite_gradient_reaches_only_the_rows_that_it_should():
    a = kernlet.to_sparse(torch.tensor([[1.0, 0], [1, 0], [0, 2]]), vector_length=2)
    b = torch.ones(2, 1, requires_grad=True)
    kt.spmm(a, b).backward(torch.tensor([[1.0], [1], [torch.inf]]))
    assert b.grad.flatten().tolist() == [2, torch.inf]
