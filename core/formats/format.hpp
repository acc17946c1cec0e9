// What every quantized format is made of. docs/reference/formats.md gives the same arithmetic in words.
//
// Values move in runs: up to 32 neighbours in a row, starting at a multiple of 32. A format is a struct with
//   kId, kName, kRules            its number and name in the C API, and what a description of it may say
//   layout(w, role)               the size of each part
//   is_flat(w)                    whether only the order of the values matters, and not where rows end
//   cut_step(w)                   a piece of the tensor may start at any multiple of this many values
//   kTableSize, level(w, code)    what its codes stand for, if it decodes through a table
//   fetch(w, row, column, length) loads a run, whose at(table, i) is then value i
//   kSubBlock                     only if the halves of a run may differ in scale
//   kEncoder, limit(w)            how it is encoded, and the largest magnitude that it takes
// Its header also gives it a word for recipes: an alias in kernlet::recipe, spelled as its name.
#pragma once

#include "core/formats/floats.hpp"
#include "core/formats/packed.hpp"
#include "core/formats/weights.hpp"

namespace kernlet {

constexpr int kRunLength = 32;
using RunValues = float[kRunLength];  // Zero past a short run's end.

enum class Blocks : u8 {
  kFixed,       // A block has the default size, and no other.
  kPowerOfTwo,  // A block is a power of two, from a run to kLargestFlatBlock.
  kRuns,        // A block is any number of runs, or a whole row.
};
constexpr int kLargestFlatBlock = 4096;

// The choices that a kl_quantized of a format may make.
struct Rules {
  int default_block = 0;
  Blocks blocks = Blocks::kFixed;
  int column_multiple = 1;
  u8 flags = 0;
  int default_block_rows = 0;  // 0 if the format offers no such choice.
  bool has_scale_dtype = false;
};

enum class Encoder : u8 {
  kNone,
  // A block's extremes give its scaling, and then each value its code:
  //   scaling_for(w, extremes), store_scaling(w, block, scaling), encode(scaling, table, value),
  //   blank_code(scaling), kCodeBits, slot_of(i), store_run(w, row, column, length, codes)
  kScaled,
  // A run is a block that holds its own scale: encode_block(values, faulty, bytes).
  kWholeBlock,
  // The scales are relative to the largest magnitude of the tensor, or of its block_rows:
  //   encode_run(w, first, length, values, largest)
  kTwoLevel,
  // Only by the search in core/formats/search, which some of the others have too.
  kSearch,
};

// The magnitudes of the highest and the lowest value, or of 0, as bits. NaN is larger than all.
struct Extremes {
  u32 above;
  u32 below;

  static KL_PORTABLE Extremes of(const RunValues& values) {
    constexpr u32 kSign = 0x80000000U;
    int highest = 0;
    u32 lowest = kSign;
    KL_UNROLL
    for (const float value : values) {
      highest = greater(highest, static_cast<int>(bits_of(value)));
      lowest = greater(lowest, bits_of(value));
    }
    return {static_cast<u32>(highest), lowest - kSign};
  }

  KL_PORTABLE void merge(const Extremes& other) {
    above = greater(above, other.above);
    below = greater(below, other.below);
  }
  [[nodiscard]] KL_PORTABLE u32 largest() const { return greater(above, below); }
  [[nodiscard]] KL_PORTABLE bool exceed(float limit) const { return largest() > bits_of(limit); }
  // NaN or infinity in a product's input is no fault. It reaches its token's outputs, as in any other product.
  [[nodiscard]] KL_PORTABLE bool is_fault(float limit, bool is_input) const {
    return exceed(limit) && !(is_input && largest() >= kInfinityBits);
  }
};

constexpr float kLargestFloat = 0x1.fffffep127F;
constexpr float kLargestHalf = 65504;

// Whether a block's values fit f16, but would not once they are decoded. Encoders see to it that they do.
KL_PORTABLE bool outgrows_half(float largest, float largest_decoded) {
  return largest <= kLargestHalf && largest_decoded >= kHalfOverflow;
}

struct Scaling {
  float scale;   // The scale as it is stored.
  float factor;  // What a value is multiplied by. 0 if the block is blank: its scale is 0 or NaN.
  int zero = 0;

