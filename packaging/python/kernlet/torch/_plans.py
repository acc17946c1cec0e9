"""Plans for PyTorch's tensors: the first call of each kind is checked and planned, and later ones only launch.

A launch trusts its addresses. So the key of a plan holds everything else that the checks and the core have read.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_int64, c_uint64, c_void_p
from functools import partial
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from kernlet import _c as c
from kernlet._calls import Request, by_reference, dry_run, without_waiting
from kernlet._contexts import Settings, context_for
from kernlet._faults import begin_call
from kernlet._views import Shape

Operands = Sequence[Tensor | None]
Work = Callable[..., list[Tensor]]

ALIGNMENT = 16  # A plan depends on the remainders of its addresses by this.


def _empty_on(device: torch.device | str, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# PyTorch's own compiled code calls these private functions, because the public ones take microseconds longer.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
_current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_empty_on_cpu, _empty_on_current_gpu = (
    getattr(torch._C._dynamo.guards, f"_empty_strided_{device}", partial(_empty_on, device))
    for device in ("cpu", "cuda")
)
_launch, _launch_step = c.core()["kl_plan_launch"], c.core()["kl_optimize_launch"]


def _empty_on_gpu(gpu: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Any:
    if _current_gpu() == gpu:
        return _empty_on_current_gpu(shape, strides, dtype)
    return _empty_on(torch.device("cuda", gpu), shape, strides, dtype)


def _allocator(gpu: int | None, shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Returns the fastest function that allocates such a contiguous tensor."""
    if gpu is None:
        return partial(_empty_on_cpu, shape, strides, dtype)
    if torch.cuda.device_count() == 1:
        return partial(_empty_on_current_gpu, shape, strides, dtype)
    return partial(_empty_on_gpu, gpu, shape, strides, dtype)


class Plan:
    """Owns a kl_plan. It never changes, so threads may share it."""

    _destroy = c.core()["kl_plan_destroy"]  # The module's globals may be gone when the last plan is dropped.
    _handle: Any = None

    def __init__(self, request: Request, address_count: int) -> None:
        self.settings, self.address_count = Settings.changes, address_count
        self._place, self._gpu = request.place, request.place.gpu
        self.result_allocators = [
            _allocator(self._gpu, each.shape, each.array.stride(), each.array.dtype) for each in request.results
        ]
        handle, scratch = c_void_p(), c_uint64()
        make = getattr(c.core(), f"{request.function}_plan")
        c.check(make(context_for(self._gpu), *by_reference(request.arguments), None, byref(handle)))
        # from_param converts an argument once, which ctypes would otherwise do in every launch.
        self._handle, self._count = c_void_p.from_param(handle.value), c_int64.from_param(address_count)
        self.pack = Struct(f"{address_count}P").pack
        c.check(c.core().kl_plan_scratch(handle, byref(scratch)))
        self._scratch_bytes = scratch.value
        self._allocate_scratch = _allocator(self._gpu, (scratch.value,), (1,), torch.uint8)

    def __del__(self) -> None:
        self._destroy(self._handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self

    def launch(self, addresses: bytes, step: c.OptimizeOptions | None = None, flags: int = 0) -> None:
        """Runs the plan, or on a GPU queues it on the current stream.

        `addresses` is an array of pointers, as `pack` makes it. `step` has an optimizer's numbers, and `flags` are
        those of a kl_call.
        """
        call = None
        if (claim := begin_call(self._place)) is not None:
            claim.call.stream = current_stream(self._gpu)
            call = claim.call_reference
            if self._scratch_bytes or flags:
                own = c.Call.from_buffer_copy(claim.call)
                own.flags, call = flags, byref(own)
                if self._scratch_bytes:
                    # PyTorch reuses this memory only for later work on the same stream, so it may be freed on return.
                    scratch = self._allocate_scratch()
                    own.scratch = c.Buffer(scratch.data_ptr(), self._scratch_bytes)
        if step is None:
            status = _launch(self._handle, addresses, self._count, call)
        else:
            status = _launch_step(self._handle, addresses, self._count, byref(step), call)
        if status:
            c.check(status)


class _Cache(dict[Hashable, Plan | None]):
    """The plans by key, with None for calls that no plan can serve. It starts anew when it is full.

    An optimizer's plan may have thousands of addresses, so the size counts those as well as the plans.
    """

    _SIZE_OF_A_PLAN = 64  # A plan takes about as much memory as this many of its addresses.
    _CAPACITY = 4096 * _SIZE_OF_A_PLAN
    size = 0

    def find(self, key: Hashable, make: Callable[..., Plan | None], *arguments: Any) -> Plan | None:
        key = (key, Settings.changes)
        try:
            return self[key]
        except KeyError:
            pass
        if self.size >= self._CAPACITY:
            self.size = 0
            self.clear()
        plan = self[key] = make(*arguments)
        self.size += self._SIZE_OF_A_PLAN + (0 if plan is None else plan.address_count)
        return plan


cache = _Cache()


def _retire_plans() -> None:
    """A forked child makes its own plans, because another thread may have been inside one during the fork."""
    Settings.changes += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_plans)


def _make_plan(work: Work, arguments: tuple[Any, ...], addresses: list[int]) -> Plan | None:
    """Returns None if `work` had to copy an operand, because a launch would get the address of the original."""
    with torch.no_grad():
        request = dry_run(work, *arguments)
    if not {each.address for each in request.inputs} <= set(addresses):
        return None
    return Plan(request, len(addresses) + len(request.results))


def find_plan(work: Work, inputs: Operands, optional: Operands, *settings: Hashable) -> tuple[Plan | None, list[int]]:
    """Returns the plan for a call of `planned`, if one can serve it, and the addresses of the tensors given."""
    key: list[Any] = [work, len(inputs), *settings]
    addresses = []
    for tensor in (*inputs, *optional):
        if tensor is None:
            key.append(None)
        elif tensor.layout is torch.strided and not tensor.is_nested and (address := tensor.data_ptr()):
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg(), address % ALIGNMENT)
            addresses.append(address)
        else:  # The tensor is empty, or of a kind that the plain call refuses by name.
            return None, []
    return cache.find(tuple(key), _make_plan, work, (inputs, optional, *settings), addresses), addresses


def planned(work: Work, inputs: Operands, optional: Operands, *settings: Hashable, flags: int = 0) -> list[Tensor]:
    """Returns the results of `work(inputs, optional, *settings)`, from a plan where one can serve.

    `work` makes one plain call of the core, and depends on nothing but its arguments. That call's buffers must come in
    this order: the `inputs` that are not None, the results, and the tensors of its options, which are `optional`.
    """
    plan, addresses = find_plan(work, inputs, optional, *settings)
    if plan is None:
        with without_waiting():
            return work(inputs, optional, *settings)
    results = [allocate() for allocate in plan.result_allocators]
    at = len(addresses) - sum([each is not None for each in optional])
    addresses[at:at] = [each.data_ptr() for each in results]
    plan.launch(plan.pack(*addresses), None, flags)
    return results
