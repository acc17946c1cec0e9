// SpMV on CSR. The entries' products are computed in long runs that ignore the rows, and then each row's are summed
// under a mask. So a short row has no branch that depends on its length. Where the processor can predict that branch,
// a plain loop is faster.
#pragma once

#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V, class Real>
class SpmvKernel {
 public:
  static bool multiply(const Spmv<Real>& p, i64 first_row, int rows, Real* sums) {
    const sparse::Pattern pattern = p.pattern;
    sparse::Fault fault;
    sparse::Span span{0, pattern.vectors_of(first_row, fault).begin};
    const i64 last = pattern.vectors_of(first_row + rows - 1, fault).end;
    if (fault.exists()) return false;
    if (prefers_plain_loop(p)) {
      return (pattern.wide_indices ? multiply_plainly<i64> : multiply_plainly<int>)(p, first_row, rows,
                                                                                    {span.end, last}, sums);
    }
    alignas(64) Real products[kProductsAtOnce + kSummed] = {};
    sparse::Span held{0, -1};
    for (int row = 0; row < rows; ++row) {
      const i64 offset = load_index(pattern.offsets, pattern.wide_offsets, first_row + row + 1);
      if (offset < pattern.entries.first + span.end || offset > pattern.entries.first + last) return false;
      span = {span.end, offset - pattern.entries.first};
      Vector sum{};
      for (i64 at = span.begin;; at += kSummed) {
        if (lesser(span.end, at + kSummed) > held.end) {
          held = {at, lesser(last, at + kProductsAtOnce)};
          if (!(pattern.wide_indices ? multiply_entries<u64> : multiply_entries<u32>)(p, held, products)) return false;
        }
        const Real* own = products + (at - held.begin);
        if (span.end - at <= kSummed) {
          sum += sum_of<true>(own, static_cast<int>(span.end - at));
          break;
        }
        sum += sum_of<false>(own, kSummed);
      }
      sums[row] = V::sum(sum);
    }
    return true;
  }

 private:
  using Vector = RealVector<V, Real>;
  using Ints = typename V::Ints;
  static constexpr int kLanes = sizeof(Vector) / sizeof(Real);
  static constexpr int kProductsAtOnce = 512;
  static constexpr int kSummed = lesser(32, 4 * kLanes);  // The products that one masked sum takes.

  static bool prefers_plain_loop(const Spmv<Real>& p) {
    constexpr i64 kLongRow = 48;
    return p.has_even_rows && p.pattern.wide_offsets == p.pattern.wide_indices &&
           p.pattern.entries.whole / kLongRow < p.pattern.rows.whole;
  }

  template <class Index>
  [[gnu::noinline, gnu::aligned(64)]] static bool multiply_plainly(const Spmv<Real>& p, i64 first_row, int rows,
                                                                   sparse::Span span, Real* __restrict sums) {
    const auto* ends = static_cast<const Index*>(p.pattern.offsets) + first_row + 1;
    const auto* indices = static_cast<const Index*>(p.pattern.indices);
    const Real* weights = p.weights;
    const Real* inputs = p.inputs;
    const auto columns = static_cast<u64>(p.pattern.columns.count);
    const auto first_entry = static_cast<u64>(p.pattern.entries.first);
    i64 at = span.begin;
    for (i64 row = 0; row < rows; ++row) {
      const auto end = static_cast<i64>(ends[row] - first_entry);
      if (end < at || end > span.end) [[unlikely]]
        return false;
      Real sum = 0;
#pragma GCC unroll 4
      for (; at < end; ++at) {
        const auto column = static_cast<u64>(indices[at]);
        if (column >= columns) [[unlikely]]
          return false;
        sum += weights[at] * inputs[column];
      }
      sums[row] = sum;
    }
    return true;
  }

  // Loads by lane are faster than the gather instruction.
  template <class Index>
  [[gnu::noinline]] static bool multiply_entries(const Spmv<Real>& p, sparse::Span span, Real* products) {
    constexpr int kInWord = sizeof(Index) == sizeof(u32) ? 2 : 1;
    const Index* indices = static_cast<const Index*>(p.pattern.indices) + span.begin;
    const Real* weights = p.weights + span.begin;
    const Real* inputs = p.inputs;
    const i64 count = span.end - span.begin;
    Index highest = 0;
    for (i64 i = 0; i < count; ++i) highest = greater(highest, indices[i]);
    if (count > 0 && highest >= static_cast<u64>(p.pattern.columns.count)) return false;
    i64 i = 0;
#pragma GCC unroll 1
    for (; i + kLanes <= count; i += kLanes) {
      prefetch_at(indices + i, kProductsAtOnce * sizeof(Index));
      prefetch_at(weights + i, kProductsAtOnce * sizeof(Real));
      Vector found{};
      KL_EACH
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto word = load_vector<u64>(indices + i + lane / kInWord * kInWord);
        found[lane] = inputs[static_cast<Index>(word >> lane % kInWord * 32)];
      }
      store_vector(products + i, found * load_vector<Vector>(weights + i));
    }
#pragma GCC unroll 1
    for (; i < count; ++i) products[i] = inputs[indices[i]] * weights[i];
    return true;
  }

  template <bool kIsShort>
  [[gnu::always_inline]] static Vector sum_of(const Real* products, int count) {
    static constexpr int kNumbers[kWidestVector] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Ints left = count - load_vector<Ints>(kNumbers) / (V::kLanes / kLanes);
    Vector sum{};
    KL_EACH
    for (int first = 0; first < kSummed; first += kLanes) {
      const auto bits = load_vector<Ints>(products + first);
      const auto terms = as<Vector>(kIsShort ? bits & (left > first) : bits);
      sum = first == 0 ? terms : sum + terms;
    }
    return sum;
  }
};

}  // namespace kernlet::cpu
