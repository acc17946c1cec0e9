// A slab is 16 rows of weights. This file loads one to shared memory, still packed, and addresses it there.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// One step of a packed slab in shared memory. Past the end of a row lie zeros, or for unaligned rows any bytes.
template <class Format>
struct PackedStep {
  using Layout = DecoderLayout<Format>;

  const u8* rows;
  u32 pitch;
  // Row 0's address and the pitch in global memory. Only their low four bits matter.
  u32 offset;
  u32 global_pitch;

  [[nodiscard]] __device__ __forceinline__ const u8* row(int index) const {
    return rows + index * pitch + (Layout::kAligned ? 0 : (offset + index * global_pitch) % 16);
  }
  // The lane's upper or lower row of a fragment. With an even global pitch, rows 8 apart share an offset.
  [[nodiscard]] __device__ __forceinline__ const u8* own_row(int half) const {
    return row(ptx::lane_index() / 4) + half * 8 * pitch;
  }
  // A chunk of a swizzled row.
  [[nodiscard]] __device__ __forceinline__ const uint4* chunk(int row, int index) const {
    return reinterpret_cast<const uint4*>(rows + ((row * kKTileBytes + row % 8 * 16) ^ (index * 16)));
  }
};

// One warp loads a slab by cp.async, or on Turing through registers. With kManySlabs it serves a block's rows.
template <class Arch, class Format, bool kManySlabs = false>
class SlabLoader {
  using Layout = DecoderLayout<Format>;
  using Stage = typename Layout::Stage;
  // In a wide round, each eight lanes copy 128 bytes of a row, so four rounds cover 16 rows. If one or two chunks of
  // each row are left, a last round gives each row two lanes.
  static constexpr int kWideRounds = (Layout::kChunks + 5) / 8;
  static constexpr bool kHasRest = Layout::kChunks > 8 * kWideRounds;

 public:
  // Without cp.async, these registers hold a step between `fetch` and `store`.
  struct Registers {
    uint4 chunks[4 * kWideRounds + (kHasRest ? 1 : 0)];
  };

  // `rows` may exceed 16, or be 0 or less.
  __device__ __forceinline__ SlabLoader(const MatmulArguments& args, i64 first_row, int rows)
      : pitch_(static_cast<u32>(args.w_pitch)) {
    const u8* first = args.w.part<u8>(kCodes) + first_row * args.w_pitch;
    offset_ = Layout::kAligned ? 0 : static_cast<u32>(reinterpret_cast<u64>(first) % 16);
    base_ = first - offset_;
    end_ = rows > 0 ? offset_ + (kManySlabs ? rows : lesser(rows, kMmaRows)) * pitch_ : 0;
    if constexpr (!Layout::kAligned) {  // Whole chunks are copied, except at the end of the matrix.
      const i64 left = offset_ + (args.w.rows - first_row) * args.w_pitch;
      end_ = static_cast<u32>(
          lesser<i64>(round_up(end_, 16U) + (kManySlabs ? Layout::kPitch + 16 : 0), greater<i64>(left, 0)));
    }
    ptx::keep_in_register(base_);
  }

  __device__ __forceinline__ void fetch(Stage& stage, int step, Registers& registers) const {
    for_each_chunk([&](int index, int row, int chunk) {
      const u32 along = step * Layout::kStepBytes + chunk * 16;
      const u32 at = (offset_ + row * pitch_ + along) & (Layout::kAligned ? ~0U : ~15U);
      uint4* to = chunk_at(stage, row, chunk);
      if constexpr (Layout::kAligned) {
        const bool inside = at < end_ && along < pitch_;
        if constexpr (Arch::kAsyncCopy) {
          ptx::cp_async_cg_16<Arch>(to, base_ + at, inside);
        } else {
          registers.chunks[index] = ptx::ld_global_v4_or_zero(base_ + at, inside);
        }
      } else if constexpr (const int bytes = min(max(static_cast<int>(end_ - at), 0), 16); Arch::kAsyncCopy) {
        if (bytes % 16 == 0) {
          ptx::cp_async_cg_16<Arch>(to, base_ + at, bytes != 0);
        } else {
          ptx::copy_tail_bytes(to, base_ + at, bytes);
        }
      } else {
        registers.chunks[index] = ptx::load_up_to_16(base_ + at, bytes);
      }
    });
  }

