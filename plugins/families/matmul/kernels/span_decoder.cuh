// The decoder of matmul_few_rows, which reads NF4 and FP4 in the checkpoint's own layout. few_rows.cuh states the
// interface. Each byte is one lookup, which gives a fragment's register: the unscaled levels of two neighbouring
// columns.
#pragma once

#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/families/matmul/kernels/decoders/pair_table.cuh"
#include "plugins/families/matmul/kernels/few_rows_layout.hpp"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <class Arch, class Layout, class T, MatmulTile kTile>
class SpanDecoder;

template <class Arch, int kSpan, class T, MatmulTile kTile>
class SpanDecoder<Arch, NibbleLayout<kSpan>, T, kTile> {
  using Tables = typename NibbleLayout<kSpan>::Tables;
  using Stage = typename NibbleLayout<kSpan>::template Stage<kTile.columns_per_step>;
  static constexpr int kChunks = kTile.columns_per_step / kChunkColumns;  // In a row of a stage.
  static constexpr int kSpans = kTile.columns_per_step / kSpan;
  static constexpr int kScalesPerLane = kMmaRows * kSpans / kWarpSize;
  static_assert(kChunks == 4 || kChunks == 8, "the swizzle covers rows of 64 or 128 bytes");

 public:
  // A lane's part of a slab. In each pair, index 0 is its upper row and 1 its lower.
  struct Slab {
    u32 codes[kChunks][2];
    struct alignas(kSpans == 2 ? 8 : 16) {
      float of[kSpans];
    } scales[2];
  };

  __device__ __forceinline__ SpanDecoder(const MatmulArguments& args, const Weights& w, const WorkTile& tile,
                                         Tables& tables)
      : first_(args.w), w_(w), tables_(tables), columns_(static_cast<int>(args.columns)), rows_(tile.rows) {
    // Indices count from the start of the group of scales that holds the block's first value, so they fit 32 bits.
    const i64 first = tile.first_row * args.columns;
    const i64 group = first >> (first_.block_shift + nested::kGroupShift);
    const i64 first_scale = group << nested::kGroupShift;
    const int lane = ptx::lane_index();
    lane_scale_value_ = static_cast<u32>(first - (first_scale << first_.block_shift)) + lane / kSpans * columns_ +
                        lane % kSpans * kSpan;
    lane_codes_ = w_.part<u8>(kCodes) + (first >> 1) + (lane / kChunks * (columns_ >> 1) + lane % kChunks * 16);
    scales_ = w_.part<u8>(kScales) + first_scale * (first_.has(kNested) ? 1 : 4);
    group_scales_ = w_.part<float>(kScaleScales) + group;
    const i64 last_scale = (first + rows_ * args.columns - 1) >> first_.block_shift;
    ends_inside_word_ = (last_scale | 3) >= w_.flat_blocks();
    ptx::keep_in_register(lane_scale_value_);
    ptx::keep_in_register(lane_codes_);
  }

  __device__ __forceinline__ void fill_tables() {
    static_assert(kTile.threads() >= nested::kTableSize, "a thread for each entry of the scale table");
    const bool has_entry = first_.has(kNested) && threadIdx.x < nested::kTableSize;
    const float entry = has_entry ? __ldg(w_.part<float>(kScaleTable) + threadIdx.x) : 0.0F;  // Used last.
    if (first_.has(kNested)) offset_ = __ldg(w_.part<float>(kScaleOffset));
    // The 64 halves of an entry's copies are dithered. 27/64 is near the golden ratio, so any eight neighbours, and any
    // eight that are eight apart, spread evenly.
    fill_pair_table<Table4>(w_, tables_.pairs, kTile.threads(), [](int i, float first, float second) {
      constexpr u32 kDitherStep = 27U << 26;
      const u32 dither = 2 * (first_filled_copy() + i) * kDitherStep + (1U << 25);
      return ptx::cvt_dithered_x2<Arch, T>(first, dither, second, dither + kDitherStep);
    });
    if (has_entry) tables_.scale_table[threadIdx.x] = entry;
  }

