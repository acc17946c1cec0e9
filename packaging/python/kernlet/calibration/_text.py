"""Cuts calibration text into batches for a model, and holds some out for the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kernlet._errors import BadDataError, InvalidArgumentError, UnsupportedError

Batch = Mapping[str, Any]

DEFAULT_TOKENS = 128 * 2048
FEWEST_TOKENS = 256
_BATCH_TOKENS = 2048
_SHORT_LENGTH = 512
_FEWEST_LONG_SEQUENCES = 32
_MOST_HELD_OUT_TOKENS = 16384
_HELD_OUT_SHARE = 8  # One part in so many.
_MOST_CHARACTERS_PER_TOKEN = 16


class Sequences(NamedTuple):
    """Token ids as [sequences, length]."""

    used: torch.Tensor
    held_out: torch.Tensor


def _excerpts(text: str, characters: int) -> str:
    """Returns evenly spaced parts of a text that is far longer than needed, which would take minutes to tokenize."""
    count = 256
    if len(text) <= characters + count:
        return text
    starts = (len(text) * index // count for index in range(count))
    return "\n\n".join(text[start : start + characters // count] for start in starts)


def sequences_of(text: str, tokenizer: Any, model: Any, most_tokens: int) -> Sequences:
    if model.main_input_name != "input_ids":
        raise UnsupportedError(f"{type(model).__name__} takes {model.main_input_name}, so text cannot calibrate it")
    if most_tokens < FEWEST_TOKENS:
        raise InvalidArgumentError(f"the number of tokens is {most_tokens}; expected at least {FEWEST_TOKENS}")
    text = _excerpts(text.strip(), (most_tokens + _MOST_HELD_OUT_TOKENS) * _MOST_CHARACTERS_PER_TOKEN)
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.int64)
    if len(ids) < FEWEST_TOKENS:
        raise BadDataError(f"the calibration text has {len(ids)} tokens; expected at least {FEWEST_TOKENS}")
    if (largest := int(ids.max())) >= (known := model.get_input_embeddings().weight.shape[0]):
        raise BadDataError(f"the tokenizer gives token {largest}, and the model has only {known}")
    start = [each for each in tokenizer("a")["input_ids"][:1] if each in tokenizer.all_special_ids]
    start = [each for each in start if each != tokenizer.unk_token_id or each == tokenizer.bos_token_id]

    count = min(len(ids), most_tokens)
    length = _BATCH_TOKENS if count >= _FEWEST_LONG_SEQUENCES * _BATCH_TOKENS else min(_SHORT_LENGTH, count // 4)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    length = positions // 2 if 0 < positions < length + 2 else length  # Some models count positions from 2.
    rows = ids[: len(ids) - len(ids) % (length - len(start))].view(-1, length - len(start))
    rows = torch.cat([rows.new_tensor(start).expand(len(rows), -1), rows], 1)
    held = max(min(min(len(rows), most_tokens // length) // _HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS // length), 1)
    used = min(len(rows) - held, most_tokens // length)
    return Sequences(rows[torch.arange(used) * (len(rows) - held) // used], rows[-held:])


def batches_of(rows: torch.Tensor, model: Any, most_tokens: int = _BATCH_TOKENS) -> list[Batch]:
    names = ("input_ids", "decoder_input_ids") if model.config.is_encoder_decoder else ("input_ids",)
    rows = rows.to(model.device)
    return [dict.fromkeys(names, each) for each in torch.split(rows, max(most_tokens // rows.shape[1], 1))]
