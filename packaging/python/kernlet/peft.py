"""LoRA on kernlet's layers. Importing this module registers it with PEFT. See docs/training.md."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from kernlet import _adapters
from kernlet._errors import UnsupportedError
from kernlet.torch._gradients import Weights, bias_gradient, kept_weights
from kernlet.torch._models import check_encoder
from kernlet.torch._modules import Linear
from kernlet.torch._tracing import is_traced
from kernlet.torch._weights import QuantizedModule

__all__ = ["LoraLinear"]

_STARTS_THAT_LEAVE_THE_WEIGHT = (True, False, "gaussian", "eva", "orthogonal", "nora")


class _AdaptedProduct(torch.autograd.Function):
    """The layer's product and its adapter's, in half the launches and with no temporary of the output's size.

    `dropped` is the adapter's input, unless that is x. Both are of the type that the adapter is multiplied in.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        weights: Weights,
        scale: float,
    ) -> Tensor:
        y = weights.multiply(x, bias)
        inputs = (x if dropped is None else dropped).flatten(0, -2)
        narrow_down, narrow_up = down.to(x.dtype), up.to(x.dtype)
        hidden = nn.functional.linear(inputs, narrow_down)
        y.flatten(0, -2).addmm_(hidden, narrow_up.T, alpha=scale)
        if any(ctx.needs_input_grad):
            weights.keep(ctx, x, bias)
            ctx.scale, ctx.drops = scale, dropped is not None
            ctx.save_for_backward(x if dropped is None else dropped, hidden, narrow_down, narrow_up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, needs_bias, needs_dropped, needs_down, needs_up, *_ = ctx.needs_input_grad
        inputs, hidden, down, up = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        for_hidden = hidden.addmm(rows, up, beta=0, alpha=ctx.scale)  # With beta 0, `hidden` only gives the shape.
        for_x = kept_weights(ctx).multiply(gradient) if needs_x else None
        if for_x is not None and not ctx.drops:
            for_x.flatten(0, -2).addmm_(for_hidden, down)
        return (
            for_x,
            bias_gradient(gradient, ctx.bias_dtype) if needs_bias else None,
            for_hidden.mm(down).view(inputs.shape) if needs_dropped else None,
            for_hidden.T.mm(inputs.flatten(0, -2)) if needs_down else None,
            up.addmm(rows.T, hidden, beta=0, alpha=ctx.scale) if needs_up else None,
            None,
            None,
        )


def _is_bare(module: nn.Module, forward: Callable[..., Tensor]) -> bool:
    """Returns whether calling the module runs `forward` and nothing else, such as a hook."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and getattr(module.forward, "__func__", None) is forward


class LoraLinear(lora.Linear):  # type: ignore[misc]
    """PEFT's LoRA layer around a quantized `Linear`. `peft.get_peft_model` creates it, so you do not need to."""

    def update_layer(self, *arguments: Any, config: Any, **named: Any) -> None:
        """Adds an adapter. A start that changes the base weight, such as PiSSA or OLoRA, quantizes it again."""
        layer, start = self.get_base_layer(), config.init_lora_weights
        if start in _STARTS_THAT_LEAVE_THE_WEIGHT or not layer.is_quantized:
            super().update_layer(*arguments, config=config, **named)
            return
        if start == "loftq":
            raise UnsupportedError(
                'init_lora_weights is "loftq", which needs the weight before it was quantized; '
                "initialize the adapter before quantizing, or use PEFT's replace_lora_weights_loftq"
            )
        check_encoder(layer.encoding._replace(reordered=False))
        before = layer.weight
        layer.dequantize(torch.float32)
        try:
            super().update_layer(*arguments, config=config, **named)
            if not torch.equal(layer.weight, before.dequantize(torch.float32)):
                layer.quantize()
        finally:
            if not layer.is_quantized:
                layer.weight = before

    def forward(self, x: Tensor, *arguments: Any, **named: Any) -> Any:
        """Returns the layer's output plus the adapters'.

        A single plain adapter runs fused with the layer if both multiply in one type and neither has hooks. The fused
        path has no second derivative. Every other case runs through PEFT's own code.
        """
        y = None if arguments or named or is_traced(x) or x.dim() < 2 else self._fused(x)
        return super().forward(x, *arguments, **named) if y is None else y

    def _fused(self, input: Tensor) -> Any:
        """Runs the fused path. Returns None unless there is one plain adapter, in the layer's type."""
        names, modules = self.active_adapters, self._modules
        if len(names) != 1 or self.disable_adapters or self.merged_adapters or names[0] in self.lora_variant:
            return None
        name, layer = names[0], modules["base_layer"]
        if name not in modules["lora_A"] or not _is_bare(layer, Linear.forward) or not layer.is_quantized:
            return None
        down, up, dropout = modules["lora_A"][name], modules["lora_B"][name], modules["lora_dropout"][name]
        if not (_is_bare(down, nn.Linear.forward) and _is_bare(up, nn.Linear.forward)) or up.bias is not None:
            return None
        is_autocast = torch.is_autocast_enabled(input.device.type)
        if not is_autocast and {down.weight.dtype, layer.compute_dtype or input.dtype} != {input.dtype}:
            return None
        x, weights = layer._operands(input, layer._parts())
        dropped = x if type(dropout) is nn.Identity and _is_bare(dropout, nn.Identity.forward) else dropout(x)
        extras = (None if dropped is x else dropped, down.weight, up.weight, weights, self.scaling[name])
        return _AdaptedProduct.apply(x, layer._parameter("bias"), *extras)


def _register() -> None:
    """Patches PEFT's layer factory. Its official hook is a field of LoraConfig, which a saved adapter loses."""
    create = lora.LoraModel._create_new_module

    def create_module(lora_config: Any, adapter_name: str, target: Any, **named: Any) -> Any:
        layer = target.get_base_layer() if hasattr(target, "get_base_layer") else target
        if not isinstance(layer, QuantizedModule) or layer._keeps_floats or named.get("parameter_name"):
            return create(lora_config, adapter_name, target, **named)
        if not isinstance(layer, Linear):
            raise UnsupportedError("LoRA cannot adapt a quantized embedding; leave it unquantized")
        if layer._waits and not layer.weight.is_meta:
            layer.quantize()
        lora_config.fan_in_fan_out = False
        return LoraLinear(target, adapter_name, config=lora_config, **named)

    lora.LoraModel._create_new_module = staticmethod(create_module)
    _adapters.register()


_register()
