"""Quantized and pruned layers and operators for PyTorch. See docs/pytorch.md.

The functions call the operators in `torch.ops.kernlet`, so they work under `torch.compile`, `torch.export` and CUDA
graphs. On a GPU they only queue their work on the current stream. If that work finds bad data, the thread's next
kernlet call or `kernlet.synchronize` raises `BadDataError`.
"""

from kernlet.torch import optim
from kernlet.torch._activations import compressed_activations
from kernlet.torch._bitsandbytes import (
    Embedding4bit,
    Embedding8bit,
    EmbeddingFP4,
    EmbeddingNF4,
    Linear4bit,
    Linear8bitLt,
    LinearFP4,
    LinearNF4,
)
from kernlet.torch._compress import compress, decompress
from kernlet.torch._models import dequantize_model, quantize_model
from kernlet.torch._modules import Embedding, Linear
from kernlet.torch._pruning import densify_model, load_sparse_state, sparsify_model
from kernlet.torch._quantized import dequantize, gather, matmul, quantize
from kernlet.torch._sparse import sddmm, sparse_attention, sparse_softmax, spmm
from kernlet.torch._sparse_linear import SparseLinear

__all__ = [
    "Embedding", "Embedding4bit", "Embedding8bit", "EmbeddingFP4", "EmbeddingNF4", "Linear", "Linear4bit",
    "Linear8bitLt", "LinearFP4", "LinearNF4", "SparseLinear", "compress", "compressed_activations", "decompress",
    "densify_model", "dequantize", "dequantize_model", "gather", "load_sparse_state", "matmul", "optim", "quantize",
    "quantize_model", "sddmm", "sparse_attention", "sparse_softmax", "sparsify_model", "spmm",
]  # fmt: skip
