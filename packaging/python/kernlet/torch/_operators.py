"""Defines the operators of torch.ops.kernlet, and names PyTorch's types."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef


def operator(name: str, schema: str, mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], CustomOpDef]:
    return lambda body: torch.library.custom_op(f"kernlet::{name}", body, mutates_args=mutates, schema=schema)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
