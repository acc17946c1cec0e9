// What attention on the tensor cores brings into shared memory: the mask's summary, the queries, and the cache.
#pragma once

#include "plugins/addons/llm/kernels/attention_layout.hpp"
#include "plugins/addons/llm/kernels/attention_output.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

constexpr u32 kBothMasked = 0xFC00FC00;  // Twice -infinity in f16.

template <class Arch, class Format, class T, AttentionTile kTile>
class AttentionLoads {
 public:
  using Header = AttentionHeader<kTile.rows(), kTile.warps()>;
  static constexpr u32 kThreads = kTile.threads();
  static constexpr u32 kKeys = kTile.keys();
  static constexpr u32 kChunks = kTile.row_chunks();

  __device__ __forceinline__ AttentionLoads(const AttentionArguments& a, const AttentionWork& work, Header& header)
      : a_(a), work_(work), header_(header), tiles_(divide_up(divide_up(a.keys, kKeys) - work.split, a.splits)) {}

  static __device__ __forceinline__ u32 chunk_at(u32 row, u32 chunk) { return row * kChunks + (chunk ^ row % 8); }

  // Tiles are numbered within the split.
  [[nodiscard]] __device__ __forceinline__ u32 tiles() const { return tiles_; }
  [[nodiscard]] __device__ __forceinline__ u32 first_key(u32 tile) const {
    return (tile * a_.splits + work_.split) * kKeys;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_masked(u32 tile) const {
    return (header_.is_masked[tile / 32] >> tile % 32 & 1) != 0;
  }

  // The first live tile from this one on, or at least `tiles`.
  [[nodiscard]] __device__ __forceinline__ u32 live_from(u32 tile) const {
    for (; tile < tiles_; tile = (tile | 31) + 1) {
      if (const u32 bits = header_.is_live[tile / 32] >> tile % 32; bits != 0)
        return tile + __ffs(static_cast<int>(bits)) - 1;
    }
    return tile;
  }

  // Touches no operand's data, so it may come before the PDL wait. Without a scan, every tile is live.
  __device__ __forceinline__ void begin() const {
    const bool scans = a_.mask.exists() && a_.scans_mask;
    for (u32 word = threadIdx.x; word < divide_up(tiles_, 32U); word += kThreads) {
      header_.is_live[word] = scans ? 0 : ~0U;
      header_.is_masked[word] = scans || !a_.mask.exists() ? 0 : ~0U;
    }
    for (u32 row = threadIdx.x; row < kTile.rows(); row += kThreads) {
      const Place at = work_.place_of(a_, row);
      header_.mask_rows[row] = a_.mask[at].data;
      header_.slopes[row] = a_.alibi.slope(at.middle) * kLog2E;
    }
    __syncthreads();
  }

  // A hint for the first tiles, whose latency a block of few rows cannot hide otherwise.
  __device__ __forceinline__ void prefetch_cache() const {
    constexpr u32 kLineValues = 64;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < min(tiles_ * kKeys, a_.prefetched_keys); i += kThreads) {
      const Place at{work_.batch, work_.kv_head, first_key(i / kKeys) + i % kKeys};
#pragma unroll
      for (u32 column = 0; column < kTile.head; column += kLineValues) {
        prefetch_column(a_.k[at], column, at.inner < a_.keys ? a_.key_width : 0);
        prefetch_column(a_.v[at], column, at.inner < a_.keys ? a_.value_width : 0);
      }
    }
  }

  // The queries then arrive while the mask is scanned.
  __device__ __forceinline__ void prefetch_queries() const {
    constexpr u32 kLineValues = 32;
    constexpr u32 kLines = kTile.head / kLineValues;
    if (threadIdx.x >= kTile.rows() * kLines) return;
    const Row row = a_.q[work_.place_of(a_, threadIdx.x / kLines)];
    if (const u32 column = threadIdx.x % kLines * kLineValues; column < a_.key_width)
      ptx::prefetch_l1(row.data + column * row.stride);
  }

