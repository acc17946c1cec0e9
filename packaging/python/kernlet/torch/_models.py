"""Replacing the linear layers of a model."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kernlet._contexts import formats
from kernlet._encodings import Encoding, lay_out
from kernlet._errors import UnsupportedError
from kernlet._places import is_instance
from kernlet.torch._bitsandbytes import Linear4bit, Linear8bitLt
from kernlet.torch._modules import Linear
from kernlet.torch._state import FOUR_BIT

Model = TypeVar("Model", bound=nn.Module)
OUTLIER_THRESHOLD = 6.0
_LONGEST_BLOCK = 256
# These read their children's weights, and do not always call them.
_CLOSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's layers hold [inputs, outputs]."""
    return is_instance(layer, "transformers.pytorch_utils", "Conv1D")


def is_linear(layer: nn.Module) -> bool:
    """A subclass is one only if it computes the same."""
    return is_transposed(layer) or (isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward)


def matrix_of(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight.T if is_transposed(layer) else weight


def check_encoder(encoding: Encoding) -> None:
    lay_out("weight", encoding, (1, _LONGEST_BLOCK))
    if formats()[encoding.format]["encoder"] is None or encoding.reordered:
        raise UnsupportedError(f"kernlet reads {encoding.text()}, but cannot quantize to it")


def layer_like(
    layer: Any, encoding: Encoding, compute_dtype: torch.dtype | None, x_format: str | None, threshold: float
) -> Linear:
    """It shares the layer's bias, and its weight, which is not yet quantized."""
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
    new.bias, new.compute_dtype, new.x_format = layer.bias, compute_dtype, x_format or new.x_format
    new._start(encoding)
    return new.train(layer.training)


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the module or one that holds it, from the start of any part of the name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def layers_to_quantize(model: nn.Module, format: str, skip: Iterable[str]) -> list[str]:
    skip = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules(remove_duplicate=False))
    closed = tuple(f"{name}." if name else "" for name, module in modules.items() if isinstance(module, _CLOSED))
    owners = Counter(id(each) for module in set(modules.values()) for each in module.parameters(recurse=False))
    names = [
        name
        for name, layer in modules.items()
        if name and is_linear(layer) and owners[id(layer.weight)] == 1
        if not name.startswith(closed) and not is_named(name, skip)
    ]
    multiple = formats()[format]["column_multiple"]
    if misfits := [name for name in names if matrix_of(modules[name]).shape[1] % multiple]:
        warnings.warn(
            f"{len(misfits)} layers, such as {misfits[0]}, stay unquantized: "
            f"{format} needs a multiple of {multiple} inputs",
            stacklevel=3,
        )
    return [name for name in names if name not in misfits]


def replace_module(model: nn.Module, name: str, new: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, new)


def register_with_peft() -> None:
    """PEFT takes seconds to import, so only if the program has done that."""
    if sys.modules.get("peft") is not None:
        import_module("kernlet.peft")


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: Iterable[str] = ("lm_head",),
    compute_dtype: torch.dtype | None = None,
    x_format: str | None = None,
    outlier_threshold: float = OUTLIER_THRESHOLD,
    **choices: Any,
) -> Model:
    """Replaces the model's linear layers, in place and each on its own device. `choices` are the fields of Encoding.

    It leaves those that `skip` names, with * for any text, and those whose weight another module shares. A failure
    changes nothing.
    """
    encoding = Encoding(format, **choices)
    check_encoder(encoding)
    if is_linear(model):
        raise UnsupportedError("model is itself a layer, which cannot be replaced in place; wrap it in nn.Sequential")
    layers = {name: model.get_submodule(name) for name in layers_to_quantize(model, format, skip)}
    made: dict[nn.Module, Linear] = {}
    for name, layer in layers.items():
        if layer not in made:
            made[layer] = layer_like(layer, encoding, compute_dtype, x_format, outlier_threshold)
            if not made[layer].weight.is_meta:
                made[layer]._quantize_as(name)
    for name, layer in layers.items():
        replace_module(model, name, made[layer])
    register_with_peft()
    return model
