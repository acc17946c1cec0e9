"""The shortest path from a linear layer to its kernel, for a call that is like an earlier one.

In token-by-token decoding the host sets the pace, and `Repetition.run` executes for every layer and token. Each
property or method of a tensor that it uses costs about 0.1 us.
"""

from typing import Any

import torch
from torch import Tensor

from kernlet._contexts import Settings
from kernlet.torch._parameter import QuantizedWeight
from kernlet.torch._plans import Plan

has_autocast = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
_is_grad_enabled = torch.is_grad_enabled


def wants_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return (x.requires_grad or (bias is not None and bias.requires_grad)) and _is_grad_enabled()


class Repetition:
    """A layer's plan for one shape of input, and the operands that it is valid for. It keeps no tensor alive."""

    def __init__(self, plan: Plan, x: Tensor, parts: dict[str, Tensor], bias: Tensor | None) -> None:
        self.plan, (self._allocate_y,) = plan, plan.result_allocators
        self._dtype, self._device = x.dtype, x.device
        self._parts = [part.data_ptr() for part in parts.values()]
        (_, self._codes), *self._side_parts = zip(parts, self._parts, strict=True)
        self._bias = None if bias is None else bias.data_ptr()
        self._bias_dtype = None if bias is None else bias.dtype

    def run(self, x: Tensor, parameters: dict[str, Any]) -> Tensor | None:
        """Returns the product for an `x` of the plan's shape, or None if anything else has changed."""
        if x.dtype is not self._dtype or x.device != self._device or not x.is_contiguous() or x.is_neg():
            return None
        plan, weight, bias = self.plan, parameters["weight"], parameters["bias"]
        if plan.settings != Settings.changes or has_autocast() or count_dispatch_modes() or is_jit_tracing():
            return None
        if _is_grad_enabled() and wants_gradient(x, bias):
            return None

        # A weight that was moved, cast or replaced has other addresses.
        if type(weight) is not QuantizedWeight or weight.codes.data_ptr() != self._codes:
            return None
        buffers = weight.holders[0]
        for name, address in self._side_parts:
            if buffers[name].data_ptr() != address:
                return None

        if bias is None and self._bias is None:
            y = self._allocate_y()
            plan.launch((x.data_ptr(), *self._parts, y.data_ptr()))
        elif bias is not None and bias.data_ptr() == self._bias and bias.dtype is self._bias_dtype:
            y = self._allocate_y()
            plan.launch((x.data_ptr(), *self._parts, y.data_ptr(), self._bias))
        else:
            return None
        return y
