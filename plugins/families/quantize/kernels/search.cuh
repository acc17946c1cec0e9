// Runs core/formats/search: a thread for each block of scales, or a warp for each row that is rounded with feedback.
#pragma once

#include "core/formats/search/block.hpp"
#include "core/formats/search/columns.hpp"
#include "plugins/families/quantize/kernels/search_arguments.hpp"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// The loops are not inlined, which keeps the kernels small.
struct SearchBackend {
  using Lanes = search::Lanes<search::OneLane>;
  using Codebook = search::Codebook;
  using Lines = search::Lines;
  static constexpr int kHeld = kRunLength;
  static constexpr int kTeam = kWarpSize;
  Report* to;

  static __device__ __noinline__ void add_sums(const Codebook& book, const float* values, const float* weights,
                                               int count, Lines& lines) {
    Lanes::add_sums(book, values, weights, count, lines);
  }
  static __device__ __noinline__ void solve(search::Freedom freedom, Lines& lines) { Lanes::solve(freedom, lines); }
  static __device__ __noinline__ void round_run(const Codebook& book, search::Line line, const float* values,
                                                int* ranks) {
    Lanes::round_run(book, line, values, ranks);
  }
  static __device__ __noinline__ void find_points(const Codebook& book, const float* magnitudes, const float* weights,
                                                  const float* scales, int count, int* points) {
    Lanes::find_points(book, magnitudes, weights, scales, count, points);
  }

  static __device__ __forceinline__ int rank() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ void meet() { __syncwarp(); }
  __device__ __forceinline__ void report(search::Fault fault, i64 index) const {
    report_fault(to, static_cast<Report::Cause>(fault), index);
  }
};

// Threads read its tables at different places, which shared memory serves at once.
template <class Job>
__device__ __forceinline__ const Job& in_shared_memory(const Job& job) {
  __shared__ alignas(Job) u32 words[sizeof(Job) / 4];
#pragma unroll 1
  for (u32 i = threadIdx.x; i < sizeof(Job) / 4; i += blockDim.x) words[i] = reinterpret_cast<const u32*>(&job)[i];
  __syncthreads();
  return *reinterpret_cast<const Job*>(words);
}

namespace search_blocks {

using Arguments = SearchArguments<search::BlocksJob>;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const search::BlocksJob& job = in_shared_memory(a.job);
  const i64 index = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  const SearchBackend backend{a.report};
  // On the stack these would pass the driver's 1 KiB, and it would then reserve more for every thread of the GPU.
  __shared__ search::Lines lines[kTile.threads()];
  static_assert(sizeof(search::Lines) / 4 % 2 == 1, "a warp's threads must start in different banks");
  if (index < job.blocks()) search::BlockSearch<SearchBackend>(backend, job, index, lines[threadIdx.x]).run();
}

}  // namespace search_blocks

namespace round_columns {

using Arguments = SearchArguments<search::ColumnsJob>;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const search::ColumnsJob& job = in_shared_memory(a.job);
  const i64 row = i64{blockIdx.x} * kTile.warps + threadIdx.x / kWarpSize;
  const SearchBackend backend{a.report};
  if (row < job.q.rows) search::RowRounding<SearchBackend>(backend, job, row).run();
}

}  // namespace round_columns
}  // namespace kernlet::kernels
