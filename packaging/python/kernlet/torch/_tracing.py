"""Tells whether a call must go through PyTorch's dispatcher, or may launch its kernel directly."""

import torch
from torch import Tensor

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
is_grad_enabled = torch.is_grad_enabled


def is_traced(x: Tensor) -> bool:
    """Returns whether a compiler, a tracer or a subclass must see the call as an operator, which costs host time."""
    if torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta:
        return True
    return count_dispatch_modes() > 0 or is_jit_tracing()


def wants_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return (x.requires_grad or (bias is not None and bias.requires_grad)) and is_grad_enabled()
