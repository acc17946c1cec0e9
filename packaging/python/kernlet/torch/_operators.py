"""Defines the operators of torch.ops.kernlet, and describes PyTorch's types and tensors to the core."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from kernlet import _c as c
from kernlet._calls import without_waiting
from kernlet._places import TorchPlace
from kernlet._views import View, dtype_name

# What PyTorch's own compiled code calls, since the public way takes microseconds longer.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def operator(name: str, schema: str, mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """On a GPU the operator only queues its work, on the current stream."""

    def define(body: Callable[..., Any]) -> CustomOpDef:
        @wraps(body)
        def queued(*arguments: Any, **named: Any) -> Any:
            with without_waiting():
                return body(*arguments, **named)

        return torch.library.custom_op(f"kernlet::{name}", queued, mutates_args=mutates, schema=schema)

    return define


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def described_vector(name: str, dtype: torch.dtype, device: torch.device, count: int) -> c.Tensor:
    gpu = TorchPlace(name, device).gpu
    return View(None, 0, dtype_name(f"{name}'s type", dtype, c.DTYPES), (count,), None, gpu).tensor(name)


def vector_of(name: str, packed: torch.Tensor) -> c.Tensor:
    vector = described_vector(name, packed.dtype, packed.device, packed.numel())
    vector.data = packed.data_ptr()
    return vector
