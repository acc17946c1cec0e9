"""A product on ggml's CPU backend, from the shared libraries of a native build."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

TYPES = {"q4_0": 2, "q8_0": 8, "q4_k": 12}


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("only_describes", c_bool))


class Ggml:
    def __init__(self, folder, threads):
        for name in ("base", "cpu"):
            self._library = ctypes.CDLL(f"{folder}/libggml-{name}.so", ctypes.RTLD_GLOBAL)
        self._buffers = []
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, c_int(threads))
        finder = self.call(
            "backend_reg_get_proc_address", self.call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
        )
        extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(finder.value)(
            self.call("backend_get_device", self.backend)
        )
        kinds = [self.call("backend_cpu_buffer_type")]
        while extras[len(kinds) - 1]:
            kinds.append(c_void_p(extras[len(kinds) - 1]))
        # As they are stored, and repacked at load time for its kernels.
        self.layouts = {c_char_p(self.call("backend_buft_name", kind).value).value.decode(): kind for kind in kinds}

    def call(self, name, *arguments):
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def free(self):
        while self._buffers:
            self.call("backend_buffer_free", self._buffers.pop())

    def product(self, layout, format, codes, shape, x):
        """A function that multiplies and one that reads the result, or None if the layout lacks this format."""
        of_weights, of_graph = (self.call("init", _Settings(1 << 20, None, True)) for _ in range(2))
        weights = self.call("new_tensor_2d", of_weights, c_int(TYPES[format]), c_int64(shape[1]), c_int64(shape[0]))
        inputs = self.call("new_tensor_2d", of_graph, c_int(0), c_int64(shape[1]), c_int64(len(x)))
        outputs, graph = self.call("mul_mat", of_graph, weights, inputs), self.call("new_graph", of_graph)
        self.call("build_forward_expand", graph, outputs)
        self._buffers.append(self.call("backend_alloc_ctx_tensors_from_buft", of_weights, self.layouts[layout]))
        self._buffers.append(self.call("backend_alloc_ctx_tensors", of_graph, self.backend))
        if not (self.call("backend_supports_op", self.backend, outputs).value or 0) & 1:
            return None
        y = np.empty((len(x), shape[0]), np.float32)

        def move(name, tensor, array):
            self.call(
                f"backend_tensor_{name}", tensor, c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)
            )
            return array

        move("set", weights, codes)
        move("set", inputs, x)
        return lambda: self.call("backend_graph_compute", self.backend, graph), lambda: move("get", outputs, y)
