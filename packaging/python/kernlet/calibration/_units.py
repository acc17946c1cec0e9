"""Runs a model one block at a time, on many batches, whatever its architecture.

Each batch has a thread that runs the model's own forward, and waits wherever that calls a unit. Only one thread runs at
a time. So the model and the hidden states stay where they are, and just one unit is on the GPU.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_running = threading.local()


def units_of(module: nn.Module, wanted: set[int], name: str = "") -> dict[nn.Module, str]:
    """Names the blocks that hold wanted parameters, and the layers outside blocks that do."""
    found: dict[nn.Module, str] = {}
    for own, child in module.named_children():
        path = f"{name}.{own}".lstrip(".")
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if any(id(each) in wanted for each in child.parameters(recurse=is_block)):
            found[child] = path
        else:
            found |= units_of(child, wanted, path)
    return found


def moved(tree: Any, device: torch.device) -> Any:
    """Hidden states leave a GPU for pinned memory, since they go back several times for each block."""

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_cuda or device.type != "cpu" or tensor.requires_grad:
            return tensor.to(device)
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)

    return tree_map_only(Tensor, move, tree)


def copies_on(unit: nn.Module, device: torch.device) -> dict[int, Tensor]:
    """Maps the id of each parameter and buffer to its values on the device."""
    tensors = (*unit.parameters(), *unit.buffers())
    return {id(each): nn.Parameter(each.detach().to(device), requires_grad=False) for each in tensors}


@contextmanager
def using(unit: nn.Module, copies: Mapping[int, Tensor]) -> Iterator[None]:
    tables: list[Any] = [table for each in unit.modules() for table in (each._parameters, each._buffers)]
    before = [dict(table) for table in tables]
    for table in tables:
        table.update({name: copies[id(each)] for name, each in table.items() if id(each) in copies})
    try:
        yield
    finally:
        for table, own in zip(tables, before, strict=True):
            table.update(own)


class Call(NamedTuple):
    unit: nn.Module
    forward: Callable[..., Any]
    arguments: tuple[Any, ...]
    named: dict[str, Any]

    def first_tensor(self) -> Tensor:
        return next(each for each in tree_leaves((self.arguments, self.named)) if isinstance(each, Tensor))

    def run(self, copies: Mapping[int, Tensor], device: torch.device) -> Any:
        """Returns the output on the device of the input. It can be run again, even if the unit works in place."""
        first = self.first_tensor()
        arguments, named = tree_map_only(Tensor, lambda each: each.to(device, copy=each is first), self[2:])
        with using(self.unit, copies):
            output = self.forward(*arguments, **named)
        for name, shared in self.named.items():  # Some blocks leave their keys and values there for later ones.
            if isinstance(shared, dict):
                shared.update(
                    moved({key: each for key, each in named[name].items() if key not in shared}, first.device)
                )
        return moved(output, first.device)


@contextmanager
def intercepting(units: Mapping[nn.Module, str], handle: Callable[[Call], Any]) -> Iterator[None]:
    def forward(unit: nn.Module, own: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        return handle(Call(unit, own, arguments, named))

    before = {unit: vars(unit).get("forward") for unit in units}
    for unit in units:
        vars(unit)["forward"] = partial(forward, unit, unit.forward)
    try:
        yield
    finally:
        for unit, own in before.items():
            del vars(unit)["forward"]
            vars(unit).update({} if own is None else {"forward": own})


class _Abandoned(BaseException):
    pass


class Pass:
    """A forward pass that waits at `call`. When it has ended, `call` is None and `output` is the model's."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        self.call: Call | None = None
        self.output: Any = None
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._events: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(forward,), daemon=True)
        self._thread.start()
        self._wait()

    def _run(self, forward: Callable[[], Any]) -> None:
        _running.own = self
        try:
            with torch.no_grad():
                self.output = forward()
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)

    def _wait(self) -> None:
        if (error := self._events.get()) is not None:
            raise error

    def resume(self, output: Any) -> None:
        self.call = None
        self._answers.put(output)
        self._wait()

    def abandon(self) -> None:
        self._answers.put(_Abandoned)
        self._thread.join()

    @staticmethod
    def pause(call: Call) -> Any:
        """The handler for `intercepting`. A unit that another unit calls just runs."""
        own: Pass | None = getattr(_running, "own", None)
        if own is None:
            return call.forward(*call.arguments, **call.named)
        own.call = call
        own._events.put(None)
        if (answer := own._answers.get()) is _Abandoned:
            raise _Abandoned
        return answer


@contextmanager
def ready_to_run(model: Any) -> Iterator[None]:
    """Turns off dropout and the cache, and has experts multiply one by one, where their inputs can be seen."""
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}.values()
    wanted = {"use_cache": False, "_experts_implementation_internal": "eager"}
    before = [(each, name, getattr(each, name)) for each in configs for name in wanted if hasattr(each, name)]
    before += [(each, "training", each.training) for each in model.modules()]
    for each, name, _ in before:
        setattr(each, name, wanted.get(name, False))
    try:
        yield
    finally:
        for each, name, value in before:
            setattr(each, name, value)
