"""A layer's product, with little time on the host: the first call of each kind is checked, and later ones copy it."""

from collections.abc import Callable, Sequence
from ctypes import Structure, addressof, c_uint64, c_void_p, sizeof
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernlet import _c as c
from kernlet._calls import scratch_of
from kernlet._contexts import Settings, context_for
from kernlet._encodings import PARTS, lay_out, parse, part_sizes
from kernlet._errors import InvalidArgumentError
from kernlet._faults import begin_call
from kernlet._matmul import Choices, prepare
from kernlet._places import Place
from kernlet._quantized import Quantized
from kernlet.torch._operators import current_stream


class _Arguments(Structure):
    _fields_ = (("x", c.Tensor), ("w", c.Quantized), ("y", c.Tensor), ("options", c.MatmulOptions), ("call", c.Call))


_WORD = sizeof(c_uint64)
_Words = c_uint64 * (sizeof(_Arguments) // _WORD)
_X, _W, _Y, _OPTIONS, _CALL = (getattr(_Arguments, name).offset for name in ("x", "w", "y", "options", "call"))
# Where the pointers are, in words. A tensor and a buffer each begin with theirs.
_X_DATA, _Y_DATA = _X // _WORD, _Y // _WORD
_BIAS_DATA = (_OPTIONS + c.MatmulOptions.bias.offset) // _WORD
_STREAM = (_CALL + c.Call.stream.offset) // _WORD
_REPORT = (_CALL + c.Call.report.offset) // _WORD
_SCRATCH_DATA = (_CALL + c.Call.scratch.offset) // _WORD
_PART_DATA = {
    part: (_W + c.Quantized.parts.offset + role * sizeof(c.Buffer)) // _WORD for role, part in enumerate(PARTS)
}
_MOST_PLANS = 4096


class _Plan(NamedTuple):
    arguments: bytes
    weight_words: list[int]  # Of the parts and the bias.
    y_shape: tuple[int, ...]
    y_strides: tuple[int, ...]
    y_dtype: torch.dtype
    place: Place
    scratch: int
    context: c_void_p


class Repetition(NamedTuple):
    """A call with its weights filled in, for one thread at a time, and what it holds for. It keeps no tensor alive."""

    multiply: Callable[[Tensor], Tensor]  # For a packed x of the same shape.
    dtype: torch.dtype
    device: torch.device
    settings: int
    addresses: list[int]  # Of the parts and the bias.
    bias_dtype: torch.dtype | None


_plans: dict[tuple[Any, ...], _Plan] = {}
_matmul = c.core()["kl_matmul"]
# What PyTorch's own compiled code calls, since the public ways take microseconds longer.
_current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_empty_on_current_gpu = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cuda"),
)


def quantized_from(parts: Sequence[Tensor], encoding: str, shape: Sequence[int]) -> Quantized:
    """`parts` are in the order of their roles, and may be of int8 as well as uint8."""
    names = part_sizes(lay_out("w", parse(encoding), shape))
    if len(parts) != len(names):
        raise InvalidArgumentError(f"there are {len(parts)} parts; expected {', '.join(names)}")
    unsigned = (part.view(torch.uint8) if part.dtype == torch.int8 else part for part in parts)
    return Quantized(parse(encoding), tuple(shape), "float32", dict(zip(names, unsigned, strict=True)))


def _plan(x: Tensor, w: Quantized, bias: Tensor | None, choices: Choices) -> _Plan:
    with torch.no_grad():
        call, inputs, weights, y, options = prepare(x, w, bias, None, choices)
    arguments = _Arguments(inputs, weights, y.tensor(), options, c.Call())
    context = context_for(call.place.gpu)
    scratch = 0
    if call.place.gpu is not None:
        scratch = arguments.call.scratch.bytes = scratch_of("kl_matmul", context, inputs, weights, arguments.y, options)
    words = [_PART_DATA[part] for part in w.parts] + ([] if bias is None else [_BIAS_DATA])
    return _Plan(bytes(arguments), words, y.shape, y.array.stride(), y.array.dtype, call.place, scratch, context)


def _planned(
    x: Tensor, parts: Sequence[Tensor], encoding: str, shape: tuple[int, ...], bias: Tensor | None, choices: Choices
) -> tuple[_Plan, list[Tensor]]:
    """With x, the parts and the bias, packed."""
    tensors = [x, *parts] if bias is None else [x, *parts, bias]
    key: list[Any] = [encoding, shape, choices, len(parts), Settings.changes]
    for index, tensor in enumerate(tensors):
        if not tensor.is_contiguous() or tensor.is_neg():
            tensors[index] = tensor.resolve_neg().contiguous()
        key += (tensor.shape, tensor.dtype, tensor.device)
    plan = _plans.get(tuple(key))
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[tuple(key)] = _plan(x, quantized_from(parts, encoding, shape), bias, choices)
    return plan, tensors


def linear(
    x: Tensor,
    parts: Sequence[Tensor],
    encoding: str,
    shape: tuple[int, ...],
    bias: Tensor | None,
    choices: Choices,
    keep: Callable[[Repetition], None] | None = None,
) -> Tensor:
    """`keep` is given the call, if that can be repeated for another x."""
    plan, tensors = _planned(x, parts, encoding, shape, bias, choices)
    words = _Words.from_buffer_copy(plan.arguments)
    for word, tensor in zip(plan.weight_words, tensors[1:], strict=True):
        words[word] = tensor.data_ptr()
    start = addressof(words)
    arguments = (plan.context, *[c_void_p(start + offset) for offset in (_X, _W, _Y, _OPTIONS, _CALL)])
    place, gpu, scratch_bytes = plan.place, plan.place.gpu, plan.scratch
    y_shape, y_strides, y_dtype = plan.y_shape, plan.y_strides, plan.y_dtype

    def multiply(x: Tensor) -> Tensor:
        words[_REPORT] = begin_call(place)
        if gpu is not None and _current_gpu() == gpu:
            y: Tensor = _empty_on_current_gpu(y_shape, y_strides, y_dtype)
        else:
            y = x.new_empty(y_shape, dtype=y_dtype)
        words[_X_DATA] = x.data_ptr()
        words[_Y_DATA] = y.data_ptr()
        if gpu is not None:
            words[_STREAM] = current_stream(gpu)
        if scratch_bytes:
            scratch = x.new_empty(scratch_bytes, dtype=torch.uint8)
            words[_SCRATCH_DATA] = scratch.data_ptr()
        if status := _matmul(*arguments):
            c.check(status)
        return y

    y = multiply(tensors[0])
    if keep is not None and all(map(is_, tensors[1:], (*parts, bias))):
        addresses = [words[word] for word in plan.weight_words]
        keep(Repetition(multiply, x.dtype, x.device, Settings.changes, addresses, None if bias is None else bias.dtype))
    return y
