// Reads GGUF's blocks for the integer products. A weight is scale * (code - kZero) - minimum, with one scale and one
// minimum for a run. A step is the fewest whole blocks that fill vectors of half runs.
#pragma once

#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V>
struct RunHalves {
  typename V::Ints first;
  typename V::Ints second;
};

// Q4_0 and Q8_0: a block is one run with one scale.
template <class V, class Format, int kCodeBits>
struct CentredReader {
  using Ints = typename V::Ints;
  static constexpr int kBits = kCodeBits;
  static constexpr int kZero = kBits == 4 ? 8 : V::kByteZero;
  static constexpr bool kHasMinimums = false;
  static constexpr int kBlockRuns = 1;
  static constexpr int kBlockBytes = Format::kBlockBytes;
  static constexpr int kStepRuns = V::kLanes / 4;

  // Each run's scale, in the four lanes that hold its codes.
  [[gnu::always_inline]] static typename V::Floats read_scales(const u8* step) {
    return V::template spread_halves<kBlockBytes>(step + Format::kDAt);
  }

  [[gnu::always_inline]] static RunHalves<V> read_codes(const u8* step, int /*run*/) {
    const u8* codes = step + Format::kCodesAt;
    const Ints first = V::template load_pieces<kBlockBytes>(codes);
    if (kBits == 4) return {first & 0x0F0F0F0F, first >> 4 & 0x0F0F0F0F};
    constexpr auto kFlip = static_cast<int>(V::kByteZero * kEachByte);
    return {first ^ kFlip, V::template load_pieces<kBlockBytes>(codes + kRunLength / 2) ^ kFlip};
  }
};

// Q4_K: a step is one super-block, whose layout is in gguf_k.hpp.
template <class V>
struct Q4KReader {
  using Ints = typename V::Ints;
  static constexpr int kBits = 4;
  static constexpr int kZero = 0;
  static constexpr bool kHasMinimums = true;
  static constexpr int kBlockRuns = gguf::kSuperBlockRuns;
  static constexpr int kBlockBytes = gguf::Q4K::kBlockBytes;
  static constexpr int kStepRuns = kBlockRuns;

  // A vector of the block's eight scales and then its eight minimums, from `first` on.
  [[gnu::always_inline]] static typename V::Floats read_factors(const u8* block, int first) {
    using Four = u32 __attribute__((vector_size(16)));
    // The four words become: scales 0 to 3, scales 4 to 7, minimums 0 to 3, minimums 4 to 7.
    const auto head = load_vector<Four>(block + gguf::Q4K::kHeaderAt);
    const Four low =
        __builtin_shufflevector(head, head, 1, 3, 2, 3) >> Four{0, 0, 0, 4} & Four{63, 15, 63, 15} * kEachByte;
    const Four high = __builtin_shufflevector(head, head, 1, 1, 2, 2) >> 2 & Four{0, 48, 0, 48} * kEachByte;
    alignas(16) u8 integers[sizeof(Four)];
    store_vector(integers, low | high);
    // d goes to the eight lanes of the scales, and dmin to those of the minimums.
    constexpr i64 kApart = gguf::Q4K::kDminAt - gguf::Q4K::kDAt;
    const auto super_scales =
        V::template spread_halves<kApart, 2>(block + gguf::Q4K::kDAt + first / kBlockRuns * kApart);
    return Conversions<V>::floats_of(V::load_bytes(integers + first)) * super_scales;
  }

  [[gnu::always_inline]] static RunHalves<V> read_codes(const u8* block, int run) {
    static constexpr int kShifts[] = {0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4};
    const u8* codes = block + gguf::Q4K::kLowAt + i64{run / 2} * kRunLength;
    const auto shifts = load_vector<Ints>(kShifts + i64{run % 2} * 4);
    return {V::template load_pieces<kRunLength, 2>(codes) >> shifts & 0x0F0F0F0F,
            V::template load_pieces<kRunLength, 2>(codes + kRunLength / 2) >> shifts & 0x0F0F0F0F};
  }
};

}  // namespace kernlet::cpu
