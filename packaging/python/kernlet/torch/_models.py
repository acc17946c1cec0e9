"""Quantizing the linear layers of a model, and making them plain again."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from kernlet._c import flag
from kernlet._contexts import formats
from kernlet._encodings import Encoding, lay_out
from kernlet._errors import UnsupportedError
from kernlet.torch._conversion import is_linear, layer_like, plain_layer_like, replace_modules
from kernlet.torch._experts import QuantizedExperts, Stack, make_experts_plain, put_stack, stack_like
from kernlet.torch._hooks import execution_device, offloading_hook
from kernlet.torch._selection import adapters_of, layers_to_quantize, named_by, stacks_to_quantize, warn_of_unquantized
from kernlet.torch._weights import QuantizedModule

Model = TypeVar("Model", bound=nn.Module)
OUTLIER_THRESHOLD = 6.0
_LONGEST_BLOCK = 256


def check_encoder(encoding: Encoding) -> None:
    lay_out("weight", encoding, (1, _LONGEST_BLOCK))
    if formats()[encoding.format]["encoder"] is None or encoding.reordered:
        raise UnsupportedError(f"kernlet reads {encoding.text()}, but cannot quantize to it")


def require_search(encoding: Encoding) -> None:
    check_encoder(encoding)
    if not formats()[encoding.format]["has_search"]:
        raise UnsupportedError(
            f"{encoding.format} has no search, so it cannot use calibration; choose a format that has"
        )


def _is_loaded(module: nn.Module) -> bool:
    """transformers marks the parameters that it took from a checkpoint."""
    return any(getattr(each, "_is_hf_initialized", False) for each in module.parameters())


def new_heads(model: nn.Module) -> set[str]:
    """Returns the names of the modules in a transformers model that its checkpoint lacked."""
    base = getattr(model, "base_model", None)
    if not isinstance(base, nn.Module) or not _is_loaded(base):
        return set()
    inner = set(base.modules())
    return {name for name, each in model.named_modules() if each not in inner and not _is_loaded(each)}


def refuse_offloaded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if offloading_hook(module) or execution_device(module) is not None:
            raise UnsupportedError(f"accelerate has offloaded {name or 'the model'}; remove its hooks first")


class Selection:
    """The layers and the stacks of experts that are to be quantized, by name."""

    def __init__(self, model: nn.Module, encoding: Encoding, skip: Iterable[str]) -> None:
        check_encoder(encoding)
        if is_linear(model):
            raise UnsupportedError(
                "model is itself a layer, which cannot be replaced in place; wrap it in nn.Sequential"
            )
        refuse_offloaded(model)
        self._model, self._encoding = model, encoding
        self._skipped = named_by(model, skip) | new_heads(model)
        self._layers = layers_to_quantize(model, encoding.format, self._skipped.__contains__)
        self.stacks: dict[str, Any] = stacks_to_quantize(model, encoding.format, self._skipped.__contains__)

    def unique_layers(self) -> dict[str, Any]:
        """Returns each layer under the first of its names."""
        names = {layer: name for name, layer in reversed(self._layers.items())}
        return {name: layer for name, layer in self._layers.items() if names[layer] == name}

    def replace(
        self,
        fill: Callable[[str, QuantizedModule], object],
        compute_dtype: torch.dtype | None = None,
        x_format: str | None = None,
        outlier_threshold: float = OUTLIER_THRESHOLD,
    ) -> None:
        """`fill` quantizes each new module. The model changes only once all have been."""
        made: dict[nn.Module, nn.Module] = {}
        for name, layer in self.unique_layers().items():
            new = made[layer] = layer_like(layer, self._encoding, compute_dtype, x_format, outlier_threshold)
            fill(name, new)
        stacks = []
        for key, module in self.stacks.items():
            stack = stack_like(module, self._model.get_parameter(key), self._encoding, compute_dtype)
            fill(key, stack)
            stacks.append((module, key.rpartition(".")[2], stack))
        replace_modules(self._model, made)
        for each in stacks:
            put_stack(*each)
        warn_of_unquantized(self._model, self._skipped)


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: Iterable[str] = ("lm_head",),
    compute_dtype: torch.dtype | None = None,
    x_format: str | None = None,
    outlier_threshold: float = OUTLIER_THRESHOLD,
    search: bool = True,
    **choices: Any,
) -> Model:
    """Replaces the model's linear layers and transformers' experts by quantized ones, in place. Returns the model.

    Each layer stays on its device and keeps its hooks. A layer whose weight another module shares stays in floats;
    docs/pytorch.md lists the other exceptions. If the call fails, the model is unchanged.

    Args:
        format: A name from `kernlet.formats()`, such as "nf4".
        skip: Names of modules to leave in floats. `*` matches any text.
        compute_dtype: A 16-bit type to cast each layer's input to.
        x_format: Quantize the inputs too, as in `kernlet.matmul`. The format "int8" always does.
        outlier_threshold: For the format "int8", input columns that reach this magnitude are not quantized.
        search: Search for the scales, as in `kernlet.quantize`. Without it, the bytes are bitsandbytes' or llama.cpp's.
        choices: Other fields of `kernlet.Encoding`, such as `block_size=128` or `nested=True`.
    """

    def fill(name: str, layer: QuantizedModule) -> None:
        layer.search = flag("search", search)
        if not layer.weight.is_meta:
            layer._quantize_as(name)

    Selection(model, Encoding(format, **choices), skip).replace(fill, compute_dtype, x_format, outlier_threshold)
    return model


def quantized_layers(model: nn.Module) -> dict[str, QuantizedModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, QuantizedModule) and each.is_quantized}


def follow_casts(model: nn.Module) -> None:
    """Updates the quantized layers' dtype after a cast of each parameter, as in prepare_model_for_kbit_training."""
    adapters = adapters_of(model)
    own = (each for module in model.modules() if module not in adapters for each in module.parameters(recurse=False))
    dtypes = [each.dtype for each in own if each.is_floating_point()]
    for layer in quantized_layers(model).values():
        if dtypes and layer.dtype not in dtypes:
            layer.dtype = dtypes[0]


