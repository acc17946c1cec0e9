/* Error-bounded compression of f32, f64, f16 and bf16 arrays. FP8 is always compressed without loss.
 *
 * Every finite value comes back within the bound, exactly. NaN, infinities and fill values come back bit for bit.
 * A compressed stream is `packed`, a vector of KL_U8. In a GPU's memory it starts at a multiple of 4 bytes. */
#ifndef KERNLET_COMPRESS_H
#define KERNLET_COMPRESS_H

#include <kernlet/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The range and the RMS are those of the finite values other than the fill value. */
enum {
  KL_COMPRESS_OF_RANGE = 1, /* `bound` is a share of the largest value less the smallest. */
  KL_COMPRESS_OF_RMS = 2,   /* `bound` is a share of the root mean square. */
  KL_COMPRESS_FILL = 4,     /* `fill` is set. */
  KL_COMPRESS_HIGH = 8,     /* The high level, which takes longer and gives smaller streams. */
  KL_COMPRESS_COMPLEX = 16  /* A note for readers: the first axis holds the real and the imaginary parts. */
};

enum { KL_SUMMARY_LENGTH = 192, KL_LARGEST_STREAM_HEADER = 112 };

typedef struct kl_compress_options {
  uint32_t size;
  uint32_t flags; /* KL_COMPRESS_ values. */
  double bound;   /* The largest error. 0 is lossless. */
  double fill;    /* The value that marks missing data. It is rounded to the array's type. */
  /* Optional, from kl_summarize: a relative bound then refers to those values, and not to each array's own. */
  kl_tensor summary;
} kl_compress_options;

/* The most bytes that the stream of an array with this type and shape can take. */
KL_API kl_status kl_compress_worst_size(const kl_tensor* x, const kl_compress_options* options, uint64_t* bytes);

/* Compresses each of the `count` arrays x[i] to the start of packed[i]. `sizes` is `count` values of KL_I64, on the
 * host or the device, and receives each stream's length. A stream that does not fit is the fault KL_CAUSE_NO_ROOM, and
 * its size is then the room that it needs. */
KL_API kl_status kl_compress(kl_context* context, int64_t count, const kl_tensor* x, const kl_tensor* packed,
                             const kl_tensor* sizes, const kl_compress_options* options, const kl_call* call);

KL_API kl_status kl_compress_scratch(kl_context* context, int64_t count, const kl_tensor* x, const kl_tensor* packed,
                                     const kl_tensor* sizes, const kl_compress_options* options, uint64_t* bytes);

KL_API kl_status kl_compress_plan(kl_context* context, int64_t count, const kl_tensor* x, const kl_tensor* packed,
                                  const kl_tensor* sizes, const kl_compress_options* options,
                                  const kl_plan_options* plan_options, kl_plan** plan);

/* Adds x to `summary`, so that several arrays, or the parts of one, can share a relative bound. Pass the flags and the
 * fill value that you will compress with. The summary is KL_SUMMARY_LENGTH values of KL_U64, which start as zeros.
 * Their meaning may change between releases. */
KL_API kl_status kl_summarize(kl_context* context, const kl_tensor* x, const kl_tensor* summary,
                              const kl_compress_options* options, const kl_call* call);

KL_API kl_status kl_summarize_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* summary,
                                      const kl_compress_options* options, uint64_t* bytes);

KL_API kl_status kl_summarize_plan(kl_context* context, const kl_tensor* x, const kl_tensor* summary,
                                   const kl_compress_options* options, const kl_plan_options* plan_options,
                                   kl_plan** plan);

typedef struct kl_compressed_info {
  uint32_t size;
  uint32_t flags; /* KL_COMPRESS_FILL and KL_COMPRESS_COMPLEX as given, and KL_COMPRESS_HIGH for version 2. */
  uint64_t version;
  uint64_t stream_bytes;
  double bound; /* Absolute, also if it was asked for as a share. */
  double fill;
  kl_tensor view; /* The type and shape that it decodes to, on the host and without data. */
} kl_compressed_info;

/* Checks and reads a stream's header, from at most KL_LARGEST_STREAM_HEADER bytes of host memory. `available` counts
 * all the bytes that you have of the stream, and one that claims more is refused. The caller sets the info's `size`. */
KL_API kl_status kl_compressed_describe(const void* header, uint64_t available, kl_compressed_info* info);

/* A box in an array. Its rank and extents are those of the output that takes it. */
typedef struct kl_box {
  int64_t shape[KL_MAX_RANK];  /* The whole array's, which must be the stream's. */
  int64_t starts[KL_MAX_RANK]; /* The box's first index along each axis. */
} kl_box;

typedef struct kl_decompress_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
  /* Optional, `count` entries on the host: y[i] receives the values from this row-major index on, as many as it holds.
   */
  const int64_t* starts;
  const kl_box* boxes; /* Or `count` of these on the host: y[i] receives that box. */
} kl_decompress_options;

/* Decodes each packed[i], which may be longer than its stream, to y[i]. That has the stream's type, and without
 * `starts` or `boxes` its number of values. */
KL_API kl_status kl_decompress(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                               const kl_decompress_options* options, const kl_call* call);

KL_API kl_status kl_decompress_scratch(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                                       const kl_decompress_options* options, uint64_t* bytes);

KL_API kl_status kl_decompress_plan(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                                    const kl_decompress_options* options, const kl_plan_options* plan_options,
                                    kl_plan** plan);

#ifdef __cplusplus
}
#endif
#endif
