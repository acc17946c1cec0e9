// Compresses in one pass. A block takes a chunk, and each warp a tile of it. They measure their tiles, publish the
// chunk's size, and pack the bodies in shared memory while the sizes of earlier chunks arrive.
#pragma once

#include "plugins/kernels/compress/look_back.cuh"
#include "plugins/kernels/compress/tile_encoder.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ u64* chunk_words(EncoderState* state) { return reinterpret_cast<u64*>(state + 1); }

// It goes before `compress`, with a thread for each chunk.
namespace start_chunks {

using Arguments = CompressArguments;

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  ptx::wait_for_previous_kernel<Arch>();
  const i64 chunk = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  if (chunk < compressed::chunk_count(a.count)) chunk_words(a.state)[chunk] = 0;
  if (chunk != 0) return;
  const double bound = a.found_bound != nullptr ? *a.found_bound : a.bound;
  a.state->next_chunk = 0;
  a.state->earlier_bytes = a.first_chunk == 0 ? 0 : *a.chunk_bytes;
  if (a.dtype == F64::kDtype) {
    a.state->wide = {a.dtype, bound, a.fill};
  } else {
    a.state->narrow = {a.dtype, bound, a.fill};
  }
}

}  // namespace start_chunks

namespace compress {

using Arguments = CompressArguments;

constexpr int kHeadWords = sizeof(compressed::ChunkHead) / 4;

struct Exchange {
  i64 chunk;
  u64 start;
  u32 checksums[compressed::kChunkTiles];
  alignas(4) u16 descriptors[compressed::kChunkTiles];
};

// The head's words but the checksum, by the lanes that will write them. The others get 0.
__device__ __forceinline__ u32 head_word(const Exchange& shared, int lane) {
  return lane >= 1 && lane < kHeadWords ? shared.descriptors[2 * lane - 2] | u32{shared.descriptors[2 * lane - 1]} << 16
                                        : 0;
}

// By a warp. Enters the chunk in the index, and gives where it starts in `a.chunks`.
template <class Arch>
__device__ __forceinline__ u64 place_chunk(const Arguments& a, i64 chunk, int bytes) {
  const LookBack look_back(chunk_words(a.state), chunk);
  const u64 earlier = a.state->earlier_bytes;
  const u64 start = look_back.find_start<Arch>();
  if (ptx::lane_index() == 0) {
    look_back.publish_end(start + bytes);
    const u64 end = earlier + start + bytes;
    if (a.index != nullptr) {
      a.index[2 * chunk] = static_cast<u32>(end);
      a.index[2 * chunk + 1] = static_cast<u32>(end >> 32);
    }
    if (chunk == gridDim.x - 1) *a.chunk_bytes = end;
  }
  return a.has_own_chunks ? start : earlier + start;
}

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.warps == compressed::kChunkTiles);
  static_assert(kTile.warps * kTileBufferBytes<T, kTile> + sizeof(Exchange) <= Arch::kSharedBytes,
                "the chunk does not fit");
  using Encoder = TileEncoder<Arch, T, (kTile.stages > 0)>;
  using Bits = typename Element<T>::Bits;
  constexpr i64 kChunkBytes = compressed::kChunkLength * sizeof(T);
  __shared__ Exchange shared;
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();
  uint4* const buffer = ptx::dynamic_shared() + warp * (kTileBufferBytes<T, kTile> / 16);
  u32* const body = reinterpret_cast<u32*>(buffer);

  ptx::wait_for_previous_kernel<Arch>();
  if (threadIdx.x == 0) shared.chunk = static_cast<i64>(atomicAdd(&a.state->next_chunk, u64{1}));
  if (threadIdx.x == kWarpSize) {
    const i64 ahead = blockIdx.x * kChunkBytes + a.prefetched_bytes;
    ptx::prefetch<Arch>(static_cast<const u8*>(a.x) + ahead, lesser<i64>(kChunkBytes, a.count * sizeof(T) - ahead));
  }
  const auto quantizer = [&] {
    if constexpr (sizeof(T) == 8) {
      return a.state->wide;
    } else {
      return a.state->narrow;
    }
  }();
  __syncthreads();
  const i64 chunk = shared.chunk;
  const i64 first = chunk * compressed::kChunkLength + warp * compressed::kTileLength;
  const int count = static_cast<int>(lesser<i64>(a.count - first, compressed::kTileLength));
  const typename Encoder::Input input(static_cast<const Bits*>(a.x) + first, count, buffer);
  Encoder encoder;
  compressed::TileDescriptor descriptor{};
  if (count > 0) {
    input.fill_rows();
    descriptor = encoder.plan(input, quantizer);
  }
  if (lane == 0) shared.descriptors[warp] = descriptor.bits();
  __syncthreads();

  const int listed_words =
      lane < kTile.warps ? compressed::TileDescriptor::from(shared.descriptors[lane]).body_bytes / 4 : 0;
  const int first_word = kHeadWords + ptx::warp_total<Arch>(lane < warp ? listed_words : 0);
  const int chunk_bytes = 4 * (kHeadWords + ptx::warp_total<Arch>(listed_words));
  if (threadIdx.x == 0) LookBack(chunk_words(a.state), chunk).publish_own(chunk_bytes);

  const int words = descriptor.body_bytes / 4;
  const bool is_raw = descriptor.order == compressed::TileDescriptor::kRawOrder;
  const auto for_each_word = [&](const auto& visit) {
    if (is_raw) {
#pragma unroll 1
      for (int word = lane; word < words; word += kWarpSize) visit(first_word + word, input.raw_word(word));
    } else {
#pragma unroll 1
      for (int word = lane; word < words; word += kWarpSize) visit(first_word + word, body[word]);
    }
  };
  if (!is_raw && words > 0) encoder.write(input, body);
  u32 checksum = 0;
  for_each_word([&](int position, u32 word) { checksum += compressed::checksum_term(word, position); });
  if (warp == 0) {
    const u32 own = lane == 0 ? static_cast<u32>(a.first_chunk + chunk) : head_word(shared, lane);
    if (lane < kHeadWords) checksum += compressed::checksum_term(own, lane);
    const u64 start = place_chunk<Arch>(a, chunk, chunk_bytes);
    if (lane == 0) shared.start = start;
  }
  checksum = ptx::warp_total<Arch>(checksum);
  if (lane == 0) shared.checksums[warp] = checksum;
  __syncthreads();

  if (shared.start + chunk_bytes > static_cast<u64>(a.room)) return;
  u32* const to = reinterpret_cast<u32*>(a.chunks + shared.start);
  for_each_word([&](int position, u32 word) { to[position] = word; });
  if (warp != 0) return;
  checksum = ptx::warp_total<Arch>(lane < kTile.warps ? shared.checksums[lane] : 0);
  if (lane < kHeadWords) to[lane] = lane == 0 ? checksum : head_word(shared, lane);
}

}  // namespace compress
}  // namespace kernlet::kernels
