// The kernels that run before an encoder. They reset the look-back, and describe each array in the scratch.
#pragma once

#include "plugins/families/compress/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// For a piece of one array, with a thread for each batch.
namespace start_chunks {

using Arguments = StartArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  ptx::griddep_wait<Arch>();
  const i64 batch = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  if (batch < a.array.batches) a.array.states[batch] = 0;
  if (batch != 0) return;
  a.state->next_batch = 0;
  if (a.array.first_chunk == 0) *a.array.chunk_bytes = 0;
  a.state->found.earlier_bytes = *a.array.chunk_bytes;
  a.state->found.set_bound(a.dtype, a.found_bound != nullptr ? *a.found_bound : a.bound, a.fill);
}

}  // namespace start_chunks

// For whole arrays, with a block for each.
namespace list_arrays {

using Arguments = ListArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() >= sizeof(compressed::Summary) / 8);
  const ArrayToList& own = a.arrays[blockIdx.x];
  const u32 number = a.first_array + blockIdx.x;
  ListedArray& listed = a.list.arrays[number];
  ptx::griddep_wait<Arch>();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < own.batches; i += kTile.threads()) {
    a.list.owners[own.first_batch + i] = number;
    a.states[own.first_batch + i] = 0;
  }
  if (a.summarizes && threadIdx.x < sizeof(compressed::Summary) / 8)
    reinterpret_cast<u64*>(&listed.summary)[threadIdx.x] = 0;
  if (threadIdx.x != 0) return;
  if (number == 0) a.state->next_batch = 0;
  listed.header = compressed::header_for(a.dtype, static_cast<int>(own.rank), own.shape);
  const compressed::Header& header = listed.header;
  const i64 count = header.count();
  const i64 chunks_start = header.bytes() + compressed::kIndexEntryBytes * compressed::chunk_count(count);
  listed.stored_header = header.bytes() <= own.capacity ? reinterpret_cast<u32*>(own.packed) : nullptr;
  listed.size = own.size;
  listed.capacity = own.capacity;
  listed.chunk_bytes = 0;
  listed.bound = a.found_bound != nullptr ? *a.found_bound : a.bound;
  ArrayToEncode array{};
  array.x = own.x;
  array.chunk_bytes = &listed.chunk_bytes;
  array.index = chunks_start <= own.capacity ? reinterpret_cast<u32*>(own.packed + header.bytes()) : nullptr;
  array.chunks = own.packed + chunks_start;
  array.states = a.states + own.first_batch;
  array.count = count;
  array.room = greater<i64>(own.capacity - chunks_start, 0);
  array.first_batch = own.first_batch;
  array.batches = own.batches;
  listed.found.earlier_bytes = 0;
  listed.found.set_bound(a.dtype, listed.bound, a.fill);
  listed.to_encode = array;
}

}  // namespace list_arrays
}  // namespace kernlet::kernels
