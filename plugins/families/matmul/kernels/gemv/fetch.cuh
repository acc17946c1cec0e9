// One warp copies the steps of its slabs to shared memory, as they are stored. It needs only the format's sizes.
#pragma once

#include "plugins/families/matmul/kernels/gemv/work.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ const u8* aligned_down(const u8* at, u32 bytes) {
  return reinterpret_cast<const u8*>(reinterpret_cast<u64>(at) & ~u64{bytes - 1});  // NOLINT(performance-no-int-to-ptr)
}

// Walks over a warp's slabs and rounds in the mainloop's order. Within a round, moving on takes only a few additions.
template <class Arch>
class SlabFetcher {
 public:
  __device__ __forceinline__ SlabFetcher(const GemvArguments& args, const GemvWork& work, const WarpRounds& rounds)
      : args_(args),
        w_(args.matrices[work.matrix]),
        work_(work),
        rounds_(rounds),
        rounds_left_(rounds.live),
        slab_(work.slabs) {}

  // Without cp.async, the next slab waits in registers while the warp multiplies the one in its only stage.
  __device__ __forceinline__ void load_next() {
    if constexpr (!Arch::kAsyncCopy) {
      held_ = {};
      if (slab_ >= work_.slabs && !start_round()) return;
      if (w_.layout.scale_bytes != 0) fetch_scales(held_.words);
      const int chunks = slab_ < careful_slab_ ? own_chunks() : 0;
      for_each_row<4>(nullptr, [&, i = 0](u32 /*half*/, u32 /*row*/, u8* /*to*/, const u8* from) mutable {
#pragma unroll
        for (int line = 0; line < 2; ++line)
          ptx::ld_global_stream_if(held_.codes[i][line], from + 128 * line, chunks > 8 * line);
        ++i;
      });
    }
  }

  // After the last slab it commits empty groups, which keeps the count of cp_async_wait_group right.
  __device__ __forceinline__ void fetch_next(u8* stage) {
    if (slab_ < work_.slabs || (Arch::kAsyncCopy && start_round())) {
      if (slab_ < careful_slab_) {
        fetch_codes(stage);
      } else {
        fetch_last_codes(stage);
      }
      if (w_.layout.scale_bytes != 0) {
        ScaleWords& words = reinterpret_cast<ScaleWords*>(stage + args_.words_at)[threadIdx.x % kWarpSize];
        if constexpr (Arch::kAsyncCopy) {
          fetch_scales(words);
        } else {
          words = held_.words;
        }
      }
      codes_ += w_.slab_bytes;
      slab_ += args_.row_groups;
    }
    ptx::cp_async_commit_group<Arch>();
  }

 private:
  __device__ __forceinline__ bool start_round() {
    if (rounds_left_ == 0) return false;
    const u32 lane = threadIdx.x % kWarpSize;
    const SlabStep at = rounds_.first_slab(rounds_left_);
    rounds_left_ &= rounds_left_ - 1;
    slab_ = rounds_.group;
    codes_ = at.codes_of(args_, w_.layout, w_.halves[0], lane / 8) + lane % 8 * 16;
    const int last_row = static_cast<int>(at.row + (work_.slabs - slab_) * args_.slab_outputs * args_.row_step);
    const bool may_pass_end = last_row > w_.careful_row && at.step + 2 >= args_.row_steps;
    careful_slab_ = may_pass_end ? work_.slabs - 2 : work_.outputs >> (args_.has_gate ? 3 : 4);
    if (w_.layout.scale_bytes == 0) return true;
    groups_[0] = at.own_group(args_, w_.layout, w_.halves[0]);
    groups_[1] = at.own_group(args_, w_.layout, w_.halves[1]);
    has_columns_ = at.step * kStepColumns + static_cast<int>(lane % 4) * kKTileColumns < args_.columns;
    return true;
  }

  // Eight lanes copy 128 bytes of a row at a time.
  template <int kUnrolled, class Copy>
  __device__ __forceinline__ void for_each_row(u8* stage, Copy copy) const {
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 pitch = w_.layout.stage_pitch;
#pragma unroll kUnrolled
    for (u32 i = 0; i < 4; ++i) {
      copy(i / 2, i % 2 * 4 + lane / 8, stage + ((4 * i + lane / 8) * pitch + lane % 8 * 16),
           aligned_down(codes_ + i / 2 * w_.to_lower_half + i % 2 * w_.four_rows_bytes, 16));
    }
  }

