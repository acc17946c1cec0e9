// The inner loops of the high level.
#pragma once

#include "core/cpu/compress/brick_decoder.hpp"
#include "core/cpu/compress/brick_encoder.hpp"
#include "core/cpu/prefetch.hpp"

namespace kernlet::cpu {

template <class V>
struct BrickKernel {
  using L = BrickLanes<V>;
  static constexpr int kLanes = compressed::kBrickLanes;

  // The compiler vectorizes these two where it knows the type and the kind.
  template <class Real>
  static bool to_integers(const compressed::BrickValues<Real>& given, const compressed::Quantizer<Real>& shared,
                          const u8* values, int count, int* __restrict to) {
    using Bits = typename Precision<Real>::Integer;
    const compressed::Quantizer<Real> quantizer = shared;
    const compressed::BrickValues<Real> steps{F32::kDtype, false, given.low_bits, given.usual};
    if (bytes_of_dtype(given.dtype) != 2 && !given.is_exact) {
      for (i64 i = 0; i < count; ++i) to[i] = steps.integer_of(load<Bits>(values + sizeof(Bits) * i), quantizer);
    } else {
      const bool is_narrow = bytes_of_dtype(given.dtype) == 2;
      for (i64 i = 0; i < count; ++i) {
        asm("");  // One more vector loop would not be worth its size.
        to[i] =
            given.integer_of(is_narrow ? load<u16>(values + 2 * i) : load<Bits>(values + sizeof(Bits) * i), quantizer);
      }
    }
    int others = 0;
    for (int i = 0; i < count; ++i) others |= to[i] == compressed::kOther ? 1 : 0;
    return others != 0;
  }

  template <class Real>
  static void to_values(const compressed::BrickValues<Real>& given, Real step, BrickRows rows) {
    using Bits = typename Precision<Real>::Integer;
    const bool is_narrow = bytes_of_dtype(given.dtype) == 2;
    const Bits usual = given.usual;
    for (; rows.count > 0; rows.next()) {
      if (is_narrow || given.is_exact || rows.length < L::kCount) {
        for (i64 i = 0; i < rows.length; ++i) {
          asm("");
          const Bits bits = given.restore(rows.integers[i], 0, step);
          is_narrow ? store<u16>(rows.to + 2 * i, bits) : store(rows.to + sizeof(Bits) * i, bits);
        }
        continue;
      }
      // The last two vectors overlap.
#pragma GCC unroll 1
      for (int next = 0; next < rows.length; next += L::kCount) {
        const int first = std::min(next, rows.length - L::kCount);
        const int* __restrict const from = rows.integers + first;
        u8* __restrict const to = rows.to + sizeof(Bits) * first;
        prefetch_at(to, rows.prefetched);
        prefetch_at(to, rows.prefetched + sizeof(Bits) * L::kCount - 1);
#pragma GCC unroll 1
        for (int i = 0; i < L::kCount; ++i) {
          const Bits number = bits_of(compressed::Quantizer<Real>::restore(static_cast<Bits>(i64{from[i]}), step));
          store(to + sizeof(Bits) * i, from[i] == compressed::kUsual ? usual : number);
        }
      }
    }
  }

  static void add_samples(const compressed::Neighbourhood& around, const compressed::SampleRow& sample, bool is_solid,
                          compressed::NormalEquations& equations) {
    constexpr int kTaps = compressed::BrickHead::kTaps;
    using Floats = typename L::Floats;
    using compressed::Neighbourhood;
    // The compiler vectorizes the columns, a vector at a time. The last two overlap.
    constexpr int kColumns = Neighbourhood::kLastColumn + 1 - Neighbourhood::kFirstColumn;
    const compressed::SampleRow own_sample = sample;
    alignas(64) int by_tap[16][kLanes] = {};
#pragma GCC unroll 1
    for (int next = 0; next < kColumns; next += L::kCount) {
      const int first = std::min(next, kColumns - L::kCount);
#pragma GCC unroll 1
      for (int i = 0; i < L::kCount; ++i) {
        float own[kTaps + 1];
        around.features(own_sample, is_solid, Neighbourhood::kFirstColumn + first + i, true, own);
        KL_EACH for (int tap = 0; tap <= kTaps; ++tap) by_tap[tap][first + i] = std::bit_cast<int>(own[tap]);
      }
    }
    alignas(64) int features[kLanes][16];
    L::transpose(by_tap[0], kLanes, features[0], 16, 16);
#pragma GCC unroll 1
    for (int first = 0; first < 16; first += L::kCount) {
      Floats sums[kTaps];
      KL_EACH for (int tap = 0; tap < kTaps; ++tap) sums[tap] = load_vector<Floats>(&equations.sums[tap][first]);
#pragma GCC unroll 1
      for (const auto& own : std::span(features, kColumns)) {
        KL_EACH for (int tap = 0; tap < kTaps; ++tap) sums[tap] =
            L::fused(L::floats(std::bit_cast<float>(own[tap])), load_vector<Floats>(own + first), sums[tap]);
      }
      KL_EACH for (int tap = 0; tap < kTaps; ++tap) store_vector(&equations.sums[tap][first], sums[tap]);
    }
  }

  static constexpr BrickLoops kLoops = {{to_integers<float>, to_values<float>},
                                        {to_integers<double>, to_values<double>},
                                        add_samples,
                                        BrickWriter<V>::encode,
                                        BrickReader<V>::decode};
};

}  // namespace kernlet::cpu
