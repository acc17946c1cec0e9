"""A linear layer and an embedding, in any format."""

from typing import Any

import torch
from torch import Tensor, nn

from kernlet._encodings import Encoding
from kernlet._matmul import Choices
from kernlet.torch._linear import linear
from kernlet.torch._quantized import gather_op, matmul_op
from kernlet.torch._weights import QuantizedModule

_PLAIN = (Tensor, nn.Parameter)


def _is_observed(x: Tensor, bias: Tensor | None) -> bool:
    """Whether the compiler, a tracer or autograd must see the call as an operator. That costs time on the host."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN
        or x.is_meta
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


class Linear(QuantizedModule, nn.Linear):
    """nn.Linear with a quantized weight. It has gradients for its input and its bias.

    `choices` are the fields of Encoding. `x_format` and `outlier_threshold` are those of matmul. A `compute_dtype` of
    16 bits is the type that the input is cast to; the output has the input's own.
    """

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

    def forward(self, input: Tensor) -> Tensor:
        if self._parameter("weight").is_floating_point():
            self.quantize()
        return self._multiply(input, self._parts())

    def _multiply(self, x: Tensor, parts: list[Tensor]) -> Tensor:
        dtype, bias = x.dtype, self._parameter("bias")
        device = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device) and x.is_floating_point():
            dtype = torch.get_autocast_dtype(device)
            x = x.to(dtype)
        elif self.compute_dtype not in (None, dtype, torch.float32) and x.is_floating_point():
            x = x.to(self.compute_dtype)
        choices = Choices(False, self.x_format, self.outlier_threshold, dtype)
        if _is_observed(x, bias):
            y: Tensor = matmul_op(x, parts, self._encoding_text, self.weight_shape, bias, None, *choices)
            return y
        return linear(x, parts, self._encoding_text, self.weight_shape, bias, choices)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._encoding_text}"


class Embedding(QuantizedModule, nn.Embedding):
    """nn.Embedding with a quantized weight. `choices` are the fields of Encoding."""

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
        if self._parameter("weight").is_floating_point():
            self.quantize()
        rows: Tensor = gather_op(self._parts(), self._encoding_text, self.weight_shape, input, self.dtype)
        return rows

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._encoding_text}"
