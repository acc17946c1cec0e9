"""A linear layer with a pruned weight. docs/reference/checkpoints.md gives the keys of its state."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kernlet import _c as c
from kernlet._errors import BadDataError, InvalidArgumentError, UnsupportedError
from kernlet._sparse import Sparse, batch_of
from kernlet._sparse_products import values_of
from kernlet.torch._libraries import register_with_libraries
from kernlet.torch._modules import input_for
from kernlet.torch._sparse_matmul import expanded, sparse_matmul

DESCRIPTION = "weight.sparse_state.kernlet"
_VERSION = 1
_FIELDS = {"version", "shape", "vector_length", "nibbles"}
_SIDE_TENSORS = ("offsets", "indices", "scales")
_HALVES = (torch.float16, torch.bfloat16)


def sparse_in(state: Mapping[str, Tensor], prefix: str) -> Sparse:
    """Reads the weight of a SparseLinear from a state dict. The core checks its tensors at the first product."""
    key = prefix + DESCRIPTION
    try:
        fields = json.loads(bytes(state[key].tolist()))
        if fields.keys() - _FIELDS or fields["version"] != _VERSION:
            raise UnsupportedError(f"{key} was written by a newer kernlet, or is damaged; update kernlet")
        (rows, columns), length, nibbles = fields["shape"], fields["vector_length"], fields.get("nibbles")
        offsets, indices = state[f"{prefix}weight.offsets"] if length else None, state[f"{prefix}weight.indices"]
        values = state[f"{prefix}weight"].view(_values_shape(rows, indices, length, nibbles))
    except KeyError as error:
        raise BadDataError(f"the pruned weight {prefix}weight lacks {error}") from None
    except (AttributeError, IndexError, RuntimeError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise BadDataError(f"the pruned weight {prefix}weight does not fit its description: {error}") from None
    return Sparse((rows, columns), offsets, indices, values, state.get(f"{prefix}weight.scales"), length or 1, nibbles)


def _values_shape(rows: int, indices: Tensor, vector_length: int, nibbles: str | None) -> tuple[int, int]:
    """A vector length of 0 stands for 2:4."""
    lines, width = (indices.shape[0], vector_length) if vector_length else (rows, indices.shape[1])
    return lines, (width + 1) // 2 if nibbles else width


class SparseLinear(nn.Linear):
    """An `nn.Linear` with a pruned weight. It follows autocast, and has gradients for its input, bias and float values.

    Its parameter `weight` holds the values that were kept, as a vector. `load_state_dict` takes the state of any
    `SparseLinear` of the same shape.

    Args:
        weight: A `Sparse` of PyTorch's tensors, as `kernlet.to_sparse` returns it.
        bias: One value for each output, or None.
        compute_dtype: A 16-bit type to cast the input to. The output has the input's own type.
    """

    offsets: Tensor | None
    indices: Tensor
    scale_bits: Tensor | None  # The float32 scales as int32, which casts of the model leave alone.
    _replaces: type[nn.Module] = nn.Linear

    def __init__(self, weight: Sparse, bias: Tensor | None = None, *, compute_dtype: torch.dtype | None = None) -> None:
        c.require("weight", weight, Sparse)
        super().__init__(1, 1, False, "meta")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise InvalidArgumentError(f"bias has shape {tuple(bias.shape)}; expected {(self.out_features,)}")
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)  # type: ignore[assignment]
        self.compute_dtype = compute_dtype
        self.set_sparse(weight)
        register_with_libraries()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        register_with_libraries()

    def set_sparse(self, weight: Sparse) -> None:
        """Replaces the weight. Floating-point values are trainable unless the ones before were frozen floats."""
        values = values_of("weight", weight)
        c.require("weight.values", values, Tensor)
        if weight.shape != (self.out_features, self.in_features) or batch_of(weight):
            wanted = (self.out_features, self.in_features)
            raise InvalidArgumentError(f"weight has shape {(*batch_of(weight), *weight.shape)}; expected {wanted}")
        is_frozen = self.weight.is_floating_point() and not self.weight.requires_grad
        values = values.detach().reshape(-1)
        if weight.nibbles:
            values = values.view(torch.int8)  # T5 would cast its input to any other type that the weight has.
        self.weight = nn.Parameter(values, values.is_floating_point() and not is_frozen)
        self.vector_length, self.nibbles = 0 if weight.offsets is None else weight.vector_length, weight.nibbles
        indices = weight.indices.view(torch.int32) if weight.offsets is None else weight.indices
        scale_bits = None if weight.scales is None else weight.scales.float().view(torch.int32)
        for name, tensor in (("offsets", weight.offsets), ("indices", indices), ("scale_bits", scale_bits)):
            self.register_buffer(name, tensor)

    def sparse(self) -> Sparse:
        """Returns the weight as a `Sparse` that shares the layer's memory."""
        shape, indices, scales = (self.out_features, self.in_features), self.indices, self.scale_bits
        values = self.weight.view(_values_shape(shape[0], indices, self.vector_length, self.nibbles))
        scales = None if scales is None else scales.view(torch.float32)
        return Sparse(shape, self.offsets, indices, values, scales, self.vector_length or 1, self.nibbles)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weight as a matrix, with zeros where it was pruned."""
        return expanded(self.sparse(), dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Returns `input @ weight.T + bias` for an input of float32, float16 or bfloat16."""
        x, dtype = input_for(input, self.compute_dtype)
        w = self.sparse()
        if w.values is not None and w.values.is_floating_point() and x.dtype in _HALVES and x.dtype != w.values.dtype:
            w = Sparse(w.shape, w.offsets, w.indices, w.values.to(x.dtype), w.scales, w.vector_length)
        return sparse_matmul(x, w, self.bias, dtype)

    def extra_repr(self) -> str:
        """Adds the layout and the values' type to the layer's printed form."""
        layout = f"vector_length={self.vector_length}" if self.vector_length else "2:4"
        return f"{super().extra_repr()}, {layout}, {self.nibbles or self.weight.dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseLinear":
        """2:4 has no values wider than 16 bits, so a cast to such a type leaves them as they are."""
        before = self.weight.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if not self.vector_length and before in _HALVES and self.weight.dtype not in _HALVES:
            self.weight.grad = None
            self.weight.data = self.weight.data.to(before)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in ("offsets", "indices", "scale_bits"):
            destination.pop(prefix + name, None)
        if self._buffers["indices"] is None:  # transformers is still loading it.
            return
        w = self.sparse()
        destination |= {
            f"{prefix}weight.{name}": each for name in _SIDE_TENSORS if (each := getattr(w, name)) is not None
        }
        fields = {"version": _VERSION, "shape": w.shape, "vector_length": self.vector_length, "nibbles": self.nibbles}
        destination[prefix + DESCRIPTION] = torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Gives the layer the stored layout and sizes, and then lets PyTorch copy the tensors as usual."""
        errors = rest[-1]
        own = {key: each for key, each in state.items() if not key.startswith(f"{prefix}weight.")}
        if prefix + DESCRIPTION in state:
            weight = sparse_in(state, prefix)
            if weight.shape != (self.out_features, self.in_features):
                errors.append(
                    f"size mismatch for {prefix}weight: the state has a pruned weight of shape {weight.shape}"
                )
                return
            stored = SparseLinear(weight)
            tensors = {"weight": stored.weight, **stored._buffers}
            self._make_room(stored)
            own |= {prefix + name: each for name, each in tensors.items() if each is not None}
        elif f"{prefix}weight" in state:
            errors.append(f"{prefix}weight is not pruned in the state; load that before sparsify_model")
            return
        super()._load_from_state_dict(own, prefix, metadata, *rest)

    def _make_room(self, stored: "SparseLinear") -> None:
        """Keeps each tensor that fits, so that an optimizer or a captured graph still has it."""
        device, weight = self.weight.device, stored.weight
        self.vector_length, self.nibbles = stored.vector_length, stored.nibbles
        casts = weight.is_floating_point() and self.weight.dtype in (
            *_HALVES,
            *[torch.float32] * bool(self.vector_length),
        )
        dtype = self.weight.dtype if casts else weight.dtype
        if (self.weight.shape, self.weight.dtype) != (weight.shape, dtype):
            is_trainable = dtype.is_floating_point and (self.weight.requires_grad or not casts)
            self.weight = nn.Parameter(torch.empty_like(weight, dtype=dtype, device=device), is_trainable)
        for name, new in stored._buffers.items():
            old = self._buffers[name]
            if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                self._buffers[name] = None if new is None else torch.empty_like(new, device=device)
