"""Optimizers whose moments take a byte for each value, with bitsandbytes' names and state. See docs/training.md.

Each also takes the keywords of `Optimizer`.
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
    _rule = c.RULE_ADAMW
    _default_decay = 1e-2


class Lion(Optimizer):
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
    _default_bits = 8


class AdamW8bit(AdamW):
    _default_bits = 8


class Lion8bit(Lion):
    _default_bits = 8


class SGD8bit(SGD):
    _default_bits = 8


class PagedAdam8bit(Adam8bit):
    _pages = True


class PagedAdamW8bit(AdamW8bit):
    _pages = True


class PagedAdamW32bit(AdamW):
    _pages = True


class PagedLion8bit(Lion8bit):
    _pages = True
