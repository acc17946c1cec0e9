// The high level's encoder. Each warp draws bricks from a counter, and encodes each in its slot of the scratch. Then it
// finds the brick's offset by the look-back, and copies it there.
#pragma once

#include "plugins/families/compress/kernels/brick_encoder.cuh"
#include "plugins/families/compress/kernels/look_back.cuh"

namespace kernlet::kernels::compress_bricks {

using Arguments = BrickArguments;

struct EncodedBrick {
  i64 index;
  i64 number;
  int bytes;  // 0 if there is none.
};

// It is not inlined, since the look-back's spinning would make the compiler guard every vote of the encoder.
template <class Arch>
__device__ __noinline__ void place_brick(const Arguments& a, i64 index, i64 number, const u32* words, int bytes) {
  const ArrayToEncode& array = a.array;
  const int lane = ptx::lane_index();
  const DecoupledLookBack look_back(array.states, index);
  const u64 start = look_back.exclusive_prefix<Arch>();
  const u64 end = a.state->found.earlier_bytes + start + bytes;
  if (lane == 0) {
    look_back.publish_inclusive_prefix(start + bytes);
    if (index == array.batches - 1) *array.chunk_bytes = end;
  }
  if (array.index != nullptr && lane < 2) array.index[2 * index + lane] = static_cast<u32>(end >> 32 * lane);
  const u64 place = array.has_own_chunks ? start : end - bytes;
  if (is_uniformly(place + bytes > static_cast<u64>(array.room))) return;
  u32* const to = reinterpret_cast<u32*>(array.chunks + place);
  const u32 checksum = checksum_of_brick<Arch>(words, bytes / 4, number, [&](int i, u32 word) { to[i] = word; });
  if (lane == 0) to[0] = checksum;
}

__device__ __forceinline__ void copy_vectors(const uint4* from, int count, uint4* to) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight * kWarpSize) {
    const int own = first + ptx::lane_index();
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = from[min(own + i * kWarpSize, count - 1)];
    issue_loads();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (own + i * kWarpSize < count) to[own + i * kWarpSize] = loaded[i];
    }
  }
}

// A brick's offset is known only once every earlier one is encoded. So a small brick is parked, and placed after the
// warp's next one, by when the wait is over.
template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Real = typename Element<T>::Real;
  __shared__ SymbolCode codes[kIdleSymbol + 1];
  __shared__ WarpShared of_warps[kTile.warps];
  const int lane = ptx::lane_index();
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i <= kIdleSymbol; i += kTile.threads())
    codes[i] = SymbolCode::of(i < kIdleSymbol ? span_of(i / kSymbols, i % kSymbols) : kIdleSpan);
  ptx::griddep_wait<Arch>();
  const Quantizer<Real> own_quantizer = a.state->found.quantizer<Real>();
  __syncthreads();

  const i64 bricks = a.bricks.size();
  const i64 warp = i64{blockIdx.x} * kTile.warps + ptx::warp_index();
  if (warp >= bricks) return;  // It has no slot.
  u8* const slot = a.slots + warp * a.slot_bytes;
  auto* const parked_words = reinterpret_cast<u32*>(slot + a.symbol_bytes);
  u32* const words = parked_words + a.parking_bytes / 4;
  EncodedBrick parked{};
#pragma unroll 1
  for (;;) {
    EncodedBrick own{uniform(lane == 0 ? static_cast<i64>(atomicAdd(&a.state->next_batch, u64{1})) : 0), 0, 0};
    if (is_uniformly(own.index < bricks)) {
      const Brick brick = uniform_brick(a.grid.brick(a.bricks, own.index));
      BrickEncoder<Arch, Real> encoder(a, own_quantizer, brick, of_warps[ptx::warp_index()],
                                       reinterpret_cast<u16*>(slot), words);
      own.number = brick.number;
      own.bytes = uniform(encoder.encode(codes));
      if (lane == 0) DecoupledLookBack(a.array.states, own.index).publish_aggregate(own.bytes);
    }
    if (is_uniformly(parked.bytes != 0)) place_brick<Arch>(a, parked.index, parked.number, parked_words, parked.bytes);
    if (is_uniformly(own.bytes == 0)) return;
    parked = own;
    if (is_uniformly(own.bytes > a.parking_bytes)) {
      place_brick<Arch>(a, own.index, own.number, words, own.bytes);
      parked.bytes = 0;
    }
    __syncwarp();
    copy_vectors(reinterpret_cast<const uint4*>(words), divide_up(parked.bytes, 16),
                 reinterpret_cast<uint4*>(parked_words));
    __syncwarp();
  }
}

}  // namespace kernlet::kernels::compress_bricks
