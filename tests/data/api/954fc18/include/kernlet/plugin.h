/* The interface between the core and a backend. Programs that use kernlet do not need it.
 *
 * The CPU backend and the GPU plugins fill the same table. A backend never allocates device memory, copies or waits,
 * and a plugin does not link the core. Every struct may grow: read only the fields that its `size` covers.
 * docs/plugins.md lists the operations and their operands. */
#ifndef KERNLET_PLUGIN_H
#define KERNLET_PLUGIN_H

#include <kernlet/kernlet.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes only if growing the structs cannot express a change. */
#define KL_PLUGIN_ABI 1

/* The section of a plugin's file that holds its record: lines of key=value, read without running the file.
 *   name, version, build   what it is; `build` differs whenever the code does
 *   abi                    KL_PLUGIN_ABI
 *   provides               "base"; other values are kept for add-ons, which the loader skips
 *   gpus                   compute capabilities, separated by commas: "9.0" is that one alone, and "8.0+" also
 *                          takes later minor versions on discrete GPUs. "6.1..." takes that one and every later
 *                          GPU, and ranks last
 *   min_driver             the oldest CUDA version of the driver, as cuDriverGetVersion gives it
 * Unknown keys and unknown entries of `gpus` are skipped. */
#define KL_PLUGIN_RECORD_SECTION ".kernlet"

/* What the core lends a backend, valid until it is closed. The CUDA context is current in every call to a plugin. */
typedef struct kl_host {
  uint32_t size;
  int32_t device_id;
  uint32_t multiprocessors; /* To size launches for. */
  uint32_t shared_bytes;    /* The most shared memory that the device gives a block. */
  void* self;               /* The first argument of the functions below. */
  /* A driver function, in the form that it had in `cuda_version`. NULL if the driver lacks it. */
  void* (*driver_symbol)(void* self, const char* name, int32_t cuda_version);
  void (*log)(void* self, int32_t level, const char* text);
  /* Gives the reason for the failure that this thread is about to return. */
  void (*set_error)(void* self, const char* text);
  /* The status to return for a driver function's error. The core remembers one that the GPU cannot recover from. */
  kl_status (*driver_status)(void* self, int32_t result);
  int32_t compute_capability; /* Such as 86. */
  int32_t driver_version;     /* As cuDriverGetVersion gives it. */
  const char* cache_path;     /* The context's settings of these names, or empty. */
  const char* nvrtc;
} kl_host;

/* One piece of work. The core has checked it, it is not empty, and its operands are on the device.
 * A backend answers KL_UNSUPPORTED to an operand, format, type or option that it does not know. */
typedef struct kl_job {
  uint32_t size;
  uint32_t operand_count;
  const void* const* operands; /* Each a kl_tensor or a kl_quantized, as the operation defines. */
  const void* options;         /* The operation's options struct. NULL if it would hold only defaults. */
  const kl_call* call;         /* In `run`, `scratch` covers the plan and is aligned to 256, and `report` is set. */
  int64_t origin;              /* Where this piece starts along the first axis of the whole. */
  int64_t second_origin;       /* The same along a second axis, if the operation is cut along two. */
  int64_t second_length;       /* The whole of that axis. */
} kl_job;

/* The options of "matmul", "find_outliers" and "quantize_inputs". */
typedef struct kl_product_options {
  uint32_t size;
  uint32_t flags; /* KL_MATMUL_ values. */
  float outlier_threshold;
} kl_product_options;

enum {
  KL_STREAM_OF_RMS = 1,     /* "summarize" adds the squares too, and "find_bound" takes the RMS for the range. */
  KL_STREAM_OWN_CHUNKS = 2, /* For "compress": the operand is for this piece's chunks, and not for all the stream's. */
  KL_STREAM_RANGE = 4       /* For "decompress": the stream may hold more values than `view`. */
};

/* The options of the compressor's operations, which always have them. */
typedef struct kl_stream_options {
  uint32_t size;
  uint32_t flags; /* KL_STREAM_ values. */
  double bound;
  double fill;    /* NaN for none. */
  kl_tensor view; /* The caller's whole array, without its data. */
} kl_stream_options;

/* The part of an axis that a piece holds. This struct never grows. */
typedef struct kl_extent {
  int64_t first;
  int64_t count;
  int64_t whole;
} kl_extent;

enum { KL_PIECE_4_BY_COLUMNS = 1, KL_PIECE_6_BY_COLUMNS = 2 }; /* How the dense operand of that number is stored. */

/* The options of the sparse operations, which always have them. Each piece has its own. */
typedef struct kl_sparse_piece {
  uint32_t size;
  uint32_t flags; /* KL_PIECE_ values. */
  double scale;
  kl_extent batches;
  kl_extent rows; /* These three are the sparse matrix's. */
  kl_extent columns;
  kl_extent entries;
  kl_extent length; /* N of "spmm", or K of "sddmm". */
  int32_t layout;
  int32_t vector_length;
  int32_t dtypes[4]; /* Of operands 2, 4 and 6, which are given as bytes. The last is 0. */
} kl_sparse_piece;

typedef struct kl_plan {
  uint32_t size;
  uint32_t kernel; /* The index that `describe_kernel` takes. */
  uint64_t scratch_bytes;
  uint64_t choice[4]; /* The backend's own. */
} kl_plan;

/* Both functions are thread-safe. */
typedef struct kl_operation {
  uint32_t size;
  uint32_t flags; /* None yet. */
  /* Chooses a kernel. Reads no operand's data, whose pointers may be NULL. Of them, the scratch may depend only on
   * whether an input starts at a multiple of 16 bytes. */
  kl_status (*plan)(void* backend, const kl_job* job, kl_plan* plan);
  /* Queues the work on the job's stream. The CPU backend finishes it. */
  kl_status (*run)(void* backend, const kl_job* job, const kl_plan* plan);
} kl_operation;

typedef struct kl_plugin {
  uint32_t size;
  uint32_t abi;
  /* Once for each context. Proves that the device accepts the plugin's code. */
  kl_status (*open)(const kl_host* host, void** backend);
  void (*close)(void* backend);
  /* NULL if the backend does not offer it. */
  const kl_operation* (*find_operation)(void* backend, const char* name);
  /* The entries from here on may be NULL or absent. */
  /* The name of a kernel that this device can run, and through `operation` what it serves. NULL past the last. */
  const char* (*describe_kernel)(void* backend, uint32_t index, const char** operation);
  /* Loads the kernels of one operation, or of all if it is NULL. */
  kl_status (*warm)(void* backend, const char* operation);
} kl_plugin;

/* A plugin's one export. NULL if it cannot serve a core of that ABI. */
KL_API const kl_plugin* kl_plugin_entry(uint32_t core_abi);

#ifdef __cplusplus
}
#endif
#endif
