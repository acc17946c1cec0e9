/* The interface between the core and its plugins and add-ons. Programs that use kernlet do not need it.
 *
 * The CPU backend and the GPU plugins fill the same table. A backend never allocates device memory, copies or waits,
 * and a plugin does not link the core. The core loads only files of its own ABI, so these structs have no size. */
#ifndef KERNLET_PLUGIN_H
#define KERNLET_PLUGIN_H

#include <kernlet/kernlet.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It rises with every change to this file's structs. */
#define KL_PLUGIN_ABI 4

/* The section of a plugin's file that holds its record: lines of key=value, read without running the file.
 *   provides     "base", or the name of an add-on
 *   name         a base plugin's is its architecture, such as "sm90". An add-on's host library has the add-on's name,
 *                and its plugins add a dash and the base plugin's name
 *   version      a base plugin's major and minor version must be the core's, and an add-on's plugin's those of its
 *                host library, since the two share the declarations of their operations
 *   build        differs whenever the code does
 *   abi          KL_PLUGIN_ABI
 *   gpus         compute capabilities, separated by commas: "9.0" is that one alone, and "8.0+" also takes later minor
 *                versions, except on Tegra. "6.1..." takes that one and every later GPU, and ranks last
 *   min_driver   the oldest CUDA version of the driver, as cuDriverGetVersion gives it
 * A host library has neither of the last two. */
#define KL_PLUGIN_RECORD_SECTION ".kernlet"

/* What the core lends a backend, valid until it is closed. The CUDA context is current in every call to a plugin. */
typedef struct kl_host {
  void* self; /* The first argument of the functions below. */
  void (*log)(void* self, int32_t level, const char* text);
  /* Gives the reason for the failure that this thread is about to return. */
  void (*set_error)(void* self, const char* text);

  /* On the CPU. Calls `body` for ranges of about `grain` items that cover 0 to `count`, on the context's threads. */
  void (*parallel_for)(void* self, int64_t count, int64_t grain, void (*body)(void* user, int64_t begin, int64_t end),
                       void* user);
  /* On the CPU. Keeps the fault with the lowest index, whichever thread comes first. */
  void (*report)(void* self, kl_report* report, int32_t cause, int64_t index);

  /* The rest is for GPUs. A driver function, in the form that it had in `cuda_version`. NULL if the driver lacks it. */
  void* (*driver_symbol)(void* self, const char* name, int32_t cuda_version);
  /* The status to return for a driver function's error. The core remembers one that the GPU cannot recover from. */
  kl_status (*driver_status)(void* self, int32_t result);
  const char* cache_path; /* The context's settings of these names, or empty. */
  const char* nvrtc;
  const char* tuning;         /* For a base plugin: the entries of its tuning file, a line each, or empty. */
  uint32_t multiprocessors;   /* To size launches for. On the CPU, the context's threads. */
  uint32_t shared_bytes;      /* The most shared memory that the device gives a block. */
  int32_t compute_capability; /* Such as 86. */
  int32_t driver_version;     /* As cuDriverGetVersion gives it. */
  /* Each of these is 0 if the driver does not say. */
  uint32_t shared_bytes_per_sm;
  uint32_t l2_bytes;
  double memory_bytes_per_cycle; /* One multiprocessor's share of the peak bandwidth. */
} kl_host;

/* The part of an axis that a piece holds. */
typedef struct kl_extent {
  int64_t first;
  int64_t count;
  int64_t whole;
} kl_extent;

/* What the caller forces, as in kl_plan_options. NULL and 0 leave that part to the backend. */
typedef struct kl_forced {
  const char* kernel;
  const char* tile;
  int64_t split_k;
} kl_forced;

/* One piece of an operation. The core has checked it, it is not empty, and its operands are on the device. */
typedef struct kl_job {
  /* As the operation declares them: each a kl_tensor or a kl_quantized. Those past the count are absent. An add-on's
   * are all there, as tensors of KL_MAX_AXES axes with their strides set. A broadcast axis has the piece's length and
   * a stride of 0. */
  const void* const* operands;
  int64_t operand_count;
  const void* options; /* The operation's whole options struct, if it has one. */
  /* In `run`, `scratch` covers the choice and is aligned to 256, and `report` is set. `kernel` is not used. */
  const kl_call* call;
  kl_forced forced; /* Only for `choose`. */
  kl_extent axes[KL_MAX_AXES];
} kl_job;

/* All that a backend has decided for a job. */
typedef struct kl_choice {
  uint32_t kernel;  /* The index that `describe_kernel` takes. */
  uint32_t split_k; /* The core sets 1 beforehand. */
  uint64_t scratch_bytes;
  /* These three are for tuning, and the core sets 0 beforehand. */
  double estimate;    /* The time that the backend expects, in its own unit. */
  uint64_t layer;     /* A hash of the job without its number of tokens. 0 if the job cannot be tuned. */
  uint64_t is_tuned;  /* 1 if the tuning file changed the choice. */
  uint64_t state[24]; /* The backend's own plain data, with no address of an operand. */
} kl_choice;

typedef struct kl_kernel_info {
  const char* name;
  const char* function;  /* The name without its format, type and tile. */
  const char* tile;      /* NULL on the CPU. */
  const char* operation; /* NULL for a kernel that only prepares another's operands, and cannot be forced. */
} kl_kernel_info;

