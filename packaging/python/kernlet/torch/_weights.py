"""The weight of a quantized module: when it is quantized, and how it is set and moved."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.compiler import is_dynamo_compiling

from kernlet._encodings import PARTS, Encoding, encoding_of, lay_out, part_sizes
from kernlet._errors import BadDataError, InvalidArgumentError, KernletError, UnsupportedError
from kernlet._quantized import Quantized, encode
from kernlet.torch._decoded import Layout, decode
from kernlet.torch._dtensors import AnyKey, is_dtensor
from kernlet.torch._hooks import offloading_hook
from kernlet.torch._libraries import register_with_libraries
from kernlet.torch._operators import name_of
from kernlet.torch._parameter import QuantizedWeight
from kernlet.torch._state import bytes_in, stored_codes
from kernlet.torch._state_dicts import load_weight, save_weight

_SIDE_PARTS = PARTS[1:]


def pass_mark(old: Tensor | None, new: Tensor) -> None:
    """transformers initializes every parameter that it has not marked as loaded."""
    if getattr(old, "_is_hf_initialized", False):
        vars(new)["_is_hf_initialized"] = True


def weight_of(q: Quantized, dtype: torch.dtype) -> QuantizedWeight:
    """Returns a weight that shares the tensors of `q`, and decodes to `dtype`."""
    laid_out = lay_out("weight", q.encoding, q.shape)
    encoding, names = encoding_of(laid_out), tuple(part_sizes(laid_out))[1:]
    parts = [stored_codes(q.parts["codes"], encoding, q.shape), *(q.parts[part] for part in names)]
    return QuantizedWeight.of(parts, Layout(encoding, encoding.text(), tuple(q.shape), names, q.dtype), dtype)


def _is_swapped_by_fsdp(old: Tensor, new: Tensor) -> bool:
    """FSDP puts in the shard and the gathered whole of one weight by turns. The scales stay whole on every rank."""
    is_alike = not isinstance(new, QuantizedWeight) and old.is_floating_point() == new.is_floating_point()
    return is_alike and (is_dtensor(old) or is_dtensor(new))


class QuantizedModule(nn.Module):
    """The base of the quantized layers.

    `weight` starts as floats that wait to be quantized until the module is first moved or called, and is then a
    QuantizedWeight. The other parts are buffers of bytes, which no cast touches. Floats that come from the quantized
    weight, as by `dequantize` or a merge, do not wait: only `quantize` quantizes them.
    """

    encoding: Encoding
    _dtype: torch.dtype
    search = False  # Floats are quantized with a search for their scales.
    _keeps_floats = False  # The weight stays in floats, and every call quantizes it anew.
    _waits = False  # The weight holds floats that the first move or call will quantize.
    _has_scales = False  # The encoding and the buffers belong to the codes, even if those are a plain tensor.
    _replaces: type[nn.Module] | None = None  # The class that the model had in this place.
    _is_transposed = False  # That class holds [inputs, outputs], and so do floats in a state_dict.
    _unmerged: tuple[Tensor, int] | None = None  # The original weight, and the number of merges into it.
    _any_key = AnyKey()

    def _start(self, encoding: Encoding) -> None:
        self.weight_shape = tuple(self.weight.shape)
        self.weight.requires_grad_(self._keeps_floats)
        self.dtype = self.weight.dtype
        self._original_dtype = name_of(self.dtype)
        self._describe(encoding)
        for part in _SIDE_PARTS:
            self.register_buffer(part, None, persistent=False)
        register_with_libraries()

    def _describe(self, encoding: Encoding) -> None:
        layout = lay_out("weight", encoding, self.weight_shape)
        self.encoding = encoding_of(layout)
        self._encoding_text = self.encoding.text()
        self._side_parts = tuple(part_sizes(layout))[1:]

    @property
    def weight(self) -> Any:
        """The weight. Once quantized, it is stored as codes and reads as the decoded values; see docs/pytorch.md."""
        weight = self._parameters["weight"] if "weight" in self._parameters else self.__dict__.get("weight")
        if weight is None:
            raise AttributeError("weight")
        if isinstance(weight, QuantizedWeight):
            return weight
        if weight.is_floating_point():
            if self._waits and not is_dynamo_compiling() and "SCB" in vars(weight):
                return self._from_cast_codes(weight)
            return weight
        if is_dynamo_compiling() or is_fake(weight):
            return self._traced_values(weight)
        if type(weight) is nn.Parameter and not weight.is_meta and self._has_scales:
            weight = self._hold(self._parts())  # accelerate and functional_call put in plain codes.
        return weight

    @weight.setter
    def weight(self, weight: Tensor) -> None:
        self.__dict__["weight"] = weight  # Not a parameter, as in DataParallel's replicas.

    @weight.deleter
    def weight(self) -> None:
        del self.__dict__["weight"]

    @property
    def dtype(self) -> torch.dtype:
        """The type that the weight decodes to. It follows casts of the module, such as `half()`."""
        weight = self._parameters.get("weight")
        return weight.value_dtype if isinstance(weight, QuantizedWeight) else self._dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        if isinstance(weight := self._parameters.get("weight"), QuantizedWeight):
            weight.value_dtype = dtype

    def _from_cast_codes(self, weight: Any) -> Any:
        """accelerate loads an int8 checkpoint's codes as floats, and attaches their scales."""
        parts = {"codes": bytes_in(weight.to(torch.int8)), "scales": bytes_in(vars(weight).pop("SCB").float())}
        self.set_quantized(Quantized(Encoding("int8"), self.weight_shape, self._original_dtype, parts))
        return self.weight

    def _traced_values(self, codes: Any) -> Tensor:
        """Decodes the plain codes that torch.export puts in for the weight. The next call refuses a write to them."""
        values = decode(self._parts(), self._encoding_text, self.weight_shape, self.dtype)
        if not is_dynamo_compiling():
            vars(codes).setdefault("decoded", []).append(values)
        return values

    def _hold(self, parts: list[Tensor]) -> QuantizedWeight:
        layout = Layout(self.encoding, self._encoding_text, self.weight_shape, self._side_parts, self._original_dtype)
        with torch.inference_mode(False):
            weight = QuantizedWeight.of(parts, layout, self.dtype)
        if isinstance(old := self._parameters["weight"], QuantizedWeight):
            old.release(self._buffers)
        pass_mark(old, weight)
        self._parameters["weight"] = weight
        weight.attach(self._buffers)
        return weight

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As in PyTorch. A quantized `weight` brings its format and scales, and floats are quantized on first use."""
        old = self._parameters.get(name)
        if name != "weight" or param is None or param is old or "_is_replica" in self.__dict__:
            return super().register_parameter(name, param)
        if old is not None and _is_swapped_by_fsdp(old, param):
            self._parameters[name] = param
            return None
        if isinstance(param, QuantizedWeight):
            self._check_fit(param.quantized())
        elif param.is_floating_point() and (wanted := vars(param).get("wanted_encoding")):  # As Params4bit has.
            self._describe(wanted)
            param = nn.Parameter(param.detach(), requires_grad=self._keeps_floats)
        elif not param.is_floating_point() and self._has_scales:
            raise UnsupportedError(f"the new weight is {param.dtype}, and codes need their scales; use set_quantized")
        if isinstance(old, QuantizedWeight):
            self.dtype = old.value_dtype
        super().register_parameter(name, param)
        for each in (old, param):  # A parametrization gives back the weight that it took.
            if isinstance(each, QuantizedWeight):
                each.release(self._buffers)
        self._buffers.update({part: None for part in _SIDE_PARTS if part in self._buffers})
        self._waits, self._unmerged = param.is_floating_point(), None
        self._has_scales = isinstance(param, QuantizedWeight)
        pass_mark(old, param)
        if isinstance(param, QuantizedWeight):
            self._describe(param.stored.encoding)
            self._original_dtype = param.stored.original_dtype
            param.attach(self._buffers)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP bypasses `register_parameter` unless a module has this method."""
        super().__setattr__(name, value)

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells torch.distributed.checkpoint where to look for the keys of the weight."""
        return dict.fromkeys(("weight", "SCB", "weight_format"), "_any_key")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_waits" not in state:  # Pickles of the first release hold plain codes.
            self._dtype, self._has_scales = self.__dict__.pop("dtype"), self.is_quantized
            self._waits = self.weight.is_floating_point()
            register_with_libraries()

    def named_modules(self, *arguments: Any, **named: Any) -> Any:
        """As in PyTorch. It also registers kernlet with PEFT and transformers, which call it before any change."""
        if not is_dynamo_compiling():
            register_with_libraries()
        return super().named_modules(*arguments, **named)

    @property
    def is_quantized(self) -> bool:
        """Whether the weight is stored as codes, and not as floats."""
        weight = self._parameter("weight")
        return isinstance(weight, QuantizedWeight) or not weight.is_floating_point()

    def quantize(self) -> None:
        """Quantizes the weight in place, unless it already is. Call it before you compile a new layer."""
        if not self.is_quantized and not self._keeps_floats:
            self._encode(self.weight)

    def dequantize(self, dtype: torch.dtype | None = None) -> None:
        """Replaces the weight by its decoded values in `dtype`. The layer computes with those until `quantize()`."""
        if self.is_quantized:
            with torch.inference_mode(False):
                values = decode(self._parts(), self._encoding_text, self.weight_shape, dtype or self.dtype)
                self.weight = nn.Parameter(values, requires_grad=False)
        self._waits = False

    def reset_parameters(self) -> None:
        """Initializes the parameters anew, as PyTorch's layer does. The weight is quantized again on first use."""
        if "encoding" in self.__dict__ and self.is_quantized:
            values = torch.empty(self.weight_shape, dtype=self.dtype, device=self.weight.device)
            self.weight = nn.Parameter(values, requires_grad=False)
        super().reset_parameters()  # type: ignore[misc]

    def _leave_empty(self, device: Any, size: int = 1) -> None:
        """Holds `size` bytes until `set_quantized`. A loader moves them to the weight's device."""
        self._has_scales = False
        self.weight = nn.Parameter(torch.zeros(size, dtype=torch.uint8, device=device), requires_grad=False)

    def _quantize_as(self, name: str) -> None:
        """As `quantize`, with a failure naming the module."""
        try:
            self.quantize()
        except KernletError as error:
            raise type(error)(f"{name}: {error}") from None

    def _encode(self, values: Tensor) -> None:
        self._check_fit(values)
        with torch.inference_mode(False):  # The weight outlives that mode, and autograd may save it.
            self.set_quantized(encode(values, self.encoding._replace(reordered=False), search=self.search))

    def quantized(self) -> Quantized:
        """Returns the weight as a `Quantized` that shares its memory. After `dequantize()` it is an encoded copy."""
        if self._waits:
            self.quantize()
        if not self.is_quantized:
            return encode(self.weight.detach(), self.encoding._replace(reordered=False), search=self.search)
        parts = dict(zip(("codes", *self._side_parts), map(bytes_in, self._parts()), strict=True))
        return Quantized(self.encoding, self.weight_shape, self._original_dtype, parts)

    def set_quantized(self, q: Quantized) -> None:
        """Makes the `Quantized` `q` the weight, and adopts its encoding. Parts that are tensors are not copied."""
        self._check_fit(q)
        if not isinstance(q.parts["codes"], Tensor):
            q = q.to("cpu" if self.weight.is_meta else self.weight.device)
        self.weight = weight_of(q, self.dtype)

    def _check_fit(self, weight: Quantized | Tensor) -> None:
        if tuple(weight.shape) != self.weight_shape:
            raise InvalidArgumentError(f"the weight has shape {tuple(weight.shape)}; expected {self.weight_shape}")

    def _parts(self) -> list[Tensor]:
        """Returns the parts as plain tensors. The codes keep their stored shape, and for int8 their type."""
        buffers: dict[str, Any] = self._buffers
        weight = self._parameter("weight")
        if isinstance(weight, QuantizedWeight):
            # These are the module's buffers, unless functional_call or accelerate has put in another weight.
            buffers = buffers if is_dynamo_compiling() else weight.holders[0]
            weight = weight.codes
        elif not is_dynamo_compiling() and is_dtensor(weight):
            raise UnsupportedError("FSDP has sharded the weight; load the full state_dict into an unsharded model")
        parts = [weight]
        for part in self._side_parts:
            parts.append(buffers[part])
        return parts

    def _parameter(self, name: str) -> Any:
        """Finds a parameter a microsecond faster than getattr, which only replicas and parametrizations need."""
        if name in self._parameters:
            return self._parameters[name]
        return self.__dict__[name] if name in self.__dict__ else getattr(self, name)

    def _holds_floats(self) -> bool:
        """Returns whether a call must compute with floats. It first quantizes floats that wait for their first use."""
        weight = self._parameter("weight")
        if isinstance(weight, QuantizedWeight):
            return False
        if not weight.is_floating_point():
            if not self._has_scales:
                raise BadDataError("the weight holds a checkpoint's codes without their scales; use from_pretrained")
            if not is_dynamo_compiling() and any(each._version for each in getattr(weight, "decoded", ())):
                raise UnsupportedError("the traced code writes into a quantized weight; run it once before tracing")
            return False
        if not self._waits or "weight" not in self._parameters:  # A parametrization computes them anew in each call.
            return True
        self.quantize()
        if offloading_hook(self):
            import_module("kernlet.torch._offloading").offload_during_call(self)
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = torch.empty(0, dtype=self.dtype, device=self.weight.device)
        after = fn(before)
        is_cast = after.device == before.device and after.dtype != before.dtype
        waits = self._waits and "weight" in self._parameters and not self._keeps_floats
        # On a GPU, accelerate's hook moves a Linear8bitLt before each call. That call then quantizes it.
        if waits and not (is_cast or before.is_meta or after.is_meta or offloading_hook(self)):
            self._encode(self.weight.to(after.device))
        self.dtype = after.dtype if after.is_floating_point() else self.dtype
        if self._unmerged is not None:
            self._unmerged = self._unmerged[0].to(after.device), self._unmerged[1]
        casts_bytes = any(fn(before.to(dtype)).dtype != dtype for dtype in (torch.uint8, torch.int8))  # As type() does.

        def move(tensor: Tensor) -> Tensor:
            is_bytes = tensor.dtype in (torch.uint8, torch.int8)
            return tensor.to(after.device) if casts_bytes and is_bytes else fn(tensor)

        if not isinstance(weight := self._parameters.get("weight"), QuantizedWeight):
            return super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            parts = [move(part) for part in self._parts()]
        if before.is_meta == after.is_meta:
            weight.set_parts(parts)
        else:
            self._hold(parts)
        moved, side = self._parameters["weight"], dict(zip(self._side_parts, parts[1:], strict=True))
        self._parameters["weight"] = None  # PyTorch's _apply skips what is None.
        self._buffers.update(dict.fromkeys(side))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = moved
            self._buffers.update(side)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        save_weight(self, destination, prefix, keep_vars)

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
        used = load_weight(self, state_dict, prefix, local_metadata.get("assign_to_params_buffers", False), error_msgs)
        rest = {key: value for key, value in state_dict.items() if key not in used}
        missing: list[str] = []
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key for key in missing if key not in used]
