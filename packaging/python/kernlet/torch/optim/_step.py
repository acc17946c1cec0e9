"""The call of kl_optimize. It is made for hundreds of tensors at each step, so their descriptions are kept."""

from collections.abc import Sequence
from ctypes import byref, c_int64, c_uint64, c_void_p, sizeof
from functools import lru_cache

import numpy
import torch
from torch import Tensor

from kernlet import _c as c
from kernlet._contexts import context_for
from kernlet._faults import begin_call
from kernlet._places import TorchPlace
from kernlet.torch._operators import described_vector

Tensors = Sequence[Tensor | None]  # Packed, in the order of kl_parameter's fields.
_Kind = tuple[torch.dtype, torch.device, int]

_FIELDS = [name for name, _ in c.Parameter._fields_]
_DATA_WORDS = [getattr(c.Parameter, name).offset // sizeof(c_uint64) for name in _FIELDS]
_WORDS = sizeof(c.Parameter) // sizeof(c_uint64)


@lru_cache(4096)
def _described(kinds: tuple[_Kind | None, ...]) -> bytes:
    present = {
        name: described_vector(name, *kind) for name, kind in zip(_FIELDS, kinds, strict=True) if kind is not None
    }
    return bytes(c.Parameter(**present))


def step_all(device: torch.device, parameters: Sequence[Tensors], options: c.OptimizeOptions) -> None:
    kinds = (tuple([None if t is None else (t.dtype, t.device, t.numel()) for t in each]) for each in parameters)
    words = numpy.frombuffer(bytearray().join(map(_described, kinds)), numpy.uint64).reshape(-1, _WORDS)
    addresses = [0 if t is None else t.data_ptr() for each in parameters for t in each]
    words[:, _DATA_WORDS] = numpy.array(addresses, numpy.uint64).reshape(-1, len(_FIELDS))
    place = TorchPlace("a parameter", device)
    arguments = (c_int64(len(parameters)), c_void_p(words.ctypes.data), byref(options))
    call = c.Call(stream=place.stream(), report=begin_call(place))
    c.check(c.core().kl_optimize(context_for(place.gpu), *arguments, byref(call)))
