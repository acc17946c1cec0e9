"""Measures what an error in each column of a weight costs, by the Fisher information of the model's own predictions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kernlet._errors import BadDataError, UnsupportedError
from kernlet.calibration._products import Products
from kernlet.calibration._text import Batch
from kernlet.calibration._units import Call, copies_on, intercepting, ready_to_run, units_of
from kernlet.calibration._walk import Progress
from kernlet.calibration._weights import Site, Weight


class _Sums:
    """For each matrix, the KL divergence is about the sum of each squared error times its column's sum here, over
    the matrix's own sum of squares. A row's error is taken to be in proportion to its size.
    """

    def __init__(self, weights: Sequence[Weight], model: nn.Module) -> None:
        self.of = {each: torch.zeros(len(each.places), each.shape[-1]) for each in weights}
        self._users: dict[Site, list[tuple[Tensor, Tensor]]] = {}  # Each with the squared sizes of its rows.
        parameters = {id(each): each.detach() for each in model.parameters()}
        for weight in weights:
            for place, sums in zip(weight.places, self.of[weight], strict=True):
                if place is not None:
                    matrix = place.site.matrix_in(parameters[place.site.parameter])
                    shares = torch.zeros(len(matrix))
                    shares[place.rows] = torch.linalg.vector_norm(matrix, dim=1).float().square().cpu()[place.rows]
                    self._users.setdefault(place.site, []).append((sums, shares))

    def before_product(self, site: Site, x: Tensor) -> Callable[[Tensor], object] | None:
        if site not in self._users:
            return None
        x = x.cpu()

        def add(gradient: Tensor) -> None:
            squares = gradient.reshape(len(x), gradient.shape[-1]).float().square()
            for sums, shares in self._users[site]:
                sums += (squares @ shares.to(squares.device)).cpu() @ x.float().square()

        return lambda output: output.requires_grad and output.register_hook(add)  # type: ignore[no-untyped-call]

    def after_lookup(self, table: nn.Embedding, tokens: Tensor, output: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            for sums, shares in self._users.get(Site(id(table.weight), 0, False), ()):
                sums += shares[tokens.flatten().cpu()] @ gradient.flatten(0, -2).float().square().cpu()

        output.register_hook(add)  # type: ignore[no-untyped-call]


def _run(sums: _Sums, device: torch.device, call: Call) -> Any:
    """The backward pass runs the unit again, so only one unit's weights and activations are on the device."""
    if isinstance(call.unit, nn.Embedding):
        output = call.forward(*call.arguments, **call.named).requires_grad_()
        if output.shape[:-1] == call.first_tensor().shape:
            sums.after_lookup(call.unit, call.first_tensor(), output)
        return output.clone()

    def run() -> Any:
        copies = copies_on(call.unit, device)
        with Products(copies, sums.before_product):
            return call.run(copies, device)

    return checkpoint(run, use_reentrant=False, preserve_rng_state=False)


def sensitivities(
    model: nn.Module, weights: Sequence[Weight], batches: Sequence[Batch], device: torch.device, progress: Progress
) -> Mapping[Weight, Tensor]:
    """Returns [matrices, columns] for each weight that the text reaches. The model's parameters must be frozen."""
    sums, generator = _Sums(weights, model), torch.Generator().manual_seed(0)
    units = units_of(model, {site.parameter for each in weights for site in each.sites()})
    table: Any = model.get_input_embeddings()  # type: ignore[operator]
    units.setdefault(table, "")
    with torch.enable_grad(), ready_to_run(model), intercepting(units, partial(_run, sums, device)):
        for done, batch in enumerate(batches):
            if (logits := getattr(model(**batch), "logits", None)) is None:
                raise UnsupportedError(f"{type(model).__name__} has no logits, by which to measure its layers")
            logits = logits.flatten(0, -2).float()
            if not logits.isfinite().any(1).all() or logits.isnan().any():
                raise BadDataError("the model's logits are NaN or infinite when it reads the text")
            passed = logits.detach().softmax(-1).cumsum_(-1)
            drawn = torch.searchsorted(passed, torch.rand(len(passed), 1, generator=generator) * passed[:, -1:])
            nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum").backward()  # type: ignore[no-untyped-call]
            progress(done + 1, len(batches))
    tokens = sum(each["input_ids"].numel() for each in batches)
    return {weight: own / (2 * tokens) for weight, own in sums.of.items() if own.isfinite().all() and own.any()}
