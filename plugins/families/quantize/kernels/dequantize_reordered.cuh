// Dequantizes whole rows whose columns are stored in another order, to a 16-bit type. A block decodes as many rows
// as it has threads for into shared memory, a run for each thread, and gathers the output from there. Each thread
// writes the same columns of every row, so it reads the column order once.
#pragma once

#include "plugins/families/quantize/kernels/dequantize.cuh"

namespace kernlet::kernels::dequantize_reordered {

using Arguments = DequantizeArguments;
using dequantize::kChunks;
constexpr int kChunkLength = kRunLength / kChunks;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kReorderedBytes<kTile> <= 65536, "an offset into shared memory must fit 16 bits");
  extern __shared__ __align__(128) u8 shared_bytes[];
  const int columns = static_cast<int>(a.q.columns);
  const int row_runs = columns / kRunLength;
  const int own_row = threadIdx.x / row_runs;
  const int own_run = threadIdx.x % row_runs;
  const bool works = own_row < a.rows_per_block;
  const auto column_of = [&](int i) {
    return (own_run + i / kChunkLength * row_runs) * kChunkLength + i % kChunkLength;
  };

  // Prologue: find the offsets of the thread's 32 columns in shared memory, two to a register.
  dequantize::Words offsets = {};
  u32 faulty = 0;
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    u32 stored = __ldg(a.q.part<u32>(kColumnOrder) + column_of(i));
    if (stored >= static_cast<u32>(columns)) {
      faulty |= 1U << i;
      stored = 0;
    }
    const int chunk = dequantize::swizzled(own_row * row_runs + stored / kRunLength, stored / kChunkLength % kChunks);
    if (works) offsets[i / 2] |= (chunk * 16 + stored % kChunkLength * 2) << (i % 2 * 16);
  }
  if (faulty != 0) report_fault(a.report, Report::kBadOrder, column_of(__ffs(faulty) - 1));

  // Mainloop: decode to shared memory, start the next rows' loads, and gather.
  const i64 stride = static_cast<i64>(gridDim.x) * a.rows_per_block;
  const auto own_group = static_cast<int>(own_run * kRunLength / a.q.block_columns);
  RunCodes<Format::kCodeBits> codes;
  typename Format::Group group;
  const auto fetch = [&](i64 first) {
    const i64 row = a.rows.first + lesser(first + own_row, a.rows.count - 1);
    const u8* from = Format::codes_of(a.q, row, own_run * kRunLength);
    codes = decltype(codes)::template load<16>(from);
    group = Format::group_at(a.q, row, own_group);
  };
  i64 first = static_cast<i64>(blockIdx.x) * a.rows_per_block;
  fetch(first);
#pragma unroll 1
  for (; first < a.rows.count; first += stride) {
    const typename Format::Run run{codes, group.scale(a.q), group.zero};
    __syncthreads();  // Every thread has gathered the previous rows.
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto pair = [&](int i) {
        const float first = run.at(nullptr, chunk * kChunkLength + 2 * i);
        const float second = run.at(nullptr, chunk * kChunkLength + 2 * i + 1);
        return ptx::cvt_rn_x2<Arch, T>(first, second);
      };
      reinterpret_cast<uint4*>(shared_bytes)[dequantize::swizzled(threadIdx.x, chunk)] = {pair(0), pair(1), pair(2),
                                                                                          pair(3)};
    }
    fetch(first + stride);
    __syncthreads();
    if (!works || first + own_row >= a.rows.count) continue;

    // This keeps the compiler from unpacking the offsets ahead of the loop, where they would not fit the registers.
#pragma unroll
    for (u32& both : offsets) ptx::keep_in_register(both);
    u16* y = static_cast<u16*>(a.y) + (first + own_row) * a.y_stride;
    const auto pair_at = [&](u32 both) {
      return __byte_perm(*reinterpret_cast<const u16*>(shared_bytes + (both & 0xFFFF)),
                         *reinterpret_cast<const u16*>(shared_bytes + (both >> 16)), 0x5410);
    };
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const u32* own = &offsets[4 * chunk];
      *reinterpret_cast<uint4*>(y + column_of(chunk * kChunkLength)) = {pair_at(own[0]), pair_at(own[1]),
                                                                        pair_at(own[2]), pair_at(own[3])};
    }
#pragma unroll 1
    for (u32 left = faulty; left != 0; left &= left - 1) y[column_of(__ffs(left) - 1)] = 0x7FFF;  // NaN in both types.
  }
}

}  // namespace kernlet::kernels::dequantize_reordered
