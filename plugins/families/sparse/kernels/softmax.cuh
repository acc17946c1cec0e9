// The softmax of sparse rows. A warp takes a band, and reads its values twice: for an online softmax, and to write
// the results.
//
// A lane loads kRun neighbouring values at a time, which always belong to the same rows of the band.
#pragma once

#include "core/formats/format.hpp"
#include "plugins/families/sparse/kernels/bands.cuh"

namespace kernlet::kernels::sparse_softmax {

using Arguments = SoftmaxArguments;

// The state of an online softmax. `sum` and `peak` are relative to the largest score so far.
struct OnlineSoftmax {
  float largest;
  float sum;
  float peak;  // The largest probability times its column's factor.

  __device__ __forceinline__ void merge(const OnlineSoftmax& other) {
    const bool is_larger = other.largest > largest;
    const float ratio = __expf(-fabsf(other.largest - largest));
    const float own = is_larger ? ratio : 1;
    const float others = is_larger ? 1 : ratio;
    sum = sum * own + other.sum * others;
    peak = fmaxf(peak * own, other.peak * others);
    largest = is_larger ? other.largest : largest;
  }
};

template <class Arch, class T, int kRun, int kLoads>
class Band {
 public:
  __device__ __forceinline__ Band(const sparse::Softmax& s, const WarpTask& task, sparse::Fault& fault)
      : s_(s), batch_(task.batch), fault_(fault), span_(s.pattern.vectors_of(task.band, fault)) {
    row_ = (task.band << s.pattern.vector_shift) + (ptx::lane_index() * kRun & (s.pattern.vector_length() - 1));
#pragma unroll
    for (int i = 0; i < kRun; ++i) scales_[i] = has_row(i) ? s.scale * s.x_scales.at(batch_, row_ + i) : 0;
  }

  __device__ __forceinline__ void normalize() {
    // First pass: each row's maximum and sum. A bad factor makes the sum NaN.
    OnlineSoftmax rows[kRun];
#pragma unroll
    for (OnlineSoftmax& row : rows) row = {-kLargestFloat, 0, 0};
    for_each_run([&](i64, const float(&scores)[kRun], float factor) {
      const float weight = sparse::Softmax::accepts_factor(factor) ? 1 : float_from_bits(kNanBits);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (scores[i] != absent()) rows[i].merge({scores[i], weight, factor});
      }
    });
    float gains[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) gains[i] = finish(rows[i], i);

    // Second pass: normalize and store.
    for_each_run([&](i64 at, const float(&scores)[kRun], float factor) {
      AlignedArray<float, kRun> results;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        results.values[i] =
            scores[i] == absent() || gains[i] == 0 ? 0 : __expf(scores[i] - rows[i].largest) * factor * gains[i];
      store(at, results);
    });
  }

 private:
  // The score of a value that takes no part.
  static __device__ __forceinline__ float absent() { return -float_from_bits(kInfinityBits); }
  [[nodiscard]] __device__ __forceinline__ bool has_row(int i) const { return row_ + i < s_.pattern.rows.count; }