  // Fetches the slab from `first_row` on, which nothing else reads.
  __device__ __forceinline__ void fetch_async(Stage& stage, int first_row, int step) const {
    const u32 first = offset_ + first_row * pitch_ + step * Layout::kStepBytes;
    const auto offset_of = [&](int row, int chunk) {
      return (first + row * pitch_ + chunk * 16) & (Layout::kAligned ? ~0U : ~15U);
    };
    // Past the end of an aligned row a decoder expects zeros.
    const int chunks = Layout::kAligned ? static_cast<int>(pitch_ - step * Layout::kStepBytes) / 16 : Layout::kChunks;
    if (Layout::kAligned || offset_of(kMmaRows - 1, Layout::kChunks) <= end_) {
      for_each_chunk([&](int /*index*/, int row, int chunk) {
        const u32 at = offset_of(row, chunk);
        ptx::cp_async_16_once<Arch>(chunk_at(stage, row, chunk), base_ + at,
                                    !Layout::kAligned || (at < end_ && chunk < chunks));
      });
      return;
    }
    const int row = ptx::lane_index() % kMmaRows;
#pragma unroll 1
    for (int chunk = ptx::lane_index() / kMmaRows; chunk < Layout::kChunks; chunk += 2) {
      const u32 at = offset_of(row, chunk);
      const int bytes = min(max(static_cast<int>(end_ - at), 0), 16);
      if (bytes % 16 == 0) {
        ptx::cp_async_16_once<Arch>(chunk_at(stage, row, chunk), base_ + at, bytes != 0);
      } else {
        ptx::copy_tail_bytes(chunk_at(stage, row, chunk), base_ + at, bytes);
      }
    }
  }

  // Completes a fetch that went through registers.
  __device__ __forceinline__ void store(Stage& stage, const Registers& registers) const {
    if constexpr (!Arch::kAsyncCopy) {
      for_each_chunk([&](int index, int row, int chunk) { *chunk_at(stage, row, chunk) = registers.chunks[index]; });
    }
  }

  [[nodiscard]] __device__ __forceinline__ PackedStep<Format> packed(const Stage& stage, int step) const {
    return {stage.bytes, Layout::kPitch, offset_ + step * Layout::kStepBytes, pitch_};
  }

 private:
  static __device__ __forceinline__ uint4* chunk_at(Stage& stage, int row, int chunk) {
    return reinterpret_cast<uint4*>(stage.bytes + row * Layout::kPitch) +
           (Layout::kSwizzled ? chunk ^ (row % 8) : chunk);
  }

  template <class Visitor>
  static __device__ __forceinline__ void for_each_chunk(const Visitor& visit) {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int index = 0; index < 4 * kWideRounds; ++index) {
      const int first = index % kWideRounds * 8;
      if (first + 8 <= Layout::kChunks || first + lane % 8 < Layout::kChunks)
        visit(index, index / kWideRounds * 4 + lane / 8, first + lane % 8);
    }
    if constexpr (constexpr int kFirst = 8 * kWideRounds; kHasRest) {
      if (kFirst + lane % 2 < Layout::kChunks) visit(4 * kWideRounds, lane / 2, kFirst + lane % 2);
    }
  }

  const u8* base_;  // The chunk that the first row starts in.
  u32 offset_;      // The first row's offset in that chunk.
  u32 pitch_;
  u32 end_;  // The bytes from `base_` on that may be read.
};

}  // namespace kernlet::kernels
