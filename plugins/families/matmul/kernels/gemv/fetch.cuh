// One warp copies the steps of its slabs to shared memory, as they are stored. It needs only the format's sizes.
#pragma once

#include "plugins/families/matmul/kernels/gemv/work.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// What a lane must remember of a fetch until it unpacks the stage.
struct Fetched {
  u32 fields;

  static __device__ __forceinline__ Fetched of(const u8* codes, u32 group) {
    return {static_cast<u32>(reinterpret_cast<u64>(codes)) % 16 + 16 * group};
  }
  // The bytes by which a row's codes start after a chunk.
  [[nodiscard]] __device__ __forceinline__ u32 offset(const GemvLayout& w, u32 row) const {
    return (fields + row * w.pitch) % 16;
  }
  // The low bits of the index of the lane's first group. They are the same for both its rows.
  [[nodiscard]] __device__ __forceinline__ u32 group() const { return fields / 16; }
};

__device__ __forceinline__ const u8* aligned_down(const u8* at, u32 bytes) {
  return reinterpret_cast<const u8*>(reinterpret_cast<u64>(at) & ~u64{bytes - 1});  // NOLINT(performance-no-int-to-ptr)
}

// Walks over a warp's steps in the mainloop's order. Within one expert's slab, moving on takes only a few additions.
template <class Arch>
class SlabFetcher {
 public:
  __device__ __forceinline__ SlabFetcher(const GemvArguments& args, const GemvWork& work, int slab, int slice)
      : args_(args),
        work_(work),
        w_(args.matrices[work.matrix].layout),
        slab_(slab),
        slice_(slice),
        steps_before_(slice - row_step_) {}

  // After the last step it copies nothing.
  __device__ __forceinline__ Fetched fetch_next(u8* stage) {
    if (!is_in_row() && !seek()) return {};
    if (room_ >= 0) {
      fetch_codes<1>(stage, w_.chunks, w_.stage_pitch);
    } else {
      fetch_last_codes(stage);
    }
    return finish_fetch(stage, w_.scale_bytes != 0, w_.step_bytes);
  }

  // Whether the next step is simply further along the same rows.
  [[nodiscard]] __device__ __forceinline__ bool goes_on() const { return is_in_row() && room_ >= 0; }

