// Times are in the cycles of cost.cpp, and fitted likewise.
#include "plugins/families/matmul/host/stream_schedule.hpp"

#include <algorithm>
#include <cstdlib>

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {
namespace {

double cycles_of(const GpuSize& gpu, const StreamedWork& work, const RowBlocks& blocks, const StreamSchedule& schedule,
                 i64 shared_bytes) {
  // FIT
  constexpr double kCyclesPerInstruction = 1.1;
  constexpr double kLatencyPerInstruction = 2.6;
  constexpr double kFactorOfStreaming = 1.1;
  constexpr double kScatteredSlices = 0.4;
  constexpr double kCyclesToStartLate = 300;
  constexpr u32 kWarpsOfHalfTheRegisters = 8;
  const auto waves = static_cast<double>(divide_up(blocks.count * work.busy_items, gpu.multiprocessors));
  const auto rounds = static_cast<double>(divide_up<i64>(work.steps, schedule.k_slices));
  const auto slabs = static_cast<double>(divide_up<i64>(blocks.most_slabs, schedule.row_groups));
  const double of_warp = rounds * (slabs * work.step_instructions + work.round_instructions);
  const double issuing = of_warp * divide_up(schedule.warps(), 4U) * kCyclesPerInstruction;
  const double waiting = of_warp * kLatencyPerInstruction;
  // The next block, or the next kernel's, can start early only if there is room for it.
  const bool leaves_room = (schedule.warps() <= kWarpsOfHalfTheRegisters && 2 * shared_bytes < gpu.shared_bytes) ||
                           2 * blocks.count * work.busy_items <= gpu.multiprocessors;
  // Few slices read short pieces of many rows, which memory serves less well.
  const double streaming = gpu.streaming_cycles(work.bytes) * (kFactorOfStreaming + kScatteredSlices / schedule.k_slices);
  return waves * (work.block_cycles + (leaves_room ? 0 : kCyclesToStartLate)) +
         overlapped({waves * issuing, waves * waiting, streaming});
}

}  // namespace

// The grid is whole waves of blocks. More waves make shorter blocks, with fewer partial sums.
std::optional<TimedStream> fastest_stream(const GpuSize& gpu, const StreamedWork& work) {
  constexpr int kTrials = 3;
  std::optional<TimedStream> fastest;
  for (i64 waves = divide_up(work.busy_items, gpu.multiprocessors), trials = 0; trials < kTrials; waves += 1 + waves / 4) {
    const i64 wanted = waves * gpu.multiprocessors / work.busy_items;
    const RowBlocks blocks = work.share_rows(wanted);
    if (blocks.count * work.items > INT32_MAX) break;
    for (i64 slices = divide_up(work.steps, work.most_rounds); slices <= std::min(work.most_warps, work.steps); ++slices) {
      for (i64 groups = 1; groups <= std::min(work.most_warps / slices, blocks.most_slabs); ++groups) {
        const StreamSchedule schedule{static_cast<u32>(wanted), static_cast<u8>(slices), static_cast<u8>(groups)};
        const i64 shared_bytes = work.shared_bytes(schedule, blocks.most_slabs);
        if (shared_bytes > gpu.shared_bytes) break;
        const double cycles = cycles_of(gpu, work, blocks, schedule, shared_bytes);
        if (const char* e = getenv("KS"); e && atoi(e) && atoi(e) != waves * 10000 + slices * 100 + groups) continue;  // TRIAL
        if (!fastest || cycles < fastest->cycles) fastest = {cycles, schedule};
      }
    }
    if (blocks.most_slabs == 1) break;
    trials += fastest ? 1 : 0;
  }
  return fastest;
}

}  // namespace kernlet::plugin
