"""Runs llama-cpp-python on kernlet. It comes with the packages `kernlet-ggml-sm90` and so on."""

import importlib
import os
import warnings
from ctypes import CDLL

from kernlet import _c
from kernlet._errors import NoBackendError
from kernlet._paths import install_prefix

__all__ = ["backend_path", "register"]


def backend_path() -> str:
    """Returns the path of the backend, which llama.cpp's own programs take in `GGML_BACKEND_PATH`."""
    inside = ("bin", "ggml-kernlet.dll") if os.name == "nt" else ("lib", "libggml-kernlet.so")
    return os.path.join(install_prefix(), *inside)


def register() -> bool:
    """Gives llama-cpp-python kernlet's GPUs. Call it before loading a model, and load that with `n_gpu_layers=-1`.

    Returns whether there is a GPU to use. If not, it warns with the remedy, and models run on llama.cpp's CPU backend.
    """
    importlib.import_module("llama_cpp")  # It loads ggml.
    _c.core()
    try:
        _c.check(CDLL(backend_path()).kl_ggml_register())
    except NoBackendError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=2)
        return False
    return True
