// Copies boxes of a matrix to shared memory with all of a block's threads: by cp.async where there is one, and
// otherwise through registers, which are loaded before a stage is multiplied and stored after.
#pragma once

#include "plugins/families/matmul/kernels/warp_tiles_layout.hpp"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

template <class Arch, int kThreads, class Box>
class BoxCopier {
  static constexpr int kRows = sizeof(Box::pieces) / 16 / Box::kPieces;
  static constexpr int kRowsAtOnce = kThreads / Box::kPieces;
  static constexpr int kRounds = divide_up(kRows, kRowsAtOnce);

 public:
  struct Held {
    uint4 pieces[kRounds];
  };

  // Of the matrix from `first` on, only `rows` and `bytes` exist. The rest is copied as zeros.
  __device__ __forceinline__ BoxCopier(const void* first, i64 pitch, int rows, int bytes)
      : from_(static_cast<const u8*>(first) + row() * pitch + piece() * 16),
        pitch_(pitch),
        rows_(rows - row()),
        bytes_(bytes - piece() * 16) {}

  __device__ __forceinline__ void start(Box& box, int first_row, int first_byte, Held& held) const {
    const int length = min(max(bytes_ - first_byte, 0), 16);
    const int short_row = length % 16 != 0 ? rows_ - 1 : -1;  // The allocation may end inside its piece.
    for_each_round([&](int round, int place) {
      const int own = first_row + round * kRowsAtOnce;
      const u8* from = from_ + own * pitch_ + first_byte;
      if constexpr (Arch::kAsyncCopy) {
        if (own != short_row) ptx::cp_async_cg_partial(box.pieces[place], from, own < rows_ ? length : 0);
      } else {
        held.pieces[round] = ptx::load_up_to_16(from, own < rows_ ? length : 0);
      }
    });
    const int down = short_row - first_row;
    if (Arch::kAsyncCopy && down >= 0 && down % kRowsAtOnce == 0 && row() + down < kRows) {
      ptx::copy_tail_bytes(box.pieces[Box::place_of(row() + down, piece())], from_ + short_row * pitch_ + first_byte,
                           length);
    }
  }

  __device__ __forceinline__ void land(Box& box, const Held& held) const {
    if constexpr (!Arch::kAsyncCopy)
      for_each_round([&](int round, int place) { *reinterpret_cast<uint4*>(box.pieces[place]) = held.pieces[round]; });
  }

 private:
  static __device__ __forceinline__ int row() { return threadIdx.x / Box::kPieces; }
  static __device__ __forceinline__ int piece() { return threadIdx.x % Box::kPieces; }

  template <class Visitor>
  static __device__ __forceinline__ void for_each_round(const Visitor& visit) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int own = row() + round * kRowsAtOnce;
      if (kRows % kRowsAtOnce == 0 || own < kRows) visit(round, Box::place_of(own, piece()));
    }
  }

  const u8* from_;
  i64 pitch_;
  int rows_;
  int bytes_;
};

}  // namespace kernlet::kernels
