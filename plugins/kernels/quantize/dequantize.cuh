// Decodes a 4-bit table format. Each thread writes `stages` runs, and a warp's stores are contiguous.
#pragma once

#include "plugins/kernels/levels.cuh"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/quantize/run.cuh"

namespace kernlet::kernels::dequantize {

using Arguments = DequantizeArguments;

template <class Arch, class Format, class T>
__device__ __forceinline__ Run<T> decode_run(const Levels& levels, u32 codes, float scale) {
  const auto value = [&](int i) { return rounded_product(levels.of[(codes >> Format::shift_in_word(i)) & 15], scale); };
  Run<T> run;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      run.words[i] = bits_of(value(i));
    } else {
      run.words[i] = ptx::pack_pair<Arch, T>(value(2 * i), value(2 * i + 1));
    }
  }
  return run;
}

// kWhole: the thread block lies inside an aligned tensor, and checks no bounds.
template <class Arch, class Format, class T, Tile kTile, bool kWhole>
__device__ __forceinline__ void dequantize_tile(const Arguments& a, i64 tile_first) {
  constexpr int kLength = Run<T>::kLength;
  constexpr int kRound = kTile.threads() * kLength;
  const i64 thread_first = tile_first + threadIdx.x * kLength;

  u32 codes[kTile.stages];
  float scales[kTile.stages];
#pragma unroll
  for (int round = 0; round < kTile.stages; ++round) {
    codes[round] = load_codes<kLength>(a.q, thread_first + round * kRound, kWhole);
  }
  const auto load_scales = [&] {
#pragma unroll
    for (int round = 0; round < kTile.stages; ++round) {
      const i64 first = thread_first + round * kRound;
      scales[round] = Format::scale_at(a.q, kWhole ? first : min(first, a.q.count - 1));
    }
  };
  // With the test outside the loop, every round's loads are issued before the first is waited for.
  if (a.q.nested) {  // NOLINT(bugprone-branch-clone)
    load_scales();
  } else {
    load_scales();
  }
  const Levels& levels = share_levels<Format>();

#pragma unroll
  for (int round = 0; round < kTile.stages; ++round) {
    const i64 first = thread_first + round * kRound;
    const Run<T> run = decode_run<Arch, Format, T>(levels, codes[round], scales[round]);
    T* y = static_cast<T*>(a.y) + first;
    if constexpr (kWhole) {
      *reinterpret_cast<uint4*>(y) = run.vector;
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (first + i < a.q.count) y[i] = run.values[i];
      }
    }
  }
}

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kTileValues = kTile.threads() * kTile.stages * Run<T>::kLength;
  const i64 first = static_cast<i64>(blockIdx.x) * kTileValues;
  if (a.aligned && first + kTileValues <= a.q.count) {
    dequantize_tile<Arch, Format, T, kTile, true>(a, first);
  } else {
    dequantize_tile<Arch, Format, T, kTile, false>(a, first);
  }
}

}  // namespace kernlet::kernels::dequantize
