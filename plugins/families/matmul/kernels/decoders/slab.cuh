// Sixteen rows of weights on their way to shared memory, as they are stored.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// A slab's step in shared memory. Past the end of a row lie zeros, or for unaligned rows any bytes.
template <class Format>
struct StoredStep {
  using Layout = DecoderLayout<Format>;

  const u8* rows;
  u32 pitch;
  u32 offset;  // Of row 0 in global memory, and the pitch there. Only their low four bits matter.
  u32 stored_pitch;

  [[nodiscard]] __device__ __forceinline__ const u8* row(int index) const {
    return rows + index * pitch + (Layout::kAligned ? 0 : (offset + index * stored_pitch) % 16);
  }
  // The lane's upper or lower row of an mma. The stored pitch is even, so eight rows on the offset is the same.
  [[nodiscard]] __device__ __forceinline__ const u8* own_row(int half) const {
    return row(ptx::lane_index() / 4) + half * 8 * pitch;
  }
  // For swizzled rows.
  [[nodiscard]] __device__ __forceinline__ const uint4* piece(int row, int index) const {
    return reinterpret_cast<const uint4*>(rows + ((row * kKTileBytes + row % 8 * 16) ^ (index * 16)));
  }
};

template <class Arch, class Format>
class Slab {
  using Layout = DecoderLayout<Format>;
  using Stage = typename Layout::Stage;
  // Eight lanes copy 128 bytes of a row. If one or two pieces are left, two lanes take them.
  static constexpr int kWideRounds = (Layout::kPieces + 5) / 8;
  static constexpr bool kHasRest = Layout::kPieces > 8 * kWideRounds;

 public:
  // The loads of a step, where there is no asynchronous copy.
  struct Held {
    uint4 pieces[4 * kWideRounds + (kHasRest ? 1 : 0)];
  };

  // `rows` may be more than a slab has, or none.
  __device__ __forceinline__ Slab(const MatmulArguments& a, i64 first_row, int rows)
      : pitch_(static_cast<u32>(a.w_pitch)) {
    const u8* first = a.w.part<u8>(kCodes) + first_row * a.w_pitch;
    offset_ = Layout::kAligned ? 0 : static_cast<u32>(reinterpret_cast<u64>(first) % 16);
    base_ = first - offset_;
    end_ = rows > 0 ? offset_ + lesser(rows, kMmaRows) * pitch_ : 0;
    if constexpr (!Layout::kAligned) {  // Only the matrix's last piece need be a short one.
      const i64 left = offset_ + (a.w.rows - first_row) * a.w_pitch;
      end_ = static_cast<u32>(lesser<i64>(round_up(end_, 16U), greater<i64>(left, 0)));
    }
    ptx::keep_in_register(base_);
  }

  __device__ __forceinline__ void fetch(Stage& stage, int step, Held& held) const {
    for_each_piece([&](int index, int row, int piece) {
      const u32 along = step * Layout::kStepBytes + piece * 16;
      const u32 at = (offset_ + row * pitch_ + along) & (Layout::kAligned ? ~0U : ~15U);
      uint4* to = place_of(stage, row, piece);
      if constexpr (Layout::kAligned) {
        const bool inside = at < end_ && along < pitch_;
        if constexpr (Arch::kAsyncCopy) {
          ptx::cp_async_cg_16<Arch>(to, base_ + at, inside);
        } else {
          held.pieces[index] = ptx::ld_global_v4_or_zero(base_ + at, inside);
        }
      } else if constexpr (const int bytes = min(max(static_cast<int>(end_ - at), 0), 16); Arch::kAsyncCopy) {
        if (bytes % 16 == 0) {
          ptx::cp_async_cg_16<Arch>(to, base_ + at, bytes != 0);
        } else {
          ptx::copy_tail_bytes(to, base_ + at, bytes);
        }
      } else {
        held.pieces[index] = ptx::load_up_to_16(base_ + at, bytes);
      }
    });
  }

  // After the fetch has been waited for.
  __device__ __forceinline__ void land(Stage& stage, const Held& held) const {
    if constexpr (!Arch::kAsyncCopy) {
      for_each_piece([&](int index, int row, int piece) { *place_of(stage, row, piece) = held.pieces[index]; });
    }
  }

  [[nodiscard]] __device__ __forceinline__ StoredStep<Format> stored(const Stage& stage, int step) const {
    return {stage.bytes, Layout::kPitch, offset_ + step * Layout::kStepBytes, pitch_};
  }

 private:
  static __device__ __forceinline__ uint4* place_of(Stage& stage, int row, int piece) {
    return reinterpret_cast<uint4*>(stage.bytes + row * Layout::kPitch) +
           (Layout::kSwizzled ? piece ^ (row % 8) : piece);
  }

  template <class Visitor>
  static __device__ __forceinline__ void for_each_piece(const Visitor& visit) {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int index = 0; index < 4 * kWideRounds; ++index) {
      const int first = index % kWideRounds * 8;
      if (first + 8 <= Layout::kPieces || first + lane % 8 < Layout::kPieces)
        visit(index, index / kWideRounds * 4 + lane / 8, first + lane % 8);
    }
    if constexpr (constexpr int kFirst = 8 * kWideRounds; kHasRest) {
      if (kFirst + lane % 2 < Layout::kPieces) visit(4 * kWideRounds, lane / 2, kFirst + lane % 2);
    }
  }

  const u8* base_;  // The piece that the first row starts in.
  u32 offset_;
  u32 pitch_;
  u32 end_;
};

}  // namespace kernlet::kernels
