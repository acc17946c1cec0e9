// What a decoder needs of shared memory and of the weights, which the host must know. decoder.cuh says what one does.
#pragma once

#include "core/formats/formats.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"

namespace kernlet::kernels {

constexpr int kKTileColumns = 64;  // What it decodes at once.
constexpr int kStepColumns = 256;  // What it fetches at once.
constexpr int kKTilesPerStep = kStepColumns / kKTileColumns;
constexpr int kScalesApart =
    10;  // Places for the prepared scales of a box. Eight are used, and the gap spreads the banks.

using PairTable = u32[256][kWarpSize];  // See pair_table.cuh.

// A Table4 decoder divides each copy of its levels by a factor of its own, and multiplies the scale by that. Level
// times scale is then rounded in 32 different ways, even where many blocks have the same scale, as nested ones do. The
// factors are exact in bf16, and were found by a search for those whose errors in NF4's levels cancel, in f16 and in
// bf16.
KL_PORTABLE constexpr float factor_of_copy(int copy) {
  const u64 eight = copy < 16 ? (copy < 8 ? 0xBCDAD5E8FAA3C08B : 0x96B9EAC2D8ABFBE3)
                              : (copy < 24 ? 0xBDE9DC89E1C6F3A5 : 0xE5C3F4F7A7ECB1D9);
  return static_cast<float>(static_cast<u32>(eight >> copy % 8 * 8) & 255) / 256;
}

// In a longer block too many weights share each of those roundings to stay within the limits of docs/matmul.md.
constexpr int kLongestDecodedNf4Block = 512;

template <class Format>
concept BlocksOfGguf = requires { Format::kBlockBytes; };
template <class Format>
concept DecodedByPairs = kIsOneOf<Format, Table4, Mxfp4>;
template <class Format>
concept DecodedByRuns = BlocksOfGguf<Format> && !kIsOneOf<Format, gguf::Q40, gguf::Q80, gguf::Q4K, gguf::Q6K>;

template <class Format>
KL_PORTABLE constexpr int step_bytes() {
  if constexpr (BlocksOfGguf<Format>) {
    return kStepColumns / Format::kRules.default_block * Format::kBlockBytes;
  } else {
    return kStepColumns * Format::kCodeBits / 8;
  }
}

template <class Format>
struct DecoderLayout {
  static constexpr int kStepBytes = step_bytes<Format>();
  // Rows are copied in aligned pieces of 16 bytes. Unless they start at one, each keeps its offset in the stage.
  static constexpr bool kAligned = !BlocksOfGguf<Format> || kIsOneOf<Format, gguf::Q4K, gguf::Q5K>;
  static constexpr int kPieces = kAligned ? kStepBytes / 16 : divide_up(kStepBytes + 14 + kStepBytes / 8 % 2, 16);
  // Eight rows start in different banks. Rows of 128 bytes are swizzled for that, and the others padded.
  static constexpr bool kSwizzled = kStepBytes == kKTileBytes;
  static constexpr int kPitch = kSwizzled ? kKTileBytes : (kPieces | 1) * 16;
  // The same where the matrix has aligned rows, as Hopper's copy engine needs.
  static constexpr int kMappedPitch = kSwizzled || kStepBytes % 16 != 0 ? kPitch : (kStepBytes / 16 | 1) * 16;

  struct alignas(128) Stage {
    u8 bytes[kMmaRows * kPitch];
  };

  // A warp's own: each lane's prepared scales, or a decoded box with padded rows.
  static constexpr int kScaleBytes = kIsSame<Format, Grouped<8>> ? 32 : (kIsSame<Format, gguf::Q4K> ? 24 : 16);
  struct alignas(16) Decoded {
    u8 bytes[DecodedByRuns<Format> ? kMmaRows * (2 * kKTileColumns + 16) : kKTilesPerStep * kScalesApart * kScaleBytes];
  };

  // The block's.
  struct alignas(16) Tables {
    u32 pairs[DecodedByPairs<Format> ? 256 : 1][DecodedByPairs<Format> ? kWarpSize : 4];  // A PairTable, or unused.
    float levels[kIsOneOf<Format, Table4, Map8> ? 256 : 16];  // For Table4, those of nested scales.
    u32 factors[kIsSame<Format, Table4> ? kWarpSize : 4];     // For Table4, each copy's, as a pair.
  };

  static bool accepts(const MatmulArguments& a) {
    const bool blocks_cross_runs = kIsOneOf<Format, Table4, Map8> && a.columns % kRunLength != 0;
    const bool is_aligned = a.w_pitch % 16 == 0 && reinterpret_cast<u64>(a.w.parts[kCodes]) % 16 == 0;
    const bool has_short_indices = a.w.rows * divide_up<i64>(a.columns, kRunLength) < i64{1} << 31;
    if (a.w.format == Nf4::kId && a.w.block_columns > kLongestDecodedNf4Block) return false;
    return a.columns <= kMostFusedColumns && has_short_indices && !blocks_cross_runs && (is_aligned || !kAligned);
  }
};

}  // namespace kernlet::kernels
