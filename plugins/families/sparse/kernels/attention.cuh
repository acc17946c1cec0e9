// Fused sparse attention, for 16-bit floats or int8. A warp takes a band, and keeps an online softmax of its rows.
//
// The band's rows are on the 8-column side of both mma. Lanes load the rows of k and v that the entries name
// straight from global memory, a chunk each, as sddmm_vectors does. The probabilities and v are then transposed in
// registers, by movmatrix. For int8 the probabilities take in the scales of v, so they are bf16, and v is widened
// to that. An octet is eight entries, g is lane / 4, and t is lane % 4.
#pragma once

#include "core/formats/row_int8.hpp"
#include "plugins/families/sparse/kernels/sddmm_vectors.cuh"

namespace kernlet::kernels::sparse_attention {

using Arguments = AttentionArguments;

// One warp's state. A lane has rows 2t and 2t + 1 of the band.
template <class Arch, class T, AttentionTile kTile>
class Band {
 public:
  __device__ __forceinline__ Band(const sparse::Attention& a, const WarpTask& task) : a_(a), task_(task) {
    const int g = ptx::lane_index() / 4;
    load_row(q_, a.q, (task.band << a.pattern.vector_shift) + g, g < a.pattern.rows_in(task.band), a.depth);
#pragma unroll
    for (float4& acc : acc_) acc = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      row_scales_[i] = a.scale * kLog2OfE * (kIsInt8 && has_row(i) ? a.q_scales.at(task.batch, row_of(i)) : 1);
  }

