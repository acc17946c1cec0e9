"""Trains with compressed gradients, and then runs the model quantized and split between the ranks.

torchrun --nproc-per-node 2 two_ranks.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kernlet.torch as kt
from kernlet.torch.distributed import ColumnParallelLinear, HookState, RowParallelLinear, compression_hook

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
say = print if dist.get_rank() == 0 else lambda _: None

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)).to(device)
shared_input = torch.randn(4, 128, device=device)
model, traffic = DistributedDataParallel(network), HookState(rms=0.05)
model.register_comm_hook(traffic, compression_hook)
optimizer = kt.optim.AdamW8bit(model.parameters(), lr=3e-3)

torch.manual_seed(1 + dist.get_rank())
for step in range(41):
    x = torch.randn(256, 128, device=device)
    with kt.compressed_activations():
        loss = nn.functional.mse_loss(model(x), x.roll(1, -1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        say(f"step {step}: loss {loss.item():.4f}")
say(f"gradients: sent {traffic.compressed_bytes} bytes in place of {traffic.original_bytes}")

up, activation, down = kt.quantize_model(network, "nf4")
split = nn.Sequential(
    ColumnParallelLinear(up, gather_output=False, multiple=64),
    activation,
    RowParallelLinear(down, input_is_parallel=True),
)
with torch.no_grad():
    say(f"split against whole: at most {(split(shared_input) - network(shared_input)).abs().max():.1e} apart")
dist.destroy_process_group()
