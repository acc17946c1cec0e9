"""Optimizers with moments of 8 or 32 bits, under bitsandbytes' names and with its state. See docs/training.md.

Each one also takes the keywords of `Optimizer`, and has its methods.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from kernlet import _c as c
from kernlet.torch.optim._optimizer import Optimizer

__all__ = [
    "SGD", "Adam", "Adam8bit", "AdamW", "AdamW8bit", "Lion", "Lion8bit", "Optimizer", "PagedAdam8bit",
    "PagedAdamW8bit", "PagedAdamW32bit", "PagedLion8bit", "SGD8bit",
]  # fmt: skip


class Adam(Optimizer):
    """Adam, with the arguments of `torch.optim.Adam` and 32-bit moments by default.

    `weight_decay` is added to the gradient, and defaults to 0. `amsgrad=True` raises `UnsupportedError`.
    """

    _rule = c.RULE_ADAM
    _default_decay = 0.0

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        decay = self._default_decay if weight_decay is None else weight_decay
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": decay, "amsgrad": amsgrad}
        super().__init__(params, settings, **options)


class AdamW(Adam):
    """`Adam` with decoupled weight decay, as in `torch.optim.AdamW`. `weight_decay` defaults to 0.01."""

    _rule = c.RULE_ADAMW
    _default_decay = 1e-2


class Lion(Optimizer):
    """Lion, which moves each value by the sign of its momentum. It has one moment and decoupled weight decay."""

    _rule = c.RULE_LION

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)


class SGD(Optimizer):
    """Stochastic gradient descent, with the arguments of `torch.optim.SGD` and a 32-bit momentum by default."""

    _rule = c.RULE_SGD

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, settings | {"nesterov": nesterov}, **options)


class Adam8bit(Adam):
    """`Adam` with 8-bit moments."""

    _default_bits = 8


class AdamW8bit(AdamW):
    """`AdamW` with 8-bit moments."""

    _default_bits = 8


class Lion8bit(Lion):
    """`Lion` with an 8-bit moment."""

    _default_bits = 8


class SGD8bit(SGD):
    """`SGD` with an 8-bit momentum."""

    _default_bits = 8


class PagedAdam8bit(Adam8bit):
    """`Adam8bit` with `is_paged=True`."""

    _pages = True


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with `is_paged=True`."""

    _pages = True


class PagedAdamW32bit(AdamW):
    """`AdamW` with `is_paged=True`."""

    _pages = True


class PagedLion8bit(Lion8bit):
    """`Lion8bit` with `is_paged=True`."""

    _pages = True
