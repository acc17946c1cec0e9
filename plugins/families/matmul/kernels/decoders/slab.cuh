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

// One warp loads the slabs of some rows, by cp.async or through registers.
template <class Arch, class Format>
class SlabLoader {
  using Layout = DecoderLayout<Format>;
  using Stage = typename Layout::Stage;
  // In a wide round, each eight lanes copy 128 bytes of a row, so four rounds cover 16 rows. If one or two chunks of
  // each row are left, a last round gives each row two lanes.
  static constexpr int kWideRounds = (Layout::kChunks + 5) / 8;
  static constexpr bool kHasRest = Layout::kChunks > 8 * kWideRounds;

 public:
  // These hold a step between `fetch` and `store`.
  struct Registers {
    uint4 chunks[4 * kWideRounds + (kHasRest ? 1 : 0)];
  };

  // `rows` may be 0 or less.
  __device__ __forceinline__ SlabLoader(const MatmulArguments& args, i64 first_row, int rows)
      : pitch_(static_cast<u32>(args.w_pitch)) {
    const u8* first = args.w.part<u8>(kCodes) + first_row * args.w_pitch;
    offset_ = Layout::kAligned ? 0 : static_cast<u32>(reinterpret_cast<u64>(first) % 16);
    base_ = first - offset_;
    end_ = rows > 0 ? offset_ + rows * pitch_ : 0;
    if constexpr (!Layout::kAligned) {  // Whole chunks are copied, except at the end of the matrix.
      const i64 left = offset_ + (args.w.rows - first_row) * args.w_pitch;
      end_ = static_cast<u32>(lesser<i64>(round_up(end_, 16U) + Layout::kPitch + 16, greater<i64>(left, 0)));
    }
    ptx::keep_in_register(base_);
    ptx::keep_in_register(lane_from_ += offset_);
    ptx::keep_in_register(lane_to_);
  }

  // These two fetch the slab from `first_row` on, and have no branch. They leave a chunk that the matrix ends in to
  // `mend`. Outside the matrix the registers keep the row's earlier codes, which do as well as zeros.
  template <bool kIsReadOnce>
  __device__ __forceinline__ void fetch(Registers& registers, int first_row, int step, bool is_wanted) const {
    for_each_source(first_row, step, is_wanted, [&](int index, u32 /*to*/, const u8* from, bool is_inside) {
      ptx::ld_global_stream_if<kIsReadOnce && Arch::kAsyncCopy>(registers.chunks[index], from, is_inside);
    });
  }
  template <bool kIsReadOnce>
  __device__ __forceinline__ void fetch(Stage& stage, int first_row, int step, bool is_wanted) const {
    for_each_source(first_row, step, is_wanted, [&](int /*index*/, u32 to, const u8* from, bool is_inside) {
      auto* chunk = reinterpret_cast<uint4*>(stage.bytes + to);
      if (kIsReadOnce) return ptx::cp_async_16_once<Arch>(chunk, from, is_inside);
      ptx::cp_async_cg_16<Arch>(chunk, from, is_inside);
    });
  }

  __device__ __forceinline__ void store(Stage& stage, const Registers& registers) const {
    for_each_source(0, 0, true, [&](int index, u32 to, const u8* /*from*/, bool /*is_inside*/) {
      *reinterpret_cast<uint4*>(stage.bytes + to) = registers.chunks[index];
    });
  }

  // Completes the slabs of `rows` rows, once this lane's copies of them have. The warp must then synchronize.
  __device__ __forceinline__ void mend(Stage* slabs, int first_row, int rows, int step) const {
    if (Layout::kAligned || end_ % 16 == 0) return;
    __syncwarp();
    const int row = ptx::lane_index();
    const u32 chunk = (end_ - offset_of(first_row + row, step, 0)) / 16;
    if (row < rows && chunk < Layout::kChunks)
      ptx::copy_tail_bytes(chunk_at(slabs[row / kMmaRows], row % kMmaRows, chunk), base_ + (end_ & ~15U), end_ % 16);
  }

  [[nodiscard]] __device__ __forceinline__ PackedStep<Format> packed(const Stage& stage, int step) const {
    return {stage.bytes, Layout::kPitch, offset_ + step * Layout::kStepBytes, pitch_};
  }

 private:
  [[nodiscard]] __device__ __forceinline__ u32 offset_of(int row, int step, int chunk) const {
    return (offset_ + step * Layout::kStepBytes + row * pitch_ + chunk * 16) & (Layout::kAligned ? ~0U : ~15U);
  }
  // Past the end of an aligned row a decoder expects zeros.
  [[nodiscard]] __device__ __forceinline__ int chunks_in(int step) const {
    return static_cast<int>(pitch_ - step * Layout::kStepBytes) / 16;
  }

  static __device__ __forceinline__ u32 place_of(int row, int chunk) {
    return row * Layout::kPitch + (Layout::kSwizzled ? chunk ^ (row % 8) : chunk) * 16;
  }
  static __device__ __forceinline__ uint4* chunk_at(Stage& stage, int row, int chunk) {
    return reinterpret_cast<uint4*>(stage.bytes + place_of(row, chunk));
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

  // Calls visit(index, to, from, is_inside) for this lane's chunks. In the wide rounds all follow from the first.
  template <class Visitor>
  __device__ __forceinline__ void for_each_source(int first_row, int step, bool is_wanted, const Visitor& visit) const {
    const u32 end = is_wanted ? end_ & ~15U : 0;
    const int chunks = chunks_in(step);
    for_each_chunk([&](int index, int row, int chunk) {
      const int below = index / kWideRounds * 4;
      const int along = index % kWideRounds * 128;
      const bool is_wide = index < 4 * kWideRounds;
      const u32 at = is_wide ? (lane_from_ + step * Layout::kStepBytes + (first_row + below) * pitch_ + along) &
                                   (Layout::kAligned ? ~0U : ~15U)
                             : offset_of(first_row + row, step, chunk);
      const u32 to = is_wide ? (lane_to_ ^ (Layout::kSwizzled ? below % 8 * 16 : 0)) + below * Layout::kPitch + along
                             : place_of(row, chunk);
      const bool may_pass_row = Layout::kAligned && Format::kRules.column_multiple < kStepColumns;
      visit(index, to, base_ + at, at < (may_pass_row && chunk >= chunks ? 0 : end));
    });
  }

  const u8* base_;  // The chunk that the first row starts in.
  u32 offset_;      // The first row's offset in that chunk.
  u32 pitch_;
  u32 end_;  // The bytes from `base_` on that may be read.
  // The lane's first chunk of a slab: from `base_`, and in a stage.
  u32 lane_from_ = ptx::lane_index() / 8 * pitch_ + ptx::lane_index() % 8 * 16;
  u32 lane_to_ = place_of(ptx::lane_index() / 8, ptx::lane_index() % 8);
};

}  // namespace kernlet::kernels
