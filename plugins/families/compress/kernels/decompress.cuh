// Decompresses. A block takes a chunk, and each warp a tile at a time. The checksum is added up on the way, so a
// damaged chunk's values are written before the damage is known, and then poisoned.
#pragma once

#include "core/formats/poison.hpp"
#include "plugins/families/compress/kernels/exponent_decoder.cuh"
#include "plugins/families/compress/kernels/stream_header.cuh"
#include "plugins/families/compress/kernels/tile_decoder.cuh"

namespace kernlet::kernels {
namespace decompress {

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

// Calls `visit(offset, place)` for the values of a box among `count` from an index of the array on. The threads take 32
// neighbours each.
template <class Visit>
__device__ __forceinline__ void for_each_in_box(const compressed::Selection& box, i64 index, int count, int thread,
                                                int threads, const Visit& visit) {
#pragma unroll 1
  for (int first = thread * compressed::kLaneLength; first < count; first += threads * compressed::kLaneLength) {
    box.for_each_run(index + first, min(count - first, compressed::kLaneLength),
                     [&](i64 offset, compressed::Selection::Run run) {
#pragma unroll 1
                       for (int i = 0; i < run.length; ++i) visit(first + static_cast<int>(offset) + i, run.place + i);
                     });
  }
}

__device__ __noinline__ inline bool is_any_in_box(const compressed::Selection& box, i64 first, int threads) {
  bool is_any = false;
  for_each_in_box(box, first, compressed::kChunkLength, static_cast<int>(threadIdx.x), threads,
                  [&](int, i64) { is_any = true; });
  return is_any;
}

template <class Bits>
__device__ __noinline__ void write_in_box(const compressed::Selection& box, i64 index, int count, uint4* rows,
                                          int pitch, Bits* y) {
  for_each_in_box(box, index, count, ptx::lane_index(), kWarpSize,
                  [&](int offset, i64 place) { y[place] = element_in_rows<Bits>(rows, pitch, offset); });
}

// Poisons the outputs of the chunk that starts at value `first` of the stream. `threads` share the work.
template <class T, bool kHasBox>
__device__ __forceinline__ void poison_chunk(const Arguments& a, const OpenedStream& stream, i64 first, int thread,
                                             int threads) {
  const auto poison = [&](int, i64 place) { store_poison(stream.y, T::kDtype, place); };
  if constexpr (kHasBox) return for_each_in_box(a.box, first, compressed::kChunkLength, thread, threads, poison);
  const i64 end = lesser(first + compressed::kChunkLength - stream.first, stream.wanted);
#pragma unroll 1
  for (i64 i = greater<i64>(first - stream.first, 0) + thread; i < end; i += threads) poison(0, i);
}

// Decodes the body at a word of its chunk to rows in `buffer`, and adds it to the lane's checksum.
template <class Arch, class T>
__device__ __forceinline__ bool decode_tile(double step, const compressed::TileDescriptor& descriptor, uint4* buffer,
                                            const u32* chunk, int first_word, u32& checksum) {
  if constexpr (sizeof(T) <= 2) {
    if (descriptor.has_exponents())
      return ExponentDecoder<Arch, T>(buffer).decode(descriptor, chunk, first_word, checksum);
  }
  checksum += fetch_body(chunk, first_word, descriptor.body_bytes / 4, reinterpret_cast<u32*>(buffer));
  if constexpr (sizeof(T) > 1) {
    if (descriptor.order != compressed::TileDescriptor::kRawOrder)
      return TileDecoder<Arch, T>().decode(descriptor, buffer, chunk + first_word,
                                           static_cast<typename Element<T>::Real>(step));
  }
  return true;
}

// Writes the rows, whose values are those from index `first` on.
template <class T, bool kHasBox>
__device__ __forceinline__ void write_tile(const Arguments& a, const OpenedStream& opened, uint4* rows, int pitch,
                                           i64 first, int own_count) {
  using Bits = typename Element<T>::Bits;
  if constexpr (kHasBox) return write_in_box(a.box, first, own_count, rows, pitch, static_cast<Bits*>(opened.y));
  const i64 in_y = first - opened.first;
  __builtin_assume(__isGlobal(opened.y) != 0);
  write_rows<T>(rows, pitch, static_cast<int>(greater<i64>(-in_y, 0)),
                static_cast<int>(lesser<i64>(opened.wanted - in_y, own_count)), static_cast<Bits*>(opened.y) + in_y);
}

// What the warps need of their chunk's head.
struct FoundChunk {
  const u32* words;
  int count;
  bool is_sound;
  u32 checksum;  // What the bodies' terms must add up to.
  struct {
    u16 descriptor;
    u16 first_word;
  } tiles[compressed::kChunkTiles];
};

// Warp 0 finds the chunk in the index and reads its head. Nothing in the stream is trusted: the bodies' sizes must add
// up to the chunk's.
template <class Arch, class T>
__device__ __forceinline__ void find_chunk(const OpenedStream& stream, i64 chunk, FoundChunk& found) {
  const int lane = ptx::lane_index();
  const i64 first = chunk * compressed::kChunkLength;
  const int count = static_cast<int>(lesser<i64>(stream.count - first, compressed::kChunkLength));
  const u64 start = chunk_start(stream.index, chunk);
  const u64 end = chunk_start(stream.index, chunk + 1);
  const bool is_there =
      is_present(stream, start, end, count, T::kDtype) && (first + count < stream.count || end == stream.all_bytes);
  const u32* const words = reinterpret_cast<const u32*>(stream.chunks + start);
  const u32 head = is_there && lane < kHeadWords ? words[lane] : 0;
  const u32 pair = __shfl_sync(ptx::kFullMask, head, 1 + lane / 2);
  const u16 listed = lane < compressed::kChunkTiles ? pair >> 16 * (lane % 2) : 0;
  const int listed_words = compressed::TileDescriptor::from(listed).body_bytes / 4;
  const int end_word = kHeadWords + ptx::warp_inclusive_sum(listed_words);
  const u32 terms = ptx::redux_add<Arch>(
      lane < kHeadWords ? compressed::checksum_term(lane == 0 ? static_cast<u32>(chunk) : head, lane) : 0);
  if (lane < compressed::kChunkTiles) found.tiles[lane] = {listed, static_cast<u16>(end_word - listed_words)};
  if (lane == 0) found.checksum = head - terms;
  if (lane == kWarpSize - 1) {
    found.words = words;
    found.count = count;
    found.is_sound = is_there && 4 * end_word == static_cast<i64>(end - start);
  }
}

template <class Arch, class T>
__device__ __forceinline__ void prefetch_chunk(const OpenedStream& stream, i64 chunk) {
  if (chunk >= stream.end_chunk) return;
  const u64 start = chunk_start(stream.index, chunk);
  const u64 end = chunk_start(stream.index, chunk + 1);
  if (is_present(stream, start, end, compressed::kChunkLength, T::kDtype))
    ptx::cp_async_bulk_prefetch_l2<Arch>(stream.chunks + start, static_cast<i64>(end - start));
}

template <class Arch, class Format, class T, CompressTile kTile, bool kHasBox = false>
__device__ __forceinline__ void run(const Arguments& a) {
  using compressed::kTileLength;
  using compressed::TileDescriptor;
  __shared__ u32 checksums[kTile.warps];
  __shared__ FoundChunk found;
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();
  uint4* const buffer = ptx::dynamic_shared() + warp * (TileLayout<T>::kRowsBytes / 16);

  ptx::griddep_wait<Arch>();
  const OpenedStream& opened = a.common.opened[a.common.owners != nullptr ? a.common.owners[blockIdx.x] : 0];
  const OpenedStream stream = opened;
  if (stream.method == compressed::Method::kBricks) return;
  const i64 chunk = stream.first_chunk + blockIdx.x;
  const i64 first = chunk * compressed::kChunkLength;
  if (stream.index == nullptr)
    return poison_chunk<T, kHasBox>(a, opened, first, static_cast<int>(threadIdx.x), kTile.threads());
  if (kHasBox && __syncthreads_or(is_any_in_box(a.box, first, kTile.threads()) ? 1 : 0) == 0) return;
  if (warp == 0) find_chunk<Arch, T>(stream, chunk, found);
  if (threadIdx.x == kWarpSize) prefetch_chunk<Arch, T>(stream, chunk + a.prefetched_chunks);
  __syncthreads();

  // Fetch, decode and store each of the warp's tiles.
  bool is_sound = found.is_sound;
  u32 checksum = 0;
#pragma unroll 1
  for (int round = 0; round < compressed::kChunkTiles / kTile.warps && is_sound; ++round) {
    const int tile = round * kTile.warps + warp;
    const auto descriptor = TileDescriptor::from(found.tiles[tile].descriptor);
    const int own_count = max(min(found.count - tile * kTileLength, kTileLength), 0);
    is_sound = descriptor.is_possible((own_count * int{sizeof(T)} + 3) & ~3, T::kDtype,
                                      stream.method == compressed::Method::kExponents);
    if (!is_sound || own_count == 0) continue;
    is_sound =
        decode_tile<Arch, T>(stream.step, descriptor, buffer, found.words, found.tiles[tile].first_word, checksum);
    const int pitch = descriptor.is_raw() ? TileLayout<T>::kRowVectors : TileLayout<T>::kPitch;
    if (is_sound) write_tile<T, kHasBox>(a, opened, buffer, pitch, first + tile * kTileLength, own_count);
    __syncwarp();
  }

  // Reduce the checksum. The barrier also orders every warp's stores before warp 0's poison.
  checksum = ptx::redux_add<Arch>(checksum);
  if (lane == 0) checksums[warp] = checksum;
  const bool is_malformed = __syncthreads_or(is_sound ? 0 : 1) != 0;
  if (warp != 0) return;
  checksum = ptx::redux_add<Arch>(lane < kTile.warps ? checksums[lane] : 0);
  if (!is_malformed && checksum == found.checksum) return;
  if (lane == 0)
    report_fault(a.common.report, compressed::kDamaged,
                 opened.earlier_values + greater(first, kHasBox ? 0 : opened.first));
  poison_chunk<T, kHasBox>(a, opened, first, lane, kWarpSize);
}

}  // namespace decompress

namespace decompress_box {

using Arguments = DecompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  decompress::run<Arch, Format, T, kTile, true>(a);
}

}  // namespace decompress_box
}  // namespace kernlet::kernels