  // A thread reads a chunk of keys in each of the block's rows of the mask. A chunk past the end is all masked, and one
  // that crosses it is taken to be mixed.
  __device__ __forceinline__ void scan_mask() const {
    constexpr u32 kChunkKeys = 8;
    const u32 last_row = min(a_.rows - work_.first_row, static_cast<u32>(kTile.rows())) - 1;
    const u32 step = a_.mask.strides[1] == 0 ? a_.group : 1;  // The heads of a token usually share their row.
    const bool scans = a_.mask.exists() && a_.scans_mask;
#pragma unroll 1
    for (u32 i = threadIdx.x + (scans ? 0 : (tiles_ - 1) * (kKeys / kChunkKeys)); i < tiles_ * (kKeys / kChunkKeys);
         i += kThreads) {
      const u32 tile = i / (kKeys / kChunkKeys);
      const u32 key = first_key(tile) + i % (kKeys / kChunkKeys) * kChunkKeys;
      const bool is_whole = key + kChunkKeys <= a_.keys;
      u32 unmasked = !is_whole && key < a_.keys ? 1 : 0;
      u32 not_zero = is_whole ? 0 : 1;
      if (scans && is_whole) {
#pragma unroll 8
        for (u32 row = 0; row < last_row + step; row += step) {
          const uint4 words = *reinterpret_cast<const uint4*>(header_.mask_rows[min(row, last_row)] + i64{key} * 2);
          unmasked |=
              (words.x ^ kBothMasked) | (words.y ^ kBothMasked) | (words.z ^ kBothMasked) | (words.w ^ kBothMasked);
          not_zero |= words.x | words.y | words.z | words.w;
        }
      }
      if (unmasked != 0) atomicOr(&header_.is_live[tile / 32], 1U << tile % 32);
      if (not_zero != 0) atomicOr(&header_.is_masked[tile / 32], 1U << tile % 32);
    }
    __syncthreads();
  }

