"""Has every model of transformers save and dequantize its quantized layers, however it came by them.

Importing this module wraps those two methods of PreTrainedModel. A model with no such layers is passed through.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from kernlet.torch._models import dequantize_model
from kernlet.torch._weights import QuantizedModule


def _is_ours(model: Any) -> bool:
    has_layers = any(isinstance(each, QuantizedModule) for each in model.modules())
    return has_layers or hasattr(getattr(model, "hf_quantizer", None), "leave")


def _saving(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **named: Any) -> Any:
        if not _is_ours(model) or getattr(model, "_hf_peft_config_loaded", False):
            return save(model, *arguments, **named)
        # Only here, since it needs a recent transformers, and the layers alone do not.
        return import_module("kernlet._saving").save_with_description(save, model, arguments, named)

    return save_pretrained


def _dequantizing(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
        if not _is_ours(model):
            return theirs(model) if dtype is None else theirs(model, dtype)
        dequantize_model(model, dtype)
        model.config.dtype = dtype or model.config.dtype
        return model

    return dequantize


PreTrainedModel.save_pretrained = _saving(PreTrainedModel.save_pretrained)
PreTrainedModel.dequantize = _dequantizing(PreTrainedModel.dequantize)
