"""Who asks a quantized weight for its shape or its dtype.

A weight has two of each, its memory's and its values', and PyTorch has one attribute for both. Two kinds of code cannot
work with the usual answer. No flag tells of either, so they are known by the module that they are in.
"""

import sys
from typing import Any

from torch.compiler import is_dynamo_compiling

_READERS_OF_MEMORY = (
    "torch._dynamo", "torch._export", "torch._functorch", "torch._inductor", "torch._subclasses", "torch.export",
    "torch.fx", "safetensors.",
)  # fmt: skip
_MODELS = (
    "transformers.models.", "transformers.modeling_", "transformers.integrations.flash", "transformers_modules.",
    "peft.tuners.", "torch.nn.utils.", "kernlet.torch._quantized",
)  # fmt: skip


def is_asked_of_the_memory() -> bool:
    """Tracers pair the shape with the strides, and safetensors with the address. A traced program does neither."""
    return not is_dynamo_compiling() and _asker().startswith(_READERS_OF_MEMORY)


def is_asked_by_a_model() -> bool:
    """Models, adapters and pruning cast other tensors to a weight's dtype, and bytes would ruin those."""
    return is_dynamo_compiling() or _asker().startswith(_MODELS)


def _asker() -> str:
    frame: Any = sys._getframe(3)  # Past one of the above, and its caller in kernlet.
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
