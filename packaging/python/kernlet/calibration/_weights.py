"""The tensors to quantize, and where each of their matrices lies among the model's parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kernlet._encodings import Encoding
from kernlet._views import Shape

_MOST_SIGNS = 248
_MOST_DISTANCE = 0.02  # The model may hold a file's values in a narrower type.


class Site(NamedTuple):
    """One matrix of a parameter, as the model multiplies by it."""

    parameter: int  # Its id.
    expert: int
    is_transposed: bool  # It holds [inputs, outputs].

    def matrix_in(self, values: Tensor) -> Tensor:
        matrix = values[self.expert] if values.dim() == 3 else values
        return matrix.T if self.is_transposed else matrix


class Place(NamedTuple):
    site: Site
    rows: Tensor | slice = slice(None)


@dataclass(eq=False)
class Weight:
    """A matrix or a stack of them. A matrix that the model lacks has no place."""

    name: str
    encoding: Encoding
    shape: Shape
    read: Callable[[], Tensor]
    places: list[Place | None] = field(default_factory=list)

    def sites(self) -> list[Site]:
        return [each.site for each in self.places if each is not None]


def _keys_of(matrix: Tensor) -> Tensor:
    """Hashes each row's signs, which a cast does not change."""
    signs = matrix[:, :_MOST_SIGNS].signbit().cpu()
    factors = torch.randint(1, 1 << 55, (signs.shape[1],), generator=torch.Generator().manual_seed(0))
    return (signs * factors).sum(1)


class _Rows:
    """A site's rows, of which each can be claimed once. So equal tensors find their places in order."""

    def __init__(self, site: Site, matrix: Tensor) -> None:
        self.site, self.matrix, self.keys = site, matrix, _keys_of(matrix)
        self.is_free = torch.ones_like(self.keys, dtype=torch.bool)

    def claim(self, matrix: Tensor, keys: Tensor) -> Place | None:
        free = self.is_free.nonzero()[:, 0]
        own, order = self.keys[free].sort(stable=True)
        wanted, wanted_order = keys.sort(stable=True)
        at = torch.searchsorted(own, wanted) + torch.arange(len(wanted)) - torch.searchsorted(wanted, wanted)
        if int(at.max()) >= len(own) or not torch.equal(own[at], wanted):
            return None
        rows = torch.empty_like(at).index_copy_(0, wanted_order, free[order[at]])
        theirs, ours = self.matrix[:, :_MOST_SIGNS][rows].cpu().float(), matrix[:, :_MOST_SIGNS].float()
        if (theirs - ours).norm() > _MOST_DISTANCE * ours.norm():
            return None
        self.is_free[rows] = False
        return Place(self.site, rows)


def find_places(weights: Iterable[Weight], model: nn.Module) -> None:
    """Goes by the values, since transformers renames, joins, stacks and permutes a file's tensors as it loads them."""
    by_width: dict[int, list[_Rows]] = {}
    widths = {each.shape[-1] for each in weights}
    for is_transposed in (False, True):
        for parameter in (each for each in model.parameters() if each.dim() in (2, 3) and each.numel() > 0):
            if (width := parameter.shape[-2 if is_transposed else -1]) in widths:
                experts = len(parameter) if parameter.dim() == 3 else 1
                sites = (Site(id(parameter), expert, is_transposed) for expert in range(experts))
                by_width.setdefault(width, []).extend(_Rows(each, each.matrix_in(parameter.data)) for each in sites)
    owners = {width: _Owners(found) for width, found in by_width.items()}
    for weight in weights:
        for matrix in weight.read().view(-1, *weight.shape[-2:]):
            keys = _keys_of(matrix)
            candidates = owners[weight.shape[-1]].of(keys.max()) if weight.shape[-1] in owners else []
            weight.places.append(next(filter(None, (each.claim(matrix, keys) for each in candidates)), None))


class _Owners:
    """Finds the sites that have a row."""

    def __init__(self, sites: list[_Rows]) -> None:
        self._sites = sites
        self._keys, order = torch.cat([each.keys for each in sites]).sort(stable=True)
        self._owners = torch.repeat_interleave(torch.tensor([len(each.keys) for each in sites]))[order]

    def of(self, key: Tensor) -> list[_Rows]:
        first, end = (int(torch.searchsorted(self._keys, key, right=right)) for right in (False, True))
        return [self._sites[each] for each in sorted(set(self._owners[first:end].tolist()))]
