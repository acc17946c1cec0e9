/* Sparse matrices and their products. docs/sparse.md gives the layouts, the types that go together and the accuracy.
 *
 * A dense operand is matrices [..., rows, columns], stored by rows or by columns with a constant gap. The axes before
 * them are the batch, which follow each other at that same distance. An input with no such axes serves the whole batch.
 * Offsets and indices that are faulty are reported as KL_BAD_DATA, and the output is then not to be used. */
#ifndef KERNLET_SPARSE_H
#define KERNLET_SPARSE_H

#include <kernlet/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  KL_SPARSE_VECTORS =
      0,               /* Each entry is a column of `vector_length` neighbouring rows. With a length of 1 it is CSR. */
  KL_SPARSE_2_OF_4 = 1 /* Two values in each four columns, of f16, bf16, i8, u8 or i4. */
};

/* Plain data: every backend reads the same bytes. Its tensors are packed, and all on one device. In a GPU's memory the
 * values start at a multiple of 16 bytes, and so do the indices of 2:4. Below, P is the columns rounded up to 128. */
typedef struct kl_sparse {
  uint32_t size;
  uint32_t flags;        /* None yet. */
  int32_t layout;        /* A KL_SPARSE_ value. */
  int32_t vector_length; /* V: 1 (the default), 2, 4 or 8. */
  int64_t rows;
  int64_t columns;
  kl_tensor offsets; /* i32 or i64 [ceil(rows / V) + 1]: where the entries of each V rows start. 2:4: absent. */
  kl_tensor indices; /* i32 or i64 [entries]: their columns. 2:4: u32 [ceil(rows / 16), P / 2]. */
  kl_tensor values;  /* [..., entries, V], or [entries] if V is 1. Absent in a pattern. 2:4: [rows, P / 2]. */
  kl_tensor scales;  /* Optional, f32 [..., rows]: a factor for each row. 2:4 of i4 has one for each 256 columns: [rows,
                        ceil(P / 256)]. */
} kl_sparse;

enum {
  KL_CONVERT_PRUNE = 1,     /* Keep the vectors of the largest norms, or for 2:4 the two largest of each four. */
  KL_CONVERT_DROP_ZEROS = 2 /* Leave out the zeros that `sparse` stores, such as those that fill its vectors. */
};

/* What to make a sparse matrix of: either `dense` or `sparse`, in host memory and of any type of number. */
typedef struct kl_sparse_source {
  uint32_t size;
  uint32_t flags;  /* KL_CONVERT_ values. */
  kl_tensor dense; /* [rows, columns]. Its zeros are left out, unless there is a mask. */
  kl_tensor mask;  /* Optional, bool or u8 of that shape: the values to take are those where it is not 0. */
  /* Its columns may be in any order, and duplicates are summed. A pattern's entries are ones. */
  const kl_sparse* sparse;
  double sparsity; /* To prune vectors: the share of all places to leave empty, from 0 to 1. */
  /* Quantizes each row to integers of 2 to 16 bits and a scale. 0: values are rounded to a floating-point type, and an
   * integer type must hold them exactly. */
  int64_t bits;
} kl_sparse_source;

/* Given a's `size`, `layout` and `vector_length`, describes its tensors, on the host and without data. The caller then
 * points each at memory. `a->values.dtype` may choose the type, which is otherwise the source's, or with `bits` the
 * smallest signed one. 2:4 has i4 only if it is chosen. */
KL_API kl_status kl_sparse_init(const kl_sparse_source* source, kl_sparse* a);

/* Fills them. These four calls run on the caller's thread. */
KL_API kl_status kl_sparse_convert(const kl_sparse_source* source, const kl_sparse* a);

/* Writes all of `dense` [rows, columns], with a's scales applied. */
KL_API kl_status kl_sparse_expand(const kl_sparse* a, const kl_tensor* dense);

/* Writes the pattern of the transpose of a CSR matrix, for the product that a backward pass needs. The caller makes
 * room in host memory: `transposed` is CSR with a's rows and columns exchanged and as many entries, and `order` is i32
 * or i64 [entries]. Entry e of the transpose has the value of a's entry order[e], so kl_gather can follow new values on
 * any device. No values or scales are read or written. */
KL_API kl_status kl_sparse_transpose(const kl_sparse* a, const kl_sparse* transposed, const kl_tensor* order);

/* Scales need a floating-point output. */
typedef struct kl_spmm_options {
  uint32_t size;
  uint32_t flags;     /* None yet. */
  double scale;       /* A factor for every output. 0 means 1. */
  kl_tensor b_scales; /* Optional, f32 [..., N]: one for each column of b. */
} kl_spmm_options;

