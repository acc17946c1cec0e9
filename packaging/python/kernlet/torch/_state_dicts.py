"""Saves a quantized module's weight into a state_dict, and loads it from floats or from codes."""

from collections import ChainMap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from kernlet._errors import KernletError
from kernlet._quantized import Quantized, encode
from kernlet.torch._parameter import QuantizedWeight
from kernlet.torch._state import Reader, side_tensors

if TYPE_CHECKING:
    from kernlet.torch._weights import QuantizedModule


def save_weight(module: "QuantizedModule", state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Rewrites the weight in `state`, which holds what PyTorch saved of the module, as a checkpoint stores it."""
    if (weight := state.get(prefix + "weight")) is None:
        return
    if isinstance(weight, QuantizedWeight) and not keep_vars:
        state[prefix + "weight"] = weight.codes.detach()
    if module._has_scales and not weight.is_floating_point() and not weight.is_meta:
        state.update({prefix + key: value for key, value in side_tensors(module.quantized()).items()})
    elif weight.is_floating_point() and module._is_transposed:
        state[prefix + "weight"] = weight.T.contiguous()


def load_weight(
    module: "QuantizedModule", state: dict[str, Any], prefix: str, assigns: bool, errors: list[str]
) -> set[str]:
    """Loads the weight from `state`, and returns the keys that belong to it."""
    weight = state.get(prefix + "weight")
    if weight is None or "weight" not in module._parameters:
        return set()
    own: dict[str, Any] = {}
    if isinstance(weight, QuantizedWeight):
        own = {"weight": weight.codes, **side_tensors(weight.quantized())}
    reader = Reader(ChainMap({prefix + key: value for key, value in own.items()}, state), prefix)
    try:
        _load(module, reader.read(), assigns)
    except KernletError as error:
        errors.append(f"{prefix}weight: {error}")
    return reader.used


def _load(module: "QuantizedModule", found: Quantized | Tensor, assigns: bool) -> None:
    if isinstance(found, Tensor) and module._is_transposed:
        found = found.t()
    module._check_fit(found)
    codes = found if isinstance(found, Tensor) else found.parts["codes"]
    device = codes.device if assigns or module.weight.is_meta else module.weight.device
    if isinstance(found, Tensor) and module.is_quantized:
        found = encode(found.to(device), module.encoding._replace(reordered=False), None)
    # The weight is loaded in place where possible, because a captured graph holds its addresses.
    in_place = not assigns and not module.weight.is_meta
    if isinstance(found, Tensor):
        waits = module._waits
        if in_place:
            module.weight.detach().copy_(found)
        else:
            module.weight = nn.Parameter(found.detach(), requires_grad=module.weight.requires_grad)
        module._waits, module._unmerged = waits, None
    elif in_place and module.is_quantized and module.weight.is_attached and found.encoding == module.encoding:
        module._original_dtype = found.dtype
        module.weight.stored = module.weight.stored._replace(original_dtype=found.dtype)
        for part, own in module.quantized().parts.items():
            own.copy_(found.parts[part])
    else:
        parts = {part: each.to(device, copy=not assigns) for part, each in found.parts.items()}
        module.set_quantized(replace(found, parts=parts))
