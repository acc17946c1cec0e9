"""Quantizes a model of transformers from the statistics of its inputs on some text. See docs/quantizing.md."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernlet._c import require
from kernlet._encodings import Encoding
from kernlet._errors import UnsupportedError
from kernlet.calibration._report import Report, measure
from kernlet.calibration._results import Results, digest_of
from kernlet.calibration._stages import calibrate
from kernlet.calibration._text import DEFAULT_TOKENS, batches_of, sequences_of
from kernlet.calibration._walk import Walk
from kernlet.calibration._weights import Place, Site, Weight
from kernlet.torch._conversion import is_transposed
from kernlet.torch._models import Selection, require_search

__all__ = ["Report", "quantize_model"]


def _weight_of(name: str, encoding: Encoding, parameter: Tensor, is_turned: bool) -> Weight:
    values = parameter.detach().mT if is_turned else parameter.detach()
    count = len(values) if values.dim() == 3 else 1
    places: list[Place | None] = [Place(Site(id(parameter), expert, is_turned)) for expert in range(count)]
    return Weight(name, encoding, tuple(values.shape), partial(Tensor.contiguous, values), places)


def quantize_model(
    model: Any,
    format: str,
    text: str,
    tokenizer: Any,
    *,
    tokens: int = DEFAULT_TOKENS,
    skip: Iterable[str] = ("lm_head",),
    device: torch.device | str | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | None = None,
    **choices: Any,
) -> Report:
    """Does what `kernlet.torch.quantize_model` does, with error feedback, and returns a `Report` of what was lost.

    If the call fails, the model is unchanged.

    Args:
        format: A name from `kernlet.formats()` that has a search, such as "int4_grouped".
        text: The calibration text itself. A part of it is held out for the report.
        tokens: The most tokens to calibrate on.
        skip: Names of modules to leave in floats. `*` matches any text.
        device: Where to compute, by default on a GPU if there is one. The model may stay on the CPU, and only one of
            its blocks is then on the GPU at a time.
        resume: A folder for finished layers, from which the same call goes on after an interruption.
        progress: It is called with the number of blocks that are finished, and the number of all.
        choices: Other fields of `kernlet.Encoding`, such as `block_size=32` or `zero_points=True`.
    """
    require("text", text, str)
    encoding = Encoding(format, **choices)
    require_search(encoding)
    selection = Selection(model, encoding, skip)
    parameters = {name: (each.weight, is_transposed(each)) for name, each in selection.unique_layers().items()}
    parameters |= {name: (model.get_parameter(name), each.is_transposed) for name, each in selection.stacks.items()}
    if not parameters:
        raise UnsupportedError(f"the model has no layer in floats that {format} can hold")
    weights = [_weight_of(name, encoding, *each) for name, each in parameters.items()]
    sequences = sequences_of(text, tokenizer, model, tokens)
    results = Results(weights, *(() if resume is None else (Path(resume), digest_of(model, weights, sequences.used))))
    chosen = device or (model.device if model.device.type == "cuda" or not torch.cuda.is_available() else "cuda")
    walk = Walk(model, weights, results, torch.device(chosen))
    calibrate(walk, batches_of(sequences.used, model), progress or (lambda *_: None))
    report = measure(walk, batches_of(sequences.held_out, model), sequences.used.numel())
    by_name = {each.name: each for each in weights}
    selection.replace(lambda name, layer: layer.set_quantized(results[by_name[name]].to(layer.weight.device)))
    results.discard()
    return report
