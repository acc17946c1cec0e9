/* Views of the caller's memory. Device and type numbers are DLPack's. */
#ifndef KERNLET_TENSOR_H
#define KERNLET_TENSOR_H

#include <stdint.h>

/* Where memory is. 0 also means KL_CPU. */
enum { KL_CPU = 1, KL_CUDA = 2 };

/* Element types: DLPack's code | bits << 8 | lanes << 16. */
enum {
  KL_I8 = 0x10800,
  KL_I16 = 0x11000,
  KL_I32 = 0x12000,
  KL_I64 = 0x14000,
  KL_U8 = 0x10801,
  KL_U16 = 0x11001,
  KL_U32 = 0x12001,
  KL_U64 = 0x14001,
  KL_F16 = 0x11002,
  KL_F32 = 0x12002,
  KL_F64 = 0x14002,
  KL_BF16 = 0x11004,
  KL_BOOL = 0x10806,
  /* For the compressor alone. */
  KL_F8_E4M3 = 0x1080A,
  KL_F8_E5M2 = 0x1080C,
  /* For the sparse calls alone. Of two in a byte the first is in the low half, and each row starts on a byte. */
  KL_I4 = 0x10400,
  KL_U4 = 0x10401
};

enum { KL_MAX_RANK = 8 };

/* A dense array. This struct never grows. */
typedef struct kl_tensor {
  void* data;                   /* The first element, aligned to its size. May be NULL if there are none. */
  int32_t device;               /* KL_CPU or KL_CUDA. */
  int32_t device_id;            /* The GPU's number, for KL_CUDA. */
  int32_t dtype;                /* 0 marks an optional tensor as absent. */
  int16_t rank;                 /* 0 to KL_MAX_RANK. */
  int16_t strided;              /* 0: packed in row-major order. 1: laid out by `strides`. */
  int64_t shape[KL_MAX_RANK];   /* The first `rank` entries are read. */
  int64_t strides[KL_MAX_RANK]; /* In elements. */
} kl_tensor;

/* A run of bytes. This struct never grows. */
typedef struct kl_buffer {
  void* data;
  uint64_t bytes;
} kl_buffer;

#endif