/* c[..., M, N] = a[..., M, K] times b[..., K, N]. Both hold integers of 4, 8 or 16 bits, or one floating-point type.
 * Integer sums are exact. c is then i64, or i32 with a sum that does not fit reported as KL_CAUSE_OVERFLOW, or floats.
 * For a pruned layer, b of f16, bf16 or f32 also takes integers of 4 or 8 bits in a, and f32 takes 16-bit floats. */
KL_API kl_status kl_spmm(kl_context* context, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c,
                         const kl_spmm_options* options, const kl_call* call);

KL_API kl_status kl_spmm_scratch(kl_context* context, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c,
                                 const kl_spmm_options* options, uint64_t* bytes);

KL_API kl_status kl_spmm_plan(kl_context* context, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c,
                              const kl_spmm_options* options, const kl_plan_options* plan_options, kl_plan** plan);

typedef struct kl_sddmm_options {
  uint32_t size;
  uint32_t flags;     /* None yet. */
  double scale;       /* 0 means 1. */
  kl_tensor a_scales; /* Optional, f32 [..., M]: one for each row of a. */
  kl_tensor b_scales; /* Optional, f32 [..., N]: one for each row of b. */
} kl_sddmm_options;

/* Writes c's values: those of a[..., M, K] times b[..., N, K] transposed at its entries. The types are kl_spmm's,
 * but not mixed. c has vectors, and no scales. */
KL_API kl_status kl_sddmm(kl_context* context, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c,
                          const kl_sddmm_options* options, const kl_call* call);

KL_API kl_status kl_sddmm_scratch(kl_context* context, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c,
                                  const kl_sddmm_options* options, uint64_t* bytes);

KL_API kl_status kl_sddmm_plan(kl_context* context, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c,
                               const kl_sddmm_options* options, const kl_plan_options* plan_options, kl_plan** plan);

typedef struct kl_sparse_softmax_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
  double scale;   /* Multiplies x first. 0 means 1. */
  kl_tensor mask; /* Optional, bool or u8 [..., entries, V]: values where it is 0 take no part, as -infinity does. */
  /* Optional, f32 [..., columns], not negative: multiply the results. They can carry the scales of the rows of the
   * matrix that y is to multiply. */
  kl_tensor column_factors;
} kl_sparse_softmax_options;

/* The softmax of each row of x (f32, f16, bf16 or i32) over its entries, as values for the same offsets and indices.
 * With `y_scales` [..., rows], the results are y_values times those, and y_values may be u8 or u16. Without, it is
 * NULL. A row in which nothing takes part gives zeros. */
KL_API kl_status kl_sparse_softmax(kl_context* context, const kl_sparse* x, const kl_tensor* y_values,
                                   const kl_tensor* y_scales, const kl_sparse_softmax_options* options,
                                   const kl_call* call);

KL_API kl_status kl_sparse_softmax_scratch(kl_context* context, const kl_sparse* x, const kl_tensor* y_values,
                                           const kl_tensor* y_scales, const kl_sparse_softmax_options* options,
                                           uint64_t* bytes);

KL_API kl_status kl_sparse_softmax_plan(kl_context* context, const kl_sparse* x, const kl_tensor* y_values,
                                        const kl_tensor* y_scales, const kl_sparse_softmax_options* options,
                                        const kl_plan_options* plan_options, kl_plan** plan);

typedef struct kl_sparse_attention_options {
  uint32_t size;
  uint32_t flags;           /* None yet. */
  double scale;             /* Of the scores. 0 means 1 / sqrt(D). */
  int32_t bits;             /* 8 quantizes each row of q, k and v. 0: they are used as they are. */
  int32_t probability_bits; /* With `bits`, if the steps run apart: 8, or 16 (the default). */
} kl_sparse_attention_options;

/* y[..., M, E] = softmax(scale times q[..., M, D] times k[..., N, D] transposed) times v[..., N, E], over the entries
 * of `mask` [M, N]. If that has values, they are a mask as kl_sparse_softmax takes it. q, k and v are packed, of one
 * batch and of one type: f32, f16 or bf16. */
KL_API kl_status kl_sparse_attention(kl_context* context, const kl_tensor* q, const kl_tensor* k, const kl_tensor* v,
                                     const kl_sparse* mask, const kl_tensor* y,
                                     const kl_sparse_attention_options* options, const kl_call* call);

KL_API kl_status kl_sparse_attention_scratch(kl_context* context, const kl_tensor* q, const kl_tensor* k,
                                             const kl_tensor* v, const kl_sparse* mask, const kl_tensor* y,
                                             const kl_sparse_attention_options* options, uint64_t* bytes);

KL_API kl_status kl_sparse_attention_plan(kl_context* context, const kl_tensor* q, const kl_tensor* k,
                                          const kl_tensor* v, const kl_sparse* mask, const kl_tensor* y,
                                          const kl_sparse_attention_options* options,
                                          const kl_plan_options* plan_options, kl_plan** plan);

#ifdef __cplusplus
}
#endif
#endif
