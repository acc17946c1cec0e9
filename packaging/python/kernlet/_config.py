"""kernlet's quantization_config, and what those of others mean for its layers."""

import sys
from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernlet._c import flag
from kernlet._encodings import Encoding, lay_out
from kernlet._errors import UnsupportedError
from kernlet._schemes import method_of
from kernlet._views import FLOATS, dtype_name
from kernlet.torch._conversion import layer_like
from kernlet.torch._models import OUTLIER_THRESHOLD
from kernlet.torch._modules import Linear
from kernlet.torch._operators import name_of, type_named

METHOD = "kernlet"
# This key of a model's config maps layer names to their settings, for layers that differ from the quantization_config.
LAYER_SETTINGS = "kernlet_layers"
# This key carries the checkpoint's own quantization_config to the quantizer, which needs it to read the tensors.
STORED_CONFIG = "_stored"
# The tensors of these methods tell each layer's format.
READ_METHODS = (
    "gptq", "awq", "auto-round", "intel/auto-round", "compressed-tensors", "compressed_tensors", "modelopt",
    "modelopt_fp8", "quark", "fp8", "fbgemm_fp8", "w4afp8", "mxfp8", "mxfp4", "gguf",
)  # fmt: skip


def register_with_diffusers() -> None:
    """A diffusers without quantizers is left alone, since the program may want kernlet only for transformers."""
    if "diffusers" in sys.modules and "kernlet.diffusers" not in sys.modules and find_spec("diffusers.quantizers"):
        import_module("kernlet.diffusers")


@register_quantization_config(METHOD)
class KernletConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The `quantization_config` that makes transformers' `from_pretrained` quantize each weight as it is loaded.

    diffusers takes it too. The arguments are those of `kernlet.torch.quantize_model`, and `skip` defaults to the
    model's head. `quant_method` is there for transformers, which passes it when it reads a saved config.
    """

    search = False  # For a config that was pickled without it.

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
        outlier_threshold: float = OUTLIER_THRESHOLD,
        search: bool = True,
        quant_method: str = METHOD,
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
        self.search = flag("search", search)
        lay_out("weight", self.encoding(), (0, 0))
        register_with_diffusers()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *arguments: Any, **named: Any) -> Any:
        """Makes a config from the dict in a config.json. Raises `UnsupportedError` for a key that it does not know."""
        known = {key: value for key, value in config_dict.items() if key != STORED_CONFIG}
        if unknown := known.keys() - signature(cls).parameters.keys():
            raise UnsupportedError(f'the quantization_config has the unknown key "{min(unknown)}"; update kernlet')
        config = super().from_dict(known, *arguments, **named)
        if STORED_CONFIG in config_dict:
            setattr(config, STORED_CONFIG, config_dict[STORED_CONFIG])
        return config

    def encoding(self) -> Encoding:
        """Returns the format and its options as an `Encoding`."""
        return Encoding(self.format, self.block_size, self.block_rows, self.scale_dtype, self.nested, self.zero_points)

    def layer_like(self, layer: nn.Module, encoding: Encoding) -> Linear:
        """Returns a layer in `encoding`, with this config's settings, to replace `layer`. The loader calls it."""
        new = layer_like(layer, encoding, compute_type_of(self), self.x_format, self.outlier_threshold)
        new.search = self.search
        return new

    def settings_for(self, format: str) -> dict[str, Any]:
        """Returns the `compute_dtype`, `x_format` and `outlier_threshold` that a layer in `format` gets."""
        is_int8 = format == "int8"
        return {
            "compute_dtype": self.compute_dtype,
            "x_format": self.x_format or ("int8" if is_int8 else None),
            "outlier_threshold": self.outlier_threshold if is_int8 else 0.0,
        }


def compute_type_of(config: KernletConfig) -> torch.dtype | None:
    return None if config.compute_dtype is None else type_named(config.compute_dtype)


def settings_of(layer: Linear) -> dict[str, Any]:
    compute_dtype = None if layer.compute_dtype is None else name_of(layer.compute_dtype)
    return {"compute_dtype": compute_dtype, "x_format": layer.x_format, "outlier_threshold": layer.outlier_threshold}


def apply_settings(layer: Linear, settings: dict[str, Any]) -> None:
    if settings.keys() != settings_of(layer).keys():
        raise UnsupportedError(f"{LAYER_SETTINGS} in the config has the keys {sorted(settings)}; update kernlet")
    dtype = settings["compute_dtype"]
    layer.compute_dtype = None if dtype is None else type_named(dtype_name("compute_dtype", dtype, FLOATS))
    layer.x_format, layer.outlier_threshold = settings["x_format"], settings["outlier_threshold"]


def _config_like(layers: list[Any]) -> KernletConfig:
    ((commonest, _),) = Counter(each.encoding for each in layers).most_common(1)
    layer = next(each for each in layers if each.encoding == commonest)
    choices = {name: value for name, value in commonest._asdict().items() if name != "reordered"}
    settings = settings_of(layer) if isinstance(layer, Linear) else {}
    if commonest.format == "int8":
        settings.pop("x_format", None)
    else:
        settings.pop("outlier_threshold", None)
    return KernletConfig(**choices, **settings)


def describe_layers(config: Any, layers: Mapping[str, Any]) -> tuple[KernletConfig, dict[str, dict[str, Any]]]:
    """Returns a config for the quantized layers, `config` if that suits them, and the settings of those that differ."""
    linears = {name: each for name, each in layers.items() if isinstance(each, Linear)}
    if not isinstance(config, KernletConfig) or all(each.encoding.format != config.format for each in layers.values()):
        config = _config_like(list((linears or layers).values()))
    settings = {name: settings_of(layer) for name, layer in linears.items()}
    return config, {
        name: each for name, each in settings.items() if each != config.settings_for(linears[name].encoding.format)
    }


def name_in_base_model(model: Any, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def config_for(theirs: dict[str, Any]) -> KernletConfig:
    """Reads from any quantization_config how the layers multiply. The file reader decides what the tensors mean."""
    method = method_of(theirs)
    if theirs.get("load_in_4bit"):
        return KernletConfig(
            theirs.get("bnb_4bit_quant_type", "fp4"),
            nested=theirs.get("bnb_4bit_use_double_quant", False),
            compute_dtype=theirs.get("bnb_4bit_compute_dtype"),
            search=False,
        )
    if theirs.get("load_in_8bit"):
        return KernletConfig("int8", outlier_threshold=theirs.get("llm_int8_threshold", OUTLIER_THRESHOLD))
    if method in READ_METHODS:
        return KernletConfig(outlier_threshold=0)  # The loader sets the format, once it has seen the layers.
    if method == METHOD:
        config: KernletConfig = KernletConfig.from_dict(theirs)
        return config
    known = ", ".join(("bitsandbytes", *READ_METHODS, METHOD))
    raise UnsupportedError(f'the quant_method is "{method}"; expected one of {known}')
