"""Quantization, quantized and sparse matrix products, and error-bounded compression."""

import os


def install_prefix() -> str:
    """The folder that holds bin, include and lib, as for CMAKE_PREFIX_PATH."""
    return os.path.dirname(os.path.abspath(__file__))


def library_path() -> str:
    """The core's shared library."""
    return os.path.join(install_prefix(), *(("bin", "kernlet.dll") if os.name == "nt" else ("lib", "libkernlet.so.0")))
