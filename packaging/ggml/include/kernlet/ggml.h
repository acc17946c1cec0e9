/* libggml-kernlet: a backend that ggml loads. llama.cpp's own programs find it through GGML_BACKEND_PATH. */
#ifndef KERNLET_GGML_H
#define KERNLET_GGML_H

#include <kernlet/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Adds kernlet's devices to the ggml that this process has loaded, for a host that does not look for backends. Call it
 * before loading a model. A second call changes nothing. KL_NO_BACKEND says why there is no device, and the host then
 * goes on with its CPU. */
KL_API kl_status kl_ggml_register(void);

#ifdef __cplusplus
}
#endif
#endif
