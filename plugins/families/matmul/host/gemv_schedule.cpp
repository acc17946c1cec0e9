#include "plugins/families/matmul/host/gemv_schedule.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {
namespace {

using kernels::Gating;
using kernels::GemvArguments;
using kernels::GemvMatrix;
using kernels::kMmaRows;

constexpr i64 kLeastBlockRows = 8;
constexpr i64 kStepDigitBytes = kernels::kStepRuns * sizeof(kernels::DigitRun);

// The matrices that have blocks of their own.
std::span<GemvMatrix> with_blocks(GemvArguments& a) {
  return {a.matrices, a.gating == Gating::kNone ? static_cast<size_t>(a.matrix_count) : 1};
}
i64 rows_per_output(const GemvArguments& a) { return a.gating == Gating::kNone ? 1 : 2; }
i64 bytes_of_matrix(const GemvMatrix& w) { return i64{w.outputs} * w.layout.pitch; }

struct RowBlocks {
  i64 count = 0;
  i64 most_slabs = 0;
};

// A later matrix takes its share of the blocks that the earlier ones have left.
RowBlocks share_rows(i64 wanted, GemvArguments& a) {
  double bytes_left = 0;
  for (const GemvMatrix& w : with_blocks(a)) bytes_left += static_cast<double>(bytes_of_matrix(w));
  for (GemvMatrix& w : a.matrices) w.first_block = UINT32_MAX;
  RowBlocks blocks;
  for (GemvMatrix& w : with_blocks(a)) {
    const auto bytes = static_cast<double>(bytes_of_matrix(w));
    const i64 share = std::llround(static_cast<double>(wanted - blocks.count) * bytes / bytes_left);
    const i64 own = std::clamp<i64>(share, 1, divide_up<i64>(w.outputs, kLeastBlockRows));
    w.first_block = static_cast<u32>(blocks.count);
    w.block_outputs = static_cast<u32>(w.outputs / own);
    w.taller_blocks = static_cast<u32>(w.outputs % own);
    const i64 rows = divide_up<i64>(w.outputs, own) * (a.gating == Gating::kAlternateRows ? 2 : 1);
    blocks.most_slabs =
        std::max(blocks.most_slabs, divide_up<i64>(rows, kMmaRows) * (a.gating == Gating::kTwoMatrices ? 2 : 1));
    blocks.count += own;
    bytes_left -= bytes;
  }
  return blocks;
}

// Gives the bytes of shared memory.
i64 place_in_shared(const GemvSchedule& schedule, i64 slabs, GemvArguments& a) {
  a.words_at = 0;
  bool has_words = false;
  for (const GemvMatrix& w : with_blocks(a)) {
    a.words_at = std::max(a.words_at, kMmaRows * w.layout.stage_pitch);
    has_words = has_words || w.layout.scale_bytes != 0;
  }
  a.stage_bytes = a.words_at + (has_words ? kernels::kWarpSize * sizeof(kernels::ScaleWords) : 0);
  a.k_slices = schedule.k_slices;
  a.slice_multiplier = (1U << 16) / schedule.k_slices + 1;
  a.pass_slabs = static_cast<int>(std::min<i64>(schedule.warps / schedule.k_slices, slabs));
  a.phase_steps = schedule.phase_steps;

  a.token_pitch = static_cast<u32>(a.phase_steps * kStepDigitBytes);
  const i64 partials_at = i64{a.item_tokens} * a.token_pitch;
  const i64 stages_at =
      round_up<i64>(partials_at + slabs * a.k_slices * a.item_tokens * kMmaRows * i64{sizeof(float)}, 128);
  a.partials_at = static_cast<u32>(partials_at);
  a.stages_at = static_cast<u32>(stages_at);
  return stages_at + i64{2} * a.pass_slabs * a.k_slices * a.stage_bytes;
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
    for (const GemvMatrix& w : with_blocks(a)) {
      bytes += static_cast<double>(rows_per_output(a) * bytes_of_matrix(w) * a.slots);
      instructions_ = std::max<double>(instructions_, kStepInstructions[w.layout.format_index]);
    }
    instructions_ += (a.item_tokens - 1) * kInstructionsPerToken;
    const double readings = 1 + static_cast<double>(busy_items - 1) * (a.experts == 0 ? kShareReadAgain : 1);
    streaming_ = kFactorOfStreaming * gpu.streaming_cycles(bytes * readings);
  }

