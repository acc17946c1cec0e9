// The kinds of operands that the tiled kernels take: plain 16-bit weights, quantized weights with 16-bit x, two 8-bit
// operands, 4-bit weights with FP8 x, and two split f32 operands. A recipe row's weight and input types, W and X, say
// which.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

// Stands for int8 weights whose rows are so long that an int32 accumulator could overflow.
struct LongInt8 {
  static constexpr int kId = RowInt8::kId;
};
constexpr i64 kMostInt32Columns = (i64{1} << 17) - 1;  // A product is at most 2^14.

// Stands for FP8 weights whose blocks are whole tiles tall, so that a tile has one scale for each k-tile.
struct Fp8Blocks {
  static constexpr int kId = Fp8E4m3::kId;

  // Unaligned rows are copied to panels, which may start inside a block.
  template <MatmulTile kTile>
  static KL_PORTABLE bool accepts(const MatmulArguments& args) {
    const bool is_aligned = (reinterpret_cast<u64>(args.w.parts[kCodes]) | args.w_pitch) % 16 == 0;
    const bool has_short_indices = args.tokens * args.x_scales.per_row <= ~0U;
    return is_aligned && has_short_indices && args.w_scales.block_rows % kTile.rows == 0 &&
           (args.experts == 1 || args.rows % kTile.rows == 0);
  }
};

// Stands for f32 operands that are each the sum of two f16 terms. A k-tile holds the high terms of a run, and then its
// low terms. The product of two low terms is left out: it is below 2^-22 of the whole.
struct SplitF32 {
  static constexpr int kDtype = F32::kDtype;
  // A row's largest magnitude is scaled to this power of two, times its significand.
  static constexpr u32 kTopExponent = 14;
  static constexpr float kUnitOfProduct = 1 / static_cast<float>(1 << 2 * kTopExponent);

  // A k-tile takes six mmas, the small products first. These give the 16-byte chunk at which an operand starts.
  static constexpr int kMmas = 6;
  static KL_PORTABLE constexpr int w_chunk(int mma) { return mma % 2 * 2 + (mma / 2 == 0 ? 4 : 0); }
  static KL_PORTABLE constexpr int x_chunk(int mma) { return mma % 2 * 2 + (mma / 2 == 1 ? 4 : 0); }
};

// A row-major tile in shared memory, with its 16-byte chunks swizzled. For rows of 128 bytes this is TMA's swizzle.
template <int kRows, int kRowBytes>
struct alignas(128) SwizzledTile {
  static constexpr int kChunks = kRowBytes / 16;
  u8 chunks[kRows * kChunks][16];

  // The swizzle permutes the chunks of each row, so that ldmatrix reads one chunk of eight rows without bank conflicts.
  static KL_PORTABLE constexpr int swizzle(int row, int chunk) {
    return row * kChunks + (chunk ^ (kChunks >= 8 ? row % 8 : row * kChunks / 8 % kChunks));
  }
};

// Takes the place of a DecoderLayout where weights are not decoded.
struct NothingToDecode {
  struct alignas(128) Stage {};
  struct Scratch {};
  struct Tables {};
};

// The DecoderLayout of 4-bit weights that become E4M3.
template <class W>
struct Fp8DecoderLayout : DecoderLayout<W> {
  struct Scratch {};
  struct alignas(16) Tables {
    u32 levels[256][4];  // The 16 levels in E4M3, for each zero point or for each shift of an exponent.
  };

  // A k-tile has one scale. MXFP4's powers of two go into the levels.
  static bool accepts(const MatmulArguments& args) {
    const bool has_long_groups = args.w.block_columns % kKTileBytes == 0 || args.w.block_columns >= args.columns;
    return DecoderLayout<W>::accepts(args) && (kIsSame<W, Mxfp4> || has_long_groups) && !args.w.has(kReordered);
  }
};

template <class W, bool kDecodes, bool kScaled>
struct LayoutFor {
  using Type = NothingToDecode;
};
template <class W>
struct LayoutFor<W, true, false> {
  using Type = DecoderLayout<W>;
};
template <class W>
struct LayoutFor<W, true, true> {
  using Type = Fp8DecoderLayout<W>;
};

template <class W, class X>
struct OperandKinds {
  static constexpr bool kScaled = !kIsOneOf<X, F16, Bf16>;  // Partial sums are promoted, and then scaled.
  static constexpr bool kDecodes = kScaled ? kIsOneOf<W, Grouped<4>, Mxfp4> : !kIsOneOf<W, Dense, Transposed>;
  // Scales pass through shared memory.
  static constexpr bool kStagesScales = kScaled && !kDecodes && !kIsSame<W, Fp8Blocks>;
  static constexpr int kValueBytes = kIsSame<X, SplitF32> ? 4 : (kScaled ? 1 : 2);
  static constexpr int kColumnsPerKTile = kKTileBytes / kValueBytes;
  static constexpr int kStepKTiles = kDecodes ? kStepColumns / kColumnsPerKTile : 1;
  using Layout = typename LayoutFor<W, kDecodes, kScaled>::Type;
};

}  // namespace kernlet::kernels