/* Every function but `open` and `close` is thread-safe. An add-on's operations are named without the add-on. */
typedef struct kl_plugin {
  /* Once for each context. Proves that the device accepts the plugin's code. */
  kl_status (*open)(const kl_host* host, void** backend);
  void (*close)(void* backend);
  /* The index that `choose` and `run` take. -1 if the backend does not offer it. */
  int32_t (*find_operation)(void* backend, const char* name);
  /* Reads no operand's data, and of an address only the remainder by 16. It may be NULL.
   * KL_UNSUPPORTED if no kernel that `forced` allows can take the job. */
  kl_status (*choose)(void* backend, int32_t operation, const kl_job* job, kl_choice* choice);
  /* Queues the work on the job's stream, with no allocation once its kernels are loaded. The CPU backend finishes it.
   * The job is the one that was chosen for, or differs from it in its call and by multiples of 16 in its addresses. */
  kl_status (*run)(void* backend, int32_t operation, const kl_job* job, const kl_choice* choice);
  /* Describes one of the kernels that this device can run. 0 past the last. */
  int32_t (*describe_kernel)(void* backend, uint32_t index, kl_kernel_info* info);
  /* Loads one kernel, or all if the index is -1. */
  kl_status (*load)(void* backend, int32_t kernel);
} kl_plugin;

/* A plugin's one export. NULL if it cannot serve a core of that ABI. */
KL_API const kl_plugin* kl_plugin_entry(uint32_t core_abi);

enum { KL_READ = 0, KL_WRITE = 1, KL_UPDATE = 2 };

enum {
  KL_OPERAND_OPTIONAL = 1,
  KL_OPERAND_BROADCAST = 2 /* For an input: an axis that it lacks, or has with a length of 1, repeats. */
};

/* An operand of an add-on's operation. In a mask of axes, bit 3 is the last axis. */
typedef struct kl_operand_declaration {
  const char* name;
  uint32_t access; /* KL_READ, KL_WRITE or KL_UPDATE. */
  uint32_t flags;  /* KL_OPERAND_ values. */
  /* The axes on which it has a length of its own, and which every piece gets whole, as attention's keys do. The work
   * is not cut along those of a written operand, unless that is a KL_UPDATE with all four: a total of all pieces. */
  uint32_t own_axes;
  /* For a written operand: bit i allows it to be the very same view as operand i, so that the call works in place. */
  uint32_t in_place;
  int32_t dtypes[8]; /* Those that it may have, and then zeros. */
} kl_operand_declaration;

/* An add-on's operation. Its first operand has the shape of the work, which the core may cut along any axis. */
typedef struct kl_declaration {
  const char* name;
  const kl_operand_declaration* operands;
  uint32_t operand_count;
  uint32_t uncut_axes;    /* Those that every piece must have whole, such as the axis of a sum. */
  uint32_t options_bytes; /* Of a struct that begins with `size` and `flags`. 0 if there is none. */
  uint32_t known_flags;
  /* Optional: the checks that the fields above cannot express. It reads no data, and gives its reason to set_error. */
  kl_status (*check)(const kl_host* host, const kl_job* whole);
  /* The CPU's kernel, and optionally the scratch that it needs. */
  kl_status (*run)(const kl_host* host, const kl_job* job);
  uint64_t (*scratch)(const kl_host* host, const kl_job* job);
  /* Optional, for an operation that can run for seconds: its multiply-adds for each element of the work. On a GPU that
   * drives a display, the core then cuts the work into launches that the watchdog allows. */
  int64_t (*depth)(const kl_job* whole);
  /* Optional, for a sum of many terms. The work then has the shape [1, rows, terms, width], and the last operand is the
   * only one that is written: [rows, any width], with every axis its own. For each row the core keeps this many bytes
   * on the device, which start as zeros, and gives them to every job as one more operand. The jobs that add terms to
   * these totals lack the last operand. Then jobs that have no other declared operand finish the rows. */
  uint64_t (*total_bytes)(const kl_job* whole);
  /* Optional, for an operation that gains from larger pieces than the core makes. No piece gets more scratch. */
  uint64_t most_scratch;
  /* Optional: a fault's message, such as "point # is not on the curve", with # for its index. It is asked about every
   * add-on's faults, so choose unusual numbers for your causes, and give NULL for the others. */
  const char* (*fault_text)(int32_t cause);
} kl_declaration;

/* A conformance case, which `kernlet selftest` runs on every kernel of its operation. */
typedef struct kl_case {
  const char* name;
  const char* operation;     /* Without the add-on's name. */
  const kl_tensor* operands; /* On the host, holding the inputs. Two with the same data are one buffer. */
  const void* options;
  /* For each written operand, the right values in row-major order. NULL for the others. */
  const double* const* expected;
  double tolerance; /* The largest error, as a share of the largest expected magnitude. */
  /* The fault that the case must report, if `position` is not 0. Its outputs are then not compared. */
  kl_report fault;
} kl_case;

/* What an add-on's host library holds. */
typedef struct kl_addon {
  const kl_declaration* operations;
  int64_t operation_count;
  /* Makes each case, and gives it to `run`. */
  void (*cases)(void (*run)(void* suite, const kl_case* one), void* suite);
} kl_addon;

/* A host library's entry. NULL if it cannot serve a core of that ABI. */
KL_API const kl_addon* kl_addon_entry(uint32_t core_abi);

#ifdef __cplusplus
}
#endif
#endif
