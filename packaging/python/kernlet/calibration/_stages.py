"""Quantizes a model's weights in the order in which it uses them, each from the inputs that the earlier ones give."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from kernlet._errors import BadDataError, KernletError
from kernlet._quantized import Quantized, dequantize, encode
from kernlet.calibration._feedback import Statistics, quantize_with
from kernlet.calibration._products import Products
from kernlet.calibration._text import Batch
from kernlet.calibration._units import Call
from kernlet.calibration._walk import Loaded, Pair, Progress, Walk
from kernlet.calibration._weights import Site, Weight


class _Seen(BaseException):
    """Ends a unit's call once the input that was wanted has come."""


def _watch(call: Call, copies: Mapping[int, Tensor], device: torch.device, see: Callable[[Site, Tensor], None]) -> None:
    with suppress(_Seen), Products(copies, see):
        call.run(copies, device)


def _input_at(wanted: Site, call: Call, copies: Mapping[int, Tensor], device: torch.device) -> Tensor | None:
    found = []

    def see(site: Site, x: Tensor) -> None:
        if site == wanted:
            found.append(x)
            raise _Seen

    _watch(call, copies, device, see)
    return found[0] if found else None


def _stages_of(loaded: Loaded, call: Call, weights: Sequence[Weight]) -> list[list[Weight]]:
    """Groups the matrices that get every token by their input. Experts are not among them."""
    first = call.first_tensor()
    tokens = first.numel() // first.shape[-1] if first.is_floating_point() else 0
    left = [each for each in weights if len(each.shape) == 2 and loaded.original[each.sites()[0].parameter].dim() == 2]
    stages: list[list[Weight]] = []
    last: list[Tensor] = []  # While it lives, no other input has its address.

    def see(site: Site, x: Tensor) -> None:
        if len(x) != tokens or not (own := [each for each in left if each.sites() == [site]]):
            return
        if not last or (last[0].data_ptr(), last[0].shape) != (x.data_ptr(), x.shape):
            stages.append([])
        last[:] = [x]
        stages[-1] += own
        left[:] = [each for each in left if each not in own]
        if not left:
            raise _Seen

    if left and tokens:
        _watch(call, loaded.quantized, loaded.device, see)
    return stages


def _statistics_of_stage(loaded: Loaded, pairs: Sequence[Pair], site: Site) -> Statistics | None:
    statistics = None
    for original, quantized in (each.calls() for each in pairs):
        if (x := _input_at(site, quantized, loaded.quantized, loaded.device)) is not None:
            before = _input_at(site, original, loaded.original, loaded.device)
            statistics = statistics or Statistics(x)
            statistics.add(x, before if before is not None and before.shape == x.shape else None)
    return statistics


def _statistics_of_all(loaded: Loaded, pairs: Sequence[Pair], sites: set[Site]) -> dict[Site, Statistics]:
    """The two models send other tokens to an expert, so there is no drift."""
    found: dict[Site, Statistics] = {}

    def see(site: Site, x: Tensor) -> None:
        if site in sites and len(x) > 0:
            if site not in found:
                found[site] = Statistics(x)
            found[site].add(x)

    for each in pairs:
        _watch(each.calls()[1], loaded.quantized, loaded.device, see)
    return found


def _named(weight: Weight, work: Callable[[], Quantized]) -> Quantized:
    try:
        return work()
    except KernletError as error:
        raise type(error)(f"{weight.name}: {error}") from None


def _quantize_unit(walk: Walk, pairs: Sequence[Pair], weights: Sequence[Weight], loaded: Loaded) -> None:
    def finish(weight: Weight, inputs: list[Statistics | None]) -> None:
        if not all(each is None or each.is_finite() for each in inputs):
            raise BadDataError(f"the input of {weight.name} is NaN or infinite when the model reads the text")
        q = _named(weight, partial(quantize_with, weight.read().to(loaded.device), weight.encoding, inputs))
        loaded.replace(weight, dequantize(q, torch.float32))
        walk.results[weight] = q

    stages = _stages_of(loaded, pairs[0].calls()[1], weights)
    for stage in stages:
        if left := [each for each in stage if each not in walk.results]:
            statistics = _statistics_of_stage(loaded, pairs, stage[0].sites()[0])
            for weight in left:
                finish(weight, [statistics])
    # These are finished together, or else a run that resumes would see other inputs.
    others = [each for each in weights if not any(each in stage for stage in stages)]
    if any(each not in walk.results for each in others):
        for weight in others:
            loaded.replace(weight, weight.read().to(loaded.device))
        found = _statistics_of_all(loaded, pairs, {site for each in others for site in each.sites()})
        for weight in others:
            finish(weight, [place and found.get(place.site) for place in weight.places])


def calibrate(walk: Walk, batches: Sequence[Batch], progress: Progress) -> None:
    """A table that is also the head waits for the head's inputs. What the text never reaches is only searched."""
    users = {weight: unit for unit in walk.units for weight in walk.weights_in(unit)}
    users |= {each: unit for unit in walk.units if isinstance(unit, nn.Linear) for each in walk.weights_in(unit)}
    done: set[nn.Module] = set()
    if any(each not in walk.results for each in users):
        with walk.pairs(batches) as pairs:
            for unit, waiting in walk.steps(pairs):
                weights = [each for each in walk.weights_in(unit) if users[each] is unit]
                if unit not in done and any(each not in walk.results for each in weights):
                    walk.with_unit(unit, partial(_quantize_unit, walk, waiting, weights))
                done.add(unit)
                progress(len(done), len(walk.units))
                if all(each in walk.results for each in users):
                    break
                for pair in waiting:
                    walk.advance(unit, pair)
                    if pair.original.call is None:
                        pair.original.output = pair.quantized.output = None
    for weight in walk.weights:
        if weight not in walk.results:
            walk.results[weight] = _named(weight, partial(encode, weight.read(), weight.encoding, search=True))
    progress(len(walk.units), len(walk.units))