  static KL_PORTABLE Scaling by(float scale) { return {scale, scale > 0 ? rounded_reciprocal(scale) : 0.0F}; }
};

// A block that holds a value past the limit gets a NaN scale.
template <class Format>
KL_PORTABLE Scaling scaling_of_block(const Weights& w, Extremes extremes) {
  if (extremes.exceed(Format::limit(w))) extremes = {kNanBits, kNanBits};
  return Format::scaling_for(w, extremes);
}

template <int kCodeBits>
using RunCodes = Packed<kRunLength * kCodeBits / 8>;

// `encode` gives a value's code, as Format::encode does. Value i goes to the code at Format::slot_of(i).
template <class Format, class Encode>
KL_PORTABLE auto encode_run(const Scaling& scaling, const RunValues& values, const Encode& encode) {
  constexpr int kBits = Format::kCodeBits;
  RunCodes<kBits> codes{};
  if (scaling.factor > 0) {
    KL_UNROLL
    for (int i = 0; i < kRunLength; ++i) codes.put_bits(Format::slot_of(i) * kBits, kBits, encode(values[i]));
  } else {
    KL_UNROLL
    for (int i = 0; i < kRunLength; ++i) codes.put_bits(i * kBits, kBits, Format::blank_code(scaling));
  }
  return codes;
}

// What a format has unless it says otherwise.
struct FormatDefaults {
  static constexpr int kTableSize = 0;
  static constexpr Encoder kEncoder = Encoder::kScaled;

  static KL_PORTABLE float level(const Weights& /*w*/, u32 /*code*/) { return 0; }
  static KL_PORTABLE float limit(const Weights& /*w*/) { return kLargestFloat; }
  static KL_PORTABLE constexpr int slot_of(int i) { return i; }
  static KL_PORTABLE u32 blank_code(const Scaling& scaling) { return scaling.zero; }
  static KL_PORTABLE void store_scaling(const Weights& w, i64 block, const Scaling& scaling) {
    w.part<float>(kScales)[block] = scaling.scale;
  }
};

// The base of formats with one byte for each value, in row-major order.
struct ByteCodes : FormatDefaults {
  static constexpr int kCodeBits = 8;

  static KL_PORTABLE RunCodes<8> load_run(const Weights& w, i64 row, i64 column, int length) {
    return RunCodes<8>::load(w.part<u8>(kCodes) + w.index_of(row, column), length);
  }
  static KL_PORTABLE void store_run(const Weights& w, i64 row, i64 column, int length, const RunCodes<8>& codes) {
    codes.store(w.part<u8>(kCodes) + w.index_of(row, column), length);
  }
};

// Where blocks cross the ends of rows, a run may lie in two.
struct SplitScale {
  float first;
  float second;
  int split;  // The first value that takes the second scale.

  template <class ScaleOfBlock>
  static KL_PORTABLE SplitScale of(const Weights& w, i64 index, int length, const ScaleOfBlock& scale_of) {
    const i64 block = index >> w.block_shift;
    const auto split = static_cast<int>(((block + 1) << w.block_shift) - index);
    const float first = scale_of(block);
    return {first, split < length ? scale_of(block + 1) : first, split};
  }
  [[nodiscard]] KL_PORTABLE float at(int i) const { return i < split ? first : second; }
};

// A table of 16 constants.
struct Levels {
  float of[16];

  // Picks among immediates. Written in C++, a GPU would get an array in local memory.
  [[nodiscard]] KL_PORTABLE float pick(u32 code) const {
#ifdef __CUDA_ARCH__
    float level = of[0];
    KL_UNROLL
    for (u32 i = 1; i < 16; ++i) {
      asm("{ .reg .pred p; setp.eq.u32 p, %1, %2; selp.f32 %0, %3, %0, p; }"
          : "+f"(level)
          : "r"(code), "r"(i), "f"(of[i]));
    }
    return level;
#else
    return of[code];
#endif
  }
};

}  // namespace kernlet
