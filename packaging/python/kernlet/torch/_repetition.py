"""The shortest path from a linear layer to its kernel, for a call that is like an earlier one.

In token-by-token decoding the host sets the pace, and `Repetition.run` executes for every layer and token. Each
property or method of a tensor that it uses costs about 0.1 us.
"""

from collections.abc import Callable
from struct import Struct, pack
from typing import Any

import torch
from torch import Tensor

from kernlet._contexts import Settings
from kernlet.torch._parameter import QuantizedWeight
from kernlet.torch._plans import Plan
from kernlet.torch._tracing import count_dispatch_modes, is_grad_enabled, is_jit_tracing, wants_gradient


def _guard_like(x: Tensor) -> Callable[[object], bool]:
    """Returns torch.compile's check that an object is like `x`, which is one call of C++.

    It compares the class, type, device, shape, strides and dispatch keys. The keys show a negated view and whether
    autocast is on, but not its type, nor a dispatch mode.
    """
    strides = [None if extent == 1 else stride for extent, stride in zip(x.shape, x.stride(), strict=True)]
    guards: Any = torch._C._dynamo.guards
    check: Callable[[object], bool]
    check = guards.TensorGuards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[strides]).check
    return check


class Repetition:
    """A layer's plan for one kind of input, and the operands that it is valid for. It keeps no tensor alive."""

    def __init__(self, plan: Plan, x: Tensor, parts: dict[str, Tensor], bias: Tensor | None) -> None:
        self.plan, (self._allocate_y,) = plan, plan.result_allocators
        self._is_like_x = _guard_like(x)
        self._autocast_device = x.device.type if torch.is_autocast_enabled(x.device.type) else None
        addresses = [part.data_ptr() for part in parts.values()]
        (_, self._codes), *self._side_parts = zip(parts, addresses, strict=True)
        self._bias = None if bias is None else bias.data_ptr()
        self._bias_dtype = None if bias is None else bias.dtype
        # The plan's addresses are x, the parts, y and any bias. Only those of x and y change.
        self._packed_parts = pack(f"{len(addresses)}P", *addresses)
        self._packed_bias = b"" if bias is None else pack("P", self._bias)
        self._pack = Struct(f"P{len(self._packed_parts)}sP{len(self._packed_bias)}s").pack

    def run(self, x: Tensor, parameters: dict[str, Any]) -> Tensor | None:
        """Returns the product, or None unless the input, the layer and the settings are as they were."""
        plan = self.plan
        if not self._is_like_x(x) or plan.settings != Settings.changes or count_dispatch_modes() or is_jit_tracing():
            return None
        if self._autocast_device and torch.get_autocast_dtype(self._autocast_device) is not x.dtype:
            return None
        weight, bias = parameters["weight"], parameters["bias"]
        if is_grad_enabled() and wants_gradient(x, bias):
            return None

        # A weight that was moved, cast or replaced has other addresses.
        if type(weight) is not QuantizedWeight or weight.codes.data_ptr() != self._codes:
            return None
        buffers = weight.holders[0]
        for name, address in self._side_parts:
            if buffers[name].data_ptr() != address:
                return None

        if bias is None:
            if self._bias is not None:
                return None
        elif bias.data_ptr() != self._bias or bias.dtype is not self._bias_dtype:
            return None

        y = self._allocate_y()
        plan.launch(self._pack(x.data_ptr(), self._packed_parts, y.data_ptr(), self._packed_bias))
        return y
