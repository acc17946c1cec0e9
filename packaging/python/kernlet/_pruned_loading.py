"""Gives a model of transformers its pruned layers from a checkpoint.

transformers loads each weight's values, which tells their device. The whole weight then replaces them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kernlet._checkpoints import Entry
from kernlet._config import LAYER_SETTINGS, name_in_base_model
from kernlet._errors import UnsupportedError
from kernlet._sparse import Sparse
from kernlet._views import FLOATS, dtype_name
from kernlet.torch._hooks import offloading_hook
from kernlet.torch._operators import type_named
from kernlet.torch._pruning import require_fitting, sparse_layer_like
from kernlet.torch._sparse_linear import SparseLinear


class StoredPruned:
    def __init__(self, model: Any, checkpoint: Any) -> None:
        self._model, self._checkpoint = model, checkpoint
        self.stored: dict[str, str] = {}  # Maps a layer's name to its weight's name in the checkpoint.

    def make_layers(
        self, key_of: Callable[[str], tuple[str, Any]], expected: Mapping[str, Any]
    ) -> dict[nn.Module, nn.Module]:
        """Returns an empty layer for each one that the checkpoint has pruned."""
        made: dict[nn.Module, nn.Module] = {}
        entries: Mapping[str, Entry] = self._checkpoint.entries
        for stored in (name for name, entry in entries.items() if entry.is_sparse):
            key, converter = key_of(stored)
            if converter is not None:
                raise UnsupportedError(f"{stored} is pruned, but transformers merges or splits it")
            if key in expected:
                name = key.rpartition(".")[0]
                layer = self._model.get_submodule(name)
                require_fitting(stored, layer, entries[stored].shape)
                made[layer] = self._empty_layer(name, layer, self._checkpoint[stored])
                self.stored[name] = stored
        return made

    def _empty_layer(self, name: str, layer: Any, weight: Sparse) -> SparseLinear:
        settings = getattr(self._model.config, LAYER_SETTINGS, {}).get(name_in_base_model(self._model, name), {})
        cast = settings.get("compute_dtype")
        new = sparse_layer_like(layer, weight, cast and type_named(dtype_name("compute_dtype", cast, FLOATS)))
        new = new.to(layer.weight.dtype).to("meta")
        vars(new)["_is_hf_initialized"] = True  # Some initializers fail on the shape of bare values.
        new._buffers = dict.fromkeys(new._buffers)  # Until `finish`, only the values stand for the weight.
        return new

    def finish(self) -> None:
        for name, stored in self.stored.items():
            layer = self._model.get_submodule(name)
            if offloading_hook(layer):
                raise UnsupportedError(f"{stored} is pruned, and cannot be offloaded; give it a device in device_map")
            weight = self._checkpoint[stored].to(layer.weight.device)
            if torch.is_floating_point(weight.values):
                weight = replace(weight, values=weight.values.to(layer.weight.dtype))
            layer.set_sparse(weight)
            vars(layer.weight)["_is_hf_initialized"] = True
