"""The weights that are finished. In a folder they outlast an interruption."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

from kernlet._encodings import encoding_of, lay_out, part_sizes
from kernlet._quantized import Quantized
from kernlet.calibration._weights import Weight

_SUFFIX = ".quantized"


def digest_of(model: nn.Module, weights: Sequence[Weight], tokens: Tensor) -> str:
    """Tells one job from another. Exact sums of the parameters' rows stand for their values."""
    digest = hashlib.sha256(repr([(each.name, each.encoding, each.shape) for each in weights]).encode())
    digest.update(repr(getattr(model, "config", "")).encode())
    digest.update(tokens.numpy().tobytes())
    for parameter in (each for each in model.parameters() if each.dim() > 0):
        bits = parameter.detach().contiguous().view(torch.int16 if parameter.element_size() > 1 else torch.int8)
        digest.update(bits.sum(-1, dtype=torch.int16).cpu().numpy().tobytes())
    return digest.hexdigest()


class Results:
    """A weight's file is named by its place in the list, and holds its parts one after another."""

    def __init__(self, weights: Sequence[Weight], folder: Path | None = None, digest: str = "") -> None:
        self._numbers = {each: number for number, each in enumerate(weights)}
        self._folder = folder
        self._held: dict[Weight, Quantized] = {}
        if folder is not None:
            folder.mkdir(0o700, exist_ok=True)
            if not (mark := folder / "job").exists() or mark.read_bytes() != digest.encode():
                self.discard()
                mark.write_text(digest)

    def _path_of(self, weight: Weight) -> Path | None:
        return None if self._folder is None else self._folder / f"{self._numbers[weight]}{_SUFFIX}"

    def discard(self) -> None:
        if self._folder is not None:
            for each in (self._folder / "job", *self._folder.glob(f"*{_SUFFIX}*")):
                each.unlink(missing_ok=True)

    def __contains__(self, weight: Weight) -> bool:
        if (path := self._path_of(weight)) is None:
            return weight in self._held
        sizes = part_sizes(lay_out(weight.name, weight.encoding, weight.shape))
        return path.exists() and path.stat().st_size == sum(sizes.values())

    def __setitem__(self, weight: Weight, q: Quantized) -> None:
        q = q.to("cpu")
        if (path := self._path_of(weight)) is None:
            self._held[weight] = q
            return
        with open(partial := f"{path}.partial", "wb") as file:
            for part in q.parts.values():
                file.write(part.numpy().data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)

    def __getitem__(self, weight: Weight) -> Quantized:
        if (path := self._path_of(weight)) is None:
            return self._held[weight]
        layout = lay_out(weight.name, weight.encoding, weight.shape)
        with open(path, "rb") as file:
            sizes = part_sizes(layout).items()
            parts = {part: torch.from_numpy(numpy.fromfile(file, "uint8", size)) for part, size in sizes}
        return Quantized(encoding_of(layout), weight.shape, "float32", parts)
