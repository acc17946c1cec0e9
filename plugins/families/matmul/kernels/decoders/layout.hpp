// What a decoder needs of shared memory and of the weights, which the host must know. decoder.cuh says what one does.
#pragma once

#include "core/formats/formats.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"

namespace kernlet::kernels {

constexpr int kKTileColumns = 64;  // The 16-bit values of a k-tile, which a warp decodes at once.
constexpr int kStepColumns = 256;  // The columns of packed weights that a warp fetches at once.
constexpr int kKTilesPerStep = kStepColumns / kKTileColumns;
constexpr int kMmaTokens = 8;  // The tokens of one mma, its N.

// The floats that pad each token of a tile of sums in shared memory, so that storing a fragment has no bank conflicts.
constexpr int kBankPadding = 4;

// The slots for a k-tile's prepared scales. A warp's eight quads use one each, and two more avoid bank conflicts.
constexpr int kScaleSlots = 10;

using PairTable = u32[256][kWarpSize];  // See pair_table.cuh.

// A Table4 decoder divides each copy of its levels by a factor of its own, and multiplies the scale by that. Level
// times scale is then rounded in 32 different ways, even where many blocks have the same scale, as nested ones do. The
// factors are exact in bf16, and were found by a search for those whose errors in NF4's levels cancel, in f16 and in
// bf16.
KL_PORTABLE constexpr float factor_of_copy(int copy) {
  // Each byte is a factor times 256.
  const u64 eight = copy < 16 ? (copy < 8 ? 0xBCDAD5E8FAA3C08B : 0x96B9EAC2D8ABFBE3)
                              : (copy < 24 ? 0xBDE9DC89E1C6F3A5 : 0xE5C3F4F7A7ECB1D9);
  return static_cast<float>(static_cast<u32>(eight >> copy % 8 * 8) & 255) / 256;
}

// In a longer block too many weights share each of those roundings to stay within the limits of docs/matmul.md.
constexpr int kLongestDecodedNf4Block = 512;

// Stands for plain bf16 weights that become f16.
struct PlainBf16 {
  static constexpr Rules kRules{};
  static constexpr int kCodeBits = 16;
  static constexpr int kTableSize = 0;
};

// A GGUF format keeps its scales among its codes.
template <class Format>
concept BlocksOfGguf = requires { Format::kBlockBytes; };
template <class Format>
concept GgufOfTable = kIsOneOf<Format, gguf::Iq4Nl, gguf::Iq4Xs, gguf::Mxfp4>;
template <class Format>
concept DecodedByPairTable = kIsOneOf<Format, Table4, Mxfp4, Nvfp4> || GgufOfTable<Format>;
// These GGUF formats have no decoder of their own, and use the general one in gguf.cuh.
template <class Format>
concept DecodedByRuns = BlocksOfGguf<Format> && !GgufOfTable<Format> &&
                        !kIsOneOf<Format, gguf::Q40, gguf::Q80, gguf::Q4K, gguf::Q5K, gguf::Q6K>;

// The packed bytes of one row in one step.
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
  // Rows are copied in aligned 16-byte chunks. A row that starts inside a chunk keeps that offset in the stage: up to
  // 14 bytes, or 15 where blocks have an odd size.
  static constexpr bool kAligned = !BlocksOfGguf<Format> || kIsOneOf<Format, gguf::Q4K, gguf::Q5K>;
  static constexpr int kChunks = kAligned ? kStepBytes / 16 : divide_up(kStepBytes + 14 + kStepBytes / 8 % 2, 16);
  // Eight rows must start in different banks. Rows of 128 bytes are swizzled, and others padded to an odd chunk count.
  static constexpr bool kSwizzled = kStepBytes == kKTileBytes;
  static constexpr int kPitch = kSwizzled ? kKTileBytes : (kChunks | 1) * 16;
  // The pitch when TMA loads the stage. The matrix's rows are then aligned, and may need less room.
  static constexpr int kTmaPitch = kSwizzled || kStepBytes % 16 != 0 ? kPitch : (kStepBytes / 16 | 1) * 16;

  struct alignas(128) Stage {
    u8 bytes[kMmaRows * kPitch];
  };

  // The most bytes of prepared scales that a lane publishes for a step.
  static constexpr int kScaleBytes =
      kIsSame<Format, Grouped<8>> ? 32 : (kIsOneOf<Format, gguf::Q4K, gguf::Q5K> ? 24 : 16);
  // A warp's scratch holds those, or else a decoded k-tile whose rows are padded by a chunk.
  struct alignas(16) Scratch {
    u8 bytes[DecodedByRuns<Format> ? kMmaRows * (2 * kKTileColumns + 16) : kKTilesPerStep * kScaleSlots * kScaleBytes];
  };

  // The lookup tables, which the whole block shares. One that the format does not use shrinks to 16 bytes.
  static constexpr bool kHasPairTable = DecodedByPairTable<Format>;
  struct alignas(16) Tables {
    u32 pairs[kHasPairTable ? 256 : 1][kHasPairTable ? kWarpSize : 4];  // A PairTable.
    float levels[kIsOneOf<Format, Table4, Map8> ? 256 : 16];            // For Table4, the levels of nested scales.
    u32 factors[kIsSame<Format, Table4> ? kWarpSize : 4];               // For Table4, factor_of_copy as pairs.
  };

  // Whether the decoder can take this problem. The host asks before it chooses a kernel.
  static bool accepts(const MatmulArguments& args) {
    const bool blocks_cross_runs = kIsOneOf<Format, Table4, Map8, Nvfp4> && args.columns % kRunLength != 0;
    const bool is_aligned = args.w_pitch % 16 == 0 && reinterpret_cast<u64>(args.w.parts[kCodes]) % 16 == 0;
    const bool has_short_indices = args.w.rows * divide_up<i64>(args.columns, kRunLength) < i64{1} << 31;
    if (args.w.format == Nf4::kId && args.w.block_columns > kLongestDecodedNf4Block) return false;
    if (kIsSame<Format, PlainBf16> && (args.w_dtype != Bf16::kDtype || args.w_pitch != 2 * args.columns)) return false;
    if (kIsSame<Format, Nvfp4> && reinterpret_cast<u64>(args.w.parts[kScales]) % 2 != 0) return false;
    return args.columns <= kMostFusedColumns && has_short_indices && !blocks_cross_runs && (is_aligned || !kAligned);
  }
};

}  // namespace kernlet::kernels
