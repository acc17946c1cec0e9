#include "plugins/families/matmul/host/gemv_schedule.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <ranges>
#include <span>

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {
namespace {

using kernels::GemvArguments;
using kernels::GemvMatrix;
using kernels::kMmaRows;

std::span<GemvMatrix> matrices_of(GemvArguments& a) { return {a.matrices, static_cast<size_t>(a.matrix_count)}; }
i64 slabs_of(const GemvArguments& a, const GemvMatrix& w) { return divide_up<i64>(w.outputs, a.slab_outputs); }
double bytes_of_matrix(const GemvArguments& a, const GemvMatrix& w) {
  return static_cast<double>(slabs_of(a, w) * kMmaRows * w.layout.pitch);
}

struct RowBlocks {
  i64 count = 0;
  i64 most_slabs = 0;
};

// The tallest block sets the time, so all are as short as `wanted` blocks allow. Each matrix has at least one.
RowBlocks share_rows(i64 wanted, GemvArguments& a) {
  const auto blocks_for = [&](i64 height) {
    i64 count = 0;
    for (const GemvMatrix& w : matrices_of(a)) count += divide_up(slabs_of(a, w), height);
    return count;
  };
  const i64 most_blocks = std::max<i64>(wanted, a.matrix_count);
  const i64 slabs = blocks_for(1);
  const i64 height = *std::ranges::partition_point(std::views::iota(divide_up(slabs, most_blocks), slabs + 1),
                                                   [&](i64 each) { return blocks_for(each) > most_blocks; });
  std::ranges::fill(a.first_blocks, UINT32_MAX);
  RowBlocks blocks;
  for (int index = 0; index < a.matrix_count; ++index) {
    GemvMatrix& w = a.matrices[index];
    const i64 own = divide_up(slabs_of(a, w), height);
    if (index > 0) a.first_blocks[index - 1] = static_cast<u32>(blocks.count);
    w.block_slabs = static_cast<u32>(slabs_of(a, w) / own);
    w.taller_blocks = static_cast<u32>(slabs_of(a, w) % own);
    blocks.most_slabs = std::max(blocks.most_slabs, divide_up(slabs_of(a, w), own));
    blocks.count += own;
  }
  return blocks;
}

// Gives the bytes of shared memory.
i64 place_in_shared(const GemvSchedule& schedule, i64 slabs, GemvArguments& a) {
  a.words_at = 0;
  bool has_words = false;
  for (const GemvMatrix& w : matrices_of(a)) {
    a.words_at = std::max(a.words_at, kMmaRows * w.layout.stage_pitch);
    has_words = has_words || w.layout.scale_bytes != 0;
  }
  a.stage_bytes = a.words_at + (has_words ? kernels::kWarpSize * sizeof(kernels::ScaleWords) : 0);
  a.digits_at = 2 * a.stage_bytes + static_cast<u32>(a.item_tokens * kernels::kStepColumns * bytes_of(a.x_dtype));
  a.warp_bytes = a.digits_at + a.item_tokens * kernels::kStepRuns * sizeof(kernels::DigitRun);
  a.partials_at = schedule.k_slices * schedule.row_groups * a.warp_bytes;
  return a.partials_at + slabs * schedule.k_slices * a.item_tokens * kMmaRows * i64{sizeof(float)};
}

// The work to fetch and unpack a step of a slab and multiply it by one token, in instructions. The figures are fitted,
// so they count stalls too.
template <class Format>
constexpr int step_instructions() {
  using namespace gguf;
  if constexpr (kernels::kIsOneOf<Format, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, Tq10>) return 780;
  if constexpr (kernels::kIsOneOf<Format, Q6K, Q3K, Iq1S, Iq1M, Iq2Xxs, kernlet::Nvfp4>) return 660;
  if constexpr (kernels::kIsOneOf<Format, Q2K, Grouped<2>, Grouped<3>, Grouped<8>> || Format::kTableSize == 16)
    return 500;
  if constexpr (kernels::kIsOneOf<Format, Q5K, Q50, Q51, Q10, Q20, Tq20>) return 380;
  return 300;
}
template <class... Formats>
constexpr std::array<int, sizeof...(Formats)> step_instructions(FormatList<Formats...> /*all*/) {
  return {step_instructions<Formats>()...};
}
constexpr auto kStepInstructions = step_instructions(kernels::GemvFormats{});

// The time of a launch, in the cycles of cost.cpp. It is fitted on an H100.
class GemvEstimate {
 public:
  GemvEstimate(const GpuSize& gpu, GemvArguments& a, i64 busy_items)
      : a_(a), gpu_(gpu), busy_items_(busy_items), steps_(i64{a.row_steps} * a.slots) {
    double bytes = 0;
    for (const GemvMatrix& w : matrices_of(a)) {
      bytes += bytes_of_matrix(a, w) * a.slots;
      instructions_ = std::max<double>(instructions_, kStepInstructions[w.layout.format_index]);
    }
    instructions_ += (a.item_tokens - 1) * kInstructionsPerToken;
    const double readings = 1 + static_cast<double>(busy_items - 1) * (a.experts == 0 ? kShareReadAgain : 1);
    streaming_ = kFactorOfStreaming * gpu.streaming_cycles(bytes * readings);
  }

  [[nodiscard]] double cycles(const RowBlocks& blocks, const GemvSchedule& schedule, i64 shared_bytes) const {
    const auto waves = static_cast<double>(divide_up(blocks.count * busy_items_, gpu_.multiprocessors));
    const int warps = schedule.k_slices * schedule.row_groups;
    const auto rounds = static_cast<double>(divide_up<i64>(steps_, schedule.k_slices));
    const auto slabs = static_cast<double>(divide_up<i64>(blocks.most_slabs, schedule.row_groups));
    const double of_warp = rounds * (slabs * instructions_ + kInstructionsPerRound + a_.item_tokens * kInstructionsToConvert);
    const double issuing = of_warp * divide_up(warps, 4) * kCyclesPerInstruction;
    const double waiting = of_warp * kLatencyPerInstruction;
    // The next block, or the next kernel's, can start early only if there is room for it.
    const bool leaves_room = (warps <= kWarpsOfHalfTheRegisters && 2 * shared_bytes < gpu_.shared_bytes) ||
                             2 * blocks.count * busy_items_ <= gpu_.multiprocessors;
    const double fixed = kCyclesPerBlock + (leaves_room ? 0 : kCyclesToStartLate);
    // Few slices read short pieces of many rows, which memory serves less well.
    const double streaming = streaming_ * (1 + kScatteredSlices / schedule.k_slices);
    return waves * fixed + overlapped({waves * issuing, waves * waiting, streaming});
  }

 private:
  static constexpr int kWarpsOfHalfTheRegisters = 8;
  static constexpr double kInstructionsPerToken = 100;
  static constexpr double kInstructionsPerRound = 130;
  static constexpr double kInstructionsToConvert = 130;
  static constexpr double kCyclesPerInstruction = 1.2;
  static constexpr double kLatencyPerInstruction = 2.2;
  static constexpr double kFactorOfStreaming = 1.1;
  static constexpr double kScatteredSlices = 0.4;
  // Of weights that another item also reads. The L2 cache has the rest.
  static constexpr double kShareReadAgain = 0.68;
  static constexpr double kCyclesPerBlock = 1500;
  static constexpr double kCyclesToStartLate = 1000;

  const GemvArguments& a_;
  const GpuSize& gpu_;
  i64 busy_items_;
  i64 steps_;
  double instructions_ = 0;  // For a step of a slab.
  double streaming_;
};

}  // namespace

GemvGrid lay_out_gemv(const GemvSchedule& schedule, GemvArguments& a) {
  a.k_slices = schedule.k_slices;
  a.slice_multiplier = (1U << 16) / schedule.k_slices + 1;
  a.row_groups = schedule.row_groups;
  const u32 rows = a.row_groups * a.slab_outputs * a.row_step;
  for (GemvMatrix& w : matrices_of(a)) {
    w.slab_bytes = rows * w.layout.pitch;
    w.slab_groups = rows * w.layout.scales_per_row;
  }
  const RowBlocks blocks = share_rows(schedule.row_blocks, a);
  return {blocks.count, place_in_shared(schedule, blocks.most_slabs, a)};
}

std::optional<TimedGemv> fastest_gemv(const MatmulKernel& kernel, const GpuSize& gpu, GemvArguments a, i64 busy_items) {
  const GemvEstimate estimate(gpu, a, busy_items);
  const i64 steps = i64{a.row_steps} * a.slots;
  std::optional<TimedGemv> fastest;

  // The grid is whole waves of blocks. More waves make shorter blocks, with fewer partial sums.
  constexpr int kTrials = 3;
  for (i64 waves = divide_up(busy_items, gpu.multiprocessors), trials = 0; trials < kTrials; waves += 1 + waves / 4) {
    const i64 wanted = waves * gpu.multiprocessors / busy_items;
    const RowBlocks blocks = share_rows(wanted, a);
    if (blocks.count * a.items > INT32_MAX) break;
    for (i64 slices = divide_up<i64>(steps, kernels::kMostGemvRounds); slices <= std::min<i64>(kernel.tile.warps, steps);
         ++slices) {
      for (i64 groups = 1; groups <= std::min(kernel.tile.warps / slices, blocks.most_slabs); ++groups) {
        const GemvSchedule schedule{static_cast<u32>(wanted), static_cast<u8>(slices), static_cast<u8>(groups)};
        const i64 shared_bytes = place_in_shared(schedule, blocks.most_slabs, a);
        if (shared_bytes > gpu.shared_bytes) break;
        const double cycles = estimate.cycles(blocks, schedule, shared_bytes);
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
