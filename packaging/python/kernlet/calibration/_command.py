"""Serves a request of the command, which names the tensors of a file and their encodings."""

import json
import math
import os
import re
import sys
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from kernlet._checkpoints import Checkpoint
from kernlet._encodings import Encoding
from kernlet._errors import BadDataError, UnsupportedError
from kernlet.calibration._report import measure
from kernlet.calibration._results import Results, digest_of
from kernlet.calibration._sensitivity import sensitivities
from kernlet.calibration._stages import calibrate
from kernlet.calibration._text import batches_of, sequences_of
from kernlet.calibration._walk import Walk
from kernlet.calibration._weights import Weight, find_places
from kernlet.transformers import from_pretrained

_SENSITIVITY_LENGTH = 512
_SENSITIVITY_SEQUENCES = 8


def _show(label: str, done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar = f"{label} [{'#' * (40 * done // total):40}] {done} of {total}" if done < total else ""
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)


def _read_text(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadDataError(f"{path}: it is not UTF-8 text, at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise BadDataError(f"{path}: it holds NUL bytes, as UTF-16 does; save it as UTF-8 text")
    if not text.strip():
        raise BadDataError(f"{path}: the calibration text is empty")
    return text


def _device_for(request: dict[str, Any]) -> torch.device:
    if request["gpu"] is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        warnings.warn("this PyTorch cannot use the GPU, so calibration runs on the CPU", stacklevel=1)
        return torch.device("cpu")
    device = torch.device("cuda", request["gpu"])
    if request["memory_limit"]:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(request["memory_limit"] / total, 1.0), device)
    return device


def _type_to_run_in(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    """It is the stored type where the device computes fast in that."""
    stored = max(checkpoint.entries.values(), key=lambda each: each.nbytes).type
    if stored == "f32" or (device.type == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512"):
        return torch.float32
    return torch.float16 if stored == "f16" and device.type == "cuda" else torch.bfloat16


def _load(path: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns the model and its tokenizer. No code of the model's own is run."""
    if not os.path.exists(path):
        raise BadDataError(f"{path}: there is no such model")
    local = {"local_files_only": True, "trust_remote_code": False}
    folder, file = (path, {}) if os.path.isdir(path) else (os.path.dirname(path) or ".", {"gguf_file": Path(path).name})
    if file:
        try:
            model = from_pretrained(folder, dtype=dtype, **file)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{error}. To calibrate it, name the folder that it came from with --model"
            ) from None
    else:
        config = AutoConfig.from_pretrained(path, **local)
        kind = getattr(transformers, (config.architectures or [""])[0], AutoModel)
        model = kind.from_pretrained(path, config=config, dtype=dtype, **local)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **file, **local)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadDataError(f"{path}: calibration cannot load its tokenizer: {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadDataError(f"{path}: it has no tokenizer, which calibration needs")
    return model.requires_grad_(False), tokenizer


def _weights_of(request: dict[str, Any], checkpoint: Checkpoint, model: Any) -> list[Weight]:
    def read(name: str, transposes: bool) -> Tensor:
        values: Tensor = checkpoint[name]
        return values.mT.contiguous() if transposes else values

    weights = [
        Weight(
            name := each["name"],
            Encoding(**each["encoding"]),
            tuple(each["shape"]),
            partial(read, name, each["transposes"]),
        )
        for each in request["tensors"]
    ]
    matrices = [each for each in weights if len(each.shape) in (2, 3)]
    find_places(sorted(matrices, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(12), each.name)), model)
    if not any(each.sites() for each in weights):
        raise BadDataError("the model that calibration runs has none of the weights to quantize")
    if lost := [each.name for each in matrices if not each.sites()]:
        warnings.warn(
            f"{len(lost)} tensors, such as {lost[0]!a}, are not in the model as it runs, so they are only searched",
            stacklevel=1,
        )
    return weights


def serve(folder: Path) -> dict[str, Any]:
    request = json.loads((folder / "request.json").read_bytes())
    source, model_path, text_path = (os.fsdecode(bytes(request[each])) for each in ("input", "model", "text"))
    text, device, checkpoint = _read_text(text_path), _device_for(request), Checkpoint(source, "cpu")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, tokenizer = _load(model_path, _type_to_run_in(checkpoint, device))
    sequences = sequences_of(text, tokenizer, model, request["tokens"])
    weights = _weights_of(request, checkpoint, model)

    if request["step"] == "sensitivity":
        rows = sequences.used[:: -(-len(sequences.used) // _SENSITIVITY_SEQUENCES), :_SENSITIVITY_LENGTH]
        batches = batches_of(rows, model, _SENSITIVITY_LENGTH)
        found = sensitivities(model, weights, batches, device, partial(_show, "Measuring"))
        numbers = [number for number, each in enumerate(weights) if each in found]
        for number in numbers:
            found[weights[number]].numpy().tofile(folder / f"{number}.sensitivity")
        return {"measured": numbers}

    walk = Walk(model, weights, Results(weights, folder, digest_of(model, weights, sequences.used)), device)
    calibrate(walk, batches_of(sequences.used, model), partial(_show, "Calibrating"))
    report = asdict(measure(walk, batches_of(sequences.held_out, model), sequences.used.numel()))
    # The command knows a block by the name of any of its tensors.
    names = {name: own[0].name for unit, name in walk.units.items() if (own := walk.weights_in(unit))}
    errors = {names[name]: error for name, error in report.pop("layer_errors").items() if math.isfinite(error)}
    return {key: value if value is None or math.isfinite(value) else None for key, value in report.items()} | {
        "layer_errors": errors
    }
