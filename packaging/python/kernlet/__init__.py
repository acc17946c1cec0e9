"""Quantization, quantized and sparse matrix products, and error-bounded compression.

The functions take arrays of NumPy, PyTorch, CuPy or JAX, and return arrays of the same library on the same device. A
`dtype` is a name such as "float16", or a type of one of those libraries. A `like` is an array whose library and device
to use, or a PyTorch device such as "cuda:1". An argument of the wrong type raises `TypeError`, and every other failure
a `KernletError`. See docs/python.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kernlet._errors import (
    BadDataError,
    DeviceError,
    InvalidArgumentError,
    KernletError,
    NoBackendError,
    NoMemoryError,
    UnsupportedError,
)
from kernlet._paths import install_prefix, library_path

__all__ = [
    "WHOLE", "BadDataError", "Checkpoint", "DeviceError", "Encoding", "Entry", "InvalidArgumentError", "KernletError",
    "NoBackendError", "NoMemoryError", "Quantized", "Sparse", "StreamInfo", "Transposed", "UnsupportedError",
    "attention_mask", "compress", "compress_many", "configure", "decompress", "decompress_many", "dequantize",
    "describe_system", "experts", "formats", "gather", "install_prefix", "library_path", "matmul", "matmul_gated",
    "matmul_indexed", "matmul_many", "quantize", "replace_bitsandbytes", "sddmm", "sparse_attention", "sparse_softmax",
    "spmm", "stream_info", "synchronize", "to_dense", "to_sparse", "transpose_sparse", "worst_compressed_size",
]  # fmt: skip


def replace_bitsandbytes() -> None:
    """Makes a script that was written for bitsandbytes run on kernlet.

    Call it before the script imports bitsandbytes or loads a model. For the rest of the process, kernlet then serves
    `BitsAndBytesConfig`, PEFT's LoRA and `Trainer`'s optimizer names. Importing bitsandbytes, installed or not,
    gives kernlet's layers, optimizers and quantizing calls. See docs/from-bitsandbytes.md.
    """
    import_module("kernlet._replacement").install()


if TYPE_CHECKING:
    from kernlet._attention_masks import attention_mask
    from kernlet._checkpoints import Checkpoint, Entry
    from kernlet._compress import (
        StreamInfo,
        compress,
        compress_many,
        decompress,
        decompress_many,
        stream_info,
        worst_compressed_size,
    )
    from kernlet._contexts import configure, describe_system, formats
    from kernlet._encodings import WHOLE, Encoding
    from kernlet._faults import synchronize
    from kernlet._layers import experts, matmul_gated, matmul_indexed, matmul_many
    from kernlet._matmul import matmul
    from kernlet._quantized import Quantized, dequantize, gather, quantize
    from kernlet._sparse import Sparse, Transposed, to_dense, to_sparse, transpose_sparse
    from kernlet._sparse_products import sddmm, sparse_attention, sparse_softmax, spmm
else:
    # These load on first use: the command starts through this module, and must not need NumPy.
    _SOURCES = (
        "checkpoints", "compress", "contexts", "encodings", "faults", "layers", "matmul", "quantized", "sparse",
        "sparse_products", "attention_masks",
    )  # fmt: skip

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'kernlet' has no attribute {name!r}")
        for source in _SOURCES:
            found = vars(import_module(f"kernlet._{source}"))
            globals().update({each: found[each] for each in __all__ if each in found})
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
