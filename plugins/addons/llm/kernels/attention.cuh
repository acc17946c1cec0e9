// Flash attention on the tensor cores, by mma. The heads that share keys and values are rows of one tile, so the cache
// is read once for the group. A tile for many rows gives each warp some of them. A tile for few gives each warp some of
// the keys, and merges the warps in the epilogue.
//
// A block first scans its rows of the mask. It then visits only the tiles of keys that the mask lets through, and reads
// the mask again only where it is not all zeros. Keys and values take turns in one cp.async ring.
#pragma once

#include "plugins/addons/llm/kernels/attention_loads.cuh"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::kernels::attention {

using Arguments = AttentionArguments;

// A warp's rows, and its keys of each tile. A lane has two rows of each slab of 16, g and g + 8, as the C fragment has.
template <class Arch, class T, AttentionTile kTile>
class WarpAttention {
 public:
  using Header = AttentionHeader<kTile.rows(), kTile.warps()>;
  static constexpr int kSlabs = kTile.warp_rows / kMmaRows;
  static constexpr int kKeyFragments = kTile.warp_keys / 8;
  static constexpr int kValueFragments = kTile.head / 8;
  static constexpr int kChunks = kTile.row_chunks();

  __device__ __forceinline__ WarpAttention()
      : lane_(ptx::lane_index()),
        first_row_(ptx::warp_index() / kTile.key_warps * kTile.warp_rows),
        first_key_(ptx::warp_index() % kTile.key_warps * kTile.warp_keys) {
#pragma unroll
    for (auto& totals : totals_) totals[0] = totals[1] = {minus_infinity(), 0};
  }

