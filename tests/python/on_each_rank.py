"""What test_distributed.py runs in every process of a group. Every rank can work out all ranks' inputs."""

import copy
import os
import sys
from datetime import timedelta
from multiprocessing import get_context

import pytest
import sharded_checks
import torch
import torch.distributed as dist
from support import distance, same
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import kernlet
import kernlet.torch as kt
from kernlet.torch import distributed as kd


def tensor_of(rank, count, dtype, device):
    return (torch.randn(count, generator=torch.Generator().manual_seed(rank)) * (rank + 1)).to(device, dtype)


def assert_same_everywhere(tensor):
    first = tensor.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, 0)
    same(tensor, first)


def check_all_reduce(rank, ranks, device):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        for count in (0, 1, 3, 50_001):
            inputs = torch.stack([tensor_of(each, count, dtype, device) for each in range(ranks)]).double()
            for op, exact in ((dist.ReduceOp.SUM, inputs.sum(0)), (dist.ReduceOp.AVG, inputs.mean(0))):
                for bound in ({"abs": 0.25}, {"rms": 0.05}, {"abs": 0}):
                    x = inputs[rank].to(dtype, copy=True)
                    transfer = kd.all_reduce(x, op, **bound)
                    assert_same_everywhere(x)
                    rounding = torch.finfo(dtype).eps * ranks * inputs.abs().sum(0)
                    assert ((x - exact).abs() <= transfer.bound + rounding).all()
                    assert transfer.bound <= bound.get("abs", 0.5)
    x = tensor_of(rank, 60_000, torch.float32, device).view(200, 300).T
    exact = sum(tensor_of(each, 60_000, torch.float32, device) for each in range(ranks)).view(200, 300).T
    transfer = kd.all_reduce(x, abs=0.25)
    assert 0.1 < (x - exact).abs().max() <= transfer.bound
    assert transfer.nbytes <= 2 * x.nbytes * (ranks - 1) / ranks / 3