  // Eight lanes take a row.
  __device__ __forceinline__ void load_queries(uint4* to) const {
    constexpr u32 kLanes = 8;
    constexpr int kQuads = kTile.head / kQuad / kLanes;
    const u32 lane = threadIdx.x % kLanes;
#pragma unroll 2
    for (u32 row = threadIdx.x / kLanes; row < kTile.rows(); row += kThreads / kLanes) {
      Quad quads[kQuads];
      load_quads(a_.q[work_.place_of(a_, row)], lane * kQuad, kLanes * kQuad, a_.key_width, quads);
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < kQuads * kQuad; ++i) largest = max(largest, magnitude_bits(quads[i / kQuad].of[i % kQuad]));
      const RowScaling scaling(largest, kLanes);
      const float factor = scaling.factor();
#pragma unroll
      for (u32 i = 0; i < kQuads; ++i) {
        const u32 quad = lane + i * kLanes;
        reinterpret_cast<uint2*>(to + chunk_at(row, quad / 2))[quad % 2] =
            narrow_quad<Arch, T>(quad_of([&](int j) { return quads[i].of[j] * factor; }));
      }
      if (lane == 0) header_.factors[row] = a_.scale * kLog2E * scaling.inverse();
    }
  }

  // Begins to copy a tile of the keys or of the values, as a group of its own. Past the last tile the group is empty.
  __device__ __forceinline__ void fetch(bool of_values, u32 tile, uint4* stage) const {
    if (tile < tiles_) {
      const Array& cache = of_values ? a_.v : a_.k;
      const u32 width = of_values ? a_.value_width : a_.key_width;
      const u8* first = cache[{work_.batch, work_.kv_head, first_key(tile)}].data;
      const u32 keys = a_.keys - first_key(tile);
      if constexpr (kIsSame<Format, Bf16>) {
        scale_tile(first, cache.strides[2], keys, width, stage, cache_scales(of_values));
      } else if (kIsSame<Format, Dense> || cache.type == T::kDtype) {
        copy_tile(first, cache.strides[2], keys, width, stage);
      } else if (cache.type == gguf::Q80::kId) {
        decode_tile<gguf::Q80>(first, cache.strides[2], keys, width, stage);
      } else {
        decode_tile<gguf::Q40>(first, cache.strides[2], keys, width, stage);
      }
    }
    ptx::cp_async_commit_group<Arch>();
  }

  // For a cache of bf16 that becomes f16: a power of two for each of the tile's keys or values. They take the place of
  // the totals, which only the epilogue uses.
  [[nodiscard]] __device__ __forceinline__ float* cache_scales(bool of_values) const {
    static_assert(kTile.stages == 2 && 2 * kKeys * sizeof(float) <= sizeof(header_.totals),
                  "there is one tile of each");
    return reinterpret_cast<float*>(header_.totals) + (of_values ? kKeys : 0);
  }

 private:
  // The lanes of a row scale it by a power of two that brings its largest magnitude just below 2^14.
  struct RowScaling {
    static constexpr u32 kTopExponent = 13;
    u32 exponent;

    __device__ __forceinline__ RowScaling(u32 own_largest, int lanes)
        : exponent(min(max(ptx::shfl_reduce_max(own_largest, lanes) >> 23, kTopExponent + 1), 254U)) {}
    [[nodiscard]] __device__ __forceinline__ float factor() const {
      return float_from_bits((2 * 127 + kTopExponent - exponent) << 23);
    }
    [[nodiscard]] __device__ __forceinline__ float inverse() const {
      return float_from_bits((exponent - kTopExponent) << 23);
    }
  };

  // These three fill what lies past the keys or the width with zeros.
  static __device__ __forceinline__ void copy_tile(const u8* first, i64 pitch, u32 keys, u32 width, uint4* stage) {
    constexpr u32 kRowsAtOnce = kThreads / kChunks;
    const u32 chunk = threadIdx.x % kChunks;
    const u32 row = threadIdx.x / kChunks;
    const u32 own_keys = chunk * 8 < width ? keys : 0;
    const u8* from = first + row * pitch + chunk * 16;
#pragma unroll
    for (u32 i = 0; i < kKeys; i += kRowsAtOnce, from += kRowsAtOnce * pitch)
      ptx::cp_async_cg_16<Arch>(stage + chunk_at(row + i, chunk), from, row + i < own_keys);
  }

  static __device__ __forceinline__ void scale_tile(const u8* first, i64 pitch, u32 keys, u32 width, uint4* stage,
                                                    float* scales) {
    constexpr u32 kRowsAtOnce = kThreads / kChunks;
    constexpr u32 kRounds = lesser(kKeys / kRowsAtOnce, 4U);  // So many loads are in flight.
    const u32 chunk = threadIdx.x % kChunks;
#pragma unroll 1
    for (u32 row = threadIdx.x / kChunks; row < kKeys;) {
      uint4 loaded[kRounds];
#pragma unroll
      for (u32 i = 0; i < kRounds; ++i) {
        const u32 own = row + i * kRowsAtOnce;
        loaded[i] = ptx::ld_global_v4_or_zero(first + own * pitch + chunk * 16, own < keys && chunk * 8 < width);
      }
#pragma unroll
      for (const uint4& each : loaded) {
        const u32 pairs[] = {each.x, each.y, each.z, each.w};
        const auto value = [&](int i) { return Bf16{static_cast<u16>(pairs[i / 2] >> i % 2 * 16)}.widen(); };
        u32 largest = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) largest = max(largest, magnitude_bits(value(i)));
        const RowScaling scaling(largest, kChunks);
        const auto pair = [&](int i) {
          return ptx::cvt_rn_x2<Arch, T>(value(2 * i) * scaling.factor(), value(2 * i + 1) * scaling.factor());
        };
        stage[chunk_at(row, chunk)] = {pair(0), pair(1), pair(2), pair(3)};
        if (chunk == 0) scales[row] = scaling.inverse();
        row += kRowsAtOnce;
      }
    }
  }

  // A thread decodes a run.
  template <class Blocks>
  static __device__ __forceinline__ void decode_tile(const u8* first, i64 pitch, u32 keys, u32 width, uint4* stage) {
    constexpr u32 kRuns = kTile.head / kRunLength;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < kKeys * kRuns; i += kThreads) {
      const u32 row = i / kRuns;
      const u32 run = i % kRuns;
      decltype(Blocks::unpack(first, 0)) codes{};
      if (row < keys && run * kRunLength < width)
        codes = Blocks::unpack(first + row * pitch + run * Blocks::kBlockBytes, 0);
      // A value past f16's range saturates.
      const auto value = [&](int column) {
        return fminf(fmaxf(codes.at(nullptr, column), -kLargestHalf), kLargestHalf);
      };
#pragma unroll
      for (int chunk = 0; chunk < kRunLength / 8; ++chunk) {
        const auto pair = [&](int j) {
          return ptx::cvt_rn_x2<Arch, T>(value(8 * chunk + 2 * j), value(8 * chunk + 2 * j + 1));
        };
        stage[chunk_at(row, run * (kRunLength / 8) + chunk)] = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  const AttentionArguments& a_;
  const AttentionWork& work_;
  Header& header_;
  u32 tiles_;
};

}  // namespace kernlet::kernels
