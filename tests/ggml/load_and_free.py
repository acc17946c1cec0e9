"""Loads a model, decodes and frees it again and again. Prints what the fake driver holds after the first and last."""

import ctypes
import os
import sys

from ggml_api import ggml, start_backend

ggml.backend_free(start_backend("KERNLET0"))
llama = ctypes.CDLL(os.path.join(sys.argv[1], "libllama.so"))
driver = ctypes.CDLL("libcuda.so.1")


class Opaque(ctypes.Structure):
    """Stands for a struct of settings. A function that takes a smaller one reads only its start."""

    _fields_ = (("words", ctypes.c_size_t * 64),)


for name in ("llama_model_default_params", "llama_context_default_params", "llama_batch_get_one"):
    getattr(llama, name).restype = Opaque
llama.llama_model_load_from_file.restype = llama.llama_init_from_model.restype = ctypes.c_void_p

for turn in range(100):
    model = ctypes.c_void_p(llama.llama_model_load_from_file(sys.argv[2].encode(), llama.llama_model_default_params()))
    settings = llama.llama_context_default_params()
    ctypes.c_uint32.from_buffer(settings).value = 256  # n_ctx
    context = ctypes.c_void_p(llama.llama_init_from_model(model, settings))
    token = ctypes.c_int32(5)
    for _ in range(4):
        assert llama.llama_decode(context, llama.llama_batch_get_one(ctypes.byref(token), 1)) == 0
    llama.llama_free(context)
    llama.llama_model_free(model)
    if turn in (0, 99):
        print("objects", driver.fake_live_objects(), "graph launches", driver.fake_graph_launches())
