import os

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # On a GPU, transformers would download some.


def _torch_on(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    torch.manual_seed(0)
    return torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    _torch_on(request.param)
    return request.param


@pytest.fixture(params=["numpy", "torch-cpu", "torch-cuda", "jax", "cupy"])
def own(request):
    """Turns an array of NumPy into one of the library under test."""
    library, _, device = request.param.partition("-")
    if library == "torch":
        torch = _torch_on(device)
        return lambda array: torch.tensor(np.asarray(array), device=device)
    return pytest.importorskip({"jax": "jax.numpy"}.get(library, library)).array