  // The products of the queries with a stage of keys.
  __device__ __forceinline__ void score(const uint4* queries, const uint4* keys) {
    const uint4* q_row = queries + (first_row_ + lane_ % 16) * kChunks;
    const uint4* k_row = keys + (first_key_ + lane_ % 8 + lane_ / 16 * 8) * kChunks;
#pragma unroll
    for (int i = 0; i < kSlabs * kKeyFragments; ++i) scores_[i / kKeyFragments][i % kKeyFragments] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint4 q[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        q[slab] = ptx::ldmatrix_x4(q_row + slab * kMmaRows * kChunks + swizzled(chunk, lane_ / 16));
#pragma unroll
      for (int fragment = 0; fragment < kKeyFragments; fragment += 2) {
        const uint4 k = ptx::ldmatrix_x4(k_row + fragment * 8 * kChunks + swizzled(chunk, lane_ / 8 % 2));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          ptx::mma<Arch, T>(scores_[slab][fragment], q[slab], k.x, k.y);
          ptx::mma<Arch, T>(scores_[slab][fragment + 1], q[slab], k.z, k.w);
        }
      }
    }
  }

  __device__ __forceinline__ void scale_by_keys(const float* scales) {
    for_each_row([&](int, const auto& for_each_score, int, int) {
      for_each_score([&](float& score, int key) { score *= scales[own_key() + key]; });
    });
  }

  __device__ __forceinline__ void scale(const Arguments& a, const Header& header) {
    for_each_row([&](int row, const auto& for_each_score, int, int) {
      const float factor = header.factors[row];
      for_each_score([&](float& score, int) { score *= factor; });
    });
    if (a.softcap == 0) return;
    // cap * tanh(s / cap), in units of log2.
    const float cap = a.softcap * kLog2E;
    const float slope = 2 / a.softcap;
    for_each_row([&](int, const auto& for_each_score, int, int) {
      for_each_score(
          [&](float& score, int) { score = fmaf(-2 * cap, ptx::rcp_approx(ptx::ex2_approx(score * slope) + 1), cap); });
    });
  }

  // It also masks the keys past the end. kByPairs needs an even number of keys, and a mask that can be scanned.
  template <bool kByPairs>
  __device__ __forceinline__ void mask(const Arguments& a, const Header& header, u32 tile_key) {
    const u32 first = tile_key + own_key();
    const int inside = static_cast<int>(a.keys - first);
    const int readable = a.mask.exists() ? inside : 0;
    const i64 stride = kByPairs ? sizeof(F16) : a.mask.strides[kLastAxis];
    for_each_row([&](int row, const auto& for_each_score, int, int) {
      const u8* own = header.mask_rows[row] + first * stride;
      const float slope = header.slopes[row];
      u32 bits = 0;
      for_each_score([&](float& score, int key) {
        if (kByPairs && key % 2 != 0) {
          bits >>= 16;
        } else if (key < readable) {
          bits = kByPairs ? *reinterpret_cast<const u32*>(own + key * stride)
                          : *reinterpret_cast<const u16*>(own + key * stride);
        } else {
          bits = key < inside ? 0 : kBothMasked;
        }
        score = fmaf(F16{static_cast<u16>(bits)}.widen(), slope, score);
      });
    });
  }

  // The online softmax: turns the scores into weights, and scales what came before to the new highest score. A row's
  // sum is spread over its four lanes until the end. The scales of the values, if they have any, go into the weights.
  // Those must fit f16, so they and the outputs then count in units of the row's largest weight so far.
  template <bool kScalesValues>
  __device__ __forceinline__ void weigh(const float* scales = nullptr) {
    for_each_row([&](int, const auto& for_each_score, int slab, int half) {
      Total& total = totals_[slab][half];
      float highest = total.highest;
      for_each_score([&](float& score, int) { highest = fmaxf(highest, score); });
      highest = largest_in_quad(highest);
      const float base = base_of(highest);
      float kept = ptx::ex2_approx(total.highest - base);
      total = {highest, total.sum * kept};
      for_each_score([&](float& score, int) { total.sum += score = ptx::ex2_approx(score - base); });
      if constexpr (kScalesValues) {
        float& unit = units_[slab][half];
        kept *= unit;
        unit = fmaxf(kept, 0x1p-126F);
        for_each_score([&](float& score, int key) { unit = fmaxf(unit, score *= scales[own_key() + key]); });
        unit = largest_in_quad(unit);
        const float inverse = ptx::rcp_approx(unit);
        for_each_score([&](float& score, int) { score *= inverse; });
        kept *= inverse;
      }
      scale_outputs(slab, half, kept);
    });
  }

  __device__ __forceinline__ void leave_units() {
    for_each_row([&](int, const auto&, int slab, int half) { scale_outputs(slab, half, units_[slab][half]); });
  }

  // Adds the weights times a stage of values. Two C fragments of weights are one A fragment.
  __device__ __forceinline__ void accumulate(const uint4* values) {
    const uint4* v_row = values + (first_key_ + lane_ % 16) * kChunks;
#pragma unroll
    for (int fragment = 0; fragment < kKeyFragments; fragment += 2) {
      uint4 p[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float4 low = scores_[slab][fragment];
        const float4 high = scores_[slab][fragment + 1];
        p[slab] = {ptx::cvt_rn_x2<Arch, T>(low.x, low.y), ptx::cvt_rn_x2<Arch, T>(low.z, low.w),
                   ptx::cvt_rn_x2<Arch, T>(high.x, high.y), ptx::cvt_rn_x2<Arch, T>(high.z, high.w)};
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        const uint4 v = ptx::ldmatrix_x4_trans(v_row + fragment * 8 * kChunks + swizzled(chunk, lane_ / 16));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          ptx::mma<Arch, T>(outputs_[slab][chunk], p[slab], v.x, v.y);
          ptx::mma<Arch, T>(outputs_[slab][chunk + 1], p[slab], v.z, v.w);
        }
      }
    }
  }

  // Writes a slab's outputs and totals to shared memory.
  __device__ __forceinline__ void hand_over(int slab, float* outputs, Total* totals) const {
    float* own = outputs + lane_ / 4 * kTile.output_pitch() + lane_ % 4 * 2;
#pragma unroll
    for (int fragment = 0; fragment < kValueFragments; ++fragment) {
      const float4 c = outputs_[slab][fragment];
      *reinterpret_cast<float2*>(own + 8 * fragment) = {c.x, c.y};
      *reinterpret_cast<float2*>(own + 8 * fragment + 8 * kTile.output_pitch()) = {c.z, c.w};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = totals_[slab][half].sum;
      sum += __shfl_xor_sync(ptx::kFullMask, sum, 1);
      sum += __shfl_xor_sync(ptx::kFullMask, sum, 2);
      if (lane_ % 4 == 0) totals[lane_ / 4 + 8 * half] = {totals_[slab][half].highest, sum};
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int own_key() const { return first_key_ + lane_ % 4 * 2; }

  static __device__ __forceinline__ float largest_in_quad(float value) {
    value = fmaxf(value, __shfl_xor_sync(ptx::kFullMask, value, 1));
    return fmaxf(value, __shfl_xor_sync(ptx::kFullMask, value, 2));
  }

  __device__ __forceinline__ void scale_outputs(int slab, int half, float factor) {
#pragma unroll
    for (float4& outputs : outputs_[slab]) {
      (half == 0 ? outputs.x : outputs.z) *= factor;
      (half == 0 ? outputs.y : outputs.w) *= factor;
    }
  }

  // Where the lane's row has chunk `even + odd`. Every row that a lane gives ldmatrix is lane % 8 past a multiple of 8.
  [[nodiscard]] __device__ __forceinline__ int swizzled(int even, int odd) const {
    return (even & ~7) + ((even & 7) ^ (odd ^ lane_ % 8));
  }

  // Calls `visit(row in the tile, for_each_score, slab, half)` for each of the lane's rows. for_each_score calls
  // its own visitor with each score, and how far its key is from the lane's first.
  template <class Visitor>
  __device__ __forceinline__ void for_each_row(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const auto for_each_score = [&](const auto& update) {
#pragma unroll
        for (int fragment = 0; fragment < kKeyFragments; ++fragment) {
          float4& c = scores_[i / 2][fragment];
          update(i % 2 == 0 ? c.x : c.z, 8 * fragment);
          update(i % 2 == 0 ? c.y : c.w, 8 * fragment + 1);
        }
      };
      visit(first_row_ + 8 * i + lane_ / 4, for_each_score, i / 2, i % 2);
    }
  }

  int lane_;
  int first_row_;
  int first_key_;
  float4 scores_[kSlabs][kKeyFragments];
  float4 outputs_[kSlabs][kValueFragments] = {};
  Total totals_[kSlabs][2];
  float units_[kSlabs][2] = {};
};