  [[nodiscard]] double cycles(const RowBlocks& blocks, const GemvSchedule& schedule, i64 shared_bytes) const {
    const auto waves = static_cast<double>(divide_up(blocks.count * busy_items_, gpu_.multiprocessors));
    const i64 passes = divide_up<i64>(blocks.most_slabs, schedule.warps / schedule.k_slices);
    const i64 phases = divide_up<i64>(steps_, schedule.phase_steps);
    const auto rounds = static_cast<double>(passes * divide_up<i64>(steps_, schedule.k_slices));
    const i64 stagings = phases > 1 ? passes : 1;
    const auto staging_rounds = static_cast<double>(stagings * divide_up<i64>(steps_ * a_.item_tokens, schedule.warps));
    const double issuing = static_cast<double>(blocks.most_slabs * steps_) * instructions_ * kCyclesPerInstruction;
    const double waiting = rounds * instructions_ * kLatencyPerInstruction;
    // The next block, or the next kernel's, can start early only if there is room for it.
    const bool leaves_room = (schedule.warps <= kWarpsOfHalfTheRegisters && 2 * shared_bytes < gpu_.shared_bytes) ||
                             2 * blocks.count * busy_items_ <= gpu_.multiprocessors;
    const double fixed = (leaves_room ? 0 : kCyclesToStartLate) +
                         static_cast<double>(stagings * phases) * kCyclesPerPhase +
                         static_cast<double>(passes) * kCyclesPerPass + staging_rounds * kCyclesPerStaging;
    // A warp has nothing to multiply until its first stages arrive.
    const double filling = streaming_ * kShareOfFillingShown * std::min(1.0, 2 / (waves * rounds));
    return waves * fixed + filling + overlapped({waves * issuing, waves * waiting, streaming_});
  }

 private:
  static constexpr int kWarpsOfHalfTheRegisters = 8;
  static constexpr double kInstructionsPerToken = 157;
  static constexpr double kCyclesPerInstruction = 0.33;
  static constexpr double kLatencyPerInstruction = 2.67;
  static constexpr double kFactorOfStreaming = 1.41;
  static constexpr double kShareReadAgain =
      0.68;  // Of weights that another item also reads. The L2 cache has the rest.
  static constexpr double kShareOfFillingShown = 0.64;
  static constexpr double kCyclesToStartLate = 2180;
  static constexpr double kCyclesPerPhase = 1320;
  static constexpr double kCyclesPerPass = 1670;
  static constexpr double kCyclesPerStaging = 1170;

  const GemvArguments& a_;
  const GpuSize& gpu_;
  i64 busy_items_;
  i64 steps_;
  double instructions_ = 0;  // For a step of a slab.
  double streaming_;
};

}  // namespace

GemvGrid lay_out_gemv(const GemvSchedule& schedule, GemvArguments& a) {
  const RowBlocks blocks = share_rows(schedule.row_blocks, a);
  return {blocks.count, place_in_shared(schedule, blocks.most_slabs, a)};
}

std::optional<TimedGemv> fastest_gemv(const MatmulKernel& kernel, const GpuSize& gpu, GemvArguments a, i64 busy_items) {
  const GemvEstimate estimate(gpu, a, busy_items);
  const i64 steps = i64{a.row_steps} * a.slots;
  const i64 step_bytes = a.item_tokens * kStepDigitBytes;
  std::optional<TimedGemv> fastest;
  // The phases are as few as fit, and as even as the slices allow.
  const auto consider = [&](const RowBlocks& blocks, GemvSchedule schedule) {
    const i64 without_digits = place_in_shared(schedule, blocks.most_slabs, a) + 128;
    const i64 fitting = (gpu.shared_bytes - without_digits) / step_bytes;
    const i64 longest = fitting >= steps ? steps : fitting / schedule.k_slices * schedule.k_slices;
    if (longest <= 0 || blocks.count * a.items > INT32_MAX) return;
    schedule.phase_steps = static_cast<u16>(
        std::min(longest, round_up<i64>(divide_up(steps, divide_up(steps, longest)), schedule.k_slices)));
    const double cycles = estimate.cycles(blocks, schedule, without_digits + schedule.phase_steps * step_bytes);
    if (!fastest || cycles < fastest->cycles) fastest = {cycles, schedule};
  };

  // The grid is whole waves of blocks. More waves make shorter blocks, with fewer partial sums.
  constexpr int kTrials = 3;
  i64 previous = 0;
  for (i64 waves = divide_up(busy_items, gpu.multiprocessors), trials = 0; trials < kTrials; waves += 1 + waves / 4) {
    const i64 wanted = waves * gpu.multiprocessors / busy_items;
    const RowBlocks blocks = share_rows(wanted, a);
    if (wanted > 2 * blocks.count && blocks.count == previous) break;
    previous = blocks.count;
    for (int warps = kernel.tile.warps; warps >= 4; warps -= 4) {
      for (int slices = 1; slices <= std::min<i64>(warps, steps); ++slices) {
        consider(blocks, {static_cast<u32>(wanted), 0, static_cast<u8>(slices), static_cast<u8>(warps)});
      }
      if (fastest && warps <= 8) break;  // Fewer are only for a GPU whose shared memory fits no more.
    }
    trials += fastest ? 1 : 0;
  }
  return fastest;
}

}  // namespace kernlet::plugin
