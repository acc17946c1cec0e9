"""kernlet as a quantizer of transformers. Importing this module registers it. See docs/pytorch.md."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernlet._checkpoints import Checkpoint
from kernlet._contexts import formats
from kernlet._encodings import Encoding, lay_out, part_sizes
from kernlet._errors import BadDataError, InvalidArgumentError, UnsupportedError
from kernlet._views import FLOATS, dtype_name
from kernlet.torch import _models as models
from kernlet.torch._modules import Embedding, Linear
from kernlet.torch._operators import type_named
from kernlet.torch._weights import QuantizedModule

__all__ = ["KernletConfig", "from_pretrained"]

_METHOD = "kernlet"
# What a quantized weight has in a checkpoint besides its codes. kernlet reads these itself.
_SIDE_KEYS = r"\.(weight\..+|SCB|weight_format|qzeros|scales|g_idx|weight_scale|weight_scale_inv)$"


@register_quantization_config(_METHOD)
class KernletConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The arguments are those of `kernlet.torch.quantize_model`. `skip` is by default the model's head."""

    def __init__(
        self,
        format: str = "nf4",
        *,
        block_size: int = 0,
        block_rows: int = 0,
        scale_dtype: torch.dtype | str | None = None,
        nested: bool = False,
        zero_points: bool = False,
        skip: list[str] | None = None,
        compute_dtype: torch.dtype | str | None = None,
        x_format: str | None = None,
        outlier_threshold: float = models.OUTLIER_THRESHOLD,
        quant_method: str = _METHOD,
    ) -> None:
        self.quant_method = quant_method
        self.format = format
        self.block_size = block_size
        self.block_rows = block_rows
        self.scale_dtype = None if scale_dtype is None else dtype_name("scale_dtype", scale_dtype, FLOATS)
        self.nested = nested
        self.zero_points = zero_points
        self.skip = [skip] if isinstance(skip, str) else skip
        self.compute_dtype = None if compute_dtype is None else dtype_name("compute_dtype", compute_dtype, FLOATS)
        self.x_format = x_format
        self.outlier_threshold = outlier_threshold
        lay_out("weight", self.encoding(), (0, 0))

    def encoding(self) -> Encoding:
        return Encoding(self.format, self.block_size, self.block_rows, self.scale_dtype, self.nested, self.zero_points)

    def layer_like(self, layer: nn.Module, encoding: Encoding) -> Linear:
        compute_dtype = None if self.compute_dtype is None else type_named(self.compute_dtype)
        return models.layer_like(layer, encoding, compute_dtype, self.x_format, self.outlier_threshold)


