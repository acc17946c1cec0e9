// The three kinds of operands that the tiled kernels take: plain 16-bit weights, quantized weights with 16-bit x, and
// two 8-bit operands. A recipe row's weight and input types, W and X, say which.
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
    return is_aligned && args.w_scales.block_rows % kTile.rows == 0 &&
           (args.experts == 1 || args.rows % kTile.rows == 0);
  }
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

template <class W, bool kDecodes>
struct LayoutFor {
  using Type = NothingToDecode;
};
template <class W>
struct LayoutFor<W, true> {
  using Type = DecoderLayout<W>;
};

template <class W, class X>
struct OperandKinds {
  static constexpr bool kScaled = !kIsOneOf<X, F16, Bf16>;  // Both operands are 8-bit, and the accumulators are scaled.
  static constexpr bool kDecodes = !kScaled && !kIsOneOf<W, Dense, Transposed>;
  static constexpr bool kStagesScales = kScaled && !kIsSame<W, Fp8Blocks>;  // Scales pass through shared memory.
  static constexpr int kColumnsPerKTile = kKTileBytes / (kScaled ? 1 : 2);
  using Layout = typename LayoutFor<W, kDecodes>::Type;
};

}  // namespace kernlet::kernels
