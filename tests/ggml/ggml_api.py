"""Enough of ggml's public functions for the scripts here. A script's first argument is the folder of its libraries."""

import os
import sys
from ctypes import CDLL, Structure, c_bool, c_float, c_size_t, c_void_p

LIBRARY = CDLL(os.path.join(sys.argv[1], "libggml.so"))


class Settings(Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("allocates_nothing", c_bool))


class Ggml:
    """Passes an int as a word and a float as a C float. Each function gives a word."""

    def __getattr__(self, name):
        function = getattr(LIBRARY, f"ggml_{name}")
        function.restype = c_size_t
        converted = {int: c_size_t, float: c_float}
        return lambda *given: function(*(converted.get(type(each), lambda same: same)(each) for each in given))


ggml = Ggml()


def new_context():
    return ggml.init(Settings(1 << 21, None, True))


def start_backend(name):
    if not ggml.backend_dev_by_name(b"CPU"):
        ggml.backend_load(os.path.join(sys.argv[1], "libggml-cpu.so").encode())
    if not ggml.backend_reg_by_name(b"kernlet"):
        ggml.backend_load(os.environ["GGML_BACKEND_PATH"].encode())
    return ggml.backend_init_by_name(name.encode(), None)
