// Copies a matrix to shared memory, one tile after another along K, with kThreads neighbouring threads. It has no
// branch, so that its instructions can go between a mainloop's mmas. Without cp.async the copy goes through registers:
// `fetch` loads them before a stage is multiplied, and `store` writes them after.
#pragma once

#include "plugins/families/matmul/kernels/warp_tiles_layout.hpp"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// A matrix from some tile on. Whatever lies outside it is copied as zeros.
struct CopiedMatrix {
  const u8* first;
  u32 pitch;
  int rows;
  int bytes;

  [[nodiscard]] __device__ __forceinline__ CopiedMatrix from(int row, int byte) const {
    return {first + i64{row} * pitch + byte, pitch, rows - row, bytes - byte};
  }
};

// A lane's row and chunk of a shared tile, for ldmatrix. Other places are a constant away, or an XOR with one.
template <class SharedTile>
class LaneAddress {
 public:
  __device__ __forceinline__ LaneAddress(const SharedTile& stages, int row, int chunk)
      : address_(ptx::cvta_to_shared(stages.chunks[SharedTile::swizzle(row, chunk)])) {
    ptx::keep_in_register(address_);
  }

  // `rows` is a multiple of 8, and `chunks` shares no bit with the lane's own chunk.
  [[nodiscard]] __device__ __forceinline__ u32 at(u32 offset, int rows, int chunks) const {
    return ((address_ + offset) ^ chunks % 8 * 16) + (rows * SharedTile::kChunks + chunks / 8 * 8) * 16;
  }

 private:
  u32 address_;
};

// With kGoesDown the tiles lie below each other, and otherwise side by side.
template <class Arch, int kThreads, class SharedTile, bool kGoesDown = false>
class TileCopier {
  static constexpr int kChunks = SharedTile::kChunks;
  static constexpr int kRows = sizeof(SharedTile::chunks) / 16 / kChunks;
  static constexpr int kRowsAtOnce = kThreads / kChunks;
  static constexpr int kRounds = divide_up(kRows, kRowsAtOnce);

 public:
  // `stages` is the first of the shared tiles that it fills.
  __device__ __forceinline__ TileCopier(const CopiedMatrix& matrix, SharedTile& stages)
      : own_(matrix.from(row(), chunk() * 16)),
        to_(ptx::cvta_to_shared(stages.chunks[SharedTile::swizzle(row(), chunk())])) {
    ptx::keep_in_register(to_);
    ptx::keep_in_register(own_.first);
    ptx::keep_in_register(reinterpret_cast<u32&>(own_.rows));
  }

  // Starts to copy the next tile to `offset` bytes after the first stage, and moves on by `distance` rows or bytes. A
  // chunk that a row ends in is left to `mend` in the last tile, where the allocation may end in it too. Before that
  // only the transposed weights have those, and whatever follows them reaches no output.
  __device__ __forceinline__ void fetch(u32 offset, int distance) {
    const bool is_whole = own_.bytes >= 16 || (kGoesDown && own_.bytes > 0 && own_.rows + row() > kRows);
    const int rows = is_whole ? own_.rows : 0;
    for_each_round(offset, [&](int round, u32 to) {
      const u8* from = own_.first + u64{own_.pitch} * (round * kRowsAtOnce);
      if constexpr (Arch::kAsyncCopy) {
        ptx::cp_async_cg_16(to, from, round * kRowsAtOnce < rows);
      } else {
        chunks_[round] = ptx::ld_global_v4_or_zero(from, round * kRowsAtOnce < rows);
      }
    });
    own_ = own_.from(kGoesDown ? distance : 0, kGoesDown ? 0 : distance);
  }

  __device__ __forceinline__ void store(u32 offset) const {
    if constexpr (!Arch::kAsyncCopy)
      for_each_round(offset, [&](int round, u32 to) { ptx::st_shared_v4(to, chunks_[round]); });
  }

  // Completes the last tile, once this thread's copies of it have. `matrix` starts at that tile.
  static __device__ __forceinline__ void mend(const CopiedMatrix& matrix, SharedTile& tile) {
    if (matrix.bytes % 16 == 0 || chunk() != matrix.bytes / 16) return;
#pragma unroll 1
    for (int own = row(); own < min(matrix.rows, kRows); own += kRowsAtOnce) {
      ptx::copy_tail_bytes(tile.chunks[SharedTile::swizzle(own, chunk())], matrix.from(own, chunk() * 16).first,
                           matrix.bytes % 16);
    }
  }

 private:
  static __device__ __forceinline__ int row() { return threadIdx.x % kThreads / kChunks; }
  static __device__ __forceinline__ int chunk() { return threadIdx.x % kChunks; }

  // A thread's first row is below kRowsAtOnce, so the swizzle of a later one is that of the first XOR a constant.
  template <class Visitor>
  __device__ __forceinline__ void for_each_round(u32 offset, const Visitor& visit) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int below = round * kRowsAtOnce;
      if (kRows % kRowsAtOnce == 0 || row() + below < kRows)
        visit(round, ((to_ + offset) ^ SharedTile::swizzle(below, 0) % kChunks * 16) + below * kChunks * 16);
    }
  }

  CopiedMatrix own_;  // From this thread's first chunk of the next tile on.
  u32 to_;
  uint4 chunks_[kRounds];
};

}  // namespace kernlet::kernels
