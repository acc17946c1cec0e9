"""Gives a model of transformers its quantized layers, from floats or from a quantized checkpoint.

transformers decides each weight's device, and afterwards clears the buffers that a checkpoint does not name. So the
layers get their whole weights at the end.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key

from kernlet._checkpoints import Checkpoint
from kernlet._config import (
    LAYER_SETTINGS,
    READ_METHODS,
    KernletConfig,
    apply_settings,
    compute_type_of,
    name_in_base_model,
)
from kernlet._contexts import formats
from kernlet._encodings import Encoding, lay_out, part_sizes
from kernlet._errors import BadDataError, InvalidArgumentError, UnsupportedError
from kernlet._expert_loading import StoredExperts
from kernlet._gguf_models import GgufModel
from kernlet._placement import Placement, place
from kernlet._pruned_loading import StoredPruned
from kernlet._schemes import input_type, method_of, with_input_type
from kernlet.torch._conversion import is_linear, is_replaceable, matrix_of, replace_modules
from kernlet.torch._experts import QuantizedExperts, Stack, matrices_of, put_stack, stack_like
from kernlet.torch._models import check_encoder
from kernlet.torch._modules import Embedding, Linear
from kernlet.torch._selection import layers_to_quantize, stacks_to_quantize, warn_of_unquantized
from kernlet.torch._weights import QuantizedModule

# These keys hold a quantized weight's scales and other side tensors, which kernlet reads itself.
_SIDE_KEYS = (
    r"\.(weight\..+|SCB|qzeros|scales|g_idx|scale|scale_weight|qscale_weight"
    r"|weight_(format|scale|scale_inv|scale_2|global_scale|shape|zero_point|g_idx|codebook))$"
)
# These are for activations and the cache, whose scales kernlet finds as it runs or does not need.
_UNUSED_KEYS = r"\.((input|output|q|k|v|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub)$"
_PACKED_CODES = ("qweight", "weight_packed")


def _codes_in(files: list[str]) -> list[str]:
    """Returns the names of the weights that are not stored as floats of 16 bits or more."""
    found, ends = [], tuple(f".{each}" for each in ("weight", *_PACKED_CODES))

    def is_stack(name: str) -> bool:
        return name.endswith(("up_proj", "down_proj", "_proj_blocks"))

    for path in (each for each in files if each.endswith(".safetensors")):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.endswith(ends) or is_stack(name)]  # noqa: SIM118
            found += [name for name in names if file.get_slice(name).get_dtype() not in ("F16", "BF16", "F32", "F64")]
    return found


class FromFloats(ConversionOps):  # type: ignore[misc]
    """Quantizes each weight as it arrives, so that the model is never whole in floats, and a new head stays plain."""

    def __init__(
        self,
        model: Any,
        files: list[str],
        placement: Placement,
        config: KernletConfig,
        is_skipped: Callable[[str], bool],
        has_experts: bool,
    ) -> None:
        check_encoder(config.encoding())
        if codes := _codes_in(files):
            raise InvalidArgumentError(
                f"{codes[0]} is already quantized; load the checkpoint with kernlet.transformers.from_pretrained"
            )
        self._config, self._placement = config, placement
        self._layers = layers_to_quantize(model, config.format, is_skipped)
        self._stacks = stacks_to_quantize(model, config.format, is_skipped) if has_experts else {}
        self._stack_shapes = {
            key: matrices_of(each, model.get_parameter(key)).shape for key, each in self._stacks.items()
        }
        self._meant = {name for name, _ in model.named_modules(remove_duplicate=False) if is_skipped(name)}

    def bytes_of(self, key: str) -> int | None:
        """Returns a weight's size once it is quantized, or None if `key` is not a weight to quantize."""
        name, _, field = key.rpartition(".")
        is_layer = field == "weight" and name in self._layers
        if (shape := matrix_of(self._layers[name]).shape if is_layer else self._stack_shapes.get(key)) is None:
            return None
        return sum(part_sizes(lay_out(key, self._config.encoding(), shape)).values())

    def convert(
        self, input_dict: dict[str, Any], model: nn.Module, missing_keys: Any = None, **_: Any
    ) -> dict[str, Any]:
        converted = dict(input_dict)
        for key, loaded in input_dict.items():
            if self.bytes_of(key) is None:
                continue
            name, values = key.removesuffix(".weight"), loaded[0] if isinstance(loaded, list) else loaded
            if key in self._stacks:
                stack = self._quantize_stack(model.get_parameter(key), key, self._placement.for_encoding(key, values))
                del converted[key]
                converted |= self._placement.hand_over(key, stack)
                missing_keys.discard(key)
                continue
            layer: Any = model.get_submodule(name)
            if isinstance(layer, QuantizedModule):  # The layer was already quantized under another of its names.
                converted[key] = layer.weight
            elif values.shape != layer.weight.shape:
                del self._layers[name]  # transformers reports the mismatch, or makes a new head.
                self._meant.add(name)
            else:
                values = self._placement.for_encoding(key, values).to(layer.weight.dtype)
                del converted[key]
                converted |= self._placement.hand_over(name, self._quantize(model, name, layer, values))
                missing_keys.discard(key)
        return converted

    def _quantize(self, model: nn.Module, name: str, layer: nn.Module, values: Tensor) -> Linear:
        new = self._config.layer_like(layer, self._config.encoding())
        new.weight = nn.Parameter(values.T if new._is_transposed else values, requires_grad=False)
        new._quantize_as(name)
        replace_modules(model, {layer: new}, [other for other, each in self._layers.items() if each is layer])
        return new

    def _quantize_stack(self, empty: Tensor, key: str, values: Tensor) -> Stack:
        if values.shape != empty.shape:
            raise BadDataError(
                f"{key} has shape {tuple(values.shape)}, and the model's config gives {tuple(empty.shape)}"
            )
        module, config = self._stacks[key], self._config
        stack = stack_like(module, values.to(empty.dtype), config.encoding(), compute_type_of(config))
        stack.search = config.search
        stack._quantize_as(key)
        put_stack(module, key.rpartition(".")[2], stack)
        return stack

    def with_conversions(self, conversions: list[Any]) -> list[Any]:
        return conversions

    def finish(self, model: Any) -> None:
        for key, module in self._stacks.items():
            if isinstance(module, QuantizedExperts) and key.rpartition(".")[2] in module._parameters:
                raise BadDataError(f"the checkpoint lacks {key}, and has the other tensor of those experts")
        self._placement.give_back()
        warn_of_unquantized(model, self._meant | self._layers.keys())


