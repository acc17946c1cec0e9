"""Patches PEFT so that all its methods work on quantized layers: merges and `modules_to_save` get floats."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import other
from torch import nn

from kernlet._errors import BadDataError
from kernlet.torch._experts import Stack
from kernlet.torch._hooks import execution_device
from kernlet.torch._models import dequantize_model, follow_casts, make_plain, quantized_layers
from kernlet.torch._weights import QuantizedModule

Method = Callable[..., Any]


def _merging(method: Method) -> Method:
    """Wraps merge and unmerge. The sum is taken in f32 and rounded once, and the last unmerge restores the codes."""

    @wraps(method)
    def merge(adapter: Any, *arguments: Any, **named: Any) -> Any:
        layer = adapter.get_base_layer()
        if not isinstance(layer, QuantizedModule) or not (layer.is_quantized or layer._unmerged):
            return method(adapter, *arguments, **named)
        before, merged = layer.weight, list(adapter.merged_adapters)
        quantized, count = layer._unmerged or (before, 0)
        biases = [(each, each.data) for name, each in layer.named_parameters() if name == "bias"]
        with torch.inference_mode(False):
            values = nn.Parameter(before.to(torch.float32, copy=True), requires_grad=False)
            for bias, old in biases:
                bias.data = old.to(torch.float32, copy=True)
            _hold(layer, values, None)  # With floats in the layer, a nested call of this wrapper passes through.
            try:
                with torch.no_grad():
                    result = method(adapter, *arguments, **named)
                layer.weight.data = layer.weight.data.to(layer.dtype)
                now = count + bool(adapter.merged_adapters) - bool(merged)
                if now and not layer.weight.isfinite().all():
                    raise BadDataError(f"the merged weight has NaN, or values too large for {layer.dtype}")
            except BaseException:
                adapter.merged_adapters[:] = merged
                _hold(layer, before, (quantized, count) if count else None)
                for bias, old in biases:
                    bias.data = old
                raise
            for bias, old in biases:
                bias.data = bias.data.to(old.dtype)
        if now == 0 and (merged or torch.equal(before, layer.weight)):
            _hold(layer, quantized, None)
        else:  # A negative count means that the merged weight was requantized, so the original codes are gone.
            _hold(layer, layer.weight, (quantized, now) if now > 0 else None)
        return result

    return merge


def _hold(layer: QuantizedModule, weight: Any, unmerged: Any) -> None:
    layer.weight = weight
    layer._waits, layer._unmerged = False, unmerged


def _in_the_models_type(method: Method) -> Method:
    @wraps(method)
    def call(tuner: Any, *arguments: Any, **named: Any) -> Any:
        follow_casts(tuner.model)
        return method(tuner, *arguments, **named)

    return call


def _as_plain_layers(method: Method) -> Method:
    """Wraps the injection of adapters. These flags would have PEFT look for the layers of bitsandbytes."""

    @wraps(method)
    def inject(tuner: Any, *arguments: Any, **named: Any) -> Any:
        state = vars(tuner.model) if quantized_layers(tuner.model) else {}
        flags = {name: state.pop(name) for name in ("is_loaded_in_4bit", "is_loaded_in_8bit") if name in state}
        try:
            return method(tuner, *arguments, **named)
        finally:
            state.update(flags)

    return inject


def _unloading(method: Method) -> Method:
    """Wraps unloading, so that layers that are left with floats get their original class back."""

    @wraps(method)
    def unload(tuner: Any, *arguments: Any, **named: Any) -> Any:
        follow_casts(tuner.model)
        adapted = {each.get_base_layer() for each in tuner.model.modules() if isinstance(each, BaseTunerLayer)}
        model = method(tuner, *arguments, **named)
        layers = [each for each in adapted if isinstance(each, QuantizedModule)]
        make_plain(model, [each for each in layers if not (each.is_quantized or each._waits or each._keeps_floats)])
        return model

    return unload


def _training_a_copy(method: Method) -> Method:
    """Wraps `modules_to_save`. PEFT would copy the quantized module, so a dequantized copy is put there first."""

    @wraps(method)
    def update(wrapper: Any, adapter_name: str, *arguments: Any, **named: Any) -> Any:
        original, is_tied = wrapper.original_module, any(arguments) or named.get("tied_module") is not None
        is_frozen = any(isinstance(each, QuantizedModule) and not each._keeps_floats for each in original.modules())
        if is_frozen and not is_tied and adapter_name not in wrapper.modules_to_save:
            wrapper.modules_to_save[adapter_name] = dequantize_model(nn.Sequential(copy.deepcopy(original)))[0]
        return method(wrapper, adapter_name, *arguments, **named)

    return update


def _decoding_experts(method: Method) -> Method:
    """Wraps the injection of `target_parameters`. PEFT adds such an adapter to the parameter, which must be floats."""

    @wraps(method)
    def inject(tuner: Any, peft_config: Any, model: nn.Module, *arguments: Any, **named: Any) -> Any:
        endings = tuple(f".{each}" for each in peft_config.target_parameters)
        stacks = [name for name, each in model.named_modules() if isinstance(each, Stack)]
        if owners := sorted({name.rpartition(".")[0] for name in stacks if f".{name}".endswith(endings)}):
            message = f"the adapter targets {owners[0]}, so {len(owners)} modules of experts are decoded to floats"
            warnings.warn(f"{message}; to keep them quantized, name only the other layers", stacklevel=1)
        for owner in owners:
            dequantize_model(model.get_submodule(owner))
        return method(tuner, peft_config, model, *arguments, **named)

    return inject


def _passing_stacks(method: Method) -> Method:
    """A stack of experts stands for a parameter, so a name in `target_modules` does not mean it."""

    @wraps(method)
    def create(tuner: Any, config: Any, adapter_name: str, target: nn.Module, *arguments: Any, **named: Any) -> Any:
        return None if isinstance(target, Stack) else method(tuner, config, adapter_name, target, *arguments, **named)

    return create


def _moving_to_where_it_computes(method: Method) -> Method:
    """An offloaded weight rests on the CPU, where PEFT would put its adapter."""

    @wraps(method)
    def move(adapter: Any, adapter_name: str, device: Any = None) -> Any:
        if device is None and isinstance(layer := adapter.get_base_layer(), QuantizedModule):
            device = execution_device(layer)
        return method(adapter, adapter_name, device)

    return move


def _moving_back(method: Method) -> Method:
    """PEFT moves a new layer's adapters to its weight once more, as it puts the layer in the model."""

    @wraps(method)
    def replace(tuner: Any, parent: nn.Module, child_name: str, new_module: Any, child: nn.Module) -> None:
        method(tuner, parent, child_name, new_module, child)
        layer = new_module.get_base_layer() if isinstance(new_module, BaseTunerLayer) else None
        if isinstance(layer, QuantizedModule) and execution_device(layer) is not None:
            for name in new_module._get_available_adapters():
                new_module._move_adapter_to_device_of_base_layer(name)

    return replace


