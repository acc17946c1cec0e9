"""Defines the operators of torch.ops.kernlet."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from kernlet._calls import without_waiting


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
