"""Measures what the quantized model has lost, on text that calibration has not seen."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kernlet.calibration._text import Batch
from kernlet.calibration._walk import Walk

_TOKENS_AT_ONCE = 128


@dataclass(frozen=True)
class Report:
    """What a model lost, on text that was held out. `print` shows it as a table.

    Attributes:
        calibration_tokens: How many tokens calibration used.
        held_out_tokens: How many the rest is measured on.
        original_perplexity, perplexity: Before and after. They are None unless the model predicts the next token.
        kl_divergence: The mean over tokens, in nats, from the original's predictions. It is None without logits.
        layer_errors: For each block by name, the relative error of its output, which includes that of earlier blocks.
    """

    calibration_tokens: int
    held_out_tokens: int
    original_perplexity: float | None
    perplexity: float | None
    kl_divergence: float | None
    layer_errors: dict[str, float]

    def __str__(self) -> str:
        rows = {name: f"{error:.2%}" for name, error in self.layer_errors.items()}
        if self.perplexity is not None:
            rows["perplexity"] = f"{self.perplexity:.3f}, from {self.original_perplexity:.3f}"
        if self.kl_divergence is not None:
            rows["KL divergence"] = f"{self.kl_divergence:.5f}"
        width = max(map(len, rows), default=0)
        return "\n".join(f"{name:{width}}  {text}" for name, text in rows.items())


def _add_logits(sums: dict[Any, float], tokens: Tensor, logits: Sequence[Tensor], device: torch.device) -> None:
    following = tokens.roll(-1, 1).index_fill(1, tokens.new_tensor([-1]), -1).flatten()
    pieces = [torch.split(each.flatten(0, 1), _TOKENS_AT_ONCE) for each in logits]
    for wanted, *both in zip(torch.split(following.to(device), _TOKENS_AT_ONCE), *pieces, strict=True):
        original, quantized = (each.to(device).float().log_softmax(-1) for each in both)
        sums["divergence"] += float((original.exp() * (original - quantized)).nan_to_num(0).sum())
        for name, own in (("original", original), ("quantized", quantized)):
            sums[name] += float(nn.functional.nll_loss(own, wanted, ignore_index=-1, reduction="sum"))
    sums["tokens"] += tokens.numel()
    sums["predicted"] += tokens.numel() - len(tokens)


def measure(walk: Walk, batches: Sequence[Batch], calibration_tokens: int) -> Report:
    sums: dict[Any, float] = defaultdict(float)
    names: dict[str, None] = {}
    with walk.pairs(batches) as pairs:
        for unit, waiting in walk.steps(pairs):
            for pair in waiting:
                outputs = walk.advance(unit, pair)
                if next(unit.children(), None) is not None:
                    original, quantized = (tree_leaves(each)[0].float() for each in outputs)
                    names[name := walk.units[unit]] = None
                    sums[name, "error"] += float((quantized - original).square().sum())
                    sums[name, "size"] += float(original.square().sum())
                tokens = batches[pairs.index(pair)]["input_ids"]
                logits: list[Any] = [getattr(each.output, "logits", None) for each in pair]
                if logits[0] is not None and logits[0].shape[:-1] == tokens.shape:
                    _add_logits(sums, tokens.clamp(max=logits[0].shape[-1] - 1), logits, walk.device)
                pair.original.output = pair.quantized.output = None

    model: Any = walk.model
    is_causal = sums["tokens"] and model.can_generate() and not model.config.is_encoder_decoder
    before, after = (
        math.exp(sums[each] / sums["predicted"]) if is_causal else None for each in ("original", "quantized")
    )
    return Report(
        calibration_tokens,
        sum(each["input_ids"].numel() for each in batches),
        before,
        after,
        sums["divergence"] / sums["tokens"] if sums["tokens"] else None,
        {name: math.sqrt(sums[name, "error"] / max(sums[name, "size"], 1e-30)) for name in names},
    )