def _preparing(prepare: Method) -> Method:
    """PEFT turns gradient checkpointing on only for the quantizers that it knows."""

    @wraps(prepare)
    def prepare_model_for_kbit_training(model: Any, *arguments: Any, **named: Any) -> Any:
        can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
        if not (can_checkpoint and quantized_layers(model)) or hasattr(model, "is_loaded_in_4bit"):
            prepared = prepare(model, *arguments, **named)
        else:
            model.is_loaded_in_4bit = True
            try:
                prepared = prepare(model, *arguments, **named)
            finally:
                del model.is_loaded_in_4bit
        follow_casts(model)
        return prepared

    return prepare_model_for_kbit_training


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _with_subclasses(each)


def _wrap(base: type, name: str, wrapper: Callable[[Method], Method]) -> None:
    for kind in set(_with_subclasses(base)):
        if name in vars(kind):
            setattr(kind, name, wrapper(vars(kind)[name]))


def register() -> None:
    _wrap(BaseTunerLayer, "merge", _merging)
    _wrap(BaseTunerLayer, "unmerge", _merging)
    _wrap(BaseTunerLayer, "_move_adapter_to_device_of_base_layer", _moving_to_where_it_computes)
    _wrap(BaseTuner, "inject_adapter", _in_the_models_type)
    _wrap(BaseTuner, "inject_adapter", _as_plain_layers)
    _wrap(BaseTuner, "_inject_parameters", _decoding_experts)
    _wrap(BaseTuner, "_create_and_replace", _passing_stacks)
    _wrap(BaseTuner, "_replace_module", _moving_back)
    _wrap(BaseTuner, "merge_adapter", _in_the_models_type)
    _wrap(BaseTuner, "_unload_and_optionally_merge", _unloading)
    _wrap(other.ModulesToSaveWrapper, "update", _training_a_copy)
    theirs = other.prepare_model_for_kbit_training
    ours = _preparing(theirs)
    for module in list(sys.modules.values()):  # Scripts have imported it by name before they load their model.
        if isinstance(module, ModuleType) and vars(module).get(theirs.__name__) is theirs:
            setattr(module, theirs.__name__, ours)
