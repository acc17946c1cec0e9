import pytest
import torch
from support import distance, same
from torch.utils._python_dispatch import TorchDispatchMode

import kernlet
import kernlet.torch as kt

OPERATORS = {"quantize", "dequantize", "gather", "matmul", "compress", "decompress"}
OPERATORS |= {"spmm", "sddmm", "sparse_softmax", "sparse_attention"}


def inputs_on(device):
    w, x = torch.randn(32, 64, device=device), torch.randn(16, 64, device=device)
    mask = kernlet.to_sparse(torch.rand(16, 32, device=device) > 0.5, vector_length=2)
    room = torch.zeros(kernlet.worst_compressed_size(x.shape, x.dtype), dtype=torch.uint8, device=device)
    return w, x, torch.tensor([[3, 1]], device=device), torch.tensor([6, 10], device=device), mask, room


def every_family(w, x, indices, counts, mask, room):
    q = kt.quantize(w, "nf4", nested=True)
    experts = kt.quantize(w.view(2, 16, 64), "int4_grouped", block_size=32, scale_dtype=torch.float32)
    scores = kt.sddmm(x, w, mask, scale=0.125)
    codes = kt.sparse_softmax(scores, dtype=torch.uint8)
    return (
        kt.dequantize(q, torch.float16),
        kt.gather(q, indices),
        kt.matmul(x, q, w[:, 0]),
        kt.matmul(x, w),
        kt.matmul(x, experts, expert_rows=counts),
        kt.compress(x, room, rel=1e-2),
        kt.decompress(room, x.shape, x.dtype),
        kt.spmm(kt.sparse_softmax(scores, mask=mask.values), w),
        kt.sparse_attention(x, w, w, mask),
        codes.values,
        codes.scales,
    )


def test_the_results_are_those_of_the_plain_calls(device):
    w, x, indices, _, mask, room = given = inputs_on(device)
    decoded, rows, product, dense, _, size, back, in_steps, fused, *_ = every_family(*given)
    q = kernlet.quantize(w, "nf4", nested=True)
    same(decoded, kernlet.dequantize(q, "float16"))
    same(rows, kernlet.gather(q, indices))
    same(product, kernlet.matmul(x, q, w[:, 0]))
    same(room[:size], kernlet.compress(x, rel=1e-2))
    same(back, kernlet.decompress(room))
    assert distance(dense, x.double() @ w.double().T) < 1e-5
    wanted = torch.nn.functional.scaled_dot_product_attention(x, w, w, kernlet.to_dense(mask))
    assert max(distance(in_steps, wanted), distance(fused, wanted)) < 1e-5


def test_opcheck(device):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if function.namespace == "kernlet":
                calls.append((function, arguments))
            return function(*arguments, **(named or {}))

    given = inputs_on(device)
    with Recorder():
        every_family(*given)
        kt.Linear8bitLt(64, 8, has_fp16_weights=False, threshold=2.0).to(device)(given[1].clone().requires_grad_())
    assert {function.name().removeprefix("kernlet::") for function, _ in calls} == OPERATORS
    for function, arguments in calls:
        torch.library.opcheck(function, arguments)


def test_one_compiled_graph(device):
    given = inputs_on(device)
    for got, wanted in zip(torch.compile(every_family, fullgraph=True)(*given), every_family(*given), strict=True):
        same(got, wanted)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_cuda_graph():
    given = inputs_on("cuda")
    every_family(*given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = every_family(*given)
    for each in given[:2]:
        each.normal_()
    graph.replay()
    for got, wanted in zip(captured, every_family(*given), strict=True):
        same(got, wanted)


def test_a_fault_is_raised_by_the_call_or_by_synchronize(device):
    def gather_and_wait():
        kt.gather(kt.quantize(torch.ones(2, 64, device=device), "nf4"), torch.tensor([2], device=device))
        kernlet.synchronize(device)

    with pytest.raises(kernlet.BadDataError):
        gather_and_wait()


@pytest.mark.parametrize("transpose", [False, True])
def test_gradients(transpose, device):
    q = kt.quantize(torch.randn(64, 64, device=device), "q8_0")
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 64), 64])
    w = kt.dequantize(q) if transpose else kt.dequantize(q).T
    ours, wanted = (
        torch.autograd.grad(y.square().sum(), (x, bias))
        for y in (kt.matmul(x, q, bias, transpose=transpose), x @ w + bias)
    )
    assert max(map(distance, ours, wanted)) < 1e-4
    with pytest.raises(kernlet.UnsupportedError, match="no gradient for its weights"):
        kt.matmul(x, w.requires_grad_()).sum().backward()


@pytest.mark.parametrize("encoding", ["nf4,blocks=64", "nf4,block_size=x", "nf4,nested=0", "nf4,nested"])
def test_a_bad_encoding(encoding):
    q = kt.quantize(torch.ones(2, 64), "nf4")
    with pytest.raises(ValueError, match=r"encoding is|2 parts"):
        torch.ops.kernlet.dequantize(list(q.parts.values()), encoding, q.shape, torch.float32)
