"""kernlet as a quantizer for transformers. Importing this module registers it. See docs/pytorch.md."""

import copy
import json
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from kernlet._attention import sparse_attention
from kernlet._checkpoints import Checkpoint
from kernlet._config import METHOD, STORED_CONFIG, KernletConfig, config_for, register_with_diffusers
from kernlet._errors import BadDataError, InvalidArgumentError
from kernlet._gguf_configs import config_of
from kernlet._gguf_models import GgufModel, find_gguf
from kernlet._loading import FromCheckpoint, FromFloats
from kernlet._placement import Placement, finish_placing
from kernlet.torch._selection import named_by
from kernlet.torch._sparse_linear import SparseLinear

__all__ = ["KernletConfig", "from_pretrained", "sparse_attention"]

import_module("kernlet._pretrained")
register_with_diffusers()

# These options say where a model's files are.
_FINDING = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


@register_quantizer(METHOD)
class KernletQuantizer(HfQuantizer):  # type: ignore[misc]
    """The HfQuantizer that transformers creates for a KernletConfig. Only transformers calls its methods."""

    is_trainable = True
    is_compileable = True
    _quantizes_experts = True
    _loader: FromFloats | FromCheckpoint | None = None  # It is set only while the model loads.

    def __init__(self, quantization_config: KernletConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._stored_config = quantization_config.__dict__.pop(STORED_CONFIG, None)
        self.settings = self._settings_in(quantization_config)
        self._placement = Placement()

    def _settings_in(self, config: KernletConfig) -> KernletConfig:
        return config

    def _skipping(self, model: Any) -> Callable[[str], bool]:
        skip = self.settings.skip
        theirs = self.get_modules_to_not_convert(model, None if skip is None else [], model._keep_in_fp32_modules)
        named = named_by(model, [*theirs, *(skip or ())])
        return lambda name: name in named or not should_convert_module(name, theirs)

    def is_serializable(self) -> bool:
        """Returns True: `save_pretrained` works."""
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """Notes the `device_map`. transformers calls this again once it has worked out one such as "auto"."""
        if isinstance(device_map, dict):
            self._placement.device_map = device_map

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        """Returns whether the parameter becomes a quantized weight."""
        return self._loader is not None and self._loader.bytes_of(param_name) is not None

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        """Returns the bytes that each value will take, from which transformers plans the device map."""
        size = None if self._loader is None else self._loader.bytes_of(param_name)
        return param.element_size() if size is None else size / max(param.numel(), 1)

    def get_quantize_ops(self) -> Any:
        """Returns the conversion that quantizes each weight as it is loaded."""
        return self._loader

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self._shapes = {name: each.shape for name, each in model.named_parameters()}
        files = [os.fspath(each) for each in checkpoint_files or ()]
        if self.pre_quantized:
            stored = self._stored_config or self.quantization_config.to_dict()
            self._loader = FromCheckpoint(model, files, self.settings, json.loads(json.dumps(stored, default=str)))
        else:
            choices = (self.settings, self._skipping(model), self._quantizes_experts)
            self._loader = FromFloats(model, files, self._placement, *choices)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Adds the renaming of keys that a quantized checkpoint needs."""
        return weight_conversions if self._loader is None else self._loader.with_conversions(weight_conversions)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._loader is not None:
            self._loader.finish(model)
        self._loader, shapes = None, self.__dict__.pop("_shapes")
        for name, each in model.named_parameters():
            # With a quantizer, transformers 5.17 takes a tensor of any shape.
            is_pruned = name.endswith(".weight") and isinstance(
                model.get_submodule(name.rpartition(".")[0]), SparseLinear
            )
            if each.is_floating_point() and not is_pruned and shapes.get(name, each.shape) != each.shape:
                wanted = tuple(shapes[name])
                raise BadDataError(f"{name} has shape {tuple(each.shape)}, and the model's config gives {wanted}")
        finish_placing(model)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return model  # kernlet._pretrained has already handled any model with quantized layers.

    def leave(self, model: Any) -> None:
        """Removes the marks of quantization from a model that has no quantized layer left."""
        self.remove_quantization_config(model)
        for name in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            vars(model).pop(name, None)
        for module in model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                vars(config).pop("_is_quantized", None)


def _config_with(config: Any, options: dict[str, Any]) -> Any:
    """Moves the options that are fields of the config into it, as transformers does unless it is given a config."""
    for key in options.keys() - {"dtype", "torch_dtype", "quantization_config"}:
        if hasattr(config, key):
            setattr(config, key, options.pop(key))
    return config


def _from_gguf(path: str, config: Any, model_class: Any, options: dict[str, Any]) -> Any:
    checkpoint = Checkpoint(path, "cpu")
    config = config or _config_with(config_of(checkpoint), options)
    tensors = GgufModel(checkpoint, config)
    vars(config).pop("quantization_config", None)
    if any(each.is_quantized for each in tensors.entries.values()):
        stored = {"quant_method": "gguf", "path": path}
        config.quantization_config = config_for(stored).to_dict() | {STORED_CONFIG: stored}
    if not issubclass(model_class, PreTrainedModel):  # An auto class wants a model's name.
        model_class = model_class._model_mapping[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors.state_dict(), **options)


def from_pretrained(name: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """Loads a quantized or pruned checkpoint, and returns the model with kernlet's layers.

    The checkpoint is of bitsandbytes, GPTQ, AWQ, AutoRound, compressed-tensors, ModelOpt, FP8 or kernlet, or is the
    GGUF file that `gguf_file` names. It needs none of those other packages. `name` is a folder or a model's name on the
    Hub, and `options` go to `model_class.from_pretrained`. Raises `InvalidArgumentError` if the checkpoint is not
    quantized, and `UnsupportedError` if its method or one of its settings is unknown.
    """
    finding = {key: options[key] for key in _FINDING if key in options}
    remote_code = {key: options[key] for key in ("trust_remote_code",) if key in options}
    gguf_file = options.pop("gguf_file", None)
    config: Any = options.pop("config", None) or (name if gguf_file is None else None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    elif config is not None:
        config = _config_with(AutoConfig.from_pretrained(config, **finding, **remote_code), options)
    if gguf_file is not None:
        return _from_gguf(find_gguf(name, gguf_file, finding), config, model_class, options)
    theirs = vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    theirs = getattr(config, "quantization_config", None) or theirs
    if theirs is None:
        config.quantization_config = KernletConfig().to_dict()  # kernlet's own weights need no config.
    else:
        stored = dict(theirs) if isinstance(theirs, dict) else theirs.to_dict()
        config.quantization_config = config_for(stored).to_dict() | {STORED_CONFIG: stored}
    loaded = model_class.from_pretrained(name, config=config, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    is_pruned = any(isinstance(each, SparseLinear) for each in model.modules())
    if theirs is None and not is_pruned and all(each.is_floating_point() for each in model.parameters()):
        raise InvalidArgumentError(
            f"the config of {name} has no quantization_config; to quantize it, use KernletConfig"
        )
    return loaded
