#include "plugins/families/matmul/host/stream_schedule.hpp"

#include <algorithm>
#include <cmath>

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {
namespace {

double cycles_of(const GpuModel& gpu, const StreamedWork& work, const RowBlocks& blocks, const StreamSchedule& schedule,
                 i64 shared_bytes) {
  const Costs& costs = gpu.costs;
  constexpr u32 kWarpsOfHalfTheRegisters = 8;  // Two such blocks run side by side.
  const auto shared_by = [](i64 count, i64 warps, double rounding) {
    const double even = static_cast<double>(count) / static_cast<double>(warps);
    return even + rounding * (std::ceil(even) - even);
  };
  const auto instructions = [&](double rounding) {
    return shared_by(work.steps, schedule.k_slices, rounding) *
           (shared_by(blocks.most_slabs, schedule.row_groups, rounding) * work.step_instructions +
            work.round_instructions);
  };
  const i64 all_blocks = blocks.count * work.busy_items;
  const i64 waves = divide_up(all_blocks, gpu.multiprocessors);
  const bool fit_in_pairs = schedule.warps() <= kWarpsOfHalfTheRegisters && gpu.backend.blocks_with(shared_bytes) > 1;
  const auto turns = static_cast<double>(fit_in_pairs ? divide_up<i64>(waves, 2) : waves);
  const double issuing = static_cast<double>(waves * divide_up(schedule.warps(), 4U)) *
                         instructions(costs.stream_slowest_warp_share) * costs.stream_per_instruction;
  const double waiting = turns * instructions(1) * costs.stream_latency_per_instruction;
  const double streaming = gpu.streaming_cycles(work.bytes) *
                           (costs.stream_memory_factor + costs.stream_scattered_slices / schedule.k_slices);
  // A warp has nothing to multiply until its two stages arrive.
  const double first_share = static_cast<double>(2 * std::min(all_blocks, gpu.multiprocessors) * schedule.warps()) /
                             static_cast<double>(all_blocks * blocks.most_slabs * work.steps);
  const double filling =
      costs.stream_filling_share_shown * std::min(streaming, first_share * gpu.streaming_cycles(work.bytes));
  const double storing = costs.stream_per_stored_slab * static_cast<double>(blocks.most_slabs * work.tokens);
  return filling + turns * (costs.stream_start + storing) + overlapped({issuing, waiting, streaming});
}

}  // namespace

// The grid is whole waves of blocks. More waves make shorter blocks, with fewer partial sums.
std::optional<TimedStream> fastest_stream(const GpuModel& gpu, const StreamedWork& work) {
  constexpr int kTrials = 3;
  std::optional<TimedStream> fastest;
  for (i64 waves = divide_up(work.busy_items, gpu.multiprocessors), trials = 0; trials < kTrials;
       waves += 1 + waves / 4) {
    const i64 wanted = waves * gpu.multiprocessors / work.busy_items;
    const RowBlocks blocks = work.share_rows(wanted);
    if (blocks.count * work.items > INT32_MAX) break;
    for (i64 slices = divide_up(work.steps, work.most_rounds); slices <= std::min(work.most_warps, work.steps);
         ++slices) {
      for (i64 groups = 1; groups <= std::min(work.most_warps / slices, blocks.most_slabs); ++groups) {
        const StreamSchedule schedule{static_cast<u32>(wanted), static_cast<u8>(slices), static_cast<u8>(groups)};
        const i64 shared_bytes = work.shared_bytes(schedule, blocks.most_slabs);
        if (shared_bytes > gpu.backend.shared_bytes()) break;
        const double cycles = cycles_of(gpu, work, blocks, schedule, shared_bytes);
        if (!fastest || cycles < fastest->cycles) fastest = {cycles, schedule};
      }
    }
    if (blocks.most_slabs == 1) break;
    trials += fastest ? 1 : 0;
  }
  return fastest;
}

}  // namespace kernlet::plugin
