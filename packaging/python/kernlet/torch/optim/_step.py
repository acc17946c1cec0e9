"""Launches kl_optimize. A plan holds the parameters' types and sizes, and each step brings addresses and numbers."""

from collections.abc import Sequence
from ctypes import c_int64

from torch import Tensor

from kernlet import _c as c
from kernlet._calls import Call, Request
from kernlet._places import TorchPlace
from kernlet._views import View, dtype_name
from kernlet.torch._plans import Operands, Plan, cache

_FIELDS = [name for name, _ in c.Parameter._fields_]


def check_options(options: c.OptimizeOptions) -> None:
    """Has the core check the numbers, in a step with no parameters."""
    Call().run("kl_optimize", c_int64(0), None, options)


def _vector(name: str, tensor: Tensor | None) -> c.Tensor:
    if tensor is None:
        return c.Tensor()
    dtype, gpu = dtype_name(f"{name}'s type", tensor.dtype, c.DTYPES), TorchPlace(name, tensor.device).gpu
    return View(None, tensor.data_ptr(), dtype, (tensor.numel(),), None, gpu).tensor(name)


def _make_plan(
    parameters: Sequence[Operands], options: c.OptimizeOptions, rate: Tensor | None, skipped: Tensor, address_count: int
) -> Plan:
    described = (c.Parameter * len(parameters))()
    for index, tensors in enumerate(parameters):
        described[index] = c.Parameter(
            **{name: _vector(name, each) for name, each in zip(_FIELDS, tensors, strict=True)}
        )
    options.rate, options.skipped = _vector("lr", rate), _vector("skipped", skipped)
    arguments = (c_int64(len(parameters)), described, options)
    return Plan(Request("kl_optimize", TorchPlace("a parameter", skipped.device), arguments), address_count)


def step_all(parameters: Sequence[Operands], options: c.OptimizeOptions, rate: Tensor | None, skipped: Tensor) -> None:
    """Takes one step on the device of `skipped`.

    Each parameter is its contiguous tensors, in the order of kl_parameter's fields.
    """
    tensors = [each for parameter in parameters for each in parameter] + [rate, skipped]
    kinds = [None if each is None else (each.dtype, each.device, each.numel()) for each in tensors]
    addresses = [each.data_ptr() for each in tensors if each is not None]
    key = (options.rule, options.flags, *kinds)
    plan = cache.find(key, _make_plan, parameters, options, rate, skipped, len(addresses))
    assert plan is not None
    plan.launch(plan.pack(*addresses), options)
