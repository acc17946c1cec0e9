"""Warns of the values that steps have skipped, without waiting for a GPU."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor


class SkipWatch:
    """Copies a GPU's count to pinned memory after each step, and warns at the first look after the copy has ended."""

    def __init__(self, known: int = 0) -> None:
        self._on_host: dict[torch.device, Tensor] = {}
        self._warned_at = known

    def follow(self, counts: Mapping[torch.device, Tensor]) -> None:
        for device, count in counts.items():
            if device not in self._on_host:
                self._on_host[device] = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=count.is_cuda)
            self._on_host[device].copy_(count, non_blocking=True)

    def look(self) -> None:
        """Warns of the first skipped value, and then each time that their number has doubled."""
        total = sum(int(each) for each in self._on_host.values())
        if total > 2 * self._warned_at:
            self._warned_at = total
            warnings.warn(
                f"the optimizer has skipped {total} updates of values, since their gradients or their results were "
                "not finite in the parameter's type",
                RuntimeWarning,
                stacklevel=3,
            )
