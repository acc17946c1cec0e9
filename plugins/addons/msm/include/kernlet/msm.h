/* The msm add-on: multi-scalar multiplication on BN254, BLS12-381 and BLS12-377. Pass these names to kl_run.
 *
 * Every operand is KL_U8, and its last axis holds the bytes of one scalar or point, side by side. The other axes may
 * have any strides. Nothing here runs in constant time. */
#ifndef KERNLET_MSM_H
#define KERNLET_MSM_H

#include <kernlet/addon.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { KL_MSM_BN254 = 1, KL_MSM_BLS12_381 = 2, KL_MSM_BLS12_377 = 3 };

/* Encodings of a point. F is the bytes of a coordinate: 32 on BN254 and 48 on the others, and twice that in G2. The
 * length of the last axis chooses among an encoding's forms. */
enum {
  /* These hold x and then y, c0 before c1, as little-endian numbers in 2F bytes. Infinity is (0, 0).
   * An output may also have 3F bytes, for X, Y and Z. That is both Jacobian and projective: Z is 1, or the point is
   * (0, 1, 0). */
  KL_MSM_MONTGOMERY = 0, /* gnark, blst, arkworks from 0.6, snarkjs's keys, and ICICLE's Montgomery option. */
  KL_MSM_PLAIN = 1,      /* ICICLE. */
  KL_MSM_FLAGGED = 2, /* arkworks to 0.5: as the first, then a byte that is 1 for infinity. 2F + 1 to 2F + 16 bytes. */
  /* What convert wrote in this encoding: as the first, and never checked again. Only it may have copies. */
  KL_MSM_PREPARED = 3,

  /* These are serialized, in F bytes if compressed, and otherwise in 2F. */
  KL_MSM_ZCASH = 4,    /* For the BLS curves. */
  KL_MSM_GNARK = 5,    /* On the BLS curves it is Zcash's. */
  KL_MSM_ARKWORKS = 6, /* On BLS12-381 it is Zcash's. */
  /* Ethereum's precompiles, never compressed: EIP-196 and EIP-197 on BN254, and EIP-2537 on the others, which pads each
   * 48 bytes to 64. */
  KL_MSM_EIP = 7
};

/* Encodings of a scalar, in 32 bytes. A plain one may be any number below 2^256. */
enum { KL_MSM_LITTLE_ENDIAN = 0, KL_MSM_BIG_ENDIAN = 1, KL_MSM_MONTGOMERY_SCALARS = 2 };

/* By default every point must be on the curve, and a serialized one in the subgroup of order r too. Sums are right
 * outside that subgroup as well. */
enum {
  KL_MSM_G2 = 1,            /* The points are of G2. */
  KL_MSM_TRUSTED = 2,       /* Checks neither. */
  KL_MSM_CHECK_SUBGROUP = 4 /* Checks the subgroup of points that are not serialized too. */
};

/* A fault's index is that of the first bad point, counted through the batch. Its output is filled with 0xFF, which is
 * no point in any encoding. */
enum {
  KL_MSM_CAUSE_BAD_FLAGS = 0x4D00, /* Or padding, or an infinity with other bits set. */
  KL_MSM_CAUSE_NOT_REDUCED,        /* A coordinate is not below the modulus. */
  KL_MSM_CAUSE_NOT_ON_CURVE,
  KL_MSM_CAUSE_NOT_IN_SUBGROUP
};

/* For every operation. */
typedef struct kl_msm_options {
  uint32_t size;
  uint32_t flags;
  int32_t curve;       /* Required. */
  int32_t scalars;     /* Their encoding. */
  int32_t points;      /* The encoding of the input's. */
  int32_t output;      /* The encoding of the output's. */
  int32_t window_bits; /* For tests and tuning, from 1 to 23. With 0, or if the terms are cut, each piece chooses. */
  int32_t reserved;
} kl_msm_options;

/* output[b] = the sum over i of scalars[b, i] times points[b, i]. The batch axis may be left out.
 *   scalars   [batch, n, 32]
 *   points    [batch, n, bytes], or [n, bytes] for all of the batch. Prepared: [copies, batch or 1, n, 2F]
 *   output    [batch, bytes] */
#define KL_MSM_SUM "msm.sum"
enum { KL_MSM_SUM_SCALARS, KL_MSM_SUM_POINTS, KL_MSM_SUM_OUTPUT, KL_MSM_SUM_OPERANDS };

/* Checks points, and writes them in another encoding: it parses, serializes or prepares.
 *   points    [batch, n, bytes]
 *   output    [batch, n, bytes]. Prepared: [copies, batch, n, 2F], where copy k is 2^(k ceil(257 / copies)) times the
 *             point. With more copies a sum is faster */
#define KL_MSM_CONVERT "msm.convert"
enum { KL_MSM_CONVERT_POINTS, KL_MSM_CONVERT_OUTPUT, KL_MSM_CONVERT_OPERANDS };

/* output[i] = scalars[i] times the group's usual generator, as KL_MSM_MONTGOMERY.
 *   scalars   [batch, n, 32]
 *   output    [batch, n, 2F] */
#define KL_MSM_GENERATE "msm.generate"
enum { KL_MSM_GENERATE_SCALARS, KL_MSM_GENERATE_OUTPUT, KL_MSM_GENERATE_OPERANDS };

enum { KL_MSM_SCALAR_BYTES = 32, KL_MSM_MOST_COPIES = 64 };

/* F. */
static inline int64_t kl_msm_coordinate_bytes(const kl_msm_options* options) {
  return (int64_t)(options->curve == KL_MSM_BN254 ? 32 : 48) * ((options->flags & KL_MSM_G2) != 0 ? 2 : 1);
}

/* The copies to prepare for sums of n terms, if `budget` bytes may hold them and one copy takes `copy_bytes`. It is at
 * least 1, and no more than makes a sum faster. */
static inline int64_t kl_msm_copies(int64_t n, uint64_t copy_bytes, uint64_t budget) {
  int64_t bits = 8;
  while (bits < 22 && n >> (bits + 1) != 0) ++bits;
  const int64_t useful = (256 + bits) / bits;
  if (copy_bytes == 0 || budget < copy_bytes) return 1;
  return budget / copy_bytes < (uint64_t)useful ? (int64_t)(budget / copy_bytes) : useful;
}

#ifdef __cplusplus
}
#endif
#endif
