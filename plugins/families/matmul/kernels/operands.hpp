// The three kinds of product that the tiled kernels take, told by the words for their weights and their input.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

// Stands for int8 weights whose rows are so long that a sum of 32 bits could overflow.
struct LongInt8 {
  static constexpr int kId = RowInt8::kId;
};
constexpr i64 kMostInt32Columns = (i64{1} << 17) - 1;

// Stands for FP8 weights whose blocks are whole tiles tall, so that a tile has one scale for each box.
struct Fp8Blocks {
  static constexpr int kId = Fp8E4m3::kId;

  // Unaligned rows are copied to panels, which may start inside a block.
  template <MatmulTile kTile>
  static KL_PORTABLE bool accepts(const MatmulArguments& a) {
    const bool is_aligned = (reinterpret_cast<u64>(a.w.parts[kCodes]) | a.w_pitch) % 16 == 0;
    return is_aligned && a.w_scales.block_rows % kTile.rows == 0 && (a.experts == 1 || a.rows % kTile.rows == 0);
  }
};

// Row by row, in swizzled pieces of 16 bytes. With rows of 128 bytes, that is how Hopper's copy engine leaves them.
template <int kRows, int kRowBytes>
struct alignas(128) SwizzledTile {
  static constexpr int kPieces = kRowBytes / 16;
  u8 pieces[kRows * kPieces][16];

  // A piece moves within its row, so that eight rows of one piece fall in different banks.
  static KL_PORTABLE constexpr int place_of(int row, int piece) {
    return row * kPieces + (piece ^ (kPieces >= 8 ? row % 8 : row * kPieces / 8 % kPieces));
  }
};

struct NothingToDecode {
  struct alignas(128) Stage {};
  struct Decoded {};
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
  static constexpr bool kScaled = !kIsOneOf<X, F16, Bf16>;  // Both are 8-bit codes, and the sums are scaled.
  static constexpr bool kDecodes = !kScaled && !kIsOneOf<W, Dense, Transposed>;
  static constexpr bool kStagesScales = kScaled && !kIsSame<W, Fp8Blocks>;  // They pass through shared memory.
  static constexpr int kColumnsInBox = kKTileBytes / (kScaled ? 1 : 2);
  using Layout = typename LayoutFor<W, kDecodes>::Type;
};

}  // namespace kernlet::kernels
