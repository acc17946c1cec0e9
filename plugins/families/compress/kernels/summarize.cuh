// Reduces an array to its range or RMS, from which find_bound derives a relative bound. The atomics are on integers, so
// their order does not matter.
#pragma once

#include "plugins/families/compress/kernels/tile_rows.cuh"

namespace kernlet::kernels {
namespace summarize {

using Arguments = SummaryArguments;

// Loads a lane's 32 values of a tile, in any order. Those that a short tile lacks are NaN.
template <class T>
__device__ __forceinline__ void load_share(const typename Element<T>::Bits* tile, i64 count,
                                           typename TileTypes<T>::Integer (&bits)[compressed::kLaneLength]) {
  using Types = TileTypes<T>;
  if (count >= compressed::kTileLength && is_vector_aligned(tile)) {
#pragma unroll
    for (int round = 0; round < TileLayout<T>::kRowVectors; ++round) {
      Types::split(reinterpret_cast<const uint4*>(tile)[round * kWarpSize + ptx::lane_index()],
                   bits + round * Types::kVectorLength);
    }
    return;
  }
#pragma unroll
  for (int round = 0; round < compressed::kLaneLength; ++round) {
    const int index = round * kWarpSize + ptx::lane_index();
    bits[round] = index < count ? tile[index] : static_cast<typename Types::Bits>(~u64{0});
  }
}

// As compressed::aligned_magnitude. In f32 two products leave that integer as a float's bits.
template <class Real>
__device__ __forceinline__ u32 tile_aligned(Real value, int tile_exponent) {
  if constexpr (sizeof(Real) == 8) {
    return compressed::aligned_magnitude(value, tile_exponent);
  } else {
    // They scale by 2^(1 - tile_exponent), which reaches 2^-253. The second factor may be subnormal.
    const int first = lesser(tile_exponent - 1, 126);
    const float second = __fmul_rz(0x1p-1F, power_of_two<float>(first + 2 - tile_exponent));
    return bits_of(__fmul_rz(__fmul_rz(fabsf(value), power_of_two<float>(-first)), second));
  }
}

// The warps take tiles in a grid-stride loop, or those of their block's batch.
template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Types = TileTypes<T>;
  using Real = typename Types::Real;
  using compressed::Summary;
  static_assert(kTile.threads() >= Summary::kLimbs);
  __shared__ Summary shared;
  if (threadIdx.x < Summary::kLimbs) shared.squares[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.largest_key = shared.complement_of_smallest_key = shared.count = 0;
  __syncthreads();
  ptx::griddep_wait<Arch>();

  const auto fill = static_cast<Real>(compressed::fill_of_type(T::kDtype, a.fill));
  Real high = -Precision<Real>::kLargest;
  Real low = Precision<Real>::kLargest;
  u64 counted = 0;
  // The loop runs from the end, so that L2 still holds the start when the encoder reads it.
  const auto* x = static_cast<const typename Types::Bits*>(a.x);
  i64 count = a.count;
  Summary* summary = a.summary;
  const bool is_listed = a.list.arrays != nullptr;
  if (is_listed) {
    const u32 batch = gridDim.x - 1 - blockIdx.x;
    ListedArray& listed = a.list.arrays[a.list.owners[batch]];
    const i64 skipped = (batch - listed.to_encode.first_batch) * a.batch_length;
    x = static_cast<const typename Types::Bits*>(listed.to_encode.x) + skipped;
    count = lesser(listed.to_encode.count - skipped, a.batch_length);
    summary = &listed.summary;
  }
  const i64 last_tile = (count - 1) / compressed::kTileLength;
  for (i64 tile = last_tile - (is_listed ? 0 : i64{blockIdx.x} * kTile.warps) - ptx::warp_index(); tile >= 0;
       tile -= (is_listed ? 1 : i64{gridDim.x}) * kTile.warps) {
    const i64 first = tile * compressed::kTileLength;
    typename Types::Integer bits[compressed::kLaneLength];
    load_share<T>(x + first, count - first, bits);
    Real values[compressed::kLaneLength];
    u32 own_count = 0;
#pragma unroll
    for (int i = 0; i < compressed::kLaneLength; ++i) {
      values[i] = Types::widen(bits[i]);
      if (compressed::is_summarized(values[i], fill)) {
        high = max(high, values[i]);
        low = min(low, values[i]);
        ++own_count;
      } else {
        values[i] = 0;
      }
    }
    counted += own_count;
    if (!a.of_rms) continue;

    // The sum of squares is in fixed point, aligned to the tile's largest exponent.
    Real largest = 0;
#pragma unroll
    for (const Real value : values) largest = max(largest, magnitude_of(value));
    const int exponent = ptx::redux_max<Arch>(compressed::exponent_of(largest));
    u64 sum = 0;
#pragma unroll
    for (const Real value : values) {
      const u32 magnitude = tile_aligned(value, exponent);
      sum += u64{magnitude} * magnitude;
    }
    sum = ptx::shfl_reduce_add(sum);
    if (ptx::lane_index() == 0)
      Summary::spread_squares<Real>(sum, exponent,
                                    [&](int limb, u64 amount) { atomicAdd(&shared.squares[limb], amount); });
  }

  // Reduce over the warp, then the block, then the grid.
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    high = max(high, __shfl_xor_sync(ptx::kFullMask, high, distance));
    low = min(low, __shfl_xor_sync(ptx::kFullMask, low, distance));
  }
  counted = ptx::shfl_reduce_add(counted);
  if (ptx::lane_index() == 0 && counted != 0) {
    atomicMax(&shared.largest_key, compressed::key_of<double>(high));
    atomicMax(&shared.complement_of_smallest_key, ~compressed::key_of<double>(low));
    atomicAdd(&shared.count, counted);
  }
  __syncthreads();
  if (threadIdx.x < Summary::kLimbs && shared.squares[threadIdx.x] != 0)
    atomicAdd(&summary->squares[threadIdx.x], shared.squares[threadIdx.x]);
  if (threadIdx.x != 0) return;
  atomicMax(&summary->largest_key, shared.largest_key);
  atomicMax(&summary->complement_of_smallest_key, shared.complement_of_smallest_key);
  atomicAdd(&summary->count, shared.count);
}

}  // namespace summarize

namespace find_bound {

using Arguments = SummaryArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using compressed::Summary;
  __shared__ Summary summary;
  __shared__ int top_limb;
  if (threadIdx.x == 0) top_limb = 0;
  __syncthreads();
  ptx::griddep_wait<Arch>();
  ListedArray* const listed = a.list.arrays != nullptr ? a.list.arrays + blockIdx.x : nullptr;
  constexpr int kEntries = sizeof(Summary) / sizeof(u64);  // The limbs are the last.
  static_assert(kEntries <= kTile.threads());
  if (threadIdx.x < kEntries) {
    const u64 entry = reinterpret_cast<const u64*>(listed != nullptr ? &listed->summary : a.summary)[threadIdx.x];
    reinterpret_cast<u64*>(&summary)[threadIdx.x] = entry;
    if (entry != 0) atomicMax(&top_limb, static_cast<int>(threadIdx.x) - (kEntries - Summary::kLimbs));
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  const double bound = a.of_rms ? summary.share_of_rms(a.share, top_limb) : summary.share_of_range(a.share);
  *(listed != nullptr ? &listed->bound : a.bound) = bound;
  if (listed != nullptr) listed->found.set_bound(listed->header.dtype(), bound, a.fill);
}

}  // namespace find_bound
}  // namespace kernlet::kernels