class FromCheckpoint:
    """transformers loads each weight's codes, which tells their device. The whole weight then replaces them."""

    def __init__(self, model: Any, files: list[str], config: KernletConfig, stored_config: dict[str, Any]) -> None:
        self._model, self._files, self._config, self._stored_config = model, files, config, stored_config
        self._is_foreign = method_of(stored_config) in READ_METHODS
        self._checkpoint: Checkpoint | GgufModel
        if method_of(stored_config) == "gguf":
            self._checkpoint = GgufModel(Checkpoint(stored_config["path"], "cpu"), model.config)
        elif files:
            self._checkpoint = Checkpoint(files, "cpu", config=stored_config)
        else:
            raise UnsupportedError("kernlet loads a quantized model from its files, and not from a state_dict")
        self._experts = StoredExperts(model, self._checkpoint)
        self._pruned = StoredPruned(model, self._checkpoint)
        self._stored: dict[str, str] = {}  # Maps a layer's name to its weight's name in the checkpoint.
        self._renamings = [WeightRenaming(rf"\.{each}$", ".weight") for each in _PACKED_CODES]

    def bytes_of(self, key: str) -> int | None:
        name, _, field = key.rpartition(".")
        if field == "weight" and name in self._experts.stacks:
            return self._experts.bytes_of(name)
        stored = self._stored.get(name, self._pruned.stored.get(name))
        return self._checkpoint.entries[stored].nbytes if field == "weight" and stored is not None else None

    def with_conversions(self, conversions: list[Any]) -> list[Any]:
        """Replaces the model's layers. This is the first hook at which transformers' renaming of keys is known."""
        model, entries = self._model, self._checkpoint.entries
        renamings, converters = (
            [each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        expected = model.state_dict()

        def key_of(stored: str) -> tuple[str, Any]:
            key, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, expected)
            return (stored, None) if key not in expected and stored in expected else (key, converter)

        made = self._pruned.make_layers(key_of, expected)
        for stored, entry in entries.items():
            if stored.endswith(".scales"):
                raise UnsupportedError(f"{stored} scales an activation, which kernlet cannot load")
            if entry.is_quantized and entry.type not in formats():
                self._checkpoint[stored]  # Reading the tensor raises an error that says why it cannot be decoded.
            if entry.is_quantized and not self._experts.claim(stored, key_of, converters):
                key, converter = key_of(stored)
                if converter is not None:
                    raise UnsupportedError(f"{stored} is quantized, but transformers merges or splits it")
                if key in expected:
                    name = key.rpartition(".")[0]
                    made[model.get_submodule(name)] = self._empty_layer(name, stored)
                    self._stored[name] = stored
        self._experts.make_stacks(compute_type_of(self._config))
        for stored in _codes_in(self._files):
            key = key_of(re.sub(rf"\.({'|'.join(_PACKED_CODES)})$", ".weight", stored).removesuffix("_blocks"))[0]
            is_read = key in self._experts.stacks or self.bytes_of(key) is not None
            if key in expected and expected[key].is_floating_point() and not is_read:
                raise BadDataError(f"{stored} holds codes, and the checkpoint lacks their scales")
        if (
            not made
            and not self._experts.stacks
            and (self._is_foreign or any(each.is_quantized for each in entries.values()))
        ):
            raise BadDataError("the checkpoint has no weight of this model in a quantized layout that kernlet reads")
        replace_modules(model, made)
        ignored, stacks = model._keys_to_ignore_on_load_unexpected or (), self._experts.key_patterns()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _SIDE_KEYS, _UNUSED_KEYS, *stacks}
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *stacks}
        self._renamings += self._experts.renamings()
        return [*conversions, *self._renamings]

    def _empty_layer(self, name: str, stored: str) -> QuantizedModule:
        entry = self._checkpoint.entries[stored]
        new = self._layer_like(name, entry.type) if stored.endswith(".weight") else None
        if new is None:
            raise UnsupportedError(f"{stored} is quantized, but is not the weight of a linear layer or an embedding")
        if entry.shape != new.weight_shape:
            raise BadDataError(f"{stored} has shape {entry.shape}, and the model's config gives {new.weight_shape}")
        has_bias = stored.removesuffix("weight") + "bias" in self._checkpoint
        if isinstance(new, Linear) and new.bias is None and has_bias:
            new.bias = nn.Parameter(new.weight.new_empty(entry.shape[0]))
        if has_bias or getattr(new, "bias", None) is None:  # Some initializers fail on the shape of bare codes.
            vars(new)["_is_hf_initialized"] = True
        new._leave_empty("meta")
        return new

    def _layer_like(self, name: str, format: str) -> QuantizedModule | None:
        layer: Any = self._model.get_submodule(name)
        if type(layer) is nn.Embedding:
            rows, columns = layer.num_embeddings, layer.embedding_dim
            return Embedding(rows, columns, layer.padding_idx, "meta", layer.weight.dtype, format=format)
        if not is_linear(layer) or not is_replaceable(layer):
            return None
        new = self._config.layer_like(layer, Encoding(format))
        settings = getattr(self._model.config, LAYER_SETTINGS, {}).get(name_in_base_model(self._model, name))
        if settings is not None:
            apply_settings(new, settings)
        return new

    def finish(self, model: Any) -> None:
        users: dict[int, list[str]] = {}  # Maps the id of each weight to the modules that share it.
        for name, module in model.named_modules():
            users.setdefault(id(module._parameters.get("weight")), []).append(name)
        layers = {name: model.get_submodule(name) for name in self._stored}
        unserved: dict[str, str] = {}  # Maps a layer's name to the type that its input should have been rounded to.
        for name, sharers in [(name, users[id(each._parameter("weight"))]) for name, each in layers.items()]:
            layer, stored = layers[name], self._stored[name]
            weight = self._checkpoint[stored]
            names = (stored.removesuffix(".weight"), name)
            wanted = input_type(self._stored_config, names, self._checkpoint, weight.format)
            if wanted is not None and isinstance(layer, Linear):
                weight, layer.x_format = with_input_type(weight, wanted)
                if layer.x_format is None:
                    unserved[name] = wanted
            place(layer, weight)
            for each in sharers:
                self._tie(each, layer)
        for name, stack in self._experts.stacks.items():
            place(stack, self._experts.read(name))
            names = (self._experts.names_in(name)[0].removesuffix(".weight"), name)
            if wanted := input_type(self._stored_config, names, self._checkpoint, stack.encoding.format):
                unserved[name] = wanted
        layers |= self._experts.stacks
        self._pruned.finish()
        self._warn_of_floats(unserved)
        if self._is_foreign:
            ((self._config.format, _),) = Counter(each.encoding.format for each in layers.values()).most_common(1)
        model._weight_conversions = [
            each for each in model._weight_conversions if not any(each is own for own in self._renamings)
        ]
        vars(model.config).pop(LAYER_SETTINGS, None)

    def _warn_of_floats(self, unserved: dict[str, str]) -> None:
        if unserved:
            name, wanted = next(iter(unserved.items()))
            warnings.warn(
                f"{len(unserved)} layers, such as {name}, run weight-only: the checkpoint rounds their input to "
                f"{wanted}, and kernlet has no such product for their weights",
                stacklevel=1,
            )
        if any(self._stored_config.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype")):
            warnings.warn("the checkpoint quantizes its KV cache, which stays in floats here", stacklevel=1)

    def _tie(self, name: str, source: QuantizedModule) -> None:
        """Ties a module to a quantized weight. transformers tied it to the bare codes, and padded its bias to match."""
        layer = self._model.get_submodule(name)
        if layer is source:
            return
        if getattr(layer, "bias", None) is not None:
            layer.bias.data = layer.bias.data[: source.weight_shape[0]].clone()
        if not isinstance(layer, QuantizedModule):
            layer.weight = nn.Parameter(torch.empty(source.weight_shape, dtype=source.dtype, device="meta"))
            if (new := self._layer_like(name, source.encoding.format)) is not None:
                replace_modules(self._model, {layer: new})
        self._model.get_submodule(name).weight = source.weight
