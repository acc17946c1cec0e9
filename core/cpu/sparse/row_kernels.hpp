// The sparse products' inner loops. loops.hpp describes them.
#pragma once

#include "core/cpu/sparse/spmv_kernel.hpp"

namespace kernlet::cpu {

template <class V, class Real>
class RowKernels {
  using Vector = RealVector<V, Real>;
  static constexpr int kLanes = sizeof(Vector) / sizeof(Real);

  [[gnu::always_inline]] static Vector load_first(const Real* from, int count) {
    return as<Vector>(V::load_first_words(from, count * int{sizeof(Real) / sizeof(u32)}));
  }

  static bool locate_rows(const NarrowRows& given, const int* __restrict indices, int count, const Real** rows) {
    const NarrowRows among = given;
    u32 highest = 0;
    for (int i = 0; i < count; ++i) {
      const u32 row = static_cast<u32>(indices[i]) - among.first;
      highest = greater(highest, row);
      rows[i] = reinterpret_cast<const Real*>(among.data + u64{lesser(row, among.count)} * among.pitch);
    }
    return highest < among.count;
  }

  // Each FMA waits for the one before, so with few vectors the entries are dealt to several chains of accumulators.
  template <int kVectors, bool kIsShort = false>
  [[gnu::noinline]] static void add_vectors(const Real* const* rows, const Real* weights, int count, i64 first,
                                            int length, Real* sums) {
    constexpr int kChains = kVectors >= 4 ? 1 : 4 / kVectors;
    Vector acc[kChains][kVectors] = {};
    const auto add = [&](int entry, Vector(&own)[kVectors]) __attribute__((always_inline)) {
      const auto weight = splat<Vector>(weights[entry]);
      KL_EACH
      for (i64 v = 0; v < kVectors; ++v) {
        const Real* from = rows[entry] + first + v * kLanes;
        own[v] = V::multiply_add(weight, kIsShort ? load_first(from, length) : load_vector<Vector>(from), own[v]);
      }
    };
    int entry = 0;
#pragma GCC unroll 1
    for (; entry + kChains <= count; entry += kChains) {
      KL_EACH
      for (int chain = 0; chain < kChains; ++chain) add(entry + chain, acc[chain]);
    }
#pragma GCC unroll 1
    for (; entry < count; ++entry) add(entry, acc[0]);
    KL_EACH
    for (i64 v = 0; v < kVectors; ++v) {
      auto total = load_vector<Vector>(sums + first + v * kLanes);
      KL_EACH
      for (int chain = 0; chain < kChains; ++chain) total += acc[chain][v];
      store_vector(sums + first + v * kLanes, total);
    }
  }

  static void add_rows(const Real* const* rows, const Real* weights, int count, int length, Real* sums) {
    int first = 0;
    for (; first + 8 * kLanes <= length; first += 8 * kLanes) add_vectors<8>(rows, weights, count, first, 0, sums);
    for (; first + 4 * kLanes <= length; first += 4 * kLanes) add_vectors<4>(rows, weights, count, first, 0, sums);
    for (; first + 2 * kLanes <= length; first += 2 * kLanes) add_vectors<2>(rows, weights, count, first, 0, sums);
    for (; first < length; first += kLanes)
      add_vectors<1, true>(rows, weights, count, first, lesser(length - first, +kLanes), sums);
  }

  static Real dot(const Real* a, const Real* b, int length) {
    Vector sums[2] = {};
    i64 i = 0;
#pragma GCC unroll 1
    for (; i + i64{2} * kLanes <= length; i += i64{2} * kLanes) {
      KL_EACH
      for (i64 v = 0; v < 2; ++v)
        sums[v] =
            V::multiply_add(load_vector<Vector>(a + i + v * kLanes), load_vector<Vector>(b + i + v * kLanes), sums[v]);
    }
#pragma GCC unroll 1
    for (; i < length; i += kLanes) {
      const auto count = static_cast<int>(lesser<i64>(length - i, kLanes));
      sums[0] = V::multiply_add(load_first(a + i, count), load_first(b + i, count), sums[0]);
    }
    return V::sum(sums[0] + sums[1]);
  }

 public:
  static constexpr SparseLoops<Real> kLoops = {locate_rows, add_rows, dot, SpmvKernel<V, Real>::multiply};
};

}  // namespace kernlet::cpu