// Slab by slab, the warps leave their outputs in shared memory, and then a thread finishes each quad.
template <class Arch, class T, AttentionTile kTile>
__device__ __forceinline__ void epilogue(const Arguments& a, const AttentionWork& work,
                                         const WarpAttention<Arch, T, kTile>& own,
                                         AttentionHeader<kTile.rows(), kTile.warps()>& header, float* outputs,
                                         bool stores) {
  constexpr u32 kQuads = kTile.head / kQuad;
  constexpr u32 kWarpFloats = kMmaRows * kTile.output_pitch();
#pragma unroll
  for (int slab = 0; slab < kTile.warp_rows / kMmaRows; ++slab) {
    __syncthreads();
    own.hand_over(slab, outputs + ptx::warp_index() * kWarpFloats, header.totals[ptx::warp_index()]);
    __syncthreads();
#pragma unroll 1
    for (u32 item = threadIdx.x; item < kTile.row_warps * kMmaRows * kQuads; item += kTile.threads()) {
      const u32 row_warp = item / kQuads / kMmaRows;
      const u32 line = item / kQuads % kMmaRows;
      const u32 row = row_warp * kTile.warp_rows + slab * kMmaRows + line;
      const u32 column = item % kQuads * kQuad;
      if (work.first_row + row >= a.rows) break;
      if (column >= a.value_width) continue;
      const auto part_of = [&](u32 key_warp) -> Attended {
        const u32 warp = row_warp * kTile.key_warps + key_warp;
        return {header.totals[warp][line],
                *reinterpret_cast<const Quad*>(outputs + warp * kWarpFloats + line * kTile.output_pitch() + column)};
      };
      Attended all = part_of(0);
#pragma unroll
      for (u32 key_warp = 1; key_warp < kTile.key_warps; ++key_warp)
        all.merge(part_of(key_warp).total, part_of(key_warp).values);
      all.finish<Arch>(a, work, row, column, stores);
    }
  }
}

