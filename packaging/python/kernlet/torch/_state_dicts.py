"""Saves a quantized module's weight into a state_dict, and loads it from floats or from codes."""

from collections import ChainMap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kernlet._errors import KernletError, UnsupportedError
from kernlet._quantized import Quantized, encode
from kernlet.torch._dtensors import is_dtensor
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
        q = _without_codes(module) if is_dtensor(weight) else module.quantized()
        state.update({prefix + key: value for key, value in side_tensors(q).items()})
    elif weight.is_floating_point() and module._is_transposed:
        state[prefix + "weight"] = weight.T.contiguous()


def _without_codes(module: "QuantizedModule") -> Quantized:
    parts: dict[str, Any] = {part: module._buffers[part] for part in module._side_parts}
    parts["codes"] = torch.empty(0, dtype=torch.uint8, device=module.weight.device)
    return Quantized(module.encoding, module.weight_shape, module._original_dtype, parts)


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
    is_sharded = any(map(is_dtensor, (weight, module.weight))) and (module.is_quantized or weight.element_size() == 1)
    if is_sharded:
        own = {"weight": torch.empty(weight.shape, dtype=weight.dtype, device="meta")}
    reader = Reader(ChainMap({prefix + key: value for key, value in own.items()}, state), prefix)
    try:
        if is_sharded:
            _load_scales(module, weight, reader.read())
            return reader.used - {prefix + "weight"}  # PyTorch loads the shard of the codes.
        _load(module, reader.read(), assigns)
    except KernletError as error:
        errors.append(f"{prefix}weight: {error}")
    return reader.used


def _load_scales(module: "QuantizedModule", codes: Tensor, found: Quantized | Tensor) -> None:
    if not (is_dtensor(codes) and is_dtensor(module.weight)):
        raise UnsupportedError("only one of the layer and the state is sharded; use set_model_state_dict")
    if isinstance(found, Tensor) or not module.is_quantized or found.encoding != module.encoding:
        raise UnsupportedError("a sharded layer loads only weights in its own format; load before fully_shard")
    module._check_fit(found)
    module._original_dtype = found.dtype
    device = (codes if module.weight.is_meta else module.weight).device
    for part in module._side_parts:
        old = module.get_buffer(part)
        module._buffers[part] = found.parts[part].to(device if old.is_meta else old.device, copy=True)


def _load(module: "QuantizedModule", found: Quantized | Tensor, assigns: bool) -> None:
    if isinstance(found, Tensor) and module._is_transposed:
        found = found.t()
    module._check_fit(found)
    codes = found if isinstance(found, Tensor) else found.parts["codes"]
    device = codes.device if assigns or module.weight.is_meta else module.weight.device
    if isinstance(found, Tensor) and module.is_quantized:
        found = encode(found.to(device), module.encoding._replace(reordered=False), search=module.search)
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
