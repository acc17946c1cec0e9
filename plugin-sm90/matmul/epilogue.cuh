// The epilogues of matmul_tiles. Accumulators are usually rows by tokens and y is tokens by rows, so they transpose.
//   epilogue_tma     converts to 16 bits and stores by TMA, while the consumers go on to their next tile
//   epilogue_direct  stores from registers, so it takes f32, few tokens, and tiles that end where an expert's tokens do
//   epilogue_reduce  adds up sliced-K and split-K in shared memory, and stores y of any type and alignment
#pragma once

#include "plugin-sm90/matmul/scheduler.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugin-sm90/ptx/wgmma.cuh"
#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::kernels::matmul_tiles {

// Named barrier 0 is __syncthreads'. The teams of epilogue_tma take those after the consumers'.
constexpr int kConsumerBarrier = 1;
constexpr int kWarpPairThreads = 2 * kWarpSize;

// A warp's accumulators when A and B are swapped. Warp w has tokens 16w to 16w + 15 of each pass, by all rows.
template <MatmulTile kTile>
struct SwappedAccumulators {
  // Overload resolution instantiates this for every tile, and NVRTC refuses an empty array.
  float of[greater(kTile.tokens / kTile.rows, 1)][kTile.rows / 2];
};

template <int kCount>
__device__ __forceinline__ void zero_accumulators(float (&acc)[kCount]) {
  ptx::zero_accumulators(acc);
}
template <MatmulTile kTile>
__device__ __forceinline__ void zero_accumulators(SwappedAccumulators<kTile>& acc) {
#pragma unroll
  for (int pass = 0; pass < kTile.tokens / kTile.rows; ++pass) ptx::zero_accumulators(acc.of[pass]);
}

// The kCount buffers that a team of kThreads threads fills round-robin, for TMA to store.
template <class Shared, int kThreads, int kCount>
struct StorePipeline {
  static_assert(kCount >= 2, "the team fills one buffer while TMA reads another");
  Shared& shared;
  int team;
  int& next;

  [[nodiscard]] __device__ __forceinline__ typename Shared::StoreBuffer& buffer() const {
    u8* first = shared.buffers.stages_and_stores + sizeof(shared.buffers.stages);
    return reinterpret_cast<typename Shared::StoreBuffer*>(first)[team * kCount + next];
  }

  // Stores the buffer that the team has just filled. The barrier also tells the team that its next buffer is free.
  __device__ __forceinline__ void store(const Arguments& args, i64 token, i64 row) const {
    const bool is_leader = threadIdx.x % kThreads == 0;
    ptx::fence_proxy_async();
    if (is_leader) ptx::tma_store_wait<kCount - 2>();
    ptx::bar_sync<kThreads>(kConsumerBarrier + 1 + team);
    if (is_leader) ptx::tma_store(args.y, static_cast<int>(token), static_cast<int>(row), buffer());
    next = next + 1 == kCount ? 0 : next + 1;
  }
};

// The bias of the lane's upper or lower row.
__device__ __forceinline__ float own_bias(const MatmulArguments& args, const WorkTile& tile, int warp, int half) {
  const int row = warp * kMmaRows + ptx::lane_index() / 4 + 8 * half;
  return row < tile.rows ? args.bias_at(tile.expert, tile.first_row + row) : 0.0F;
}

// A team is a warpgroup. One stmatrix writes a warp's 16 rows of 16 tokens, transposed.
template <class Arch, class T, MatmulTile kTile, class Shared>
__device__ __forceinline__ void epilogue_tma(const Arguments& args, Shared& shared, const WorkTile& tile, int warp,
                                             const float (&acc)[kTile.tokens / 2], int& next_buffer) {
  const int lane = ptx::lane_index();
  const StorePipeline<Shared, kWarpgroupThreads, Shared::kStoreBuffers> pipeline{shared, warp / kWarpgroupWarps,
                                                                                 next_buffer};
  const float biases[2] = {own_bias(args.matmul, tile, warp, 0), own_bias(args.matmul, tile, warp, 1)};
  // The lane's 16-byte chunk of a token, in the 128-byte swizzle.
  const int chunk = (warp % kWarpgroupWarps * 2 + lane / 8 % 2) ^ (lane % 8);
#pragma unroll
  for (int first = 0; first < kTile.tokens; first += kTmaStoreTokens) {
    auto& buffer = pipeline.buffer();
#pragma unroll
    for (int token = 0; token < kTmaStoreTokens; token += 16) {
      const auto pair = [&](int i) {
        const float* two = &acc[(first + token) / 2 + 2 * i];
        return ptx::cvt_rn_x2<Arch, T>(two[0] + biases[i % 2], two[1] + biases[i % 2]);
      };
      ptx::stmatrix_x4_trans(&buffer[token + lane / 16 * 8 + lane % 8][chunk * 8],
                             {pair(0), pair(1), pair(2), pair(3)});
    }
    pipeline.store(args, tile.first_token + first, tile.first_row + warp / kWarpgroupWarps * kWgmmaRows);
  }
}

