"""What FSDP and PyTorch's distributed checkpoints need of a module, without importing them."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from kernlet._places import is_instance

_TYPES_OF_CODES = (torch.uint8, torch.int8)


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is not nn.Parameter and is_instance(tensor, "torch.distributed.tensor", "DTensor")


@cache
def let_fsdp_shard_codes() -> None:
    """Older FSDP takes all parameters for floats: it casts them, and has a new shard require a gradient at first."""
    if torch.__version__ >= "2.16":
        return
    module = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"]
    choose_types = module.FSDPParam.init_dtype_attrs

    def init_dtype_attrs(parameter: Any, policy: Any) -> None:
        choose_types(parameter, policy)
        if parameter.orig_dtype in _TYPES_OF_CODES:
            parameter.param_dtype = None

    def requires_grad_(shard: Tensor, requires_grad: bool = True) -> Tensor:
        return Tensor.requires_grad_(shard, requires_grad and shard.dtype not in _TYPES_OF_CODES)

    module.FSDPParam.init_dtype_attrs, module.DTensor.requires_grad_ = init_dtype_attrs, requires_grad_


class AnyKey:
    """get_state_dict follows each key as a path of attributes. This has every path, such as `weight.absmax`."""

    def __getattr__(self, name: str) -> "AnyKey":
        if name.startswith("_"):
            raise AttributeError(name)
        return self
