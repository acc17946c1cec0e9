/* Contexts, and the settings of a single call. */
#ifndef KERNLET_CONTEXT_H
#define KERNLET_CONTEXT_H

#include <kernlet/status.h>
#include <kernlet/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One device and its backend. Threads may share it. */
typedef struct kl_context kl_context;

/* A field left at zero takes the environment variable named beside it, and then the default. */
typedef struct kl_context_options {
  uint32_t size;
  uint32_t flags;           /* None yet. */
  const char* device;       /* "auto", "cpu", "cuda" or "cuda:N". KERNLET_DEVICE says what "auto" means. */
  const char* plugin;       /* Use this plugin, by name or path, or fail. KERNLET_PLUGIN. */
  const char* plugin_path;  /* Folders to search for plugins, separated as in PATH. KERNLET_PLUGIN_PATH. */
  const char* cpu;          /* The highest instruction set: "scalar", "neon", "avx2" and so on. KERNLET_CPU. */
  uint32_t threads;         /* CPU threads. KERNLET_THREADS; by default one for each usable core. */
  uint32_t multiprocessors; /* Size GPU launches as if the device had this many; by default its own count. */
  const char* memory_limit; /* The most device memory to hold for scratch and staging: "2GiB", "512 MB", "1.5g", "50%".
                               KERNLET_MEMORY_LIMIT; by default it follows what is free. */
  const char* cache_path;   /* For tuning and jit. KERNLET_CACHE_PATH; by default kernlet in the user's cache. */
  const char* nvrtc;        /* The NVRTC library for jit, or its folder. KERNLET_NVRTC; by default it is looked for. */
  const char* tuning;       /* A file of `kernlet tune`, a folder of them, or "none". KERNLET_TUNING; by default the
                               cache is searched, and then the plugin's folder. */
} kl_context_options;

/* "auto" takes the first GPU that has a plugin, or else the CPU. "cuda" never falls back. */
KL_API kl_status kl_context_create(const kl_context_options* options, kl_context** context);

/* Also frees the memory and streams made through the context. No work may be using them. NULL is allowed. */
KL_API kl_status kl_context_destroy(kl_context* context);

/* Where the context computes, as the `device` and `device_id` of a tensor that needs no staging. */
KL_API kl_status kl_context_device(kl_context* context, int32_t* device, int32_t* device_id);

/* Loads every kernel now, so that no later call waits for one. */
KL_API kl_status kl_context_warm(kl_context* context);

/* Moves a GPU context to another plugin, by name or path, while calls run. NULL looks again, with the settings that
 * the context was made with. Calls that have begun, and captured graphs, keep the old one. A failure changes nothing.
 */
KL_API kl_status kl_context_swap(kl_context* context, const char* plugin);

/* Writes a JSON object and its terminator. Later releases may add keys. The topics are
 *   "system":  the driver, the GPUs and the plugins. `context` may be NULL. Runs no plugin.
 *   "context": the context's device, backend and kernels.
 *   "formats": the quantized formats. `context` may be NULL.
 * `needed` receives the bytes required. With a `capacity` of 0 nothing else happens; any other that is too small is
 * KL_INVALID. */
KL_API kl_status kl_describe(kl_context* context, const char* topic, char* json, uint64_t capacity, uint64_t* needed);

/* As kl_describe's "system", but for a machine that is not at hand. `gpus` lists compute capabilities, as in
 * "7.5,sm_86". `driver` is its CUDA version, as in "12.4", or its release, as in "550.54.15". */
KL_API kl_status kl_describe_coverage(const char* gpus, const char* driver, char* json, uint64_t capacity,
                                      uint64_t* needed);

enum {
  KL_CAUSE_NOT_FINITE = 1, /* A value to quantize is NaN or infinite. */
  KL_CAUSE_TOO_LARGE = 2,  /* It is too large for the format's scales. */
  KL_CAUSE_BAD_TABLE = 3,  /* An entry of the table to quantize with is out of order, or outside -1 to 1. */
  KL_CAUSE_BAD_INDEX = 4,  /* An index to gather, or of a sparse matrix, is out of range. */
  KL_CAUSE_BAD_ORDER = 5,  /* An entry of a column order is out of range. */
  KL_CAUSE_BAD_COUNTS = 6, /* An expert's count of rows is negative or too large, or (at the last) the sum is wrong. */
  KL_CAUSE_NO_ROOM = 7,    /* A compressed stream does not fit. The position is the bytes that it needs. */
  /* For these, the index is in the stream's array, plus the lengths of the call's earlier outputs. */
  KL_CAUSE_NOT_A_STREAM = 8,
  KL_CAUSE_CUT = 9,
  KL_CAUSE_DAMAGED = 10,
  KL_CAUSE_TOO_NEW = 11,     /* A later release wrote it. */
  KL_CAUSE_OTHER_ARRAY = 12, /* It is sound, but has another type or length than the output, or lacks the range. */
  /* Of the sparse calls. */
  KL_CAUSE_BAD_OFFSETS = 13, /* They fall, or do not run from 0 to the number of entries. */
  KL_CAUSE_OVERFLOW = 14,    /* An exact sum does not fit its i32. */
  /* An entry of the importance to quantize with is negative, NaN or infinite. */
  KL_CAUSE_BAD_IMPORTANCE = 15
};

/* Receives faults in data. The caller zeroes it; the library only sets it. This struct never grows. */
typedef struct kl_report {
  kl_status status;  /* KL_OK or KL_BAD_DATA. It is negative from kl_report_take until the report is zeroed. */
  int32_t cause;     /* A KL_CAUSE_ value. */
  uint64_t position; /* 1 + the row-major index of the first faulty element. */
} kl_report;

enum {
  /* Cut the work to fit `scratch`. Fail with KL_NO_MEMORY if that cannot be done, or a host operand needs staging. */
  KL_CALL_NO_ALLOCATION = 1,
  /* A promise that no unfinished work on the stream writes this call's weights. The kernel may then begin to read
   * them while earlier kernels still run. */
  KL_CALL_WEIGHTS_READY = 2
};

/* On a GPU, a call whose operands are all in device memory is queued on `stream` and returns at once. Any other
 * call blocks until its results are written. */
typedef struct kl_call {
  uint32_t size;
  uint32_t flags;     /* KL_CALL_ values. */
  void* stream;       /* From kl_stream_create, or any CUstream or cudaStream_t. NULL is CUDA's default stream. */
  kl_buffer scratch;  /* On the context's device, with any contents. If it is short, the library allocates. */
  kl_report* report;  /* On the context's device, or in pinned memory. If NULL, a blocking call returns a fault itself,
                         and a queued call leaves it for kl_synchronize. */
  const char* kernel; /* For tests and tuning: run this kernel of kl_describe's list, or fail. */
  /* A blocking operation calls it on the caller's thread after each piece. It must not start an operation on this
   * context. Returning non-zero ends the call with KL_CANCELLED. */
  int32_t (*progress)(void* user, int64_t done, int64_t total);
  void* user;
} kl_call;

/* Returns the fault in a report that the host can read, with its message, or KL_OK. It does not wait, so a fault shows
 * only once its kernel has run. A fault is returned once: the report is zeroed after the work now on `stream`. */
KL_API kl_status kl_report_take(kl_context* context, kl_report* report, void* stream);

#ifdef __cplusplus
}
#endif
#endif