// Each lane loads one of 32 rows' bias, and shuffles give it those of its fragments' rows.
template <MatmulTile kTile>
__device__ __forceinline__ void add_bias(const MatmulArguments& args, const WorkTile& tile,
                                         SwappedAccumulators<kTile>& acc) {
  if (args.bias == nullptr) return;
  const int lane = ptx::lane_index();
#pragma unroll
  for (int first = 0; first < kTile.rows; first += kWarpSize) {
    const float loaded = first + lane < tile.rows ? args.bias_at(tile.expert, tile.first_row + first + lane) : 0.0F;
#pragma unroll
    for (int i = 0; i < kWarpSize / 2; ++i) {
      const float bias = __shfl_sync(ptx::kFullMask, loaded, i / 4 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
      for (int pass = 0; pass < kTile.tokens / kTile.rows; ++pass) acc.of[pass][first / 2 + i] += bias;
    }
  }
}

// With swapped operands nothing is transposed, and a team is the two warps that hold a buffer's 32 tokens.
template <class Arch, class T, MatmulTile kTile, class Shared>
__device__ __forceinline__ void epilogue_tma(const Arguments& args, Shared& shared, const WorkTile& tile, int warp,
                                             SwappedAccumulators<kTile>& acc, int& next_buffer) {
  constexpr int kPasses = kTile.tokens / kTile.rows;
  const int lane = ptx::lane_index();
  const StorePipeline<Shared, kWarpPairThreads, Shared::kStoreBuffers / 2> pipeline{shared, warp / 2, next_buffer};

  add_bias(args.matmul, tile, acc);

  // Convert, write to a buffer in the 128-byte swizzle, and store.
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int first = 0; first < kTile.rows; first += kWgmmaRows) {
      auto& of_token = pipeline.buffer()[warp % 2 * kMmaRows + lane % 16];
#pragma unroll
      for (int row = 0; row < kWgmmaRows; row += 16) {
        const float* eight = &acc.of[pass][(first + row) / 2];
        const auto pair = [&](int i) { return ptx::cvt_rn_x2<Arch, T>(eight[2 * i], eight[2 * i + 1]); };
        ptx::stmatrix_x4(&of_token[((row / 8 + lane / 16) ^ (lane % 8)) * 8], {pair(0), pair(1), pair(2), pair(3)});
      }
      pipeline.store(args, tile.first_token + pass * kTile.rows + warp / 2 * kTmaStoreTokens, tile.first_row + first);
    }
  }
}

// Stores a token's 16 rows of 16 bits from a quad, whose lane t holds rows 2t and 2t + 1 of each eight. Neighbours swap
// pairs, so that each stores four rows from quad_row() on, and the quad a whole sector.
__device__ __forceinline__ int quad_row() { return static_cast<int>(threadIdx.x % 2 * 8 + threadIdx.x / 2 % 2 * 4); }
__device__ __forceinline__ void store_from_quad(void* to, u32 upper, u32 lower, bool is_inside) {
  const bool is_odd = threadIdx.x % 2 != 0;
  const u32 other = __shfl_xor_sync(ptx::kFullMask, is_odd ? upper : lower, 1);
  if (is_inside) *static_cast<uint2*>(to) = {is_odd ? other : upper, is_odd ? lower : other};
}

// y must be aligned for stores of four values, and its rows a multiple of four.
template <class Arch, class T, MatmulTile kTile>
__device__ __forceinline__ void epilogue_direct(const MatmulArguments& args, const WorkTile& tile, int warp,
                                                const float (&acc)[kTile.tokens / 2]) {
  const int lane = ptx::lane_index();
  const float biases[2] = {own_bias(args, tile, warp, 0), own_bias(args, tile, warp, 1)};
  const int token = sizeof(T) == 4 ? lane % 4 * 2 : lane / 4;
  const int row = warp * kMmaRows + (sizeof(T) == 4 ? lane / 4 : quad_row());
  T* to = static_cast<T*>(args.y) + (tile.first_token + token) * args.y_stride + tile.first_row + row;
  // The tokens from the lane's first on, for each of its rows.
  const int tokens[] = {row < tile.rows ? tile.tokens - token : 0, row + 8 < tile.rows ? tile.tokens - token : 0};
#pragma unroll
  for (int first = 0; first < kTile.tokens; first += kMmaTokens, to += kMmaTokens * args.y_stride) {
    if (first == kShortTileTokens && tile.tokens <= first) return;
    const auto output = [&](int i) { return acc[first / 2 + i] + biases[i / 2]; };
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i % 2 < tokens[i / 2]) to[i % 2 * args.y_stride + i / 2 * 8] = T::from(output(i));
      }
    } else {
      const auto pair = [&](int i) { return ptx::movmatrix_trans(ptx::cvt_rn_x2<Arch, T>(output(i), output(i + 1))); };
      const u32 upper = pair(0);
      store_from_quad(to, upper, pair(2), first < tokens[0]);
    }
  }
}