  // `visit` gets a run's index among the values, its scores and its column's factor. All of a round's loads start
  // before the first is used.
  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) {
    const int shift = s_.pattern.vector_shift;
    const i64 end = span_.end << shift;
    const auto index_of = [](i64 first, int load) { return first + load * kWarpSize * kRun; };
#pragma unroll 1
    for (i64 first = (span_.begin << shift) + ptx::lane_index() * kRun; first < end; first = index_of(first, kLoads)) {
      AlignedArray<T, kRun> inputs[kLoads];
      u32 masks[kLoads];
      i64 columns[kLoads];
      float factors[kLoads];
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const i64 at = index_of(first, load) < end ? index_of(first, load) : first;
        inputs[load] = reinterpret_cast<const AlignedArray<T, kRun>*>(s_.x.line(batch_, 0))[at / kRun];
        columns[load] = s_.pattern.index_of(at >> shift);
        const u8* mask = s_.mask.line(batch_, 0) + at;
        masks[load] = s_.mask.dtype == 0 ? ~0U : kRun == 4 ? *reinterpret_cast<const u32*>(mask) : *mask;
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const i64 column = s_.pattern.checked_column(index_of(first, load) >> shift, columns[load], fault_);
        factors[load] = column >= 0 ? s_.factors.at(batch_, column) : 0;
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        if (index_of(first, load) >= end) break;
        float scores[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          float x = inputs[load].values[i].widen();
          if (sizeof(T) == 4 && s_.x.dtype == sparse::kI32) x = static_cast<float>(static_cast<int>(bits_of(x)));
          scores[i] = has_row(i) && (masks[load] >> 8 * i & 0xFF) != 0 && x != absent() ? rounded_product(scales_[i], x)
                                                                                        : absent();
        }
        visit(index_of(first, load), scores, factors[load]);
      }
    }
  }

  // Merges the lanes' states of a row, and writes its scale. Returns what its exponentials are multiplied by.
  __device__ __forceinline__ float finish(OnlineSoftmax& row, int i) const {
    const int lanes_in_vector = s_.pattern.vector_length() / kRun;
    for (int distance = kWarpSize / 2; distance >= lanes_in_vector; distance /= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(ptx::kFullMask, value, distance); };
      row.merge({other(row.largest), other(row.sum), other(row.peak)});
    }
    const float sum = is_finite(row.largest) ? row.sum : float_from_bits(kNanBits);
    if (s_.y_scales.values == nullptr) return 1 / sum;
    const float gain = !is_finite(sum) || row.peak < sparse::Softmax::kLeastPeak ? 0 : s_.top() / row.peak;
    if (ptx::lane_index() < lanes_in_vector && has_row(i))
      s_.y_scales.values[batch_ * s_.y_scales.batch_stride + row_ + i] = !is_finite(sum) ? sum
                                                                         : gain == 0     ? 0
                                                                                         : row.peak / sum / s_.top();
    return gain;
  }

  __device__ __forceinline__ void store(i64 at, const AlignedArray<float, kRun>& results) const {
    u8* values = s_.y.line(batch_, 0);
    const auto store_codes = [&]<class Code>(Code) {
      AlignedArray<Code, kRun> codes;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        codes.values[i] = static_cast<Code>(nearest_integer(fminf(results.values[i], s_.top())));
      reinterpret_cast<AlignedArray<Code, kRun>*>(values)[at / kRun] = codes;
    };
    if (sparse::is_integer(s_.y.dtype)) {
      sparse::bits_in(s_.y.dtype) == 8 ? store_codes(u8{}) : store_codes(u16{});
    } else if constexpr (kRun == 1) {
      store_float(values, s_.y.dtype, at, results.values[0]);
    } else {
      with_float_type(s_.y.dtype, [&]<class Y>(Y) {
        store_array<Arch>(reinterpret_cast<Y*>(values) + at, results, [](int) { return 1.0F; });
      });
    }
  }

  const sparse::Softmax& s_;
  u32 batch_;
  sparse::Fault& fault_;
  sparse::Span span_;
  i64 row_;  // The lane's first row.
  float scales_[kRun];
};

// The kernel for f32 also takes i32.
template <class Arch, class A, class T, SoftmaxTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Softmax& s = a.softmax;
  const WarpTask task(s.pattern, 1, kTile.warps);
  if (!task.begin<Arch>(s.pattern)) return;
  sparse::Fault fault;
  if (s.pattern.vector_length() >= 4) {
    Band<Arch, T, 4, kTile.loads_in_flight>(s, task, fault).normalize();
  } else {
    Band<Arch, T, 1, kTile.loads_in_flight>(s, task, fault).normalize();
  }
  report_and_poison(a.report, fault,
                    [&] { sparse::poison_softmax(s, task.band, task.batch, ptx::lane_index(), kWarpSize); });
}

}  // namespace kernlet::kernels::sparse_softmax
