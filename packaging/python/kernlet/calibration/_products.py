"""Sees each product by a parameter, whichever module makes it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kernlet.calibration._weights import Site

# For each function: the place of its input, which the weight follows, and the weight's axis of inputs.
_PRODUCTS: dict[Any, tuple[int, int]] = {
    functional.linear: (0, 1),
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), (0, 0)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), (1, 0)),
}


class Products(TorchFunctionMode):
    """Calls `before(site, x)` for each product, with x as [tokens, inputs]. What that returns is given the output."""

    def __init__(
        self, copies: Mapping[int, Tensor], before: Callable[[Site, Tensor], Callable[[Tensor], object] | None]
    ) -> None:
        super().__init__()
        self._parameters = {id(copy): parameter for parameter, copy in copies.items()}
        self._before = before

    def _site_of(self, weight: Tensor, axis: int) -> Site | None:
        whole = weight if weight._base is None else weight._base
        if id(whole) not in self._parameters or weight.dim() != 2 or whole.dim() not in (2, 3):
            return None
        if weight.numel() != whole.shape[-2] * whole.shape[-1]:
            return None
        expert = (weight.storage_offset() - whole.storage_offset()) // whole.stride(0) if whole.dim() == 3 else 0
        return Site(self._parameters[id(whole)], int(expert), weight.stride(axis) != whole.stride(-1))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        after = None
        place, axis = _PRODUCTS.get(func, (len(args), 0))
        if place + 1 < len(args) and (site := self._site_of(args[place + 1], axis)):
            after = self._before(site, args[place].detach().reshape(-1, args[place].shape[-1]))
        output = func(*args, **(kwargs or {}))
        if after is not None:
            after(output)
        return output
