// The epilogue of matmul_warp_tiles and matmul_warp_slabs, and the kernel that ends their split-K.
#pragma once

#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/families/matmul/kernels/warp_work.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// Four neighbouring rows of a block's outputs, in y or among the partial sums. What all tokens share is worked out
// once.
template <class Arch>
class OutputRows {
 public:
  __device__ __forceinline__ OutputRows(const WarpTilesArguments& args, const BlockWork& work, int row)
      : args_(args.matmul), tile_(work.tile), row_(row) {
    if (work.partials != nullptr) {
      first_ = reinterpret_cast<u8*>(work.partials + row);
      pitch_ = i64{sizeof(float)} * args.tile_rows;
      return;
    }
    if (!args_.vector_stores || args_.accumulates || row + 4 > tile_.rows) return;
    dtype_ = args_.y_dtype;
    const int size = dtype_ == F32::kDtype ? 4 : 2;
    pitch_ = args_.y_stride * size;
    first_ = static_cast<u8*>(args_.y) + tile_.first_token * pitch_ + (tile_.first_row + row) * size;
    if (args_.bias == nullptr) return;
    bias_ = load_x4(args_.bias, args_.bias_dtype, tile_.expert * args_.bias_stride + tile_.first_row + row);
  }

  __device__ __forceinline__ void store(int token, const float4& sum) const {
    if (first_ == nullptr) return store_output_x4<Arch>(args_, tile_, token, row_, sum);
    store_x4<Arch>(first_ + token * pitch_, dtype_, 0, sum + bias_);
  }

 private:
  const MatmulArguments& args_;
  const WorkTile& tile_;
  int row_;
  u8* first_ = nullptr;  // Null if a store takes more than that.
  i64 pitch_ = 0;
  int dtype_ = F32::kDtype;
  float4 bias_ = {};
};

// Adds the K slices' accumulators in a fixed order, and stores them. It reuses the mainloop's shared memory.
template <class Arch, MatmulTile kTile, class Shared>
__device__ __forceinline__ void warp_epilogue(const WarpTilesArguments& args, const BlockWork& work,
                                              const WarpPlace<kTile>& place,
                                              const typename WarpPlace<kTile>::Accumulators& acc, Shared& shared) {
  constexpr int kVectors = kTile.rows / 4;
  constexpr int kTokens = Shared::kTokens;
  static_assert(kTile.threads() % kVectors == 0, "a thread keeps its rows");
  const int row = threadIdx.x % kVectors * 4;
  const OutputRows<Arch> output(args, work, row);
  ptx::cp_async_wait_group<Arch, 0>();
#pragma unroll 1
  for (int first = 0; first < min(warp_tokens(kTile), work.tile.tokens); first += kTokens) {
    __syncthreads();
    auto* own = shared.sums[place.slice] + place.token / warp_tokens(kTile) * kTokens;
#pragma unroll
    for (int group = 0; group < place.kGroups; ++group) {
      if (group * kMmaTokens / kTokens * kTokens != first) continue;
#pragma unroll
      for (int slab = 0; slab < place.kSlabs; ++slab)
        store_transposed(own + group * kMmaTokens % kTokens, place.row + slab * kMmaRows, acc[slab][group]);
    }
    __syncthreads();
#pragma unroll 2
    for (u32 i = threadIdx.x / kVectors; i < token_warps(kTile) * kTokens; i += kTile.threads() / kVectors) {
      const auto token = static_cast<int>(i / kTokens * warp_tokens(kTile) + first + i % kTokens);
      float4 sum = reinterpret_cast<const float4&>(shared.sums[0][i][row]);
#pragma unroll
      for (int slice = 1; slice < kTile.k_slices; ++slice)
        sum = sum + reinterpret_cast<const float4&>(shared.sums[slice][i][row]);
      if (token < work.tile.tokens && row < work.tile.rows) output.store(token, sum);
    }
  }
}

// A thread adds up four outputs of a split tile.
namespace add_splits {

using Arguments = WarpTilesArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const u32 token_vectors = args.tile_rows / 4;
  const u32 vectors = args.tile_tokens * token_vectors;
  const u32 tile_blocks = divide_up<u32>(vectors, kTile.threads());
  const u32 split_tile = blockIdx.x / tile_blocks;
  const u32 vector = blockIdx.x % tile_blocks * kTile.threads() + threadIdx.x;
  const auto token = static_cast<int>(vector / token_vectors);
  const auto row = static_cast<int>(vector % token_vectors * 4);
  ptx::griddep_wait<Arch>();
  const WorkTile tile = args.tile(args.whole_tiles + split_tile);
  if (token >= tile.tokens || row >= tile.rows) return;

  const float4* own = reinterpret_cast<const float4*>(args.partials) + (split_tile * args.split_k * vectors + vector);
  uint4 parts[kMostSplitK];
#pragma unroll
  for (int i = 0; i < kMostSplitK; ++i) parts[i] = ptx::ld_global_v4_or_zero(own + i * vectors, i < args.split_k);
  float4 sum = {};
#pragma unroll
  for (const uint4& part : parts)
    sum = sum +
          float4{float_from_bits(part.x), float_from_bits(part.y), float_from_bits(part.z), float_from_bits(part.w)};
  store_output_x4<Arch>(args.matmul, tile, token, row, sum);
}

}  // namespace add_splits
}  // namespace kernlet::kernels
