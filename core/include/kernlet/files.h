/* libkernlet_files: reads checkpoints and sparse matrices, and hands out their tensors in the form that the core takes.
 * Failures set the message of kl_last_error. docs/files.md says what is read. */
#ifndef KERNLET_FILES_H
#define KERNLET_FILES_H

#include <kernlet/kernlet.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An open checkpoint. Threads may share it. Its files are mapped, so the memory that it hands out changes with them,
 * and reading that raises SIGBUS once a file is cut short. kl_file_copy is safe from both. */
typedef struct kl_file kl_file;

typedef struct kl_file_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
  /* Safetensors files to read as one checkpoint, and no others. `path` is then the folder that has their config. */
  const char* const* shards;
  uint64_t shard_count;
  /* A JSON object that takes the place of the quantization_config in config.json. */
  const char* quantization_config;
} kl_file_options;

/* `path` is a safetensors, GGUF, npy, Matrix Market or smtx file, or a model's folder. One that cannot be read is
 * KL_BAD_DATA. */
KL_API kl_status kl_file_open(const char* path, const kl_file_options* options, kl_file** file);

/* Ends the life of every pointer that the file has handed out. NULL is allowed. */
KL_API kl_status kl_file_close(kl_file* file);

/* The number of tensors. The parts of a quantized tensor count as one. */
KL_API kl_status kl_file_count(kl_file* file, uint64_t* count);

/* Which call gives a tensor, if kl_file_tensor does not. */
enum { KL_FILE_QUANTIZED = 1, KL_FILE_SPARSE = 2 };

typedef struct kl_file_entry {
  uint32_t size;
  uint32_t flags; /* KL_FILE_ values. */
  const char* name;
  const char* type;     /* Such as "bf16", a format's name such as "q4_k", or for a pruned weight "2:4 i4". */
  const int64_t* shape; /* In row-major order, whatever the file's. */
  int64_t rank;
  uint64_t bytes; /* As stored. */
} kl_file_entry;

/* Describes a tensor. They are sorted by name. The caller sets the entry's `size`. */
KL_API kl_status kl_file_list(kl_file* file, uint64_t index, kl_file_entry* entry);

/* These give read-only host memory. It is the mapping itself where the file's bytes serve as they are, and otherwise
 * a converted copy that the file keeps. For `q` and `a`, the caller sets the `size`. A Matrix Market or smtx file
 * gives CSR of f64, and a pruned weight has the layout that it was saved in. */
KL_API kl_status kl_file_tensor(kl_file* file, const char* name, kl_tensor* tensor);
KL_API kl_status kl_file_quantized(kl_file* file, const char* name, kl_quantized* q);
KL_API kl_status kl_file_sparse(kl_file* file, const char* name, kl_sparse* a);

/* Copies bytes that the file has handed out to host memory. It reads the file and not the mapping, so it makes no page
 * of the mapping resident, and a file that has been written to since it was opened is KL_BAD_DATA. */
KL_API kl_status kl_file_copy(kl_file* file, const void* from, uint64_t bytes, void* to);

/* Frees any copy made for this tensor, and ends the life of the pointers to its data. It may be asked for again. */
KL_API kl_status kl_file_release(kl_file* file, const char* name);

/* Writes a JSON object, as kl_describe does. It has "kind", "metadata" (all of a GGUF file's, with its types),
 * and "warnings". */
KL_API kl_status kl_file_describe(kl_file* file, char* json, uint64_t capacity, uint64_t* needed);

#ifdef __cplusplus
}
#endif
#endif
