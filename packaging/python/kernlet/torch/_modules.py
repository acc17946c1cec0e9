"""A linear layer and an embedding, in any format."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from kernlet._encodings import Encoding
from kernlet._matmul import Choices
from kernlet.torch._gradients import Weights, product
from kernlet.torch._launches import embedding, plan_of_linear
from kernlet.torch._plans import ALIGNMENT
from kernlet.torch._quantized import gather_op, matmul_op
from kernlet.torch._repetition import Repetition
from kernlet.torch._tracing import is_traced, wants_gradient
from kernlet.torch._weights import QuantizedModule

_MOST_REPETITIONS = 8
_is_compiling = torch.compiler.is_dynamo_compiling


def input_for(x: Tensor, compute_dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """Returns a layer's input in the type that is multiplied, and the type of its output."""
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.is_floating_point():
        dtype = torch.get_autocast_dtype(device)
        return x.to(dtype), dtype
    if compute_dtype not in (None, x.dtype, torch.float32) and x.is_floating_point():
        return x.to(compute_dtype), x.dtype
    return x, x.dtype


class Linear(QuantizedModule, nn.Linear):
    """An `nn.Linear` with a quantized weight. It follows autocast, and has gradients for its input and its bias.

    The weight starts as floats, and is quantized when the layer is first moved or called. `load_state_dict` takes
    floats or quantized weights at any time.

    Args:
        format: A name from `kernlet.formats()`.
        compute_dtype: A 16-bit type to cast the input to. The output has the input's own type.
        x_format, outlier_threshold: Quantize the input too, as in `kernlet.matmul`.
        choices: Other fields of `kernlet.Encoding`, such as `block_size=128` or `nested=True`.
    """

    _repetitions: list[Repetition]  # The latest comes first. Setting any attribute empties the list.
    _is_plainly_called: bool  # Apart from hooks, nn.Module.__call__ would do nothing but call `forward`.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "nf4",
        compute_dtype: torch.dtype | None = None,
        x_format: str | None = None,
        outlier_threshold: float = 0.0,
        **choices: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.compute_dtype = compute_dtype
        self.x_format = x_format
        self.outlier_threshold = outlier_threshold
        self._start(Encoding(format, **choices))

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__["_repetitions"] = []
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.__dict__["_repetitions"] = []
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_repetitions": []}  # type: ignore[no-untyped-call]

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Repeats the latest call directly if no hook is set, because nn.Module.__call__ takes over a microsecond."""
        if not _is_compiling() and len(arguments) == 1 and not named and type(self).forward is _own_forward:
            state = self.__dict__
            has_hooks = (
                state["_forward_pre_hooks"] or every_module._global_forward_pre_hooks
                or state["_forward_hooks"] or every_module._global_forward_hooks
                or state["_backward_pre_hooks"] or every_module._global_backward_pre_hooks
                or state["_backward_hooks"] or every_module._global_backward_hooks
            )  # fmt: skip
            if not has_hooks and (known := state["_repetitions"]) and state["_is_plainly_called"]:
                y = known[0].run(arguments[0], state["_parameters"])
                if y is not None:
                    return y
        return super().__call__(*arguments, **named)

    def forward(self, input: Tensor) -> Tensor:
        """Returns `input @ weight.T + bias` for an input of float32, float16 or bfloat16."""
        for known in () if _is_compiling() else self._repetitions:
            if (y := known.run(input, self._parameters)) is not None:
                self._put_first(known)
                return y
        if not input.is_floating_point():
            raise TypeError(f"the input is {input.dtype}; cast it to the layer's dtype, and not to its weight's")
        if self._holds_floats():
            bias = None if self.bias is None else self.bias.to(input.dtype)
            return nn.functional.linear(input, self.weight.to(input.dtype), bias)
        return self._multiply(input, self._parts())

    def _put_first(self, latest: Repetition) -> None:
        """Replaces the list and does not change it, because other threads may be reading it."""
        known = self._repetitions
        if not known or known[0] is not latest:
            others = [each for each in known if each is not latest]
            self.__dict__["_repetitions"] = [latest, *others[: _MOST_REPETITIONS - 1]]

    def _keep(self, x: Tensor, weights: Weights, bias: Tensor | None) -> Repetition | None:
        """Keeps the plan for later inputs like `x`. A misaligned `x` is rare, so its plan would not suit them."""
        is_plain = "weight" in self._parameters and "bias" in self._parameters
        if not is_plain or not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
            return None
        if (plan := plan_of_linear(x, weights.parts, weights.encoding, weights.shape, bias, weights.choices)) is None:
            return None
        is_patched = "forward" in self.__dict__ or self._compiled_call_impl is not None
        self.__dict__["_is_plainly_called"] = not is_patched and super().__call__ == self._wrapped_call_impl
        parts = dict(zip(("codes", *self._side_parts), weights.parts, strict=True))
        self._put_first(repetition := Repetition(plan, x, parts, bias))
        return repetition

    def _operands(self, input: Tensor, parts: list[Tensor]) -> tuple[Tensor, Weights]:
        """Returns the input, cast to the type that is multiplied, and the weight with its options."""
        x, dtype = input_for(input, self.compute_dtype)
        choices = Choices(False, self.x_format, self.outlier_threshold, dtype)
        return x, Weights(parts, self._encoding_text, self.weight_shape, choices)

    def _multiply(self, input: Tensor, parts: list[Tensor]) -> Tensor:
        x, weights = self._operands(input, parts)
        bias, choices = self._parameter("bias"), weights.choices
        if is_traced(x):
            y: Tensor = matmul_op(x, parts, self._encoding_text, self.weight_shape, bias, None, *choices)
            return y
        if wants_gradient(x, bias):
            return product(x, bias, weights)
        repetition = self._keep(x, weights, bias) if x is input else None
        first = None if repetition is None else repetition.run(x, self._parameters)
        return weights.multiply(x, bias) if first is None else first

    def extra_repr(self) -> str:
        """Adds the encoding to the layer's printed form."""
        return f"{super().extra_repr()}, {self._encoding_text}"


_own_forward = Linear.forward  # A subclass or a patch may replace it.


class Embedding(QuantizedModule, nn.Embedding):
    """An `nn.Embedding` with a quantized weight, which has no gradient.

    `format` and `choices` are as in `Linear`, and the weight is quantized at the same moment.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "nf4",
        **choices: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype)
        self._start(Encoding(format, **choices))

    def forward(self, input: Tensor) -> Tensor:
        """Returns the decoded rows that the indices in `input` name, in the layer's `dtype`."""
        if self._holds_floats():
            return super().forward(input)
        look_up = gather_op if is_traced(input) else embedding
        rows: Tensor = look_up(self._parts(), self._encoding_text, self.weight_shape, input, self.dtype)
        return rows

    def extra_repr(self) -> str:
        """Adds the encoding to the layer's printed form."""
        return f"{super().extra_repr()}, {self._encoding_text}"
