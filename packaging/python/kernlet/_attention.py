"""Sparse attention as an attention implementation of transformers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from kernlet._attention_masks import VECTOR_LENGTH, Pattern
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet._sparse import Sparse
from kernlet.torch._sparse import sparse_attention as attend

_PLACES_AT_ONCE = 1 << 26
# What some models add to attention, by the name of its argument.
_EXTRAS = {"softcap": "a cap on the scores", "s_aux": "attention sinks", "position_bias": "a bias on the scores"}


class _Mask:
    """One forward pass's mask, which is never whole in memory. `rows_of(first, count)` gives [batch, count, keys]."""

    ndim = 4

    def __init__(self, rows_of: Callable[[int, int], Tensor], batch: int, queries: int, keys: int) -> None:
        self._rows_of, self.shape = rows_of, (batch, 1, queries, keys)
        self._by_group: dict[int, list[Sparse]] = {}

    def sparse(self, group: int) -> list[Sparse]:
        """Returns a mask for each sequence, or one for all. It has `group` rows for each query."""
        if group not in self._by_group:
            self._by_group[group] = self._convert(group)
        return self._by_group[group]

    def _convert(self, group: int) -> list[Sparse]:
        batch, _, queries, keys = self.shape
        step = max(_PLACES_AT_ONCE // (batch * group * keys * VECTOR_LENGTH), 1) * VECTOR_LENGTH
        counts, indices, values = [], [], []
        for first in range(0, queries, step):
            rows = self._rows_of(first, min(step, queries - first)).repeat_interleave(group, 1)
            bands = torch.unflatten(
                nn.functional.pad(rows, (0, 0, 0, -rows.shape[1] % VECTOR_LENGTH)), 1, (-1, VECTOR_LENGTH)
            )
            is_entry = bands.any(2).any(0)
            band, column = is_entry.nonzero().T
            counts.append(is_entry.sum(1))
            indices.append(column.int())
            values.append(bands.transpose(2, 3)[:, band, column])
        offsets, seen = nn.functional.pad(torch.cat(counts).cumsum(0), (1, 0)), torch.cat(values, 1)
        pattern = Sparse((queries * group, keys), offsets, torch.cat(indices), vector_length=VECTOR_LENGTH)
        return [replace(pattern, values=each.clone()) for each in (seen[:1] if (seen == seen[:1]).all() else seen)]


def _positions(padding: Tensor | None, first: Tensor | int, count: int, device: torch.device) -> Tensor:
    """Returns [batch or 1, count]. Padding takes no position, so a sequence has the same pattern in any batch."""
    indices = torch.arange(count, device=device) + first
    if padding is None:
        return indices[None]
    skipped: Tensor = (~padding.bool()).cumsum(1)
    return indices - skipped[:, indices.clamp(max=padding.shape[1] - 1)]


@torch.compiler.disable  # type: ignore[misc]
def _make_mask(pattern: Pattern, attention_mask: Any = None, **given: Any) -> _Mask:
    """Takes the arguments of transformers' `sdpa_mask`, and leaves out what that or the pattern does."""
    if isinstance(attention_mask, _Mask):
        return attention_mask
    if getattr(given.get("config"), "is_encoder_decoder", False):
        raise UnsupportedError("sparse attention does not take a model with cross-attention")
    device, keys = given["device"], given["kv_length"]
    q_offset = int(given.get("q_offset", 0))  # A static cache changes its own in place.
    key = _positions(attention_mask, given.get("kv_offset", 0), keys, device)

    def rows_of(first: int, count: int) -> Tensor:
        own = {"q_length": count, "q_offset": q_offset + first, "attention_mask": attention_mask}
        theirs = sdpa_mask(**given | own | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        query = _positions(attention_mask, q_offset + first, count, device)
        rows: Tensor = theirs[:, 0] & pattern.allows(query[:, :, None], key[:, None, :])
        return rows

    return _Mask(rows_of, given["batch_size"], given["q_length"], keys)


def _mask_like(pattern: Pattern, given: Tensor | None, is_causal: bool, query: Tensor, keys: int) -> _Mask:
    """For a mask that the model's caller made, or none. The queries are the last of the keys."""
    batch, _, queries, _ = query.shape
    if given is not None and given.is_floating_point():
        is_out = given <= torch.finfo(given.dtype).min
        if not (is_out | (given == 0)).all():
            raise UnsupportedError("sparse attention takes no bias on the scores, and the attention mask holds one")
        given = ~is_out
    if given is not None and (given.dim() != 4 or given.shape[1] != 1):
        raise InvalidArgumentError(
            f"the attention mask has shape {tuple(given.shape)}; expected [batch, 1, queries, keys]"
        )
    key = torch.arange(keys, device=query.device)

    def rows_of(first: int, count: int) -> Tensor:
        position = (torch.arange(count, device=key.device) + keys - queries + first)[None, :, None]
        rows: Tensor = pattern.allows(position, key)
        if given is not None:
            return rows & given[:, 0, :, :keys].expand(-1, queries, -1)[:, first : first + count].bool()
        return rows & (key <= position) if is_causal else rows

    return _Mask(rows_of, batch, queries, keys)


@torch.compiler.disable  # type: ignore[misc]
def _attention(
    pattern: Pattern, bits: int, module: nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Any = None, dropout: float = 0.0, scaling: float | None = None, **named: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    for name, meaning in _EXTRAS.items():
        if named.get(name) is not None:
            raise UnsupportedError(f"the model has {meaning}, which sparse attention lacks")
    if dropout:
        raise UnsupportedError("sparse attention is for inference, and has no dropout; call the model's eval()")
    if not isinstance(attention_mask, _Mask):
        is_causal = getattr(module, "is_causal", True) if named.get("is_causal") is None else named["is_causal"]
        attention_mask = _mask_like(pattern, attention_mask, is_causal, query, key.shape[2])
    # The heads that share their keys become neighbouring rows, so the keys are neither copied nor read again.
    group = query.shape[1] // key.shape[1]
    rows = torch.unflatten(query, 1, (-1, group)).transpose(2, 3).flatten(2, 3).to(value.dtype)
    masks = attention_mask.sparse(group)
    parts = zip(*(each.chunk(len(masks)) for each in (rows, key.to(value.dtype), value)), masks, strict=True)
    outputs = [attend(*each, scale=scaling, bits=bits) for each in parts]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return torch.unflatten(output, 2, (-1, group)).transpose(1, 2).flatten(2, 3).contiguous(), None


def sparse_attention(*, window: int = 0, block: int = 0, global_tokens: int = 0, bits: int = 0) -> str:
    """Registers sparse attention with transformers, and returns the name to give as `attn_implementation`.

    The pattern is that of `kernlet.attention_mask`. The model's own causal mask, sliding window and padding apply on
    top of it. `bits=8` quantizes the queries, keys and values. It is for inference, and has no gradient.
    """
    pattern = Pattern(window, block, global_tokens)
    if bits not in (0, 8):
        raise InvalidArgumentError(f"bits is {bits!r}; expected 0 or 8")
    name = f"kernlet_w{window}_b{block}_g{global_tokens}_q{bits}"
    AttentionInterface.register(name, partial(_attention, pattern, bits))
    AttentionMaskInterface.register(name, partial(_make_mask, pattern))
    return name
