"""Makes every transformers model save its quantized and pruned layers, and dequantize, however it got them.

Importing this module wraps `save_pretrained`, `dequantize` and `__setstate__` of PreTrainedModel. A model without
quantized layers behaves as before.
"""

import copy
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from kernlet.torch._conversion import is_transposed
from kernlet.torch._models import dequantize_model
from kernlet.torch._sparse_linear import SparseLinear
from kernlet.torch._weights import QuantizedModule


def _is_ours(model: Any) -> bool:
    has_layers = any(isinstance(each, QuantizedModule | SparseLinear) for each in model.modules())
    return has_layers or hasattr(getattr(model, "hf_quantizer", None), "leave")


def _saving(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **named: Any) -> Any:
        if not _is_ours(model) or getattr(model, "_hf_peft_config_loaded", False):
            return save(model, *arguments, **named)
        # The import is late because _saving needs a recent transformers, and the layers alone do not.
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


def _unpickling(theirs: Callable[..., None]) -> Callable[..., None]:
    """Pickles of the first release do not say which layers stand for GPT-2's transposed ones. A new model does."""

    @wraps(theirs)
    def restore(model: Any, state: dict[str, Any]) -> None:
        theirs(model, state)
        if not hasattr(sys.modules.get(type(model).__module__), "Conv1D"):
            return
        layers = {name: each for name, each in model.named_modules() if isinstance(each, QuantizedModule)}
        if unknown := {name: each for name, each in layers.items() if each._replaces is None}:
            with torch.device("meta"):
                plain = dict(type(model)(copy.deepcopy(model.config)).named_modules())
            for name, layer in unknown.items():
                if is_transposed(old := plain.get(name.removesuffix(".base_layer"), layer)):
                    vars(layer).update(_replaces=type(old), _is_transposed=True, nf=old.nf, nx=old.nx)

    return restore


PreTrainedModel.__setstate__ = _unpickling(PreTrainedModel.__setstate__)
PreTrainedModel.save_pretrained = _saving(PreTrainedModel.save_pretrained)
PreTrainedModel.dequantize = _dequantizing(PreTrainedModel.dequantize)
