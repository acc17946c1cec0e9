"""Drives the backend on two of the fake driver's GPUs, which copy but run no kernel."""

import ctypes

import numpy as np
from ggml_api import ggml, new_context, start_backend

F32, COUNT = 0, 1024
first, second = start_backend("KERNLET0"), start_backend("KERNLET1")


def vector_on(backend):
    context = new_context()
    tensor = ggml.new_tensor_1d(context, F32, COUNT)
    assert ggml.backend_alloc_ctx_tensors(context, backend)
    return tensor


# Values travel from the host through both GPUs and back.
sent, received = np.arange(COUNT, dtype=np.float32), np.zeros(COUNT, np.float32)
here, there, back = vector_on(first), vector_on(second), vector_on(first)
ggml.backend_tensor_set(here, sent.ctypes.data, 0, sent.nbytes)
ggml.backend_tensor_memset(here, 0, 4, 4)
ggml.backend_tensor_copy_async(first, second, here, there)
event = ggml.backend_event_new(ggml.backend_get_device(second))
ggml.backend_event_record(event, second)
ggml.backend_event_wait(first, event)
ggml.backend_event_synchronize(event)
ggml.backend_tensor_copy(there, back)
ggml.backend_tensor_get_async(first, back, received.ctypes.data, 0, received.nbytes)
ggml.backend_synchronize(first)
sent[1] = 0
assert (received == sent).all()

# A node is declined if its source is on the other GPU, or if it has a parameter or a source that is new.
context = new_context()


def takes(node):
    return ggml.backend_supports_op(first, node) & 0xFF != 0


assert takes(ggml.add(context, here, back))
assert not takes(ggml.add(context, here, there))
PARAMETERS_AT, SOURCES_AT = 84, 152
for offset in (PARAMETERS_AT + 4 * 5, SOURCES_AT + 8 * 2):
    node = ggml.add(context, here, back)
    ctypes.c_size_t.from_address(node + offset).value = here
    assert not takes(node)

assert not ggml.backend_alloc_buffer(first, 1 << 62)
print("all is well")
