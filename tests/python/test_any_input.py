"""Valid calls, with arguments and fields replaced at random. Each must return, or raise a documented exception."""

import dataclasses
import inspect
import random

import numpy as np
import pytest
import scipy.sparse
import torch
from support import normal

import kernlet

W, X = normal(8, 64), normal(4, 64)
Q = kernlet.quantize(W, "int4_grouped", zero_points=True)
A = kernlet.to_sparse(normal(4, 8), vector_length=2)
STREAM = kernlet.compress(W, abs=0.1)
EXPERTS, CHOICES = kernlet.quantize(normal(3, 8, 64), "q4_0"), np.arange(8).reshape(4, 2) % 3
VALID = {
    kernlet.quantize: {"w": W, "format": "map8"},
    kernlet.dequantize: {"q": Q},
    kernlet.gather: {"q": Q, "indices": np.arange(3)},
    kernlet.matmul: {"x": X, "w": Q},
    kernlet.matmul_many: {"x": X, "weights": [Q, W]},
    kernlet.matmul_gated: {"x": X, "gate": Q},
    kernlet.matmul_indexed: {"x": X, "indices": CHOICES, "w": EXPERTS},
    kernlet.experts: {
        "x": X,
        "indices": CHOICES,
        "routing": normal(4, 2),
        "gate": EXPERTS,
        "up": EXPERTS,
        "down": normal(3, 5, 8),
    },
    kernlet.compress: {"a": W, "abs": 0.1},
    kernlet.decompress: {"packed": STREAM},
    kernlet.worst_compressed_size: {"shape": (3, 4), "dtype": "float32"},
    kernlet.to_sparse: {"a": W},
    kernlet.to_dense: {"a": A},
    kernlet.spmm: {"a": A, "b": W},
    kernlet.sddmm: {"a": X, "b": W, "pattern": A},
    kernlet.sparse_softmax: {"x": A},
    kernlet.sparse_attention: {"q": X, "k": W, "v": W, "mask": A},
}
ODD = [
    *(
        None,
        True,
        -1,
        0,
        1,
        8,
        2**31,
        2**70,
        0.5,
        float("nan"),
        "",
        "int4",
        "int8",
        "float16",
        b"abc",
        (),
        (4, 8),
        (-4, 8),
    ),
    *(W, W.T, X, X[0], X[0, 0], W[:0], normal(2, 8, 64), np.zeros((1,) * 9, "f"), np.full(256, np.nan, "f"), W > 0),
    *(np.arange(3), np.arange(16) * 2**40, np.arange(-9, 7, dtype="i4"), W.astype("i1"), STREAM, STREAM[:200]),
    *(
        torch.ones(8, 64).bfloat16(),
        torch.ones(4),
        scipy.sparse.csr_array(normal(4, 8)),
        scipy.sparse.csr_array((0, 8)),
    ),
    *(Q, A, kernlet.to_sparse(W.astype("f2"), two_of_four=True, sparsity=0.5), kernlet.to_sparse(normal(4, 8), bits=4)),
]


@pytest.mark.parametrize("function", VALID, ids=lambda function: function.__name__)
def test_no_input_gives_another_failure(function):
    generator, outcomes = random.Random(1), set()
    for _ in range(1500):
        arguments = dict(VALID[function])
        for name in generator.choices(list(inspect.signature(function).parameters), k=generator.randint(1, 2)):
            odd = generator.choice(ODD)
            if dataclasses.is_dataclass(VALID[function].get(name)) and generator.random() < 0.7:
                odd = dataclasses.replace(
                    VALID[function][name], **{generator.choice(list(vars(VALID[function][name]))): odd}
                )
            arguments[name] = odd
        try:
            function(**arguments)
            outcomes.add("result")
        except (kernlet.KernletError, TypeError, ValueError, MemoryError):
            outcomes.add("refusal")
    assert outcomes == {"result", "refusal"}