def make_plain(model: nn.Module, layers: Iterable[QuantizedModule]) -> None:
    """Gives layers that hold floats their plain class. Those under an adapter keep theirs, which it was made for."""
    adapted = {each._modules.get("base_layer") for each in model.modules()}
    made: dict[nn.Module, nn.Module] = {}
    for layer in layers:
        if (
            not isinstance(layer, Stack)
            and layer not in adapted
            and layer not in made
            and "weight" in layer._parameters
        ):
            weight = layer.weight
            if layer._is_transposed:
                weight.data = weight.data.T.contiguous()
            made[layer] = plain_layer_like(layer, weight)
    replace_modules(model, made)
    for module in model.modules():
        quantizer: Any = vars(module).get("hf_quantizer")
        if hasattr(quantizer, "leave") and not quantized_layers(module):
            quantizer.leave(module)


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Replaces the quantized layers by plain ones that hold the decoded weights, in place, and returns the model.

    `dtype` casts all of the model's parameters. The new weights are trainable if all other parameters are.
    """
    if isinstance(model, QuantizedModule):
        raise UnsupportedError("model is itself a layer, which cannot be replaced in place; call its dequantize()")
    refuse_offloaded(model)
    follow_casts(model)
    layers = [each for each in model.modules() if isinstance(each, QuantizedModule)]
    own = {id(each.weight) for each in layers}
    is_trainable = all(each.requires_grad for each in model.parameters() if id(each) not in own)
    for layer in layers:
        if layer.is_quantized:
            layer.weight.become(layer.weight.dequantize(dtype))  # In place, so that tied modules stay tied.
        layer._waits, layer._unmerged = False, None
        layer.weight.requires_grad_(is_trainable)
    for parameter in model.parameters() if dtype is not None else ():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for module in [each for each in model.modules() if isinstance(each, QuantizedExperts)]:
        make_experts_plain(module)
    make_plain(model, layers)
    return model