  // One step of the mainloop. Lane i has the column of entry `first + i`, or -1.
  __device__ __forceinline__ void attend(i64 first, int own_column) {
    // Gather k, v, their scales and the mask.
    uint4 k[kOctets][kSteps];
    uint4 v[kOctets][kSteps];
    bool takes_part[kOctets][2];
    float k_scales[kOctets];
    float v_scales[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int own = 8 * octet + ptx::lane_index() / 4;
      const int column = __shfl_sync(ptx::kFullMask, own_column, own);
      load_row(k[octet], a_.k, column, column >= 0, a_.depth);
      load_row(v[octet], a_.v, column, column >= 0, a_.value_depth);
      k_scales[octet] = scale_of(a_.k_scales, column);
      v_scales[octet] = scale_of(a_.v_scales, column);
#pragma unroll
      for (int i = 0; i < 2; ++i) takes_part[octet][i] = column >= 0;
      if (a_.mask.dtype == 0) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        takes_part[octet][i] =
            ptx::ld_global_or_zero(a_.mask.line(task_.batch, first + own) + inside(i), column >= 0 && has_row(i)) != 0;
    }

    // S = Q K^T, and P = softmax(S).
    float scores[kOctets][2];
    compute_scores(scores, k, k_scales, takes_part);
    online_softmax(scores);

    // O += P V.
    const auto probabilities = [&](int octet) {
      return ptx::movmatrix_trans(
          ptx::cvt_rn_x2<Arch, Probability>(scores[octet][0] * v_scales[octet], scores[octet][1] * v_scales[octet]));
    };
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const u32 early = probabilities(octet);
      const u32 late = probabilities(octet + 1);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto transposed = [&](int later, int pair) {
          return ptx::movmatrix_trans(pair_of(v[octet + later], 2 * tile + pair));
        };
        ptx::mma<Arch, Probability>(
            acc_[tile], {transposed(0, 0), transposed(0, 1), transposed(1, 0), transposed(1, 1)}, early, late);
      }
    }
  }

  // Divides the accumulators by the row sums, and stores them.
  __device__ __forceinline__ void epilogue() {
    const int g = ptx::lane_index() / 4;
    const sparse::Matrices& y = a_.y;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const float sum =
          reduce_over_entries(i == 0 ? row_sum_[0] : row_sum_[1], [](float x, float other) { return x + other; });
      if (!has_row(i)) continue;
      const float gain = sum == 0 ? 0 : (kIsInt8 ? 1.0F / RowInt8::kLargestCode : 1) / sum;
      const i64 row = row_of(i);
      with_float_type(y.dtype, [&]<class Y>(Y) {
        Y* to = reinterpret_cast<Y*>(y.line(task_.batch, y.by_columns ? 0 : row)) + (y.by_columns ? row : 0);
        const i64 stride = y.by_columns ? y.pitch / i64{sizeof(Y)} : 1;
#pragma unroll
        for (int word = 0; word < 2 * kTiles; ++word) {
          const float4& acc = acc_[word / 2];
          const float value = word % 2 == 0 ? (i == 0 ? acc.x : acc.y) : (i == 0 ? acc.z : acc.w);
          const int column = (word / kPairs * 4 + g / 2) * kChunkValues + word % kPairs * 2 + g % 2;
          if (column < a_.value_depth) store_float(to, Y::kDtype, column * stride, value * gain);
        }
      });
    }
  }

 private:
  static constexpr int kOctets = kTile.entries_per_warp / 8;
  static constexpr bool kIsInt8 = sparse::is_integer(T::kDtype);
  using Probability = Choice<kIsInt8, Bf16, T>;
  static constexpr int kChunkValues = kIsInt8 ? kChunkBytes : kChunkBytes / 2;
  static constexpr int kPairs = kChunkValues / 2;
  // In each step, the four lanes of a quad load a chunk each.
  static constexpr int kSteps = kTile.longest_head / (4 * kChunkValues);
  static constexpr int kTiles = kTile.longest_head / 16;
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

  // Two neighbouring values of a row of v, as the mma takes them.
  static __device__ __forceinline__ u32 pair_of(const uint4 (&chunks)[kSteps], int pair) {
    const uint4& chunk = chunks[pair / kPairs];
    const int word = pair % kPairs * 4 / kPairs;
    const u32 bits = word == 0 ? chunk.x : word == 1 ? chunk.y : word == 2 ? chunk.z : chunk.w;
    return kIsInt8 ? ptx::dequant_s8<Probability>(bits >> pair % 2 * 16) : bits;
  }

  // Reduces over the eight lanes that have the same t.
  template <class Reduce>
  static __device__ __forceinline__ float reduce_over_entries(float value, const Reduce& reduce) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      value = reduce(value, __shfl_xor_sync(ptx::kFullMask, value, distance));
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

  // The scores are multiplied by log2(e), so that the softmax can use ex2.
  __device__ __forceinline__ void compute_scores(float (&scores)[kOctets][2], const uint4 (&k)[kOctets][kSteps],
                                                 const float (&k_scales)[kOctets],
                                                 const bool (&takes_part)[kOctets][2]) const {
    PlaneAccumulators<Arch, T, T, kOctets / 2> acc(T::kDtype, T::kDtype);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 chunks[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) chunks[octet] = k[octet][step];
      sddmm_vectors::mma_chunks(acc, chunks, q_[step]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i)
      scores[i / 2][i % 2] = takes_part[i / 2][i % 2]
                                 ? static_cast<float>(acc.at(i / 4, i % 4)) * k_scales[i / 2] * row_scales_[i % 2]
                                 : -float_from_bits(kInfinityBits);
  }

  // The online softmax turns the scores into probabilities. The row sums and the accumulators are relative to the
  // row's maximum, so they are rescaled when it grows.
  __device__ __forceinline__ void online_softmax(float (&scores)[kOctets][2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float row_max = row_max_[i];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) row_max = fmaxf(row_max, scores[octet][i]);
      row_max = reduce_over_entries(row_max, [](float x, float other) { return fmaxf(x, other); });
      const float rescale = ptx::ex2_approx(row_max_[i] - row_max);
      row_max_[i] = row_max;
      row_sum_[i] *= rescale;
#pragma unroll
      for (float4& acc : acc_) {
        (i == 0 ? acc.x : acc.y) *= rescale;
        (i == 0 ? acc.z : acc.w) *= rescale;
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        row_sum_[i] += scores[octet][i] = ptx::ex2_approx(scores[octet][i] - row_max);
    }
  }

  const sparse::Attention& a_;
  const WarpTask& task_;
  uint4 q_[kSteps];
  float row_scales_[2];
  float4 acc_[kTiles];
  float row_max_[2] = {-kLargestFloat, -kLargestFloat};  // Finite, so that no rescaling takes inf - inf.
  float row_sum_[2] = {0, 0};                            // Over the lane's own entries only, until the epilogue.
};

template <class Arch, class A, class T, AttentionTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Pattern& pattern = a.attention.pattern;
  const WarpTask task(pattern, 1, kTile.warps);
  if (!task.begin<Arch>(pattern)) return;
  sparse::Fault fault;
  const sparse::Span span = pattern.vectors_of(task.band, fault);
  Band<Arch, T, kTile> band(a.attention, task);
  for_each_entry_group<kTile.entries_per_warp>(pattern, span, fault,
                                               [&](i64 first, int own_column) { band.attend(first, own_column); });
  band.epilogue();
  report_and_poison(a.report, fault, [&] {
    sparse::poison_rows(pattern, task.band, a.attention.y, task.batch, {ptx::lane_index(), a.attention.value_depth},
                        kWarpSize);
  });
}

}  // namespace kernlet::kernels::sparse_attention
