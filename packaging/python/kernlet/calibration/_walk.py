"""Takes the original model and the quantized one through their units side by side."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from kernlet._errors import NoMemoryError
from kernlet._quantized import dequantize
from kernlet.calibration._results import Results
from kernlet.calibration._text import Batch
from kernlet.calibration._units import Call, Pass, copies_on, intercepting, ready_to_run, units_of
from kernlet.calibration._weights import Weight

Result = TypeVar("Result")
Progress = Callable[[int, int], object]
_CPU = torch.device("cpu")


class Pair(NamedTuple):
    original: Pass
    quantized: Pass

    def calls(self) -> tuple[Call, Call]:
        assert self.original.call is not None
        assert self.quantized.call is not None
        return self.original.call, self.quantized.call


class Loaded:
    """A unit's parameters on a device, as they were and as they are now."""

    def __init__(self, unit: nn.Module, device: torch.device, weights: Sequence[Weight], results: Results) -> None:
        self.device, self.original = device, copies_on(unit, device)
        self.quantized = dict(self.original)
        for weight in weights:
            if weight in results:
                self.replace(weight, dequantize(results[weight].to(device), torch.float32))

    def replace(self, weight: Weight, values: Tensor) -> None:
        for place, matrix in zip(weight.places, values.view(-1, *weight.shape[-2:]), strict=True):
            if place is not None and (key := place.site.parameter) in self.original:
                if self.quantized[key] is self.original[key]:
                    self.quantized[key] = nn.Parameter(self.original[key].clone(), requires_grad=False)
                place.site.matrix_in(self.quantized[key])[place.rows] = matrix.to(self.quantized[key].dtype)

    def outputs(self, pair: Pair) -> tuple[Any, Any]:
        original, quantized = pair.calls()
        return original.run(self.original, self.device), quantized.run(self.quantized, self.device)


class Walk:
    def __init__(self, model: nn.Module, weights: Sequence[Weight], results: Results, device: torch.device) -> None:
        self.model, self.weights, self.results, self.device = model, weights, results, device
        self.units = units_of(model, {site.parameter for each in weights for site in each.sites()})
        self._loaded: tuple[nn.Module, Loaded] | None = None

    def weights_in(self, unit: nn.Module) -> list[Weight]:
        own = {id(each) for each in unit.parameters()}
        return [each for each in self.weights if any(site.parameter in own for site in each.sites())]

    @contextmanager
    def pairs(self, batches: Sequence[Batch]) -> Iterator[list[Pair]]:
        with torch.no_grad(), ready_to_run(self.model), intercepting(self.units, Pass.pause), ExitStack() as stack:

            def start(batch: Batch) -> Pass:
                stack.callback((started := Pass(partial(self.model, **batch))).abandon)
                return started

            stack.callback(setattr, self, "_loaded", None)
            yield [Pair(start(each), start(each)) for each in batches]

    def steps(self, pairs: Sequence[Pair]) -> Iterator[tuple[nn.Module, list[Pair]]]:
        """Yields each unit with the pairs that wait for it. The caller resumes them."""
        while calls := [each.original.call for each in pairs if each.original.call is not None]:
            unit = calls[0].unit
            yield unit, [each for each in pairs if all(own.call and own.call.unit is unit for own in each)]

    def with_unit(self, unit: nn.Module, work: Callable[[Loaded], Result]) -> Result:
        """Does the work on the device, or again on the CPU if it does not fit there."""
        try:
            return work(self._load(unit, self.device))
        except (torch.OutOfMemoryError, NoMemoryError):
            if self.device.type == "cpu":
                raise
        warnings.warn(f"{self.units[unit]} does not fit the GPU's memory, so it runs on the CPU", stacklevel=1)
        self._loaded = None
        return work(self._load(unit, _CPU))

    def _load(self, unit: nn.Module, device: torch.device) -> Loaded:
        if self._loaded is None or self._loaded[0] is not unit:
            self._loaded = None
            self._loaded = unit, Loaded(unit, device, self.weights_in(unit), self.results)
        return self._loaded[1]

    def advance(self, unit: nn.Module, pair: Pair) -> tuple[Any, Any]:
        outputs = self.with_unit(unit, lambda loaded: loaded.outputs(pair))
        for own, output in zip(pair, outputs, strict=True):
            own.resume(output)
        return outputs