  [[nodiscard]] __device__ __forceinline__ int own_chunks() const {
    return w_.layout.chunks - static_cast<int>(threadIdx.x % 8);
  }

  // Only formats of 8 bits have a third line, for which the registers have no room.
  __device__ __forceinline__ void fetch_codes(u8* stage) const
    requires(!Arch::kAsyncCopy)
  {
    const int chunks = own_chunks();
    uint4 third[4] = {};
    if (w_.layout.chunks > 16) {
      for_each_row<4>(stage, [&, i = 0](u32 /*half*/, u32 /*row*/, u8* /*to*/, const u8* from) mutable {
        ptx::ld_global_stream_if(third[i++], from + 256, chunks > 16);
      });
    }
    for_each_row<4>(stage, [&, i = 0](u32 /*half*/, u32 /*row*/, u8* to, const u8* /*from*/) mutable {
#pragma unroll
      for (int line = 0; line < 3; ++line) {
        if (chunks > 8 * line) reinterpret_cast<uint4*>(to)[8 * line] = line < 2 ? held_.codes[i][line % 2] : third[i];
      }
      ++i;
    });
  }

  __device__ __forceinline__ void fetch_codes(u8* stage) const
    requires(Arch::kAsyncCopy)
  {
    const int chunks = own_chunks();
    for_each_row<4>(stage, [&](u32 /*half*/, u32 /*row*/, u8* to, const u8* from) {
      ptx::cp_async_lines_once<Arch, 2>(to, from, chunks);
    });
    if (w_.layout.chunks <= 16) return;
    for_each_row<4>(stage, [&](u32 /*half*/, u32 /*row*/, u8* to, const u8* from) {
      ptx::cp_async_lines_once<Arch, 1>(to + 256, from + 256, chunks - 16);
    });
  }

  // For a slab that lacks some rows, or whose chunks may pass the end of the weights.
  __device__ __forceinline__ void fetch_last_codes(u8* stage) const {
    for_each_row<1>(stage, [&](u32 half, u32 row, u8* to, const u8* from) {
      const u8* end = w_.halves[half].codes + u64{w_.halves[half].rows} * w_.layout.pitch;
      const int wanted = has_row(half, row) ? 16 * own_chunks() : 0;
      const auto bytes = static_cast<int>(lesser<i64>(end - from, wanted));
      ptx::cp_async_lines_once<Arch, 3>(to, from, bytes >> 4);
      if (bytes > 0 && bytes % 128 < 16 && bytes % 16 != 0)
        ptx::copy_tail_bytes(to + bytes / 16 * 16, from + bytes / 16 * 16, bytes % 16);
    });
  }

  __device__ __forceinline__ void fetch_scales(ScaleWords& words) {
    const u32 lane = threadIdx.x % kWarpSize;
    const auto copy = [&](u32* to, const u8* GemvHalf::* part, u32 bytes) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        ptx::cp_async_ca_4<Arch>(to + half, w_.halves[half].*part + (groups_[half] * bytes & ~3U),
                                 has_columns_ && has_row(half, lane / 4));
      }
    };
    copy(words.scales, &GemvHalf::scales, w_.layout.scale_bytes);
    if (w_.layout.has_zeros) copy(words.zeros, &GemvHalf::extras, 1);
    for (u32& group : groups_) group += w_.slab_groups;
  }

  [[nodiscard]] __device__ __forceinline__ bool has_row(u32 half, u32 row) const {
    return slab_ * args_.slab_outputs + half * (args_.slab_outputs - kHalfRows) + row < static_cast<u32>(work_.outputs);
  }

  const GemvArguments& args_;
  const GemvMatrix& w_;
  const GemvWork& work_;
  const WarpRounds& rounds_;
  u32 rounds_left_;  // Those that have not started.
  int slab_;

  // `start_round` sets these.
  const u8* codes_ = nullptr;  // The lane's first chunk of the slab.
  int careful_slab_ = 0;       // The first that needs fetch_last_codes.
  u32 groups_[2] = {};
  bool has_columns_ = false;

  struct Held {
    uint4 codes[4][2];
    ScaleWords words;
  } held_ = {};
};

}  // namespace kernlet::kernels
