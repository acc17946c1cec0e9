// A stream's header on the device, and the kernel that writes it after the chunks. One thread does the work, and the
// block moves the bytes.
#pragma once

#include "plugins/families/compress/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

union HeaderWords {
  compressed::Header header;
  u32 words[sizeof(compressed::Header) / 4];
  u8 bytes[sizeof(compressed::Header)];
};

__device__ __forceinline__ void report_fault(Report* report, compressed::Fault fault, i64 index) {
  report_fault(report, static_cast<Report::Cause>(fault), index);
}

// The index holds each chunk's end in 64 bits, but is aligned only to 4 bytes.
__device__ __forceinline__ u64 chunk_start(const u32* index, i64 chunk) {
  return chunk == 0 ? 0 : index[2 * chunk - 2] | u64{index[2 * chunk - 1]} << 32;
}

namespace finish_stream {

using Arguments = FinishArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ HeaderWords shared;
  compressed::Header& header = shared.header;
  if (threadIdx.x == 0) header = a.header;
  ptx::griddep_wait<Arch>();
  const ListedArray* const listed = a.listed != nullptr ? a.listed + blockIdx.x : nullptr;
  if (threadIdx.x == 0) {
    if (listed != nullptr) header = listed->header;
    const u64* chunk_bytes = listed != nullptr ? &listed->chunk_bytes : a.chunk_bytes;
    if (a.contest != nullptr) {
      const bool has_bricks = a.contest->have_bricks_won(a.handicap);
      header.set_method(has_bricks ? compressed::Method::kBricks : compressed::Method::kFast);
      if (has_bricks) chunk_bytes = &a.contest->brick_bytes;
    }
    const double bound = listed != nullptr ? listed->bound : (a.found_bound != nullptr ? *a.found_bound : a.bound);
    compressed::finish(header, bound, a.fill, header.count() == 0 ? 0 : *chunk_bytes);
    *(listed != nullptr ? listed->size : a.size) = static_cast<i64>(header.stream_bytes);
    if (header.stream_bytes > (listed != nullptr ? listed->capacity : a.capacity))
      report_fault(a.report, compressed::kNoRoom, static_cast<i64>(header.stream_bytes) - 1);
  }
  __syncthreads();
  u32* const stored = listed != nullptr ? listed->stored_header : a.stored_header;
  if (stored != nullptr && threadIdx.x < header.bytes() / 4) stored[threadIdx.x] = shared.words[threadIdx.x];
}

}  // namespace finish_stream
}  // namespace kernlet::kernels
