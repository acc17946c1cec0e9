"""Quantized experts, for the modules of transformers that hold each matrix of all experts as one tensor.

Such a module stays in its place and gets a subclass of its class. Each of its two tensors becomes a child module.
"""

from functools import cache, partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernlet._encodings import Encoding
from kernlet._views import Shape
from kernlet.torch._expert_calls import Gate, experts, experts_op, gate_like
from kernlet.torch._launches import DENSE
from kernlet.torch._modules import input_for
from kernlet.torch._quantized import matmul_op
from kernlet.torch._tracing import is_traced
from kernlet.torch._weights import QuantizedModule, pass_mark

_GATE_CONSTANTS = ("limit", "alpha")  # Models keep them in attributes with these words in their names.


class Operand(NamedTuple):
    parts: list[Tensor]
    encoding: str
    shape: Shape


def stack_names(module: nn.Module) -> tuple[str, ...]:
    """Returns the names of the two tensors, or nothing if the module is not one of transformers' experts."""
    state = vars(module)
    if not {"has_gate", "has_bias", "is_transposed"} <= state.keys():
        return ()
    return ("gate_up_proj" if state["has_gate"] else "up_proj", "down_proj")


def is_replaceable_experts(module: nn.Module) -> bool:
    """Pruning, a parametrization, a patched forward or sharding prevents quantizing them."""
    tensors = [module._parameters.get(name) for name in stack_names(module)]
    forward = vars(module).get("_old_forward", module.forward)
    is_plain = all(type(each) is nn.Parameter and each.dim() == 3 and each.is_floating_point() for each in tensors)
    return bool(tensors) and is_plain and getattr(forward, "__func__", None) is type(module).forward


def matrices_of(module: Any, values: Tensor) -> Tensor:
    """Returns one of the module's tensors as [experts, outputs, inputs], or the reverse."""
    return values.transpose(1, 2) if module.is_transposed else values


class Stack(QuantizedModule):
    """One matrix of every expert, as a weight of [experts, outputs, inputs]."""

    _is_hf_initialized = True  # A model's initializer takes this module for the tensor that it replaces.

    def __init__(self, values: Tensor, encoding: Encoding, compute_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(values.detach())
        self.compute_dtype = compute_dtype
        self._start(encoding)

    def forward(self) -> Operand:
        """Returns the weight for a product. This is the module's call, so that a hook can bring an offloaded one."""
        if self._holds_floats():
            return Operand([self.weight], DENSE, self.weight_shape)
        return Operand(self._parts(), self._encoding_text, self.weight_shape)

    def extra_repr(self) -> str:
        return f"{self.weight_shape}, {self._encoding_text}"


class QuantizedExperts:
    """Comes before the model's own class, whose gate, biases and norms it uses."""

    _replaces: type[nn.Module]
    _gate: Gate | None  # None if the whole-layer call cannot compute this module.
    _stack_names: tuple[str, ...]

    def forward(self: Any, hidden_states: Tensor, *choices: Tensor, **named: Tensor) -> Tensor:
        # Models have several names for these two arguments.
        indices, routing = sorted((*choices, *named.values()), key=Tensor.is_floating_point) if named else choices
        stacks = [self._modules[name] for name in self._stack_names]
        first, down = (each() for each in stacks)
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in self._stack_names]
        x, _ = input_for(hidden_states, stacks[0].compute_dtype)
        operands = (x, routing, *biases, first.parts[0], down.parts[0])
        wants_gradient = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
        if self._gate is None or wants_gradient:
            y: Tensor = self._in_steps(x, indices, routing, first, down, biases)
        else:
            call = experts_op if is_traced(x) else experts
            y = call(x, indices, routing, *first, *down, *biases, *self._gate)
        return y.to(hidden_states.dtype)

    def _in_steps(
        self: Any,
        x: Tensor,
        indices: Tensor,
        routing: Tensor,
        first: Operand,
        down: Operand,
        biases: list[Tensor | None],
    ) -> Tensor:
        """Sorts the choices by expert for two products, which have gradients. No step waits for a GPU."""
        chosen, order = indices.flatten().sort(stable=True)
        ones = torch.ones_like(chosen, dtype=torch.int32)
        counts = ones.new_zeros(first.shape[0]).index_add_(0, chosen, ones)

        def multiply(weight: Operand, rows: Tensor, bias: Tensor | None) -> Tensor:
            y: Tensor = matmul_op(rows.to(x.dtype), *weight, None, counts, False, None, 0.0, x.dtype)
            return y if bias is None else y + bias[chosen]

        hidden = multiply(first, x.flatten(0, -2)[order // indices.shape[-1]], biases[0])
        outputs = multiply(down, self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden), biases[1])
        if getattr(self, "has_post_expert_norm", False):
            outputs = self._apply_post_expert_norm(outputs, chosen)
        unsorted = outputs[order.argsort()].view(*indices.shape, outputs.shape[-1])
        return (unsorted.float() * routing[..., None]).sum(-2)

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Also takes the floats of the plain module."""
        for name in (each for each in self._stack_names if prefix + each in state_dict):
            state_dict[f"{prefix}{name}.weight"] = matrices_of(self, state_dict.pop(prefix + name))
        self._replaces._load_from_state_dict(self, state_dict, prefix, *arguments)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_experts, (self._replaces,), self.__getstate__()


@cache
def _subclass_of(kind: type) -> Any:
    return type(f"Quantized{kind.__name__}", (QuantizedExperts, kind), {"_replaces": kind})


def _new_experts(kind: type) -> Any:
    return object.__new__(_subclass_of(kind))


def _set_class(module: Any, kind: type) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook is a forward that takes the module and calls this one.
        module._old_forward = module.__class__.forward.__get__(module)
        module.forward = update_wrapper(partial(module.forward.func, module), module._old_forward)


def _gate_of(module: Any, width: int) -> Gate | None:
    own = {f"{name}{end}" for name in stack_names(module) for end in ("", "_bias")}
    others = {name for name, _ in (*module.named_parameters(), *module.named_buffers())} - own
    if others or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    named = (value for name, value in vars(module).items() if any(word in name for word in _GATE_CONSTANTS))
    return gate_like(module._apply_gate, width, [float(each) for each in named if isinstance(each, int | float)])


def stack_like(module: nn.Module, values: Tensor, encoding: Encoding, compute_dtype: torch.dtype | None) -> Stack:
    """Returns a stack of `values`, in the layout of the module's tensor. It is not yet quantized."""
    stack = Stack(matrices_of(module, values).contiguous(), encoding, compute_dtype)
    pass_mark(values, stack.weight)
    return stack


def put_stack(module: Any, name: str, stack: Stack) -> None:
    """Replaces one of the module's tensors. It can be called once both are replaced."""
    if not isinstance(module, QuantizedExperts):
        names = module._stack_names = stack_names(module)
        module._gate = _gate_of(module, matrices_of(module, module._parameters[names[0]]).shape[1])
        _set_class(module, _subclass_of(module.__class__))
    delattr(module, name)
    setattr(module, name, stack.train(vars(module)["training"]))


def make_experts_plain(module: Any) -> None:
    """Gives a module whose stacks hold floats its own class and tensors again."""
    for name in vars(module).pop("_stack_names"):
        weight = module._modules.pop(name).weight
        weight.data = matrices_of(module, weight.data).contiguous()
        module._parameters[name] = weight
    del module._gate
    _set_class(module, module._replaces)
