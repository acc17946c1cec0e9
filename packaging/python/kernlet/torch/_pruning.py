"""Pruning the linear layers of a model, and making them plain again."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from kernlet import _c as c
from kernlet._errors import BadDataError, InvalidArgumentError, KernletError, UnsupportedError
from kernlet._sparse import Sparse, to_sparse
from kernlet.torch._conversion import is_linear, is_transposed, matrix_of, replace_modules
from kernlet.torch._models import Model, new_heads, refuse_offloaded
from kernlet.torch._selection import named_by, replaceable_layers
from kernlet.torch._sparse_linear import DESCRIPTION, SparseLinear, sparse_in

_DEFAULT_TOKENS = 32 * 2048
_MOST_THREADS = 8  # Each holds one layer's weight and mask on the host.


@dataclass(frozen=True)
class _Layout:
    sparsity: float
    vector_length: int  # 0 stands for 2:4.
    bits: int

    def kept(self, scores: Tensor) -> Tensor:
        """Returns a mask of the highest scores. Each row or band keeps as many, the earlier on a tie."""
        rows, columns = scores.shape
        if not self.vector_length:
            fours = nn.functional.pad(scores, (0, -columns % 4), value=-1).view(rows, -1, 4)
            return _highest(fours, 2).flatten(1)[:, :columns]
        bands = nn.functional.pad(scores, (0, 0, 0, -rows % self.vector_length)).view(-1, self.vector_length, columns)
        count = max(round((1 - self.sparsity) * columns), 1)
        return _highest(torch.linalg.vector_norm(bands, dim=1), count).repeat_interleave(self.vector_length, 0)[:rows]

    def pruned(self, matrix: Tensor, input_norms: Tensor | None) -> Sparse:
        if not matrix.isfinite().all():
            raise BadDataError("the weight holds NaN or infinity")
        scores = matrix.float().abs()
        mask = self.kept(scores if input_norms is None else scores * input_norms.to(scores.device))
        del scores
        if self.bits:
            dtype: Any = f"int{self.bits}"
        else:
            dtype = matrix.dtype if self.vector_length or matrix.element_size() == 2 else torch.float16
        layout = {"vector_length": self.vector_length} if self.vector_length else {"two_of_four": True}
        return to_sparse(matrix, mask=mask, bits=self.bits, dtype=dtype, **layout)  # type: ignore[arg-type]


def _highest(scores: Tensor, count: int) -> Tensor:
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order[..., :count], True)


def _layout_of(sparsity: float, vector_length: int | None, bits: int) -> _Layout:
    sparsity, bits = c.real("sparsity", sparsity), c.integer("bits", bits)
    if bits not in (0, 4, 8, 16):
        raise InvalidArgumentError(f"bits is {bits}; expected 4, 8, or 16 or 0 for floats")
    if not 0 <= sparsity < 1:
        raise InvalidArgumentError(f"sparsity is {sparsity}; expected at least 0 and less than 1")
    if vector_length is None:
        vector_length = 0 if sparsity == 0.5 else 8
    elif c.integer("vector_length", vector_length) not in (1, 2, 4, 8):
        raise InvalidArgumentError(f"vector_length is {vector_length}; expected 1, 2, 4 or 8")
    return _Layout(sparsity, vector_length, bits % 16)


def _input_norms(model: nn.Module, layers: Mapping[nn.Module, str], batches: Iterable[Any]) -> dict[nn.Module, Tensor]:
    """Returns the Euclidean norm of each column of each layer's input, over all tokens."""
    squares: dict[nn.Module, Tensor] = {}

    def see(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        x = (*arguments, *named.values())[0]
        squares[layer] = squares.get(layer, 0) + x.reshape(-1, x.shape[-1]).float().square().sum(0)

    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(see, with_kwargs=True))
        for batch in batches:
            model(**batch)
    for layer, sums in squares.items():
        if not sums.isfinite().all():
            raise BadDataError(f"the input of {layers[layer]} is NaN or infinite when the model reads the text")
    # A column that the text never excites is still ranked by its weights.
    return {layer: (sums + 1e-6 * sums.median()).sqrt() for layer, sums in squares.items() if sums.median() > 0}


def sparse_layer_like(layer: Any, weight: Sparse, compute_dtype: torch.dtype | None) -> SparseLinear:
    new = SparseLinear(weight, layer.bias, compute_dtype=compute_dtype)
    new.weight.requires_grad_(new.weight.requires_grad and layer.weight.requires_grad)
    new._replaces = layer._replaces if isinstance(layer, SparseLinear) else type(layer)
    return new


