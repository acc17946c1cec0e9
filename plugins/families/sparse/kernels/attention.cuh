// Attention in one pass, for 16-bit floats or int8. A warp takes a band, and keeps a running softmax of its rows.
//
// The band's rows are on the 8-column side of both products. Lanes load the rows of k and v that the entries name
// directly, a chunk each, as SDDMM does. The weights and v are then transposed in registers. The weights of int8
// take in the scales of v, so they are bf16, and v is widened to that.
#pragma once

#include "core/formats/row_int8.hpp"
#include "plugins/families/sparse/kernels/sddmm_vectors.cuh"

namespace kernlet::kernels::sparse_attention {

using Arguments = AttentionArguments;

// A lane has rows 2t and 2t + 1. The tile's `rows` are the entries taken at once, and its `columns` the longest head.
template <class Arch, class T, SparseTile kTile>
class Band {
 public:
  __device__ __forceinline__ Band(const sparse::Attention& a, const WarpTask& task) : a_(a), task_(task) {
    const int g = ptx::lane_index() / 4;
    load_row(q_, a.q, (task.band << a.pattern.vector_shift) + g, g < a.pattern.rows_in(task.band), a.depth);
#pragma unroll
    for (float4& sums : outputs_) sums = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      row_scales_[i] = a.scale * kLog2OfE * (kIsInt8 && has_row(i) ? a.q_scales.at(task.batch, row_of(i)) : 1);
  }

  // Lane i has the column of entry `first + i`, or -1.
  __device__ __forceinline__ void add(i64 first, int own_column) {
    uint4 k[kHalves][kSteps];
    uint4 v[kHalves][kSteps];
    bool takes_part[kHalves][2];
    float k_scales[kHalves];
    float v_scales[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int own = 8 * half + ptx::lane_index() / 4;
      const int column = __shfl_sync(ptx::kFullMask, own_column, own);
      load_row(k[half], a_.k, column, column >= 0, a_.depth);
      load_row(v[half], a_.v, column, column >= 0, a_.value_depth);
      k_scales[half] = scale_of(a_.k_scales, column);
      v_scales[half] = scale_of(a_.v_scales, column);
#pragma unroll
      for (int i = 0; i < 2; ++i) takes_part[half][i] = column >= 0;
      if (a_.mask.dtype == 0) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        takes_part[half][i] =
            ptx::ld_global_or_zero(a_.mask.line(task_.batch, first + own) + inside(i), column >= 0 && has_row(i)) != 0;
    }
    float scores[kHalves][2];
    score(scores, k, k_scales, takes_part);
    weigh(scores);
    const auto weights = [&](int half) {
      return ptx::movmatrix_trans(
          ptx::cvt_rn_x2<Arch, Weight>(scores[half][0] * v_scales[half], scores[half][1] * v_scales[half]));
    };
#pragma unroll
    for (int half = 0; half < kHalves; half += 2) {
      const u32 early = weights(half);
      const u32 late = weights(half + 1);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto turned = [&](int later, int pair) {
          return ptx::movmatrix_trans(pair_of(v[half + later], 2 * tile + pair));
        };
        ptx::mma<Arch, Weight>(outputs_[tile], {turned(0, 0), turned(0, 1), turned(1, 0), turned(1, 1)}, early, late);
      }
    }
  }

