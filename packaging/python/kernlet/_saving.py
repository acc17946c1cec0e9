"""Saves a model of transformers with a config that describes the layers that it has at that time."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import BitsAndBytesConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from kernlet._config import LAYER_SETTINGS, describe_layers, name_in_base_model
from kernlet.torch._conversion import is_transposed
from kernlet.torch._models import quantized_layers
from kernlet.torch._modules import Linear
from kernlet.torch._operators import name_of
from kernlet.torch._sparse_linear import SparseLinear
from kernlet.torch._state import FOUR_BIT, own_side_tensors, side_tensors
from kernlet.torch._weights import QuantizedModule
from kernlet.transformers import KernletConfig

Layers = dict[str, QuantizedModule]


def save_with_description(
    save: Callable[..., Any], model: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    layers = quantized_layers(model)
    pruned = {name: each for name, each in model.named_modules() if isinstance(each, SparseLinear)}
    if not _keeps_keys_together(model, [*layers, *pruned]):
        named = named | {"save_original_format": False}
    description = _description(model, layers, pruned)
    with ExitStack() as changes:
        if isinstance(description["quantization_config"], KernletConfig):
            for layer in (each for each in layers.values() if each.encoding.format == "int8"):
                hook = layer.register_state_dict_post_hook(_use_own_keys)  # type: ignore[no-untyped-call]
                changes.enter_context(hook)
        unsaved = {*(model._keys_to_ignore_on_save or ()), *_tied_keys(model, layers)}
        changes.enter_context(_meanwhile(model, {"_keys_to_ignore_on_save": unsaved}))
        changes.enter_context(_meanwhile(model.config, description))  # Other models may share the config.
        return save(model, *arguments, **named)


def _use_own_keys(layer: QuantizedModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Under bitsandbytes' keys int8 codes have the weight's shape, so transformers alone would load them as values."""
    weight = layer.quantized()
    for key in side_tensors(weight):
        del state[prefix + key]
    own = {"weight": weight.parts["codes"], **own_side_tensors(weight)}
    state.update({prefix + key: value for key, value in own.items()})


@contextmanager
def _meanwhile(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    """Sets attributes for the length of a block. A value of None removes the attribute."""

    def put(values: dict[str, Any]) -> None:
        for name, value in values.items():
            vars(owner).pop(name, None)
            if value is not None:
                vars(owner)[name] = value

    before = {name: vars(owner).get(name) for name in attributes}
    put(attributes)
    try:
        yield
    finally:
        put(before)


def _description(model: Any, layers: Layers, pruned: dict[str, SparseLinear]) -> dict[str, Any]:
    """A model with only pruned layers gets kernlet's config too, so that transformers leaves its loading to kernlet."""
    casts = {name_in_base_model(model, name): each.compute_dtype for name, each in pruned.items()}
    of_pruned = {name: {"compute_dtype": name_of(each)} for name, each in casts.items() if each is not None}
    if not layers:
        return {"quantization_config": KernletConfig() if pruned else None, LAYER_SETTINGS: of_pruned or None}
    config = getattr(model.config, "quantization_config", None)
    if isinstance(config, dict) and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        config = BitsAndBytesConfig.from_dict(config)
    if isinstance(config, BitsAndBytesConfig) and not pruned and _bitsandbytes_can_load(config, layers):
        return {"quantization_config": _with_skip_list(config, model, layers)}
    config, differing = describe_layers(config, layers)
    by_name = {name_in_base_model(model, name): each for name, each in differing.items()}
    return {"quantization_config": config, LAYER_SETTINGS: by_name | of_pruned or None}


def _is_theirs(kind: type[nn.Module]) -> bool:
    """Returns whether transformers would replace a module of this class by a bitsandbytes layer."""
    return kind is nn.Linear or is_transposed(kind.__new__(kind))


def _bitsandbytes_can_load(config: Any, layers: Layers) -> bool:
    formats = FOUR_BIT if config.load_in_4bit else ("int8",)
    return all(
        isinstance(each, Linear) and each.encoding.format in formats and _is_theirs(each._replaces or nn.Linear)
        for each in layers.values()
    )


def _with_skip_list(config: Any, model: Any, layers: Layers) -> Any:
    """bitsandbytes expects codes in every linear layer that the list does not name, such as a merged one."""
    kinds = {
        name: (each._replaces or nn.Linear) if isinstance(each, Linear) else type(each)
        for name, each in model.named_modules()
    }
    plain = [name for name, kind in kinds.items() if name not in layers and _is_theirs(kind)]
    skip = HfQuantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules, model._keep_in_fp32_modules)
    converts_plain = any(should_convert_module(name, skip) for name in plain)
    if not converts_plain and all(should_convert_module(name, skip) for name in layers):
        return config
    config = copy.copy(config)
    # A name in the list also matches the longer names that start or end with it, so such names get an anchor.
    config.llm_int8_skip_modules = [
        name if all(should_convert_module(each, [name]) for each in layers) else f"{re.escape(name)}$" for name in plain
    ]
    return config


def _tied_keys(model: Any, layers: Layers) -> list[str]:
    """transformers drops a tied weight's codes by itself, but knows nothing of its scales."""
    keys = []
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        name, origin = target.removesuffix(".weight"), layers.get(source.removesuffix(".weight"))
        if origin is not None and model.get_parameter(target) is origin.weight:
            own = model.get_submodule(name).state_dict()
            keys += [f"{name}.{key}" for key in own if key.startswith(("weight", "SCB"))]
    return keys


def _keeps_keys_together(model: Any, names: list[str]) -> bool:
    """Returns whether saving under the checkpoint's original keys keeps each quantized weight beside its scales."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    reverse = [each.reverse_transform() for each in reversed(conversions)]
    renamings, converters = (
        [each for each in reverse if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    for name in names:
        ends = ("weight", "weight.scales", "SCB")
        renamed = [rename_source_key(f"{name}.{end}", renamings, converters, reverse=True) for end in ends]
        stems = {key.removesuffix(end) for (key, _), end in zip(renamed, ends, strict=True)}
        if len(stems) > 1 or renamed[0][1] is not None:
            return False
    return True
