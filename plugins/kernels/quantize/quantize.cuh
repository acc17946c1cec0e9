// Quantizes to a 4-bit table format in one pass. A thread block takes `stages` rounds of one run a thread, all loaded
// before any is used; neighbouring threads hold neighbouring runs, so a quantization block is a group of lanes or
// warps.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/quantize/run.cuh"

namespace kernlet::kernels::quantize {

using Arguments = QuantizeArguments;

// [-1, 1] is cut into 31 cells, each too narrow to hold two thresholds. One lookup and one comparison then give the
// same code as comparing with all of them.
constexpr float kCellsPerUnit = 15;

struct alignas(8) Cell {
  float threshold;  // The first at or above the cell's lower edge.
  u32 code;         // The code just below it.
};

// Cells are widened by this much, which covers the rounding of the index.
constexpr float kCellReach = 0.51F / kCellsPerUnit;

template <class Format>
__device__ constexpr bool thresholds_are_far_apart() {
  constexpr Levels kThresholds = Format::thresholds();
  for (int i = 1; i < 16; ++i) {
    if (kThresholds.of[i] - kThresholds.of[i - 1] <= 2 * kCellReach) return false;
  }
  return true;
}

template <class Format>
__device__ __forceinline__ Cell make_cell(int index) {
  static_assert(thresholds_are_far_apart<Format>(), "a cell would hold two thresholds");
  constexpr Levels kThresholds = Format::thresholds();
  const float lower_edge = static_cast<float>(index) / kCellsPerUnit - 1 - kCellReach;
  Cell cell{kThresholds.of[0], 0};
#pragma unroll
  for (u32 code = 1; code < 16; ++code) {
    if (lower_edge > kThresholds.of[code - 1]) cell = {kThresholds.of[code], code};
  }
  return cell;
}

__device__ __forceinline__ u32 encode(const Cell* cells, float normalized) {
  // Adding 2^23 rounds to an integer and leaves it in the low bits.
  const Cell cell = cells[bits_of(fmaf(normalized, kCellsPerUnit, 0x1p23F + kCellsPerUnit)) & 31];
  return cell.code + (normalized > cell.threshold ? 1 : 0);
}

// Keeps the lowest position, whichever thread comes first.
__device__ __noinline__ void report_not_finite(Report* report, u64 position) {
  for (u64 seen = *static_cast<volatile u64*>(&report->position); seen == 0 || position < seen;) {
    const u64 before = atomicCAS(&report->position, seen, position);
    if (before == seen) {
      report->cause = Report::kNotFinite;
      report->status = Report::kBadData;
      return;
    }
    seen = before;
  }
}

template <class T>
__device__ __noinline__ void report_first_in_run(Report* report, const T* x, i64 first, i64 end, i64 origin) {
  for (i64 i = first; i < end; ++i) {
    if (is_finite(x[i].widen())) continue;
    report_not_finite(report, origin + i + 1);
    return;
  }
}

// kWhole: the thread block lies inside an aligned tensor, and checks no bounds.
template <class Format, class T, Tile kTile, bool kWhole>
__device__ __forceinline__ void quantize_tile(const Arguments& a, i64 tile_first, Cell* cells, u32* warp_largest) {
  constexpr int kLength = Run<T>::kLength;
  constexpr int kRound = kTile.threads() * kLength;
  const T* x = static_cast<const T*>(a.x);
  const i64 thread_first = tile_first + threadIdx.x * kLength;

  Run<T> runs[kTile.stages];
#pragma unroll
  for (int round = 0; round < kTile.stages; ++round) {
    const i64 first = thread_first + round * kRound;
    if constexpr (kWhole) {
      runs[round].vector = ptx::load_streaming(x + first);
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) runs[round].values[i] = first + i < a.q.count ? x[first + i] : T{};
    }
  }
  if (threadIdx.x < kWarpSize) cells[threadIdx.x] = make_cell<Format>(static_cast<int>(threadIdx.x));
  __syncthreads();

  const int lanes_per_block = (1 << a.q.block_shift) / kLength;
  u32 largest[kTile.stages];
#pragma unroll
  for (int round = 0; round < kTile.stages; ++round) {
    u32 own = 0;
#pragma unroll
    for (const T value : runs[round].values) own = max(own, magnitude_bits(value.widen()));
    largest[round] = ptx::group_max(own, lanes_per_block);
  }
  if (const int warps_per_block = lanes_per_block / kWarpSize; warps_per_block > 1) {
    static_assert(kTile.stages * kTile.warps <= kWarpSize, "one lane for each warp of each round");
    const int warp = ptx::warp_index();
#pragma unroll
    for (int round = 0; round < kTile.stages; ++round) {
      if (ptx::lane_index() == 0) warp_largest[round * kTile.warps + warp] = largest[round];
    }
    __syncthreads();
    const u32 merged = ptx::group_max(warp_largest[ptx::lane_index() % (kTile.stages * kTile.warps)], warps_per_block);
#pragma unroll
    for (int round = 0; round < kTile.stages; ++round) {
      largest[round] = __shfl_sync(ptx::kAllLanes, merged, round * kTile.warps + warp);
    }
  }

#pragma unroll
  for (int round = 0; round < kTile.stages; ++round) {
    const i64 first = thread_first + round * kRound;
    if (!kWhole && first >= a.q.count) break;
    const float scale = scale_of_block(largest[round]);
    if ((static_cast<u32>(first) & ((1U << a.q.block_shift) - 1)) == 0) {
      a.q.part<float>(kScales)[first >> a.q.block_shift] = scale;
    }
    u32 word = Format::kZeroCode * 0x11111111U;
    if (scale > 0) {
      const float reciprocal = rounded_reciprocal(scale);
      word = 0;
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        word += encode(cells, rounded_product(runs[round].values[i].widen(), reciprocal)) << Format::shift_in_word(i);
      }
    } else if (!is_finite(scale)) {
      report_first_in_run(a.report, x, first, min(first + kLength, a.q.count), a.origin);
    }
    store_codes<kLength>(a.q, first, kWhole, word);
  }
}

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kTileValues = kTile.threads() * kTile.stages * Run<T>::kLength;
  static_assert(kTileValues % Format::kLargestBlock == 0, "a quantization block must lie in one thread block");
  __shared__ Cell cells[kWarpSize];
  __shared__ u32 warp_largest[kTile.stages * kTile.warps];
  const i64 first = static_cast<i64>(blockIdx.x) * kTileValues;
  if (a.aligned && first + kTileValues <= a.q.count) {
    quantize_tile<Format, T, kTile, true>(a, first, cells, warp_largest);
  } else {
    quantize_tile<Format, T, kTile, false>(a, first, cells, warp_largest);
  }
}

}  // namespace kernlet::kernels::quantize
