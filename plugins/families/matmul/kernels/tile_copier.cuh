// Copies tiles of a matrix to shared memory with all of a block's threads. Without cp.async the copy goes through
// registers: `fetch` loads them before a stage is multiplied, and `store` writes them after.
#pragma once

#include "plugins/families/matmul/kernels/warp_tiles_layout.hpp"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

template <class Arch, int kThreads, class SharedTile>
class TileCopier {
  static constexpr int kRows = sizeof(SharedTile::chunks) / 16 / SharedTile::kChunks;
  static constexpr int kRowsAtOnce = kThreads / SharedTile::kChunks;
  static constexpr int kRounds = divide_up(kRows, kRowsAtOnce);

 public:
  struct Registers {
    uint4 chunks[kRounds];
  };

  // The matrix starts at `first`, and has `rows` rows of `bytes` bytes. Whatever lies outside is copied as zeros.
  __device__ __forceinline__ TileCopier(const void* first, i64 pitch, int rows, int bytes)
      : from_(static_cast<const u8*>(first) + row() * pitch + chunk() * 16),
        pitch_(pitch),
        rows_(rows - row()),
        bytes_(bytes - chunk() * 16) {}

  __device__ __forceinline__ void fetch(SharedTile& tile, int first_row, int first_byte, Registers& registers) const {
    const int length = min(max(bytes_ - first_byte, 0), 16);
    // The allocation may end inside the last row's last chunk, which cp.async therefore must not read.
    const int short_row = length % 16 != 0 ? rows_ - 1 : -1;
    for_each_round([&](int round, int index) {
      const int own_row = first_row + round * kRowsAtOnce;
      const u8* from = from_ + own_row * pitch_ + first_byte;
      if constexpr (Arch::kAsyncCopy) {
        if (own_row != short_row) ptx::cp_async_cg_partial(tile.chunks[index], from, own_row < rows_ ? length : 0);
      } else {
        registers.chunks[round] = ptx::load_up_to_16(from, own_row < rows_ ? length : 0);
      }
    });
    const int down = short_row - first_row;
    if (Arch::kAsyncCopy && down >= 0 && down % kRowsAtOnce == 0 && row() + down < kRows) {
      ptx::copy_tail_bytes(tile.chunks[SharedTile::swizzle(row() + down, chunk())],
                           from_ + short_row * pitch_ + first_byte, length);
    }
  }

  __device__ __forceinline__ void store(SharedTile& tile, const Registers& registers) const {
    if constexpr (!Arch::kAsyncCopy)
      for_each_round(
          [&](int round, int index) { *reinterpret_cast<uint4*>(tile.chunks[index]) = registers.chunks[round]; });
  }

 private:
  static __device__ __forceinline__ int row() { return threadIdx.x / SharedTile::kChunks; }
  static __device__ __forceinline__ int chunk() { return threadIdx.x % SharedTile::kChunks; }

  template <class Visitor>
  static __device__ __forceinline__ void for_each_round(const Visitor& visit) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int own_row = row() + round * kRowsAtOnce;
      if (kRows % kRowsAtOnce == 0 || own_row < kRows) visit(round, SharedTile::swizzle(own_row, chunk()));
    }
  }

  const u8* from_;
  i64 pitch_;
  int rows_;
  int bytes_;
};

}  // namespace kernlet::kernels
