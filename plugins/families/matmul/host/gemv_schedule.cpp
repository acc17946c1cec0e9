#include "plugins/families/matmul/host/gemv_schedule.hpp"

#include <algorithm>
#include <ranges>
#include <span>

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
i64 place_in_shared(const StreamSchedule& schedule, i64 slabs, GemvArguments& a) {
  a.words_at = 0;
  bool has_words = false;
  for (const GemvMatrix& w : matrices_of(a)) {
    a.words_at = std::max(a.words_at, kMmaRows * w.layout.stage_pitch);
    has_words = has_words || w.layout.scale_bytes != 0;
  }
  a.stage_bytes = a.words_at + (has_words ? kernels::kWarpSize * sizeof(kernels::ScaleWords) : 0);
  a.digits_at =
      a.stages * a.stage_bytes + static_cast<u32>(bytes_of(a.x_dtype) * kernels::kStepColumns * a.item_tokens);
  a.warp_bytes = a.digits_at + sizeof(kernels::DigitRun) * kernels::kStepRuns * a.item_tokens;
  a.partials_at = schedule.warps() * a.warp_bytes;
  return a.partials_at + slabs * schedule.k_slices * a.item_tokens * kMmaRows * i64{sizeof(float)};
}

// The work to fetch and unpack a step of a slab and multiply it by one token, in instructions. The figures are fitted,
// so they count stalls too.
template <class Format>
constexpr int step_instructions() {
  using namespace gguf;
  if constexpr (kernels::kIsOneOf<Format, Q6K, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, Tq10>) return 760;
  if constexpr (kernels::kIsOneOf<Format, Q3K, Iq1S, Iq1M, Iq2Xxs>) return 660;
  if constexpr (Format::kTableSize == 16) return 560;
  if constexpr (kernels::kIsOneOf<Format, Q2K, Q5K, Q50, Q51, Grouped<2>, Grouped<3>, Grouped<8>>) return 500;
  return 415;
}
template <class... Formats>
constexpr std::array<int, sizeof...(Formats)> step_instructions(FormatList<Formats...> /*all*/) {
  return {step_instructions<Formats>()...};
}
constexpr auto kStepInstructions = step_instructions(kernels::GemvFormats{});

}  // namespace

GemvGrid lay_out_gemv(const StreamSchedule& schedule, GemvArguments& a) {
  a.k_slices = schedule.k_slices;
  a.slice_multiplier = schedule.slice_multiplier();
  a.row_groups = schedule.row_groups;
  const u32 rows = a.row_groups * a.slab_outputs * a.row_step;
  for (GemvMatrix& w : matrices_of(a)) {
    w.slab_bytes = rows * w.layout.pitch;
    w.slab_groups = rows * w.layout.scales_per_row;
  }
  const RowBlocks blocks = share_rows(schedule.row_blocks, a);
  return {blocks.count, place_in_shared(schedule, blocks.most_slabs, a)};
}

std::optional<TimedStream> fastest_gemv(const MatmulKernel& kernel, const GpuModel& gpu, GemvArguments a,
                                        i64 busy_items) {
  const Costs& costs = gpu.costs;
  double bytes = 0;
  int instructions = 0;
  for (const GemvMatrix& w : matrices_of(a)) {
    bytes += bytes_of_matrix(a, w) * a.slots;
    instructions = std::max(instructions, kStepInstructions[w.layout.format_index]);
  }
  const double readings = 1 + static_cast<double>(busy_items - 1) * (a.experts == 0 ? costs.gemv_share_read_again : 1);
  return fastest_stream(
      gpu,
      {.steps = i64{a.row_steps} * a.slots,
       .tokens = a.item_tokens,
       .items = a.items,
       .busy_items = busy_items,
       .most_warps = kernel.tile.warps,
       .most_rounds = kernels::kMostGemvRounds,
       .bytes = bytes * readings,
       .step_instructions = instructions * costs.gemv_unpacking_factor + (a.item_tokens - 1) * costs.gemv_per_token,
       .round_instructions = costs.gemv_per_round + a.item_tokens * costs.gemv_to_convert,
       .share_rows = [&](i64 wanted) { return share_rows(wanted, a); },
       .shared_bytes = [&](const StreamSchedule& schedule, i64 slabs) { return place_in_shared(schedule, slabs, a); }});
}

}  // namespace kernlet::plugin
