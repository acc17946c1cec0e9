/* Queued copies, events and CUDA graphs, for a program that schedules its own streams without a CUDA header.
 * Events and graphs are the driver's own handles. Destroy them before their context. */
#ifndef KERNLET_QUEUE_H
#define KERNLET_QUEUE_H

#include <kernlet/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Queues a copy. Each side may be on the host or on any GPU, and the two must not overlap. Pinned memory is in use
 * until the copy has run. Other host memory is free again when the call returns. */
KL_API kl_status kl_queue_copy(kl_context* context, const void* from, void* to, uint64_t bytes, void* stream);

/* Queues setting each byte to `value`, from 0 to 255, on the context's device. */
KL_API kl_status kl_queue_fill(kl_context* context, int32_t value, void* to, uint64_t bytes, void* stream);

/* Makes a CUevent without timing. One that was never recorded has happened. A CPU context gives NULL, which its other
 * functions take. */
KL_API kl_status kl_event_create(kl_context* context, void** event);

/* NULL is allowed. */
KL_API kl_status kl_event_destroy(kl_context* context, void* event);

/* The event happens when the work now on the stream has ended. */
KL_API kl_status kl_event_record(kl_context* context, void* event, void* stream);

/* Later work on the stream waits for the event, which may be another GPU's. The host does not wait. */
KL_API kl_status kl_queue_wait(kl_context* context, void* event, void* stream);

/* The host waits for the event. */
KL_API kl_status kl_event_synchronize(kl_context* context, void* event);

/* Calls `queue`, and makes a CUgraphExec of the work that it queues on the stream, which does not run now. The stream
 * cannot be the default one. If `queue` fails, its status and message are returned. A CPU context gives
 * KL_UNSUPPORTED. */
KL_API kl_status kl_graph_capture(kl_context* context, void* stream, kl_status (*queue)(void* user), void* user,
                                  void** graph);

KL_API kl_status kl_graph_launch(kl_context* context, void* graph, void* stream);

/* A launch may still be running. NULL is allowed. */
KL_API kl_status kl_graph_destroy(kl_context* context, void* graph);

#ifdef __cplusplus
}
#endif
#endif
