// The kernels for a stream's header. finish_stream writes it after the chunks, and open_stream checks it before they
// are decoded. One thread does the work, and the block moves the bytes.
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
  if (threadIdx.x == 0) {
    compressed::finish(header, a.found_bound != nullptr ? *a.found_bound : a.bound, a.fill,
                       header.count() == 0 ? 0 : *a.chunk_bytes);
    *a.size = static_cast<i64>(header.stream_bytes);
    if (header.stream_bytes > a.capacity)
      report_fault(a.report, compressed::kNoRoom, static_cast<i64>(header.stream_bytes) - 1);
  }
  __syncthreads();
  if (a.stored_header != nullptr && threadIdx.x < header.bytes() / 4)
    a.stored_header[threadIdx.x] = shared.words[threadIdx.x];
}

}  // namespace finish_stream

namespace open_stream {

using Arguments = DecompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() >= sizeof(HeaderWords));
  __shared__ HeaderWords shared;
  ptx::griddep_wait<Arch>();
  if (threadIdx.x < sizeof(shared))
    shared.bytes[threadIdx.x] = threadIdx.x < a.packed_bytes ? a.packed[threadIdx.x] : 0;
  __syncthreads();
  if (threadIdx.x != 0) return;
  const compressed::Header& header = shared.header;
  compressed::Fault fault = header.check(a.capacity);
  if (fault == compressed::kSound && !header.holds(a.dtype, a.first, a.count, a.whole)) fault = compressed::kOtherArray;
  if (fault != compressed::kSound) {
    report_fault(a.report, fault, a.earlier_values + a.first);
    a.opened->index = nullptr;
    return;
  }
  const u64 all_bytes = header.stream_bytes - header.chunks_start();
  OpenedStream opened{reinterpret_cast<const u32*>(a.packed + header.bytes()),
                      a.packed + header.chunks_start(),
                      0,
                      all_bytes,
                      all_bytes,
                      header.count(),
                      header.step};
  // A piece of a stream brings its own part of the index and of the chunks.
  if (a.index != nullptr) {
    const i64 first_chunk = a.first / compressed::kChunkLength;
    opened.index = a.index - 2 * greater<i64>(first_chunk - 1, 0);
    opened.first_byte = chunk_start(opened.index, first_chunk);
    opened.end_byte = opened.first_byte + a.chunk_bytes;
    opened.chunks = a.chunks - opened.first_byte;
  }
  *a.opened = opened;
}

}  // namespace open_stream
}  // namespace kernlet::kernels
