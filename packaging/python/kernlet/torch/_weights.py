"""The weight of a quantized module: when it is quantized, and how it is moved, saved and loaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kernlet._encodings import PARTS, Encoding, encoding_of, lay_out, part_sizes
from kernlet._errors import InvalidArgumentError, KernletError
from kernlet._quantized import Quantized, encode
from kernlet.torch._operators import name_of
from kernlet.torch._state import Reader, bytes_in, side_tensors, stored_codes

_SIDE_PARTS = PARTS[1:]


class QuantizedModule(nn.Module):
    """`weight` holds floating-point values until the module is first moved or called, and from then on the codes.

    The other parts are buffers of bytes, which no cast touches. They are saved under the keys of a checkpoint.
    """

    weight: Tensor
    encoding: Encoding
    _keeps_floats = False

    def _start(self, encoding: Encoding) -> None:
        self.weight_shape = tuple(self.weight.shape)
        self.weight.requires_grad_(self._keeps_floats)
        self.dtype = self.weight.dtype  # That of the values, which follows casts.
        self._original_dtype = name_of(self.dtype)
        self._describe(encoding)
        for part in _SIDE_PARTS:
            self.register_buffer(part, None, persistent=False)

    def _describe(self, encoding: Encoding) -> None:
        layout = lay_out("weight", encoding, self.weight_shape)
        self.encoding = encoding_of(layout)
        self._encoding_text = self.encoding.text()
        self._side_parts = tuple(part_sizes(layout))[1:]

    @property
    def is_quantized(self) -> bool:
        return not self.weight.is_floating_point()

    def quantize(self) -> None:
        """Quantizes the weight now, unless that is done."""
        if not self.is_quantized and not self._keeps_floats:
            self._encode(self.weight)

    def _quantize_as(self, name: str) -> None:
        """The same, with a failure naming the module."""
        try:
            self.quantize()
        except KernletError as error:
            raise type(error)(f"{name}: {error}") from None

    def _encode(self, values: Tensor) -> None:
        self._check_fit(values)
        with torch.inference_mode(False):  # The weight outlives that mode, and autograd may save it.
            self.set_quantized(encode(values, self.encoding._replace(reordered=False), None))

    def quantized(self) -> Quantized:
        """The weight, sharing this module's memory."""
        self.quantize()
        if not self.is_quantized:
            return encode(self.weight, self.encoding, None)
        parts = dict(zip(("codes", *self._side_parts), map(bytes_in, self._parts()), strict=True))
        return Quantized(self.encoding, self.weight_shape, self._original_dtype, parts)

    def set_quantized(self, q: Quantized) -> None:
        """Takes q, with its encoding, as the weight. Parts that are tensors of PyTorch are not copied."""
        self._check_fit(q)
        if not isinstance(q.parts["codes"], Tensor):
            q = q.to("cpu" if self.weight.is_meta else self.weight.device)
        self._describe(q.encoding)
        self._original_dtype = q.dtype
        self.weight = nn.Parameter(stored_codes(q.parts["codes"], self.encoding, q.shape), requires_grad=False)
        for part in _SIDE_PARTS:
            setattr(self, part, q.parts.get(part))

    def _check_fit(self, weight: Quantized | Tensor) -> None:
        if tuple(weight.shape) != self.weight_shape:
            raise InvalidArgumentError(f"the weight has shape {tuple(weight.shape)}; expected {self.weight_shape}")

    def _parts(self) -> list[Tensor]:
        """The codes keep their stored shape, and for int8 their type."""
        buffers: dict[str, Any] = self._buffers
        parts = [self._parameter("weight")]
        for part in self._side_parts:
            parts.append(buffers[part])
        return parts

    def _parameter(self, name: str) -> Any:
        """As an attribute it takes a microsecond longer to find. DataParallel's replicas have only that."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = torch.empty(0, dtype=self.dtype, device=self.weight.device)
        after = fn(before)
        is_cast = after.device == before.device and after.dtype != before.dtype
        if not (self.is_quantized or self._keeps_floats or is_cast or before.is_meta or after.is_meta):
            self._encode(self.weight.to(after.device))
        self.dtype = after.dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.is_quantized and not self.weight.is_meta:
            destination.update({prefix + key: value for key, value in side_tensors(self.quantized()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        reader = Reader(state_dict, prefix)
        if prefix + "weight" in state_dict:
            try:
                self._load_weight(reader.read(), assigns=local_metadata.get("assign_to_params_buffers", False))
            except KernletError as error:
                error_msgs.append(f"{prefix}weight: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in reader.used}
        missing: list[str] = []
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key for key in missing if key not in reader.used]

    def _load_weight(self, found: Quantized | Tensor, assigns: bool) -> None:
        self._check_fit(found)
        codes = found if isinstance(found, Tensor) else found.parts["codes"]
        device = codes.device if assigns or self.weight.is_meta else self.weight.device
        if isinstance(found, Tensor) and self.is_quantized:
            found = encode(found.to(device), self.encoding._replace(reordered=False), None)
        # In place where it can be, since a captured graph holds the addresses.
        in_place = not assigns and not self.weight.is_meta
        if isinstance(found, Tensor):
            if in_place:
                self.weight.detach().copy_(found)
            else:
                self.weight = nn.Parameter(found.detach(), requires_grad=self.weight.requires_grad)
        elif in_place and self.is_quantized and found.encoding == self.encoding:
            self._original_dtype = found.dtype
            for part, own in self.quantized().parts.items():
                own.copy_(found.parts[part])
        else:
            parts = {part: each.to(device, copy=not assigns) for part, each in found.parts.items()}
            self.set_quantized(replace(found, parts=parts))
