/* Memory and streams, so that a program needs no CUDA header. All of it also works on a CPU context. */
#ifndef KERNLET_MEMORY_H
#define KERNLET_MEMORY_H

#include <kernlet/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates on `device`, aligned to 256 bytes. On a GPU context, KL_CPU gives pinned memory. 0 bytes give NULL. */
KL_API kl_status kl_allocate(kl_context* context, int32_t device, uint64_t bytes, void** data);

/* Frees what this context's kl_allocate gave. NULL is allowed. */
KL_API kl_status kl_free(kl_context* context, void* data);

/* In bytes. The caller sets `size`, and the library fills what that covers. */
typedef struct kl_memory_info {
  uint32_t size;
  uint32_t flags;  /* None yet. */
  uint64_t limit;  /* 0 if none is set. */
  uint64_t held;   /* The scratch and staging that the context holds on its device, in use or idle. */
  uint64_t peak;   /* The most that it has held since it was made or trimmed. */
  uint64_t pinned; /* The host memory that it keeps pinned between calls. */
  uint64_t free;   /* On the whole device, as the driver reports it. */
  uint64_t total;
} kl_memory_info;

/* Memory from kl_allocate is the caller's, and is outside the limit and these figures. */
KL_API kl_status kl_memory_query(kl_context* context, kl_memory_info* info);

/* Frees the device and pinned memory that no call is using. It waits for queued work that used it. */
KL_API kl_status kl_memory_trim(kl_context* context);

/* Copies between two tensors of one type and shape, each on the host or on the context's device. */
KL_API kl_status kl_copy(kl_context* context, const kl_tensor* from, const kl_tensor* to, const kl_call* call);

/* Makes a CUstream that does not synchronize with the default stream. A CPU context gives NULL. */
KL_API kl_status kl_stream_create(kl_context* context, void** stream);

/* Destroys what this context's kl_stream_create gave. NULL is allowed. */
KL_API kl_status kl_stream_destroy(kl_context* context, void* stream);

/* Waits for the stream. Then returns, and clears, any fault that this context's queued calls have left. */
KL_API kl_status kl_synchronize(kl_context* context, void* stream);

#ifdef __cplusplus
}
#endif
#endif
