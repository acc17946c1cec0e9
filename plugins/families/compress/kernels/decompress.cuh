// Decompresses. A block takes a chunk, and each warp a tile at a time. The checksum is added up on the way, so a
// damaged chunk's values are written before the damage is known, and then poisoned.
#pragma once

#include "core/formats/poison.hpp"
#include "plugins/families/compress/kernels/stream_header.cuh"
#include "plugins/families/compress/kernels/tile_decoder.cuh"

namespace kernlet::kernels::decompress {

using Arguments = DecompressArguments;

constexpr int kHeadWords = sizeof(compressed::ChunkHead) / 4;

// Whether two entries of the index can bound a chunk, and that lies in the bytes at hand.
__device__ __forceinline__ bool is_present(const OpenedStream& stream, u64 start, u64 end, int count, int dtype) {
  return compressed::is_chunk_span(start, end, count, dtype) && start >= stream.first_byte && end <= stream.end_byte;
}

// Copies a body to shared memory, and returns the lane's part of its checksum.
__device__ __forceinline__ u32 fetch_body(const u32* chunk, int first_word, int words, u32* to) {
  constexpr int kLoadsInFlight = 5;
  u32 checksum = 0;
  for (int first = ptx::lane_index(); first < words; first += kLoadsInFlight * kWarpSize) {
    u32 fetched[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      fetched[i] = first + i * kWarpSize < words ? chunk[first_word + first + i * kWarpSize] : 0;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int word = first + i * kWarpSize;
      const u32 term = compressed::checksum_term(fetched[i], first_word + word);
      if (word < words) to[word] = fetched[i];
      checksum += word < words ? term : 0;
    }
  }
  __syncwarp();
  return checksum;
}

// Poisons the outputs of the chunk that starts at value `first` of the stream. `threads` share the work.
template <class T>
__device__ __forceinline__ void poison_chunk(const Arguments& a, i64 first, int thread, int threads) {
  const i64 end = lesser(first + compressed::kChunkLength - a.first, a.count);
#pragma unroll 1
  for (i64 i = greater<i64>(first - a.first, 0) + thread; i < end; i += threads) store_poison(a.y, T::kDtype, i);
}

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using compressed::kTileLength;
  using compressed::TileDescriptor;
  using Bits = typename Element<T>::Bits;
  __shared__ u32 checksums[kTile.warps];
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();
  uint4* const buffer = ptx::dynamic_shared() + warp * (TileLayout<T>::kRowsBytes / 16);

  ptx::griddep_wait<Arch>();

  // Find the chunk in the index. Warp 1 also prefetches a later chunk into L2.
  const OpenedStream stream = *a.opened;
  const i64 chunk = a.first / compressed::kChunkLength + blockIdx.x;
  const i64 first = chunk * compressed::kChunkLength;
  if (stream.index == nullptr) return poison_chunk<T>(a, first, static_cast<int>(threadIdx.x), kTile.threads());
  const int count = static_cast<int>(lesser<i64>(stream.count - first, compressed::kChunkLength));
  const u64 start = chunk_start(stream.index, chunk);
  const u64 end = chunk_start(stream.index, chunk + 1);
  if (threadIdx.x == kWarpSize && blockIdx.x + a.prefetched_chunks < gridDim.x) {
    const u64 later_start = chunk_start(stream.index, chunk + a.prefetched_chunks);
    const u64 later_end = chunk_start(stream.index, chunk + a.prefetched_chunks + 1);
    if (is_present(stream, later_start, later_end, compressed::kChunkLength, T::kDtype)) {
      ptx::cp_async_bulk_prefetch_l2<Arch>(stream.chunks + later_start, static_cast<i64>(later_end - later_start));
    }
  }

  // Read the chunk's head. Nothing in the stream is trusted: the bodies' sizes must add up to the chunk's.
  bool is_sound =
      is_present(stream, start, end, count, T::kDtype) && (first + count < stream.count || end == stream.all_bytes);
  const u32* const words = reinterpret_cast<const u32*>(stream.chunks + start);
  const u32 head = is_sound && lane < kHeadWords ? words[lane] : 0;
  const u32 pair = __shfl_sync(ptx::kFullMask, head, 1 + lane / 2);
  const u16 listed = lane < compressed::kChunkTiles ? pair >> 16 * (lane % 2) : 0;  // Lane i has tile i's descriptor.
  const int listed_words = TileDescriptor::from(listed).body_bytes / 4;
  is_sound &= 4 * (kHeadWords + ptx::redux_add<Arch>(listed_words)) == static_cast<i64>(end - start);
  u32 checksum =
      warp == 0 && lane < kHeadWords ? compressed::checksum_term(lane == 0 ? static_cast<u32>(chunk) : head, lane) : 0;

  // Fetch, decode and store each of the warp's tiles.
#pragma unroll 1
  for (int round = 0; round < compressed::kChunkTiles / kTile.warps && is_sound; ++round) {
    const int tile = round * kTile.warps + warp;
    const auto descriptor = TileDescriptor::from(__shfl_sync(ptx::kFullMask, int{listed}, tile));
    const int first_word = kHeadWords + ptx::redux_add<Arch>(lane < tile ? listed_words : 0);
    const int own_count = max(min(count - tile * kTileLength, kTileLength), 0);
    is_sound = descriptor.is_possible((own_count * int{sizeof(T)} + 3) & ~3);
    if (!is_sound || own_count == 0) continue;
    checksum += fetch_body(words, first_word, descriptor.body_bytes / 4, reinterpret_cast<u32*>(buffer));
    const bool is_raw = descriptor.order == TileDescriptor::kRawOrder;
    TileDecoder<Arch, T> decoder;
    if (!is_raw)
      is_sound =
          decoder.decode(descriptor, buffer, words + first_word, static_cast<typename Element<T>::Real>(stream.step));
    const i64 in_y = first + tile * kTileLength - a.first;
    if (is_sound) {
      write_rows<T>(buffer, is_raw ? TileLayout<T>::kRowVectors : TileLayout<T>::kPitch,
                    static_cast<int>(greater<i64>(-in_y, 0)), static_cast<int>(lesser<i64>(a.count - in_y, own_count)),
                    static_cast<Bits*>(a.y) + in_y);
    }
    __syncwarp();
  }

  // Reduce the checksum. The barrier also orders every warp's stores before warp 0's poison.
  checksum = ptx::redux_add<Arch>(checksum);
  if (lane == 0) checksums[warp] = checksum;
  const bool is_malformed = __syncthreads_or(is_sound ? 0 : 1) != 0;
  if (warp != 0) return;
  checksum = ptx::redux_add<Arch>(lane < kTile.warps ? checksums[lane] : 0);
  if (!__any_sync(ptx::kFullMask, lane == 0 && (is_malformed || checksum != head))) return;
  if (lane == 0) report_fault(a.report, compressed::kDamaged, a.earlier_values + greater(first, a.first));
  poison_chunk<T>(a, first, lane, kWarpSize);
}

}  // namespace kernlet::kernels::decompress
