"""What each function of PyTorch means for a quantized weight. `kind` is its class, QuantizedWeight."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

from kernlet._errors import UnsupportedError
from kernlet.torch._askers import is_asked_by_fsdp, is_asked_of_the_memory
from kernlet.torch._decoded import HOW_TO_GET_FLOATS, call_and_watch
from kernlet.torch._dtensors import let_fsdp_shard_codes
from kernlet.torch._launches import DENSE

# These sets say, by its name, what a PyTorch function is applied to. Every other function gets the decoded values.
_OF_THE_SHAPE = {"size", "dim", "ndimension", "numel", "nelement", "__len__"}
_OF_THE_CODES = {
    "data_ptr", "detach_", "get_device", "record_stream", "register_hook", "register_post_accumulate_grad_hook",
    "share_memory_", "storage", "storage_offset", "stride", "untyped_storage",
    "_has_compatible_shallow_copy_type", "_is_view", "__dir__", "__get__", "__set__", "__delete__",
}  # fmt: skip
_CONVERSIONS = {
    "to", "cpu", "cuda", "type", "type_as", "pin_memory", "contiguous", "clone", "float", "half", "bfloat16", "double",
    "byte", "char", "short", "int", "long",
}  # fmt: skip
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


def apply(kind: Any, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Applies a PyTorch function to quantized weights. torch.compile traces this code, so it keeps to plain Python."""
    name = function.__name__
    is_method = len(arguments) > 0 and isinstance(arguments[0], kind)
    if is_method and name in _OF_THE_SHAPE:
        shaped = arguments[0].codes if is_asked_of_the_memory() else arguments[0].stored.outline()
        return function(shaped, *arguments[1:], **named)
    if is_method and _is_of_the_codes(name, arguments[1:], named):
        with DisableTorchFunctionSubclass():
            return function(*arguments, **named)
    if is_sharded := name not in _CONVERSIONS and is_asked_by_fsdp():
        let_fsdp_shard_codes()
    if is_sharded or _takes_codes(kind, function, arguments):
        arguments, named = tree_map_only(kind, lambda each: each.codes, (arguments, named))
        return function(*arguments, **named)
    if is_dynamo_compiling() and _only_reads(name, named):
        arguments, named = tree_map_only(kind, lambda each: each.dequantize(), (arguments, named))
        return function(*arguments, **named)
    return _call(kind, function, name, arguments, named)


def _takes_codes(kind: Any, function: Any, arguments: tuple[Any, ...]) -> bool:
    """An exported program passes its parameters to its nested graphs, and in lists of parts to kernlet's operators."""
    namespace = getattr(function, "namespace", None)
    if namespace != "kernlet":
        return namespace == "higher_order"
    return not any(isinstance(each, kind) or (isinstance(each, str) and each == DENSE) for each in arguments)


def _is_of_the_codes(name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> bool:
    first = [*arguments, *named.values(), None][0]
    return name in _OF_THE_CODES or name.startswith("is_") or (name == "view" and isinstance(first, torch.dtype))


def _only_reads(name: str, named: dict[str, Any]) -> bool:
    is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return not (is_in_place or name == "detach" or "out" in named or "inplace" in named)


@_disable_dynamo
def _call(kind: Any, function: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if not arguments or not isinstance(weight := arguments[0], kind):
        return _call_on_values(kind, function, name, arguments, named)
    rest = arguments[1:]
    if name == "detach" or (name == "view_as" and rest and rest[0] is weight):  # Autograd calls view_as on inputs.
        return weight._alias()
    if name in _CONVERSIONS:
        return weight._converted(function, rest, named)
    if name == "copy_" and rest and isinstance(rest[0], kind) and rest[0].stored.matches(weight.stored):
        for own, other in zip(weight.parts(), rest[0].parts(), strict=True):
            own.copy_(other)
        return weight
    return _call_on_values(kind, function, name, arguments, named)


def _call_on_values(kind: Any, function: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    tensors = [each for each in tree_leaves((arguments, named)) if isinstance(each, Tensor)]
    weights = {id(each): each for each in tensors if isinstance(each, kind)}
    if not weights or getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        raise UnsupportedError(f"{name} cannot take a quantized weight; {HOW_TO_GET_FLOATS}")
    has_bytes = any(id(each) not in weights and each.dtype in (torch.uint8, torch.int8) for each in tensors)
    if name == "equal":  # A comparison with bytes, such as a state_dict's, means the codes.
        return function(*tree_map_only(kind, lambda each: _comparable(each, tensors, has_bytes), arguments))
    if has_bytes:
        raise UnsupportedError(
            f"{name} mixes a quantized weight with bytes, which may be codes without their scales, or values that "
            f"were cast to the weight's dtype; {HOW_TO_GET_FLOATS}"
        )
    with torch.inference_mode(False):  # Inference tensors have no version counter, which is needed to detect writes.
        decoded = {key: each.dequantize() for key, each in weights.items()}
    arguments, named = tree_map_only(kind, lambda each: decoded[id(each)], (arguments, named))

    def write(values: Tensor) -> Any:
        (weight,) = (weights[key] for key, each in decoded.items() if each is values)
        weight._write(name, values)
        return weight

    return call_and_watch(function, arguments, named, list(decoded.values()), write)


def _comparable(weight: Any, operands: list[Tensor], as_codes: bool) -> Any:
    floats = [each.dtype for each in operands if each.is_floating_point()]
    return weight.codes if as_codes else weight.dequantize(floats[0] if floats else torch.float32)
