"""Faults in data reach the code that caused them, and what they spoil is poisoned."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import normal, same

import kernlet
import kernlet.torch as kt

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.fixture
def table():
    """Every kernel that the tests use has been loaded, which may wait."""
    q = kt.quantize(torch.randn(8, 64, device="cuda"), "nf4")
    look_up(q, 0)
    kernlet.synchronize()
    return q


def look_up(table, *rows):
    return kt.gather(table, torch.tensor(rows).pin_memory().to("cuda", non_blocking=True))


def keep_the_gpu_busy():
    torch.cuda._sleep(500_000_000)


def layer_call():
    layer, x = kt.Linear(64, 8, format="q8_0").cuda(), torch.ones(1, 64, device="cuda")
    layer(x)
    return lambda: layer(x)


def optimizer_call():
    parameter = torch.nn.Parameter(torch.ones(4, device="cuda"))
    parameter.grad = torch.ones_like(parameter)
    return kt.optim.AdamW([parameter]).step


@on_a_gpu
@pytest.mark.parametrize(
    "make_call",
    [layer_call, optimizer_call, lambda: kernlet.synchronize, lambda: lambda: kernlet.quantize(normal(64), "nf4")],
)
def test_the_next_call_raises_a_fault_once(table, make_call):
    call = make_call()
    rows = look_up(table, 1, 8, -1)
    torch.cuda.synchronize()
    with pytest.raises(kernlet.BadDataError, match="element 1 of the indices"):
        call()
    call()
    kernlet.synchronize()
    assert rows.isnan().all(1).tolist() == [False, True, True]
    with pytest.raises(kernlet.BadDataError, match="element 2 of the indices"):
        kernlet.gather(table, torch.tensor([0, 0, 9], device="cuda"))


@on_a_gpu
def test_neither_looking_for_a_fault_nor_raising_it_waits(table):
    keep_the_gpu_busy()
    look_up(table, 8)
    look_up(table, 0)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    keep_the_gpu_busy()
    with pytest.raises(kernlet.BadDataError):
        look_up(table, 0)
    assert not torch.cuda.current_stream().query()
    kernlet.synchronize()


@on_a_gpu
def test_another_threads_calls_do_not_get_the_fault(table):
    with ThreadPoolExecutor(1) as other:
        other.submit(look_up, table, 8).result()
        kernlet.gather(table, torch.tensor([0], device="cuda"))
        kernlet.synchronize()
        with pytest.raises(kernlet.BadDataError):
            other.submit(look_up, table, 0).result()
        other.submit(look_up, table, 8).result()
    with pytest.warns(RuntimeWarning, match="a thread that has ended"):
        kernlet.synchronize()


@on_a_gpu
def test_every_replay_of_a_graph_can_raise_its_fault(table):
    rows, graph = torch.zeros(2, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kt.gather(table, rows)
    for element in (0, 1):
        rows.zero_()[element] = 8
        graph.replay()
        with pytest.raises(kernlet.BadDataError, match=f"element {element} "):
            kernlet.synchronize()


@on_a_gpu
def test_synchronize_raises_the_fault_of_a_backward_pass(table):
    x = torch.ones(1, device="cuda", requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: gradient + look_up(table, 8).sum())
    y.backward()
    with pytest.raises(kernlet.BadDataError, match="a backward pass"):
        kernlet.synchronize()


@on_a_gpu
def test_a_tensor_that_is_all_faults():
    values = torch.full((4096, 4096), torch.nan, device="cuda")
    values[0, :70] = 1
    with pytest.raises(kernlet.BadDataError, match="element 70 "):
        kernlet.quantize(values, "nf4")
    kernlet.synchronize()


@on_a_gpu
def test_faulty_counts_of_experts_poison_the_product():
    x, w = torch.ones(5, 64, device="cuda").half(), kt.quantize(torch.ones(2, 8, 64, device="cuda"), "q8_0")
    y = kt.matmul(x, w, expert_rows=torch.tensor([2, 2], device="cuda"))
    with pytest.raises(kernlet.BadDataError, match="counts"):
        kernlet.synchronize()
    assert y.isnan().all()


@on_a_gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_of_a_gpus_user_has_the_cpu(table):
    if (child := os.fork()) == 0:
        os._exit(int(kernlet.quantize(normal(64), "nf4").shape != (64,)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("x_format", ["fp8_e4m3", "int8"])
def test_a_token_that_is_not_finite_spoils_only_itself(x_format, bad, device):
    x, w = torch.randn(3, 256, device=device), kt.quantize(torch.randn(16, 256, device=device), x_format)
    sound = kt.matmul(x, w, x_format=x_format)
    x[1, 7] = bad
    y = kt.matmul(x, w, x_format=x_format)
    kernlet.synchronize(device)
    assert y[1].isnan().all()
    same(y[::2], sound[::2])


FORKS = """
import os, signal, threading, numpy, kernlet
kernlet.configure(memory_limit="64KiB", threads=2)
w = numpy.ones((256, 256), "float32")
def work():
    kernlet.matmul(w[:40], kernlet.quantize(w, "nf4", nested=True))
    try:
        kernlet.quantize(w * numpy.nan, "nf4")
    except kernlet.BadDataError:
        pass
def keep_working():
    while True:
        work()
work()
for _ in range(3):
    threading.Thread(target=keep_working, daemon=True).start()
for _ in range(40):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        os._exit(1)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_inherits_neither_locks_nor_leases_of_busy_threads():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKS], check=True)