def sparsify_model(
    model: Model,
    sparsity: float = 0.5,
    *,
    vector_length: int | None = None,
    bits: int = 0,
    text: str | None = None,
    tokenizer: Any = None,
    tokens: int = _DEFAULT_TOKENS,
    skip: Iterable[str] = ("lm_head",),
    compute_dtype: torch.dtype | None = None,
) -> Model:
    """Prunes the model's linear layers, replaces them by `SparseLinear` in place, and returns the model.

    Each row, or each band of `vector_length` rows, keeps the same number of columns. Layers are chosen as in
    `quantize_model`, but experts stay as they are. If the call fails, the model is unchanged.

    Args:
        sparsity: The fraction of each weight to remove. 0.5 gives the 2:4 layout, unless there is a `vector_length`.
        vector_length: How many neighbouring rows keep the same columns: 1, 2, 4 or 8. The default is 8.
        bits: 8 or 4 quantizes the values that are kept. Otherwise they keep their type, but 2:4 narrows float32.
        text: Calibration text for a model of transformers. A value then counts by its magnitude times the norm of its
            input on that text, as in Wanda, and not by its magnitude alone. It needs the model's `tokenizer`.
        tokens: The most tokens to calibrate on.
        skip: Names of modules to leave dense. `*` matches any text.
        compute_dtype: A 16-bit type to cast each layer's input to.
    """
    layout = _layout_of(sparsity, vector_length, bits)
    if (text is None) != (tokenizer is None):
        raise InvalidArgumentError("text and tokenizer must be given together")
    if is_linear(model):
        raise UnsupportedError("model is itself a layer, which cannot be replaced in place; wrap it in nn.Sequential")
    refuse_offloaded(model)
    skipped = named_by(model, skip) | new_heads(model)
    names = {layer: name for name, layer in reversed(replaceable_layers(model, skipped.__contains__).items())}
    if not names or any(matrix_of(layer).is_meta for layer in names):
        raise UnsupportedError("the model has no linear layer with its weight in floats; prune before you quantize")
    norms: dict[nn.Module, Tensor] = {}
    if text is not None:
        c.require("text", text, str)
        reading = import_module("kernlet.calibration._text")
        sequences = reading.sequences_of(text, tokenizer, model, tokens)
        norms = _input_norms(model, names, reading.batches_of(torch.cat(list(sequences)), model))

    def prune(layer: nn.Module) -> Sparse:
        try:
            return layout.pruned(matrix_of(layer).detach(), norms.get(layer))
        except KernletError as error:
            raise type(error)(f"{names[layer]}: {error}") from None

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as threads:
        weights = dict(zip(names, threads.map(prune, names), strict=True))
    replace_modules(model, {layer: sparse_layer_like(layer, each, compute_dtype) for layer, each in weights.items()})
    return model


def load_sparse_state(model: Model, state: Mapping[str, Tensor]) -> Model:
    """Loads the state dict of a pruned model into one that is not yet pruned, and returns that model.

    Each linear layer whose weight is pruned in `state` becomes a `SparseLinear`, on the device that it was on.
    """
    made: dict[nn.Module, nn.Module] = {}
    for prefix in (key.removesuffix(DESCRIPTION) for key in state if key.endswith(DESCRIPTION)):
        layer = model.get_submodule(prefix.removesuffix("."))
        if not isinstance(layer, SparseLinear):
            weight = sparse_in(state, prefix)
            require_fitting(f"{prefix}weight", layer, weight.shape)
            made[layer] = sparse_layer_like(layer, weight, None).to(matrix_of(layer).device)
    replace_modules(model, made)
    model.load_state_dict(state)
    return model


def require_fitting(key: str, layer: nn.Module, shape: tuple[int, ...]) -> None:
    if not is_linear(layer):
        raise UnsupportedError(f"{key} is pruned, but is not the weight of a linear layer")
    if shape != matrix_of(layer).shape:
        raise BadDataError(f"{key} has shape {shape}, and the model's layer has {tuple(matrix_of(layer).shape)}")


def _plain_layer(layer: SparseLinear, dtype: torch.dtype, is_trainable: bool) -> nn.Module:
    new = layer._replaces.__new__(layer._replaces)
    nn.Module.__init__(new)
    with torch.no_grad():
        matrix = layer.dense(dtype)
    new._parameters["weight"] = nn.Parameter(matrix.T.contiguous() if is_transposed(new) else matrix, is_trainable)
    return new


def densify_model(model: Model) -> Model:
    """Replaces each `SparseLinear` by a plain layer with zeros where it was pruned, in place, and returns the model.

    The new weights have the type of the model's other parameters, and are trainable if all of those are.
    """
    if isinstance(model, SparseLinear):
        raise UnsupportedError("model is itself a layer, which cannot be replaced in place; call its dense()")
    layers = [each for each in model.modules() if isinstance(each, SparseLinear)]
    own = {id(each.weight) for each in layers}
    others = [each for each in model.parameters() if id(each) not in own and each.is_floating_point()]
    dtype = next((each.dtype for each in (*others, *model.parameters()) if each.is_floating_point()), torch.float32)
    make = partial(_plain_layer, dtype=dtype, is_trainable=all(each.requires_grad for each in others))
    made: dict[nn.Module, nn.Module] = {layer: make(layer) for layer in layers}
    replace_modules(model, made)
    for new in made.values():
        for name in ("offsets", "indices", "scale_bits"):
            del new._buffers[name]
        del new.vector_length, new.nibbles
    return model