  // fetch_next for such a step, with the sizes known when compiling.
  template <class Format>
  __device__ __forceinline__ Fetched fetch_on(u8* stage) {
    static_assert(kGemvChunks<Format> <= 20, "fetch_codes makes two rounds of each kind");
    fetch_codes<gemv_alignment<Format>()>(stage, kGemvChunks<Format>, stage_pitch_for(kGemvChunks<Format>));
    return finish_fetch(stage, !BlocksOfGguf<Format>, step_bytes<Format>());
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool is_in_row() const { return row_step_ < args_.row_steps; }

  __device__ __forceinline__ Fetched finish_fetch(u8* stage, bool has_scales_apart, u32 step_bytes) {
    const Fetched fetched = Fetched::of(codes_, has_scales_apart ? fetch_scales(stage) : 0);
    const u32 stride = args_.k_slices * step_bytes;
    codes_ += stride;
    room_ -= static_cast<int>(stride);
    row_step_ += args_.k_slices;
    return fetched;
  }

  // Enters the next expert or slab. False if there is none.
  __device__ __forceinline__ bool seek() {
    const int steps = work_.experts * args_.row_steps;
    int step = steps_before_ + row_step_;
    if (step >= steps) {
      step = slice_;
      slab_ += args_.pass_slabs;
    }
    if (slab_ >= work_.slabs || slice_ >= steps) return false;
    const int second = slab_ >= work_.matrix_slabs ? 1 : 0;
    const int row = (slab_ - second * work_.matrix_slabs) * kMmaRows;
    const GemvWork::Position at = work_.position_of(args_, step);
    matrix_ = work_.matrix + second;
    const GemvMatrix& w = args_.matrices[matrix_];
    const u32 first_row = at.expert * w.expert_rows + w.first_row + work_.first_row(args_) + row;
    row_step_ = at.step;
    steps_before_ = step - at.step;
    rows_ = min(work_.rows - row, kMmaRows);
    codes_ = w.codes + (u64{first_row} * w_.pitch + at.step * w_.step_bytes);
    room_ = static_cast<int>(lesser<i64>(w.codes_end - codes_, 1 << 30)) - ((rows_ - 1) * w_.pitch + 16 * w_.chunks);
    first_group_ = (first_row + threadIdx.x % kWarpSize / 4) * w_.scales_per_row;
    global_ = first_row < w_.global_rows || w_.global_rows == 0 ? 0 : first_row / w_.global_rows;
    return true;
  }

  // Eight lanes copy 128 bytes of a row at a time. The few chunks that are left take two lanes for each row.
  template <int kAlignment>
  __device__ __forceinline__ void fetch_codes(u8* stage, u32 most_chunks, u32 stage_pitch) const {
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 chunks = kAlignment == 16 ? most_chunks : w_.chunks;
    const auto copy = [&](u32 row, u32 first, u32 chunk) {
      const u8* from = codes_ + (row * w_.pitch + 16 * chunk);
      ptx::cp_async_cg_16_if<Arch>(stage + (row * stage_pitch + 16 * (first + chunk)),
                                   (kAlignment == 16 ? from : aligned_down(from, 16)) + 16 * first,
                                   row < static_cast<u32>(rows_) && first + chunk < chunks);
    };
    u32 first = 0;
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      if (first + 4 >= most_chunks) break;
#pragma unroll
      for (u32 row = 0; row < kMmaRows; row += 4) copy(row + lane / 8, first, lane % 8);
      first += 8;
    }
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      if (first + 2 * round < most_chunks) copy(lane / 2, first + 2 * round, lane % 2);
    }
  }

  // For a step whose chunks would pass the end of the weights.
  __device__ __forceinline__ void fetch_last_codes(u8* stage) const {
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 row = lane % kMmaRows;
#pragma unroll 1
    for (u32 chunk = lane / kMmaRows; chunk < w_.chunks && row < static_cast<u32>(rows_); chunk += 2) {
      const u8* from = aligned_down(codes_ + (row * w_.pitch + 16 * chunk), 16);
      u8* to = stage + (row * w_.stage_pitch + 16 * chunk);
      const auto left = static_cast<int>(lesser<i64>(args_.matrices[matrix_].codes_end - from, 16));
      if (left > 0 && left < 16) ptx::copy_tail_bytes(to, from, left);
      ptx::cp_async_cg_16_if<Arch>(to, from, left == 16);
    }
  }

  // Returns the index of the lane's first group.
  __device__ __forceinline__ u32 fetch_scales(u8* stage) const {
    const GemvMatrix& w = args_.matrices[matrix_];
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 run = row_step_ * kStepRuns + lane % 4 * 2;
    const u32 first = first_group_ + __umulhi(2 * run, w_.group_multiplier);
    ScaleWords& words = reinterpret_cast<ScaleWords*>(stage + args_.words_at)[lane];
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const bool inside =
          lane / 4 + 8 * half < static_cast<u32>(rows_) && run * kRunLength < static_cast<u32>(args_.columns);
      const u32 group = first + 8 * half * w_.scales_per_row;
      ptx::cp_async_ca_4<Arch>(&words.scales[half], w.scales + (group * w_.scale_bytes & ~3U), inside);
      if (!w_.has_extras) continue;
      ptx::cp_async_ca_4<Arch>(&words.extras[half], w.extras + (w_.global_rows != 0 ? 4 * global_ : group & ~3U),
                               inside);
    }
    return first;
  }

  const GemvArguments& args_;
  const GemvWork& work_;
  const GemvLayout& w_;
  int slab_;
  int slice_;

  // `seek` sets these.
  int row_step_ = 1 << 30;
  int steps_before_;  // Those of the earlier experts.
  int matrix_ = 0;
  int rows_ = 0;
  const u8* codes_ = nullptr;  // The step of the slab's first row.
  int room_ = 0;               // From the end of the step's last chunk to the end of the weights.
  u32 first_group_ = 0;        // Of the lane's upper row.
  u32 global_ = 0;
};

}  // namespace kernlet::kernels