  __device__ __forceinline__ void write() {
    const int g = ptx::lane_index() / 4;
    const sparse::Matrices& y = a_.y;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const float sum = across_entries(i == 0 ? sums_[0] : sums_[1], [](float x, float other) { return x + other; });
      if (!has_row(i)) continue;
      const float gain = sum == 0 ? 0 : (kIsInt8 ? 1.0F / RowInt8::kLargestCode : 1) / sum;
      const i64 row = row_of(i);
      with_float_type(y.dtype, [&]<class Y>(Y) {
        Y* to = reinterpret_cast<Y*>(y.line(task_.batch, y.by_columns ? 0 : row)) + (y.by_columns ? row : 0);
        const i64 stride = y.by_columns ? y.pitch / i64{sizeof(Y)} : 1;
#pragma unroll
        for (int word = 0; word < 2 * kTiles; ++word) {
          const float4& sums = outputs_[word / 2];
          const float value = word % 2 == 0 ? (i == 0 ? sums.x : sums.y) : (i == 0 ? sums.z : sums.w);
          const int column = (word / kPairs * 4 + g / 2) * kChunkValues + word % kPairs * 2 + g % 2;
          if (column < a_.value_depth) store_float(to, Y::kDtype, column * stride, value * gain);
        }
      });
    }
  }

 private:
  static constexpr int kHalves = kTile.rows / 8;
  static constexpr bool kIsInt8 = sparse::is_integer(T::kDtype);
  using Weight = Choice<kIsInt8, Bf16, T>;
  static constexpr int kChunkValues = kIsInt8 ? kChunkBytes : kChunkBytes / 2;
  static constexpr int kPairs = kChunkValues / 2;
  static constexpr int kSteps = kTile.columns / (4 * kChunkValues);  // In each, four lanes load a chunk.
  static constexpr int kTiles = kTile.columns / 16;
  static constexpr float kLog2OfE = 1.44269504F;

  static __device__ __forceinline__ int inside(int i) { return ptx::lane_index() % 4 * 2 + i; }
  [[nodiscard]] __device__ __forceinline__ bool has_row(int i) const {
    return inside(i) < a_.pattern.rows_in(task_.band);
  }

  [[nodiscard]] __device__ __forceinline__ i64 row_of(int i) const {
    return (task_.band << a_.pattern.vector_shift) + inside(i);
  }

  [[nodiscard]] __device__ __forceinline__ float scale_of(const sparse::Scales& scales, int column) const {
    if constexpr (!kIsInt8) return 1;
    return float_from_bits(ptx::ld_global_or_zero(
        reinterpret_cast<const u32*>(scales.values + task_.batch * scales.batch_stride) + column, column >= 0));
  }

  static __device__ __forceinline__ u32 pair_of(const uint4 (&chunks)[kSteps], int pair) {
    const uint4& chunk = chunks[pair / kPairs];
    const int word = pair % kPairs * 4 / kPairs;
    const u32 bits = word == 0 ? chunk.x : word == 1 ? chunk.y : word == 2 ? chunk.z : chunk.w;
    return kIsInt8 ? ptx::dequant_s8<Weight>(bits >> pair % 2 * 16) : bits;
  }

  template <class Join>
  static __device__ __forceinline__ float across_entries(float value, const Join& join) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      value = join(value, __shfl_xor_sync(ptx::kFullMask, value, distance));
    return value;
  }

  __device__ __forceinline__ void load_row(uint4 (&chunks)[kSteps], const sparse::Matrices& from, i64 row, bool exists,
                                           int length) const {
    const int own = ptx::lane_index() % 4;
    const auto* start = reinterpret_cast<const uint4*>(from.line(task_.batch, 0) +
                                                       u64{static_cast<u32>(from.pitch)} * static_cast<u32>(row)) +
                        own;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      chunks[step] = ptx::ld_global_v4_or_zero(start + 4 * step, exists && (4 * step + own) * kChunkValues < length);
  }

  // As powers of two.
  __device__ __forceinline__ void score(float (&scores)[kHalves][2], const uint4 (&k)[kHalves][kSteps],
                                        const float (&k_scales)[kHalves], const bool (&takes_part)[kHalves][2]) const {
    PlaneSums<Arch, T, T, kHalves / 2> sums(T::kDtype, T::kDtype);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 chunks[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) chunks[half] = k[half][step];
      sddmm_vectors::multiply_chunks(sums, chunks, q_[step]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i)
      scores[i / 2][i % 2] = takes_part[i / 2][i % 2]
                                 ? static_cast<float>(sums.at(i / 4, i % 4)) * k_scales[i / 2] * row_scales_[i % 2]
                                 : -float_from_bits(kInfinityBits);
  }

  // Turns the scores into weights. Everything so far is relative to each row's largest score, so it shrinks when that
  // grows.
  __device__ __forceinline__ void weigh(float (&scores)[kHalves][2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float largest = largest_[i];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) largest = fmaxf(largest, scores[half][i]);
      largest = across_entries(largest, [](float x, float other) { return fmaxf(x, other); });
      const float shrink = ptx::ex2_approx(largest_[i] - largest);
      largest_[i] = largest;
      sums_[i] *= shrink;
#pragma unroll
      for (float4& sums : outputs_) {
        (i == 0 ? sums.x : sums.y) *= shrink;
        (i == 0 ? sums.z : sums.w) *= shrink;
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        sums_[i] += scores[half][i] = ptx::ex2_approx(scores[half][i] - largest);
    }
  }

  const sparse::Attention& a_;
  const WarpTask& task_;
  uint4 q_[kSteps];
  float row_scales_[2];
  float4 outputs_[kTiles];
  float largest_[2] = {-0x1.fffffep127F, -0x1.fffffep127F};
  float sums_[2] = {0, 0};  // Of the lane's own entries.
};

template <class Arch, class A, class T, SparseTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Pattern& pattern = a.attention.pattern;
  const WarpTask task(pattern, 1, kTile.warps);
  if (!task.begin<Arch>(pattern)) return;
  sparse::Fault fault;
  const sparse::Span span = pattern.vectors_of(task.band, fault);
  Band<Arch, T, kTile> band(a.attention, task);
  for_each_group<kTile.rows>(pattern, span, fault, [&](i64 first, int own_column) { band.add(first, own_column); });
  band.write();
  report_and_poison(a.report, fault, [&] {
    sparse::poison_rows(pattern, task.band, a.attention.y, task.batch, {ptx::lane_index(), a.attention.value_depth},
                        kWarpSize);
  });
}

}  // namespace kernlet::kernels::sparse_attention