  __device__ __forceinline__ void fetch(Stage& stage, int first_row, int first_column) const {
    const int lane = ptx::lane_index();
    const int rows_left = rows_ - first_row;
    const int columns_left = columns_ - first_column;
    const u32 row_bytes = static_cast<u32>(columns_) / 2;
    const u8* codes = lane_codes_ + (first_row * row_bytes + static_cast<u32>(first_column) / 2);
#pragma unroll
    for (int row = 0; row < kMmaRows; row += kWarpSize / kChunks) {
      ptx::cp_async_16_once<Arch>(chunk_at(stage, row * kChunks + lane), codes,
                                  lane / kChunks < rows_left - row && lane % kChunks * kChunkColumns < columns_left);
      codes += kWarpSize / kChunks * row_bytes;
    }
    const auto for_each_scale = [&](const auto& copy) {
#pragma unroll
      for (int i = 0; i < kScalesPerLane; ++i) {
        copy(i * kWarpSize + lane, scale_index(i, first_row, first_column),
             lane / kSpans < rows_left - i * kWarpSize / kSpans && lane % kSpans * kSpan < columns_left);
      }
    };
    if (!first_.has(kNested)) {
      for_each_scale([&](int slot, u32 index, bool inside) {
        ptx::cp_async_ca_4<Arch>(&stage.scales[slot], reinterpret_cast<const float*>(scales_) + index, inside);
      });
      return;
    }
    for_each_scale([&](int slot, u32 index, bool inside) {
      ptx::cp_async_ca_4<Arch>(&stage.group_scales[slot], group_scales_ + (index >> nested::kGroupShift), inside);
    });
    // cp.async moves at least 4 bytes, so a code comes with its whole word, unless that passes the end of the tensor.
    if (ends_inside_word_) {
      for_each_scale([&](int slot, u32 index, bool inside) {
        stage.scales[slot] = inside ? __ldg(scales_ + index) * 0x01010101U : 0;
      });
    } else {
      for_each_scale([&](int slot, u32 index, bool inside) {
        ptx::cp_async_ca_4<Arch>(&stage.scales[slot], scales_ + (index & ~3U), inside);
      });
    }
  }

  __device__ __forceinline__ Slab read(Stage& stage, int first_row, int first_column) const {
    const int lane = ptx::lane_index();
    if (first_.has(kNested)) {  // Each lane decodes, in place, the scales that it fetched.
#pragma unroll
      for (int i = 0; i < kScalesPerLane; ++i) {
        const int slot = i * kWarpSize + lane;
        const u32 code = (stage.scales[slot] >> (scale_index(i, first_row, first_column) % 4 * 8)) & 255;
        stage.scales[slot] =
            bits_of(nested::decode(tables_.scale_table[code], float_from_bits(stage.group_scales[slot]), offset_));
      }
    }
    __syncwarp();
    Slab slab;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      const uint4 words = ptx::ldmatrix_x4(chunk_at(stage, lane % kMmaRows * kChunks + chunk + lane / kMmaRows));
      slab.codes[chunk][0] = words.x;
      slab.codes[chunk][1] = words.y;
      slab.codes[chunk + 1][0] = words.z;
      slab.codes[chunk + 1][1] = words.w;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      slab.scales[half] = reinterpret_cast<decltype(&slab.scales[0])>(stage.scales)[lane / 4 + 8 * half];
    }
    return slab;
  }

  __device__ __forceinline__ uint4 fragment(const Slab& slab, int chunk, int half) const {
    const auto& [upper, lower] = slab.codes[chunk];
    return {look_up(upper, 2 * half), look_up(lower, 2 * half), look_up(upper, 2 * half + 1),
            look_up(lower, 2 * half + 1)};
  }

  __device__ __forceinline__ float2 scale(const Slab& slab, int span) const {
    return {slab.scales[0].of[span], slab.scales[1].of[span]};
  }

 private:
  // `index` is row * kChunks + chunk. The swizzle puts one chunk of eight rows in different banks.
  static __device__ __forceinline__ uint4* chunk_at(Stage& stage, int index) {
    return reinterpret_cast<uint4*>(stage.codes) + (index ^ (index / 8 % kChunks));
  }

  // The index in global memory of the lane's i-th scale of a slab.
  __device__ __forceinline__ u32 scale_index(int i, int first_row, int first_column) const {
    return (lane_scale_value_ + (first_row + i * kWarpSize / kSpans) * columns_ + first_column) >> first_.block_shift;
  }

  // The warps take the steps round-robin, so a warp's index can choose the table's copy in place of the step's.
  __device__ __forceinline__ u32 look_up(u32 codes, int byte) const {
    static_assert(kTile.warps % 8 == 0, "each copy of the table must get the same share of K");
    return look_up_pair(ptx::cvta_to_shared(&tables_.pairs[0][copy_for(threadIdx.x / kWarpSize)]), codes, byte);
  }

  const Weights& first_;  // The launch's first matrix. Its fields are at fixed addresses, so they need no registers.
  const Weights& w_;
  Tables& tables_;
  int columns_;
  int rows_;
  u32 lane_scale_value_;  // A value that the lane's first scale covers, in the slab at row 0 and column 0.
  const u8* lane_codes_;  // The lane's first chunk of that slab.
  const u8* scales_;
  const float* group_scales_;
  bool ends_inside_word_;  // The word that holds the block's last nested scale passes the end of the tensor.
  float offset_ = 0;       // What is added to nested scales.
};

}  // namespace kernlet::kernels