// A rehearsal ends after its first tile of keys.
template <class Arch, class Format, class T, AttentionTile kTile>
__device__ __forceinline__ void attend(const Arguments& a, const AttentionWork& work,
                                       const AttentionLoads<Arch, Format, T, kTile>& loads,
                                       AttentionHeader<kTile.rows(), kTile.warps()>& header, bool stores) {
  constexpr u32 kStageChunks = kTile.keys() * kTile.row_chunks();
  constexpr bool kIsScaled = kIsSame<Format, Bf16>;
  uint4* queries = reinterpret_cast<uint4*>(&header + 1);
  uint4* ring = queries + kTile.rows() * kTile.row_chunks();

  // Prologue.
  if constexpr (kTile.key_warps > 1) loads.prefetch_queries();
  loads.scan_mask();
  u32 tile = loads.live_from(0);
  u32 fetched = tile;  // The tile whose keys were fetched last.
  loads.fetch(false, fetched, ring);
#pragma unroll 1
  for (int stage = 1; stage + 1 < kTile.stages; stage += 2) {
    loads.fetch(true, fetched, ring + stage * kStageChunks);
    loads.fetch(false, fetched = loads.live_from(fetched + 1), ring + (stage + 1) * kStageChunks);
  }
  loads.load_queries(queries);

  // Mainloop. After each barrier, the stage that was read before it is free.
  WarpAttention<Arch, T, kTile> own;
#pragma unroll 1
  for (u32 stage = 0; tile < loads.tiles(); tile = loads.live_from(tile + 1), stage = (stage + 2) % kTile.stages) {
    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    __syncthreads();
    loads.fetch(true, fetched, ring + (stage + kTile.stages - 1) % kTile.stages * kStageChunks);
    own.score(queries, ring + stage * kStageChunks);
    if constexpr (kIsScaled) own.scale_by_keys(loads.cache_scales(false));

    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    __syncthreads();
    loads.fetch(false, fetched = loads.live_from(fetched + 1), ring + stage * kStageChunks);
    own.scale(a, header);
    if (loads.is_masked(tile)) own.template mask<kIsSame<Format, Dense>>(a, header, loads.first_key(tile));
    if constexpr (kIsScaled) {
      own.template weigh<true>(loads.cache_scales(true));
    } else {
      own.template weigh<false>();
    }
    own.accumulate(ring + (stage + 1) * kStageChunks);
    if (!stores) break;
  }

  if constexpr (kIsScaled) own.leave_units();
  ptx::cp_async_wait_group<Arch, 0>();
  epilogue(a, work, own, header, reinterpret_cast<float*>(queries), stores);
}

// Format is Dense for a cache of T whose mask is read by pairs. Otherwise the mask may have any strides. The cache is
// then of Format if that is Bf16, or else each of the keys and the values may also be Q8_0 or Q4_0.
template <class Arch, class Format, class T, AttentionTile kTile>
__device__ __forceinline__ void run_as(const Arguments& a) {
  using Loads = AttentionLoads<Arch, Format, T, kTile>;
  auto& header = *reinterpret_cast<typename Loads::Header*>(ptx::dynamic_shared());
  const AttentionWork work(a, kTile.rows());
  const Loads loads(a, work, header);
  loads.begin();
  if constexpr (kTile.key_warps > 1) {
    loads.prefetch_cache();
    rehearse_and_run<Arch>(true, [&](bool stores) {
      attend(a, work, loads, header, stores);
      if (stores) return;
      __syncthreads();
      loads.begin();
    });
  } else {
    ptx::griddep_wait<Arch>();
    attend(a, work, loads, header, true);
  }
}

template <class Arch, class Format, class T, AttentionTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  if constexpr (kIsSame<T, Bf16> && !Arch::kBf16) {
    run_as<Arch, Bf16, F16, kTile>(a);
  } else {
    run_as<Arch, Format, T, kTile>(a);
  }
}

}  // namespace kernlet::kernels::attention
