"""Chooses which layers of a model are quantized, and warns of what stays in floats."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

from kernlet._contexts import formats
from kernlet.torch._conversion import is_replaceable, matrix_of
from kernlet.torch._experts import is_replaceable_experts, matrices_of, stack_names
from kernlet.torch._weights import QuantizedModule

# These modules read their children's weights directly, and do not always call the children.
_CLOSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_LARGE_SHARE = 0.1
_MOST_NAMES = 5


def named_by(model: nn.Module, patterns: Iterable[str]) -> set[str]:
    """Returns the names of the modules that the patterns match, and of the modules inside those.

    A pattern matches whole dotted components, with * for any text. One that matches nothing that way is read as
    transformers reads llm_int8_skip_modules.
    """
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        found.update(matched or (name for name in names if name.endswith(pattern) or _starts_with(name, pattern)))
    return found


def _starts_with(name: str, expression: str) -> bool:
    try:
        return re.match(rf"(?:{expression})(?:(?<=\.)|(?![^.]))", name) is not None
    except re.error:  # It is a pattern with *.
        return False


def adapters_of(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT has added, to be trained."""
    holders = [
        module._modules.get(name)
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
    ]
    return {each for holder in holders if holder is not None for each in holder.modules()}


def replaceable_layers(model: nn.Module, is_skipped: Callable[[str], bool]) -> dict[str, nn.Module]:
    """Returns the layers by name. A layer with several names is listed under all of them, or under none."""
    modules = dict(model.named_modules(remove_duplicate=False))
    closed = tuple(f"{name}." if name else "" for name, module in modules.items() if isinstance(module, _CLOSED))
    owners = Counter(id(each) for module in set(modules.values()) for each in module.parameters(recurse=False))
    left = adapters_of(model) | {each for name, each in modules.items() if name.startswith(closed) or is_skipped(name)}
    return {
        name: layer
        for name, layer in modules.items()
        if name and layer not in left and is_replaceable(layer) and owners[id(layer.weight)] == 1
    }


def layers_to_quantize(model: nn.Module, format: str, is_skipped: Callable[[str], bool]) -> dict[str, nn.Module]:
    layers = replaceable_layers(model, is_skipped)
    multiple = formats()[format]["column_multiple"]
    if misfits := [name for name, layer in layers.items() if matrix_of(layer).shape[1] % multiple]:
        warnings.warn(
            f"{len(misfits)} layers, such as {misfits[0]}, stay unquantized: "
            f"{format} needs a multiple of {multiple} inputs",
            stacklevel=3,
        )
    return {name: layer for name, layer in layers.items() if name not in misfits}


def stacks_to_quantize(model: nn.Module, format: str, is_skipped: Callable[[str], bool]) -> dict[str, nn.Module]:
    """Maps the name of each tensor of experts to its module. A module has both of its tensors listed, or neither."""
    multiple = formats()[format]["column_multiple"]
    adapted = {each._modules.get("base_layer") for each in model.modules()}
    found = {}
    for name, module in model.named_modules():
        if not is_replaceable_experts(module) or module in adapted:
            continue
        keys = {f"{name}.{each}".lstrip("."): module.get_parameter(each) for each in stack_names(module)}
        fits = all(matrices_of(module, each).shape[2] % multiple == 0 for each in keys.values())
        if fits and not is_skipped(name):
            found.update(dict.fromkeys(keys, module))
    return found


def warn_of_unquantized(model: nn.Module, meant: Collection[str]) -> None:
    """Embeddings, with what is tied to them, adapters, and the modules named in `meant` are expected to hold floats."""
    modules = dict(model.named_modules(remove_duplicate=False))
    expected = adapters_of(model) | {each for name, each in modules.items() if name in meant}
    expected |= {each for each in modules.values() if isinstance(each, nn.Embedding | QuantizedModule)}
    known = {id(each) for module in expected for each in module.parameters(recurse=False)}
    left: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if id(parameter) not in known and parameter.dim() > 1:
            kind = type(modules[name.rpartition(".")[0]]).__name__
            left[re.sub(r"(?<=\.)\d+(?=\.)", "*", name) + f" ({kind})"] += parameter.numel()
    share = left.total() / max(sum(each.numel() for each in model.parameters()), 1)
    if share >= _LARGE_SHARE:
        names = ", ".join(name for name, _ in left.most_common(_MOST_NAMES))
        more = f" and {len(left) - _MOST_NAMES} more" if len(left) > _MOST_NAMES else ""
        warnings.warn(f"{share:.0%} of the model's values stay unquantized, in {names}{more}", stacklevel=3)
