"""The decoded values of a quantized weight. They are a copy, so a write into them must not pass unnoticed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

from kernlet._encodings import Encoding
from kernlet._errors import UnsupportedError
from kernlet._views import Shape
from kernlet.torch._quantized import dequantize_op

HOW_TO_GET_FLOATS = "call its layer's dequantize() first"
_DECODED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Layout(NamedTuple):
    """Describes a quantized weight: everything but its parts."""

    encoding: Encoding
    text: str  # Caches encoding.text().
    shape: Shape
    side_parts: tuple[str, ...]
    original_dtype: str

    def matches(self, other: "Layout") -> bool:
        return (self.encoding, self.shape) == (other.encoding, other.shape)

    def outline(self) -> Tensor:
        """A tensor with the weight's shape and no memory."""
        return torch.empty(self.shape, device="meta")

    def decode(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        return decode(parts, self.text, self.shape, dtype)


def decode(parts: list[Tensor], encoding: str, shape: Shape, dtype: torch.dtype) -> Tensor:
    values: Tensor = dequantize_op(parts, encoding, shape, dtype if dtype in _DECODED_TYPES else torch.float32)
    return values.to(dtype)


def call_and_watch(
    function: Any,
    arguments: tuple[Any, ...],
    named: dict[str, Any],
    watched: list[Tensor],
    on_write: Callable[[Tensor], Tensor],
) -> Any:
    """Calls `function`, and passes each watched operand that it changed to `on_write`, whose result replaces it."""
    versions = [each._version for each in watched]
    result = function(*arguments, **named)
    written = {id(each): on_write(each) for each, old in zip(watched, versions, strict=True) if each._version != old}
    memory = {_memory_of(each) for each in watched if id(each) not in written}

    def guarded(tensor: Tensor) -> Tensor:
        if id(tensor) in written:
            return written[id(tensor)]
        is_view = not isinstance(tensor, DecodedView) and _memory_of(tensor) in memory
        with torch.inference_mode(False):
            return Tensor._make_subclass(DecodedView, tensor) if is_view else tensor

    return tree_map_only(Tensor, guarded, result)


def _memory_of(tensor: Tensor) -> int | None:
    with DisableTorchFunctionSubclass():
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


class DecodedView(Tensor):
    """A view of a quantized weight, such as its transpose or a row. It can be read, and not written."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(
            each is not nn.Parameter and issubclass(each, nn.Parameter) for each in types
        ):  # QuantizedWeight handles it.
            return NotImplemented
        return _call_on_views(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@_disable_dynamo
def _call_on_views(function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    def refuse(_: Tensor) -> Tensor:
        raise UnsupportedError(f"{function.__name__} writes into a view of a quantized weight; {HOW_TO_GET_FLOATS}")

    views: list[Tensor] = [each for each in tree_leaves((arguments, named)) if isinstance(each, DecodedView)]
    with DisableTorchFunctionSubclass():
        return call_and_watch(function, arguments, named, views, refuse)