class _Quantize(ConversionOps):  # type: ignore[misc]
    """Quantizes each weight as it arrives, so that the model is never whole in floating point."""

    def __init__(self, quantizer: "KernletQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: nn.Module, **_: Any) -> dict[str, Any]:
        converted = dict(input_dict)
        for key, loaded in input_dict.items():
            if self.quantizer.param_needs_quantization(model, key):
                name, values = key.removesuffix(".weight"), loaded[0] if isinstance(loaded, list) else loaded
                layer: Any = model.get_submodule(name)
                layer.weight = nn.Parameter(values.T if name in self.quantizer.transposed else values, False)
                layer._quantize_as(name)
                converted[key] = layer.weight
                self.quantizer.waiting[name] = layer.quantized()
        return converted


@register_quantizer(_METHOD)
class KernletQuantizer(HfQuantizer):  # type: ignore[misc]
    """transformers decides each weight's device, and afterwards clears the buffers that a checkpoint does not name. So
    the layers get their whole weights at the end.
    """

    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: KernletConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.settings = self._settings_in(quantization_config)
        self.transposed: set[str] = set()
        self.waiting: dict[str, Any] = {}  # By layer: its Quantized, or its name in the checkpoint.
        self._checkpoint: Checkpoint | None = None
        self._model: Any = None

    def _settings_in(self, config: KernletConfig) -> KernletConfig:
        return config

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        devices = {str(each) for each in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise UnsupportedError("device_map offloads a part of the model to the CPU or the disk; kernlet cannot")

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        name, field = param_name.rpartition(".")[::2]
        return field == "weight" and isinstance(model.get_submodule(name), QuantizedModule)

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        layer: Any = model.get_submodule(param_name.rpartition(".")[0])
        return sum(part_sizes(lay_out(param_name, layer.encoding, layer.weight_shape)).values()) / max(param.numel(), 1)

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        config = self.settings
        if self.pre_quantized:
            if not checkpoint_files:
                raise UnsupportedError("kernlet loads a quantized model from its files, and not from a state_dict")
            first, self._model = checkpoint_files[0], model
            self._checkpoint = Checkpoint(first if len(checkpoint_files) == 1 else os.path.dirname(first))
            return
        models.check_encoder(config.encoding())
        skip = self.get_modules_to_not_convert(model, config.skip, model._keep_in_fp32_modules)
        for name in models.layers_to_quantize(model, config.format, skip):
            layer = model.get_submodule(name)
            if models.is_transposed(layer):
                self.transposed.add(name)
            models.replace_module(model, name, config.layer_like(layer, config.encoding()))

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Here the model's own renaming of keys is known, so the checkpoint's weights can find their layers."""
        if self._checkpoint is None:
            return weight_conversions
        model = self._model  # Not every release passes it.
        renamings, converters = (
            [each for each in weight_conversions if isinstance(each, kind)]
            for kind in (WeightRenaming, WeightConverter)
        )
        expected = model.state_dict()
        for stored, entry in self._checkpoint.entries.items():
            if stored.endswith(".scales"):
                raise UnsupportedError(f"{stored} scales an activation, which kernlet cannot load")
            if entry.is_quantized:
                key, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, expected)
                if converter is not None:
                    raise UnsupportedError(
                        f"{stored} is quantized, but transformers merges or splits it, as for experts"
                    )
                if key in expected:
                    self._make_room(model, key.removesuffix(".weight"), stored, self._checkpoint)
        if not self.waiting:
            raise BadDataError("the checkpoint has no quantized weight of this model")
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _SIDE_KEYS}
        self._packed_codes = WeightRenaming(".qweight$", ".weight")
        return [*weight_conversions, self._packed_codes]

    def _make_room(self, model: nn.Module, name: str, stored: str, checkpoint: Checkpoint) -> None:
        layer: Any = model.get_submodule(name) if stored.endswith(".weight") else None
        entry = checkpoint.entries[stored]
        if entry.type not in formats():
            checkpoint[stored]  # It raises the reason why that cannot be decoded.
        new: QuantizedModule
        if type(layer) is nn.Embedding:
            rows, columns = layer.weight.shape
            new = Embedding(rows, columns, layer.padding_idx, "meta", layer.weight.dtype, format=entry.type)
        elif layer is not None and models.is_linear(layer):
            new = self.settings.layer_like(layer, Encoding(entry.type))
            if layer.bias is None and stored.removesuffix("weight") + "bias" in checkpoint:
                new.bias = nn.Parameter(layer.weight.new_empty(entry.shape[0]))
        else:
            raise UnsupportedError(f"{stored} is quantized, but is not the weight of a linear layer or an embedding")
        if entry.shape != new.weight_shape:
            raise BadDataError(f"{stored} has shape {entry.shape}, and the model's config gives {new.weight_shape}")
        new.weight = nn.Parameter(torch.empty(1, dtype=torch.uint8, device="meta"), requires_grad=False)
        models.replace_module(model, name, new)
        self.waiting[name] = stored

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, layer in model.named_modules():
            if name in self.waiting:
                weight = self.waiting.pop(name)
                layer.set_quantized(weight if self._checkpoint is None else self._checkpoint[weight])
            elif isinstance(layer, QuantizedModule):
                layer._quantize_as(name)  # The checkpoint lacks it, and transformers has initialized it.
        if self._checkpoint is not None:
            model._weight_conversions = [each for each in model._weight_conversions if each is not self._packed_codes]
            self._checkpoint = self._model = None
        models.register_with_peft()
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        raise UnsupportedError("save the model, and run `kernlet dequantize` on its folder")


def config_for(theirs: dict[str, Any]) -> KernletConfig:
    method = str(theirs.get("quant_method", "")).lower()
    if theirs.get("load_in_4bit"):
        return KernletConfig(
            theirs.get("bnb_4bit_quant_type", "fp4"),
            nested=theirs.get("bnb_4bit_use_double_quant", False),
            compute_dtype=theirs.get("bnb_4bit_compute_dtype"),
        )
    if theirs.get("load_in_8bit"):
        return KernletConfig("int8", outlier_threshold=theirs.get("llm_int8_threshold", models.OUTLIER_THRESHOLD))
    if method in ("gptq", "awq"):
        return KernletConfig("int8_grouped" if theirs.get("bits") == 8 else "int4_grouped", zero_points=True)
    if method == _METHOD:
        return KernletConfig(**theirs)
    raise UnsupportedError(f'the quant_method is "{method}"; expected bitsandbytes, gptq, awq or {_METHOD}')


def from_pretrained(name: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """Loads a checkpoint of bitsandbytes, GPTQ, AWQ or kernlet, with none of the others' packages.

    `options` are those of `model_class.from_pretrained`.
    """
    finding = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
    config = options.pop("config", None) or AutoConfig.from_pretrained(
        name, **{key: options[key] for key in finding if key in options}
    )
    theirs = getattr(config, "quantization_config", None)
    if theirs is None:
        raise InvalidArgumentError(
            f"the config of {name} has no quantization_config; to quantize it, use KernletConfig"
        )
    config.quantization_config = config_for(dict(theirs)).to_dict()
    return model_class.from_pretrained(name, config=config, **options)