def check_values_that_are_not_finite(rank, ranks, device):
    x = torch.ones(5000, dtype=torch.float16, device=device)
    x[4000] = 60_000
    if rank == ranks - 1:
        x[:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    kd.all_reduce(x, dist.ReduceOp.AVG, abs=0.01)
    same(x[[0, 1, 2, 3, 4000]], torch.tensor([torch.inf, -torch.inf, torch.nan, 1, 60_000]))


def check_all_gather(rank, ranks, device):
    inputs = [tensor_of(each, 9000, torch.float32, device) for each in range(ranks)]
    outputs = torch.empty(9000, ranks, device=device)
    transfer = kd.all_gather(outputs.unbind(1), inputs[rank], rel=1e-3)
    assert transfer.bound == pytest.approx(1e-3 * max(float(each.max() - each.min()) for each in inputs))
    assert 0 < (outputs - torch.stack(inputs, 1)).abs().max() <= transfer.bound
    assert_same_everywhere(outputs)
    # Contiguous targets are decoded into directly, and autograd must still see that they have changed.
    targets = [torch.empty(90, 100, device=device) for _ in range(ranks)]
    kd.all_gather(targets, inputs[rank], rel=1e-3)
    same(torch.stack(targets, -1).view(9000, ranks), outputs)
    assert all(each._version > 0 for each in targets)


def check_send_and_recv(rank, ranks, device):
    if ranks == 1 or device != "cpu":  # gloo sends only from the host.
        return
    x, y = tensor_of(0, 9000, torch.bfloat16, device), torch.empty(90, 100, dtype=torch.bfloat16)
    if rank == 0:
        for _ in range(3):
            assert kd.send(x, ranks - 1, abs=0.125).nbytes < x.nbytes / 2
    elif rank == ranks - 1:
        assert kd.recv(y) == 0
        with pytest.raises(ValueError, match="8 values of bfloat16, but that of rank 0 has 9000"):
            kd.recv(y[0, :8], 0)
        kd.recv(y.zero_(), 0)
        assert 0 < (y.flatten() - x).abs().max() <= 0.125


def check_a_subgroup(rank, ranks, device):
    group = dist.new_group(range(ranks // 2, ranks))
    if rank >= ranks // 2:
        x = torch.full((100,), float(rank), device=device)
        kd.all_reduce(x, group=group, abs=0)
        assert (x == sum(range(ranks // 2, ranks))).all()


def check_that_every_rank_hears_of_a_mismatch(rank, ranks, device):
    if ranks > 1:
        with pytest.raises(ValueError, match=r"values of float32, but that of rank \d has"):
            kd.all_reduce(torch.ones(100 + (rank == 1), device=device), abs=1)
    with pytest.raises(kernlet.UnsupportedError, match="expected ReduceOp"):
        kd.all_reduce(torch.ones(1, device=device), dist.ReduceOp.MAX, abs=1)


def check_the_hook(rank, ranks, device):
    plain = nn.Sequential(nn.Linear(64, 300), nn.Linear(300, 8)).to(device)
    plain[1].weight.data *= 1e-6  # The first layer's gradients are tiny, and must not drown.
    model, state = DistributedDataParallel(copy.deepcopy(plain)), kd.HookState(0.05)
    model.register_comm_hook(state, kd.compression_hook)
    inputs = [tensor_of(each, 32 * 64, torch.float32, device).view(32, 64) for each in range(ranks)]
    each_ranks = [torch.autograd.grad(plain(x).square().sum(), list(plain.parameters())) for x in inputs]
    for _ in range(2):  # The buckets are rebuilt after the first.
        model.zero_grad()
        model(inputs[rank]).square().sum().backward()
        for parameter, gradients in zip(model.parameters(), zip(*each_ranks, strict=True), strict=True):
            largest = max(each.square().mean().sqrt() for each in gradients)
            assert 0 < (parameter.grad - sum(gradients) / ranks).abs().max() <= 0.0501 * largest
            assert_same_everywhere(parameter.grad)
    assert state.compressed_bytes <= state.original_bytes / 3

    scaler, optimizer = torch.amp.GradScaler(device, init_scale=4.0), kt.optim.AdamW8bit(model.parameters())
    scaler.scale(model(inputs[rank]).sum() * (torch.inf if rank == 0 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    same(model.module[0].weight, plain[0].weight)


class Deep(nn.Module):
    """Its first layer, and so its last bucket, is unused."""

    def __init__(self, checkpoints):
        super().__init__()
        self.layers, self.checkpoints = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(7)), checkpoints
        self.layers[0].requires_grad_(not checkpoints)

    def forward(self, x):
        for layer in self.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=True) if self.checkpoints else layer(x)
        return x.square().sum()


def check_that_the_hook_overlaps_the_backward_pass(rank, ranks, device):
    inputs = [tensor_of(each, 1024, torch.float32, device).view(8, 128).requires_grad_() for each in range(ranks)]
    for checkpoints in (False, True):
        plain, waiting = Deep(checkpoints).to(device), []
        unused = dict.fromkeys(("find_unused_parameters", "skip_all_reduce_unused_params"), not checkpoints)
        model = DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=0.05, **unused)

        def hook(state, bucket, waiting=waiting):
            result = kd.compression_hook(state, bucket)
            waiting.append(not result.done())
            return result

        model.register_comm_hook(kd.HookState(0.01), hook)
        (sum(map(plain, inputs)) / ranks).backward()
        for _ in range(2):
            model.zero_grad()
            waiting.clear()
            model(inputs[rank]).backward()
        assert sum(waiting) >= 4
        for got, wanted in zip(model.module.layers[1:].parameters(), plain.layers[1:].parameters(), strict=True):
            assert 0 < distance(got.grad, wanted.grad) < 0.05
            assert_same_everywhere(got.grad)
    with model.join():  # Ranks that have run out of inputs call the hook outside a backward pass.
        for _ in range(1 + rank % 2):
            model(inputs[rank]).backward()


def check_the_hook_with_a_sparse_gradient(rank, ranks, device):
    if dist.get_backend() != "gloo":  # NCCL takes no sparse tensors.
        return
    model = DistributedDataParallel(nn.Embedding(8, 4, sparse=True).to(device))
    model.register_comm_hook(kd.HookState(), kd.compression_hook)
    model(torch.tensor([rank], device=device)).sum().backward()
    same(model.module.weight.grad.to_dense(), (torch.arange(8) < ranks)[:, None].expand(8, 4) / ranks)


def check_that_a_quantized_layer_is_replicated(rank, ranks, device):
    torch.manual_seed(rank)
    model = DistributedDataParallel(kt.LinearNF4(64, 8).to(device))
    model(torch.randn(3, 64, device=device)).square().sum().backward()
    assert model.module.is_quantized
    assert_same_everywhere(model.module.weight.float())
    assert_same_everywhere(model.module.bias.grad)


def check_parallel_layers(rank, ranks, device):
    up, down = kt.LinearNF4(320, 448).to(device), kt.Linear(448, 50, format="q8_0").to(device)
    x = torch.randn(2, 3, 320).to(device).requires_grad_()
    chains = [
        (up, down),
        (kd.RowParallelLinear(up), kd.ColumnParallelLinear(down)),
        (
            kd.ColumnParallelLinear(up, gather_output=False, multiple=32),
            kd.RowParallelLinear(down, input_is_parallel=True),
        ),
    ]
    outputs = [second(first(x).tanh()) for first, second in chains]
    biases = [down.bias, chains[1][1].local.bias, chains[2][1].bias]
    wanted, *others = (
        torch.autograd.grad(y.square().sum(), (x, bias)) for y, bias in zip(outputs, biases, strict=True)
    )
    own_biases = [wanted[1].split(chains[1][1].sizes)[rank], wanted[1]]
    for y, got, bias in zip(outputs[1:], others, own_biases, strict=True):
        assert max(distance(y, outputs[0]), distance(got[0], wanted[0]), distance(got[1], bias)) < 1e-5


def check_that_a_dying_rank_is_an_error(rank, ranks, device):
    """Rank 1 dies between the exchange of lengths and that of streams."""
    if rank == 1:
        exchange = dist.all_to_all_single
        dist.all_to_all_single = lambda *given, **named: os._exit(0) if len(given) > 2 else exchange(*given, **named)
    if ranks > 1:
        with pytest.raises(RuntimeError, match=r"(?i)connection|peer|pipe"):
            kd.all_reduce(torch.randn(100_000, device=device), abs=0.1)


def run(rank, ranks, backend, device, store):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=300), ranks, rank)
    os.environ["SHARED_FOLDER"] = os.path.dirname(store)
    can_shard = (backend, device) != ("gloo", "cuda")  # There PyTorch crashes on gathering any DTensor.
    for name, check in ((vars(sharded_checks) if can_shard else {}) | globals()).items():
        if name.startswith("check_"):
            torch.manual_seed(0)
            dist.barrier()
            check(rank, ranks, device)
    print(f"rank {rank} passed", flush=True)


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    context = get_context("fork" if sys.argv[3] == "cpu" else "spawn")  # The imports may have started CUDA.
    processes = [context.Process(target=run, args=(rank, ranks, *sys.argv[2:])) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
