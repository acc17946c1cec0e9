"""Makes a quantized layer of a plain one, and the reverse. The new one takes over what was attached to the old."""

import copy
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook

from kernlet._encodings import PARTS, Encoding
from kernlet._places import is_instance
from kernlet.torch._bitsandbytes import Linear4bit, Linear8bitLt
from kernlet.torch._modules import Embedding, Linear
from kernlet.torch._state import FOUR_BIT
from kernlet.torch._weights import QuantizedModule, pass_mark

_REGISTRIES = ("_parameters", "_buffers", "_modules")
# The attributes that a quantized layer has and a plain one lacks.
_OWN_ATTRIBUTES = {
    *PARTS[1:], "weight_shape", "dtype", "encoding", "compute_dtype", "x_format", "outlier_threshold", "quant_storage",
    "index", "_dtype", "_original_dtype", "_encoding_text", "_side_parts", "_repetitions", "_keeps_floats", "_waits",
    "_has_scales", "_replaces", "_is_transposed", "_unmerged", "_is_plainly_called",
}  # fmt: skip


def is_transposed(layer: nn.Module) -> bool:
    """Returns whether the layer stores its weight as [inputs, outputs], as GPT-2's Conv1D does."""
    return is_instance(layer, "transformers.pytorch_utils", "Conv1D")


def is_linear(layer: nn.Module) -> bool:
    """Returns whether the layer computes what nn.Linear does. A subclass with its own forward does not count."""
    if is_transposed(layer) or is_instance(layer, "transformers.models.falcon.modeling_falcon", "FalconLinear"):
        return True
    return isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward


def is_replaceable(layer: nn.Module) -> bool:
    """Returns whether the layer can be quantized. Pruning, a parametrization or a patched forward prevents that."""
    if isinstance(layer, Linear):
        if layer.is_quantized or layer._waits or layer._keeps_floats:
            return False
    elif not is_linear(layer) or _OWN_ATTRIBUTES & {*layer._parameters, *layer._buffers, *layer._modules}:
        return False
    forward = vars(layer).get("_old_forward", layer.forward)
    is_own = getattr(forward, "__func__", None) is type(layer).forward
    return is_own and "weight" in layer._parameters and ("bias" in layer._parameters or layer.bias is None)


def matrix_of(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight.T if is_transposed(layer) else weight


def layer_like(
    layer: Any, encoding: Encoding, compute_dtype: torch.dtype | None, x_format: str | None, threshold: float
) -> Linear:
    """Returns a quantized layer that shares the bias of `layer`, and its weight, which is not yet quantized."""
    matrix = matrix_of(layer)
    outputs, inputs = matrix.shape
    new: Linear
    if encoding.format in FOUR_BIT:
        new = Linear4bit(inputs, outputs, False, quant_type=encoding.format, device="meta")
    elif encoding.format == "int8":
        new = Linear8bitLt(inputs, outputs, False, False, threshold, device="meta")
    else:
        new = Linear(inputs, outputs, False, "meta", format=encoding.format)
    new.weight = nn.Parameter(matrix.detach())
    pass_mark(layer.weight, new.weight)
    new.bias, new.compute_dtype, new.x_format = layer.bias, compute_dtype, x_format or new.x_format
    if isinstance(layer, Linear):
        new._replaces, new._is_transposed = layer._replaces, layer._is_transposed
    else:
        new._replaces, new._is_transposed = type(layer), is_transposed(layer)
    new._start(encoding)
    return new


def plain_layer_like(layer: QuantizedModule, weight: nn.Parameter) -> nn.Module:
    """Returns a layer of the model's original class, with only `weight`, in that class's layout. See `take_over`."""
    kind = layer._replaces or (nn.Embedding if isinstance(layer, Embedding) else nn.Linear)
    new = kind.__new__(kind)
    nn.Module.__init__(new)
    new._parameters["weight"] = weight  # While PEFT loads an adapter, registering it would move it to meta.
    return new


def take_over(new: nn.Module, old: nn.Module) -> None:
    """Gives `new` the hooks, mode and members of `old`, which stays usable. A hook's handle removes it from `new`."""
    skipped = {"_compiled_call_impl", "_non_persistent_buffers_set", "forward", "_old_forward", *_REGISTRIES}
    skipped |= _OWN_ATTRIBUTES if isinstance(old, QuantizedModule) else _OWN_ATTRIBUTES & vars(new).keys()
    for name, value in list(vars(old).items()):
        if name not in skipped:
            vars(new)[name] = value
            if "_hooks" in name and isinstance(value, dict):
                vars(old)[name] = copy.copy(value)
    for registry in _REGISTRIES:
        for name, member in vars(old)[registry].items():
            if name not in skipped:
                vars(new)[registry].setdefault(name, member)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set - skipped

    hooks = new._load_state_dict_pre_hooks
    for key, hook in hooks.items():
        if isinstance(hook, _WrappedHook) and hook.with_module:
            hooks[key] = _WrappedHook(hook.hook, new)
    if "_old_forward" in vars(old):  # accelerate's hook is a forward that takes the module and calls this one.
        patched: Any = old.forward
        vars(new)["_old_forward"] = new.forward
        vars(new)["forward"] = update_wrapper(partial(patched.func, new), new.forward)


def replace_modules(model: nn.Module, made: dict[nn.Module, nn.Module], names: list[str] | None = None) -> None:
    """Replaces each module in `made` under all its names. Passing those `names` saves searching the model."""
    for old, new in made.items():
        take_over(new, old)
    if names is None:
        names = [name for name, each in model.named_modules(remove_duplicate=False) if each in made]
    places = [(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names]
    for parent, child in dict.fromkeys(places):
        old = parent.get_submodule(child)
        parent._modules[child] = made[old]
        if child == "base_layer" and is_transposed(old):  # PEFT's adapters must not transpose any more.
            for each in parent.modules():
                if hasattr(each, "fan_in_fan_out"):
                    vars(each)["fan_in_fan_out"] = False
