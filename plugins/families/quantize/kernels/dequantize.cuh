// Dequantizes rows of any format, a run of 32 values for each thread. A warp transposes its runs through shared
// memory, so that its stores are coalesced.
#pragma once

#include "core/formats/table4.hpp"
#include "plugins/families/quantize/kernels/input.cuh"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"
#include "plugins/kernels/table.cuh"

namespace kernlet::kernels::dequantize {

using Arguments = DequantizeArguments;

// A thread stages 64 bytes at a time, in chunks of 16.
constexpr int kChunks = 4;
using Words = u32[4 * kChunks];

// The XOR swizzle, which puts the same chunk of eight neighbouring threads in different banks.
__device__ __forceinline__ int swizzled(int thread, int chunk) {
  return thread * kChunks + (chunk ^ (thread / 2 % kChunks));
}

// A block of NF4 or Q2_K repeats a few uneven levels many times, so rounding to nearest would bias a product's sums.
// Their panels are dithered, by a sequence that spreads evenly along both rows and columns.
template <class Arch, class Format>
__device__ __forceinline__ void narrow(const Arguments& a, i64 row, i64 column, const RunValues& values, Words& words) {
  // The R2 low-discrepancy sequence: 2^32 over the plastic number, and over its square.
  constexpr u32 kColumnStride = 0xC13FA9A9U;
  constexpr u32 kRowStride = 0x91E10DA5U;
  const auto dither = [&](int i) {
    const u32 place = static_cast<u32>(row) * kRowStride + (static_cast<u32>(column) + i) * kColumnStride;
    return is_finite(values[i]) ? place : 0;
  };
  const auto pack = [&]<class T>(T) {
    if (kIsOneOf<Format, Table4, gguf::Q2K> && a.is_panel) {
#pragma unroll
      for (int i = 0; i < kRunLength; i += 2)
        words[i / 2] = ptx::cvt_dithered_x2<Arch, T>(values[i], dither(i), values[i + 1], dither(i + 1));
    } else {
#pragma unroll
      for (int i = 0; i < kRunLength; i += 2) words[i / 2] = ptx::cvt_rn_x2<Arch, T>(values[i], values[i + 1]);
    }
  };
  if (a.y_dtype == F16::kDtype) {
    pack(F16{});
  } else {
    pack(Bf16{});
  }
}

// Stores the first `bytes` of each lane's words at its `to`. Four lanes write one lane's 64 bytes.
__device__ __forceinline__ void store_coalesced(uint4* shared, const Words& words, u8* to, int bytes) {
  const int lane = ptx::lane_index();
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    shared[swizzled(lane, i)] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }
  __syncwarp();
#pragma unroll
  for (int round = 0; round < kChunks; ++round) {
    const int owner = round * (kWarpSize / kChunks) + lane / kChunks;
    const int offset = lane % kChunks * sizeof(uint4);
    const uint4* from = shared + swizzled(owner, lane % kChunks);
    const u64 address = __shfl_sync(ptx::kFullMask, reinterpret_cast<u64>(to), owner) + offset;
    const int left = __shfl_sync(ptx::kFullMask, bytes, owner) - offset;
    // NOLINTBEGIN(performance-no-int-to-ptr)
    if (left >= 16 && address % 16 == 0) {
      __stwb(reinterpret_cast<uint4*>(address), *from);
    } else {
#pragma unroll 1
      for (int i = 0; 2 * i < lesser(left, 16); ++i)
        reinterpret_cast<u16*>(address)[i] = reinterpret_cast<const u16*>(from)[i];
    }
    // NOLINTEND(performance-no-int-to-ptr)
  }
  __syncwarp();
}

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ uint4 staged[kTile.warps][kWarpSize * kChunks];
  const i64 item = static_cast<i64>(blockIdx.x) * kTile.threads() + threadIdx.x;
  const i64 row_runs = (a.columns + kRunLength - 1) / kRunLength;
  const i64 row = item < row_runs ? 0 : item / row_runs;
  const i64 column = (item - row * row_runs) * kRunLength;
  const i64 source = row < a.rows.count ? a.rows.source(row, a.q.rows) : RowSelection::kElsewhere;
  const int length = static_cast<int>(lesser<i64>(a.columns - column, kRunLength));

  // Decode. A thread with nothing to decode takes row 0 and drops it, since it must reach the barriers.
  RunValues values;
  if constexpr (kIsSame<Format, Dense>) {
    load_values(a.q.parts[kCodes], a.q.scale_dtype, greater<i64>(source, 0) * a.q.blocks_per_row + column, length,
                values);
  } else {
    const auto run = Format::fetch(a.q, greater<i64>(source, 0), a.first_column + column, length);
    const float* table = share_table<Format>(a.q);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) values[i] = run.at(table, i);
  }
  if (source == RowSelection::kOutOfRange) {
    if (column == 0) report_fault(a.report, Report::kBadIndex, a.origin + row);
#pragma unroll
    for (float& value : values) value = float_from_bits(kNanBits);
  }

  // Convert and store. A run of f32 is 128 bytes, so it goes in two halves.
  const int size = a.y_dtype == F32::kDtype ? 4 : 2;
  u8* to = static_cast<u8*>(a.y) + (row * a.y_stride + column) * size;
  const int bytes = source == RowSelection::kElsewhere ? 0 : length * size;
  uint4* own = staged[ptx::warp_index()];
  Words words;
  if (size == 2) {
    narrow<Arch, Format>(a, source, a.first_column + column, values, words);
  } else {
#pragma unroll
    for (int i = 0; i < kRunLength / 2; ++i) words[i] = bits_of(values[kRunLength / 2 + i]);
    store_coalesced(own, words, to + sizeof(Words), bytes - static_cast<int>(sizeof(Words)));
#pragma unroll
    for (int i = 0; i < kRunLength / 2; ++i) words[i] = bits_of(values[i]);
  }
  store_coalesced(own, words, to, bytes);
}

}  // namespace kernlet::kernels::dequantize

namespace kernlet::kernels {
namespace gather_plain = dequantize;  // Plain rows are gathered by the same kernel.
}
