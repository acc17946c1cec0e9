import os
import subprocess
import sys
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from support import DATA, ROOT, same, versions_of_example

import kernlet
from kernlet.torch.distributed._shards import shard, shard_sizes

ON_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
CHOICES = [
    *((name, {}) for name, each in kernlet.formats().items() if each["encoder"]),
    ("nf4", {"nested": True, "block_size": 32}),
    ("int4_grouped", {"block_size": 96, "zero_points": True}),
    ("int3_grouped", {"block_size": 32}),
    ("nvfp4", {}),
    ("nvfp4", {"block_rows": 4}),
    ("mxfp8", {}),
    ("int8_grouped", {"block_size": kernlet.WHOLE, "scale_dtype": "float32"}),
    ("fp8_e4m3", {"block_size": 160, "block_rows": 16}),
    ("fp8_e5m2", {"block_rows": kernlet.WHOLE}),
]


def output_of(*arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=ON_LOOPBACK, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("gloo", 4), ("nccl", 1)])
def test_in_a_group(backend, ranks, device, tmp_path):
    if (backend, device) == ("nccl", "cpu"):
        pytest.skip("NCCL needs a GPU")
    output = output_of(ROOT / "tests/python/on_each_rank.py", ranks, backend, device, tmp_path / "store")
    assert all(f"rank {rank} passed" in output for rank in range(ranks) if rank != 1)


@pytest.mark.parametrize("example", versions_of_example("two_ranks.py"))
def test_the_torchrun_example(example):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = output_of(*launch, "--local-addr=127.0.0.1", example)
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2


def assert_shards_decode_alike(q, axis, count=3):
    sizes = shard_sizes(q, axis, count, 1)
    shards = [kernlet.dequantize(shard(q, axis, *ends)) for ends in pairwise(accumulate([0, *sizes]))]
    same(torch.cat(shards, axis), kernlet.dequantize(q))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("format", "choices"), CHOICES)
def test_shards_decode_to_the_values_of_the_whole(format, choices, axis):
    choices = {"block_size": 256} if format == "map8" else choices
    assert_shards_decode_alike(kernlet.quantize(torch.randn(70, 1024), format, **choices), axis)


def test_shards_of_odd_shapes_and_of_formats_with_no_encoder():
    crossing = kernlet.quantize(torch.randn(201, 33), "fp4", nested=True)
    assert_shards_decode_alike(crossing, 0)
    for format in ("int8", "int4_grouped", "fp8_e4m3"):
        assert_shards_decode_alike(kernlet.quantize(torch.randn(5, 333), format), 1)
    grouped = kernlet.quantize(torch.randn(9, 256), "int4_grouped")
    order = {"column_order": torch.randperm(256).int().view(torch.uint8)}
    reordered = replace(grouped, encoding=grouped.encoding._replace(reordered=True), parts={**grouped.parts, **order})
    assert_shards_decode_alike(reordered, 0)
    with kernlet.Checkpoint(DATA / "gguf/cases.gguf") as file:
        for name in ("Q2_K", "IQ4_NL"):
            assert_shards_decode_alike(file[f"{name}.random"].to("cpu"), 0, 2)
    for q, message in ((crossing, "cross its rows"), (reordered, "reordered"), (grouped, "too few for 3 ranks")):
        with pytest.raises(kernlet.KernletError, match=message):
            shard_sizes(q, 1, 3, 1)
