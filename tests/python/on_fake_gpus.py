"""The binding's path for device arrays, on the fake driver. That runs no kernel, so only copies have values."""

import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, byref, c_void_p
from types import SimpleNamespace

import fake_cupy
import numpy as np
import pytest
import torch
from support import normal, same

import kernlet
from kernlet._c import check, core, read_json
from kernlet._calls import dry_run
from kernlet._contexts import context_for
from kernlet._faults import begin_call
from kernlet._places import place_like
from kernlet.torch import _plans

sys.modules["cupy"] = fake_cupy
HOST = np.empty(0)


def on(gpu, shape=(1,), dtype="float16"):
    with fake_cupy.Device(gpu):
        return fake_cupy.empty(shape, dtype)


def test_tensors_move_between_the_host_and_the_gpus():
    q = kernlet.quantize(normal(8, 64), "nf4", nested=True)
    there = q.to(on(0)).to(on(1))
    assert there.parts["codes"].device.id == 1
    same(kernlet.dequantize(there.to(HOST)), kernlet.dequantize(q))
    same(kernlet.to_dense(kernlet.to_sparse(normal(4, 4), like=on(1)).to(HOST)), normal(4, 4))
    stream = kernlet.Quantized(q.encoding, (), "float32", {"codes": kernlet.compress(normal(99), abs=0)})
    same(kernlet.decompress(stream.to(on(0)).parts["codes"], like=HOST), normal(99))


def test_results_and_scratch_come_from_the_arrays_library():
    x, q = on(1, (300, 512)), kernlet.quantize(on(1, (256, 512)), "int8")
    fake_cupy.allocations.clear()
    y = kernlet.matmul(x, q, x_format="int8")
    assert (y.shape, y.dtype, y.device.id) == ((300, 256), np.float16, 1)
    assert fake_cupy.allocations[1] >= 300 * 512
    kernlet.synchronize(x)


def test_the_core_takes_every_familys_device_operands():
    x = on(1, (16, 64))
    mask = kernlet.to_sparse(np.tril(np.ones((16, 16), bool)), vector_length=8, like=x)
    weights = kernlet.sparse_softmax(kernlet.sddmm(x, x, mask))
    rows = kernlet.gather(kernlet.quantize(x, "nf4"), on(1, (16,), "int64"))
    for y in (rows, kernlet.spmm(weights, x), kernlet.sparse_attention(x, x, x, mask)):
        assert (y.shape, y.dtype, y.device.id) == (x.shape, x.dtype, 1)
    assert kernlet.compress(x, rel=0.1).device.id == 1
    assert kernlet.decompress(kernlet.compress(normal(99), abs=0), like=x).device.id == 1


def leave_a_fault(gpu):
    """As a kernel would, in this thread's report."""
    report = begin_call(place_like(on(gpu))).report
    report.cause, report.position, report.status = 4, 8, 5


def test_a_fault_is_raised_once_and_to_its_own_thread():
    x = on(1, (2, 64))
    with ThreadPoolExecutor(1) as other:
        other.submit(leave_a_fault, 0).result()
        kernlet.quantize(x, "nf4")
        kernlet.synchronize(on(0))
        with pytest.raises(kernlet.BadDataError, match="an earlier call on GPU 0 found a fault: element 7 of the"):
            other.submit(kernlet.quantize, normal(64), "nf4").result()
        other.submit(kernlet.synchronize, on(0)).result()
        other.submit(leave_a_fault, 1).result()
    with pytest.warns(RuntimeWarning, match="a thread that has ended left a fault on GPU 1"):
        kernlet.synchronize(x)


def address_of(array):
    return array._tensor.data


def test_a_launch_brings_the_stream_the_report_and_any_scratch(monkeypatch):
    calls, scratch, stream = [], on(1, (1 << 22,), "uint8"), c_void_p()
    check(core().kl_stream_create(context_for(1), byref(stream)))

    def allocate(shape, strides, dtype):
        assert (shape[0] <= scratch.nbytes, strides, dtype) == (True, (1,), torch.uint8)
        return SimpleNamespace(data_ptr=lambda: address_of(scratch))

    def launch(plan, addresses, count, call):
        given = call._obj
        calls.append((given.stream, given.report, given.scratch.data, given.scratch.bytes > 0))
        return core().kl_plan_launch(plan, addresses, count, call)

    monkeypatch.setattr(_plans, "_launch", launch)
    monkeypatch.setattr(_plans, "_empty_on_current_gpu", allocate)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(_plans, "_current_gpu", lambda: 1)
    monkeypatch.setattr(_plans, "current_stream", {1: stream.value}.get)
    x, q, y = on(1, (300, 512)), kernlet.quantize(on(1, (256, 512)), "int8"), on(1, (256, 512))
    parts = [address_of(each) for each in q.parts.values()]
    product = _plans.Plan(dry_run(lambda: kernlet.matmul(x, q, x_format="int8"))._replace(results=()), 4)
    decoding = _plans.Plan(dry_run(lambda: kernlet.dequantize(q))._replace(results=()), 3)

    product.launch(product.pack(address_of(x), *parts, address_of(y)))
    decoding.launch(decoding.pack(*parts, address_of(y)))
    report = addressof(begin_call(place_like(x)).report)
    assert calls == [(stream.value, report, address_of(scratch), True), (stream.value, report, None, False)]
    with ThreadPoolExecutor(1) as other:
        other.submit(decoding.launch, decoding.pack(*parts, address_of(y))).result()
    assert calls[-1][1] not in (report, None)

    leave_a_fault(1)
    with pytest.raises(kernlet.BadDataError, match="an earlier call on GPU 1"):
        decoding.launch(decoding.pack(*parts, address_of(y)))
    assert len(calls) == 3


def test_operands_on_different_devices_are_named():
    q = kernlet.quantize(normal(8, 64), "nf4")
    with pytest.raises(ValueError, match=r"w.parts\['codes'\] is on the CPU, but x is on GPU 0"):
        kernlet.matmul(on(0, (64,)), q)
    with pytest.raises(ValueError, match="bias is on GPU 1, but x is on GPU 0"):
        kernlet.matmul(on(0, (64,)), q.to(on(0)), on(1, (8,)))


def test_a_gpu_without_a_plugin_names_the_package():
    with pytest.raises(kernlet.NoBackendError, match="kernlet-sm61"):
        kernlet.configure(device="cuda:2", plugin_path="/nowhere")


def test_host_arrays_can_be_sent_through_a_gpu():
    kernlet.configure(device="cuda:1", memory_limit="1MiB")
    try:
        assert read_json(core().kl_describe, context_for(None), b"context")["device"] == "cuda:1"
        assert type(kernlet.matmul(normal(4, 64), normal(8, 64))) is np.ndarray
    finally:
        kernlet.configure()
