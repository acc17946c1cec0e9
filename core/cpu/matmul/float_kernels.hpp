// Matmul's inner loops in f32. loops.hpp gives the layouts.
#pragma once

#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V>
class FloatKernels {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  static constexpr i64 kLanes = V::kLanes;
  // A row has two vectors of accumulators, and they take three quarters of the registers.
  static constexpr int kTileRows = V::kRegisters * 3 / 8;

  template <int kTokens>
  static void multiply_lines_by(const float* weights, const float* x, i64 x_pitch, int length, float* sums) {
    Floats acc[kTokens][kLineRows] = {};
    for (i64 k = 0; k < length; k += kLanes) {
      KL_EACH
      for (i64 r = 0; r < kLineRows; ++r) {
        const auto own = load_vector<Floats>(weights + r * kLineLength + k);
        KL_EACH
        for (i64 t = 0; t < kTokens; ++t)
          acc[t][r] = V::multiply_add(load_vector<Floats>(x + t * x_pitch + k), own, acc[t][r]);
      }
    }
    KL_EACH
    for (int i = 0; i < kTokens * kLineRows; ++i) sums[i] += V::sum(acc[i / kLineRows][i % kLineRows]);
  }

  static void multiply_lines(const float* weights, const float* x, i64 x_pitch, int tokens, int length, float* sums) {
    i64 t = 0;
    for (; t + 2 <= tokens; t += 2)
      multiply_lines_by<2>(weights, x + t * x_pitch, x_pitch, length, sums + t * kLineRows);
    if (t < tokens) multiply_lines_by<1>(weights, x + t * x_pitch, x_pitch, length, sums + t * kLineRows);
  }

  // A look-up takes a lane's lowest nibble. `words_from(byte)` has that byte of each word lowest.
  template <class WordsFrom>
  [[gnu::always_inline]] static Floats nibble_products(const typename V::Table& levels, const WordsFrom& words_from,
                                                       const float* x) {
    Floats sums{};
    KL_EACH
    for (int nibble = 0; nibble < 8; ++nibble) {
      const Floats weights = V::look_up(levels, words_from(nibble / 2) >> nibble % 2 * 4);
      const auto inputs = load_vector<Floats>(x + nibble * kLanes);
      sums = nibble == 0 ? weights * inputs : V::multiply_add(weights, inputs, sums);
    }
    return sums;
  }

  [[gnu::flatten]] static float multiply_nibbles(const NibbleRow& given, const float* x) {
    const NibbleRow row = given;
    const typename V::Table levels = V::table_of(row.levels);
    Floats sums{};
    i64 word = 0;
    const auto add = [&](const auto& words_from) {
      const Floats scales = V::spread(row.scales + (word >> row.shift), row.shift);
      sums = V::multiply_add(nibble_products(levels, words_from, x + 8 * word), scales, sums);
    };
    for (; word + kLanes < row.words; word += kLanes) {  // These loads save shifts, but read into the next word.
      const u8* codes = row.codes + word * sizeof(u32);
      if (word * sizeof(u32) % kPrefetchStep == 0) prefetch_after<sizeof(Floats)>(codes);
      add([&](int byte) { return load_vector<Ints>(codes + byte); });
    }
    const auto last = as<Ints>(V::load_first_words(row.codes + word * sizeof(u32), static_cast<int>(row.words - word)));
    add([&](int byte) { return last >> 8 * byte; });
    return V::sum(sums);
  }

  template <bool kIsTransposed, int kVectors>
  static void microkernel(const float* weights, const float* x, int columns, float* sums) {
    Floats acc[kTileRows][kVectors] = {};
#pragma GCC unroll 1
    for (i64 k = 0; k < columns; ++k) {
      Floats inputs[kVectors];
      KL_EACH
      for (i64 v = 0; v < kVectors; ++v) inputs[v] = load_vector<Floats>(x + (2 * k + v) * kLanes);
      KL_EACH
      for (i64 r = 0; r < kTileRows; ++r) {
        const auto weight = splat<Floats>(weights[kIsTransposed ? k * kTransposedPitch + r : r * kPanelPitch + k]);
        KL_EACH
        for (int v = 0; v < kVectors; ++v) acc[r][v] = V::multiply_add(weight, inputs[v], acc[r][v]);
      }
    }
    // Add the accumulators to the sums in memory.
    KL_EACH
    for (i64 r = 0; r < kTileRows; ++r) {
      KL_EACH
      for (i64 v = 0; v < kVectors; ++v) {
        float* own = sums + r * kAccumulatorPitch + v * kLanes;
        store_vector(own, load_vector<Floats>(own) + acc[r][v]);
      }
    }
  }

  static void multiply_tile(const float* weights, bool is_transposed, const float* x, int columns, int tokens,
                            float* sums) {
    if (tokens > kLanes)
      return (is_transposed ? microkernel<true, 2> : microkernel<false, 2>)(weights, x, columns, sums);
    (is_transposed ? microkernel<true, 1> : microkernel<false, 1>)(weights, x, columns, sums);
  }

 public:
  static constexpr FloatLoops kLoops = {multiply_lines, multiply_nibbles, kTileRows, multiply_tile};
};

}  // namespace kernlet::cpu