// FP8 has no kernel of this kind for an output in f32.
template <class Arch, class T, MatmulTile kTile>
__device__ __forceinline__ void epilogue_direct(const MatmulArguments& args, const WorkTile& tile, int warp,
                                                SwappedAccumulators<kTile>& acc) {
  if constexpr (sizeof(T) == 2) {
    add_bias(args, tile, acc);
#pragma unroll
    for (int pass = 0; pass < kTile.tokens / kTile.rows; ++pass) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = pass * kTile.rows + warp * kMmaRows + 8 * half + ptx::lane_index() / 4;
        T* to = static_cast<T*>(args.y) + (tile.first_token + token) * args.y_stride + tile.first_row + quad_row();
        const int rows = token < tile.tokens ? tile.rows - quad_row() : 0;
#pragma unroll
        for (int row = 0; row < kTile.rows; row += kMmaRows) {
          const float* own = &acc.of[pass][row / 2 + 2 * half];
          store_from_quad(to + row, ptx::cvt_rn_x2<Arch, T>(own[0], own[1]), ptx::cvt_rn_x2<Arch, T>(own[4], own[5]),
                          row < rows);
        }
      }
    }
  }
}

// Writes a warp's accumulators to its K slice's partial sums in shared memory.
template <MatmulTile kTile, class Shared>
__device__ __forceinline__ void store_partials(Shared& shared, int warp, const float (&acc)[kTile.tokens / 2]) {
  store_transposed(shared.partials[warp * kMmaRows / kTile.rows], warp * kMmaRows % kTile.rows, acc);
}

template <MatmulTile kTile, class Shared>
__device__ __forceinline__ void store_partials(Shared& shared, int warp, const SwappedAccumulators<kTile>& acc) {
  const int lane = ptx::lane_index();
#pragma unroll
  for (int pass = 0; pass < kTile.tokens / kTile.rows; ++pass) {
#pragma unroll
    for (int i = 0; i < kTile.rows / 2; i += 2) {
      float* of_token = shared.partials[0][pass * kTile.rows + warp * kMmaRows + i / 2 % 2 * 8 + lane / 4];
      *reinterpret_cast<float2*>(of_token + i / 4 * 8 + lane % 4 * 2) = {acc.of[pass][i], acc.of[pass][i + 1]};
    }
  }
}

// The split-K reduction goes through distributed shared memory in a fixed order, so the result is deterministic.
template <class Arch, MatmulTile kTile, class Shared, class Accumulators>
__device__ __forceinline__ void epilogue_reduce(const Arguments& args, Shared& shared, const WorkTile& tile, int warp,
                                                const Accumulators& acc) {
  constexpr int kThreads = Shared::kConsumerWarps * kWarpSize;
  constexpr int kVectorsPerToken = kTile.rows / 4;
  const int lane = ptx::lane_index();

  // The partial sums overwrite the stages, so every consumer must first have left its mainloop.
  ptx::bar_sync<kThreads>(kConsumerBarrier);
  store_partials<kTile>(shared, warp, acc);
  if (args.split_k > 1) {
    ptx::cluster_sync();
  } else {
    ptx::bar_sync<kThreads>(kConsumerBarrier);
  }

  // The blocks of a split share out the outputs, and each thread reduces four rows of a token over blocks and slices.
  // Blocks that multicast have different tiles, and read only their own sums.
  const u32 first_block = args.multicast_x ? ptx::cluster_ctarank() : 0;
  const int first = (threadIdx.x / kWarpSize * args.split_k + ptx::cluster_ctarank() - first_block) * kWarpSize + lane;
#pragma unroll 1
  for (int i = first; i < tile.tokens * kVectorsPerToken; i += kThreads * args.split_k) {
    float4 total = {};
#pragma unroll 2
    for (u32 block = first_block; block < first_block + args.split_k; ++block) {
      const u32 from = ptx::mapa(&shared.partials[0][i / kVectorsPerToken][i % kVectorsPerToken * 4], block);
#pragma unroll
      for (int slice = 0; slice < kTile.k_slices; ++slice)
        total = total + ptx::ld_shared_cluster_v4(from + slice * sizeof(shared.partials[0]));
    }
    store_output_x4<Arch>(args.matmul, tile, i / kVectorsPerToken, i % kVectorsPerToken * 4, total);
  }
}

}  // namespace kernlet::kernels::matmul_tiles
