#include "plugins/families/matmul/host/cost.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "plugins/families/matmul/host/gemv.hpp"
#include "plugins/families/matmul/host/warp_steps.hpp"
#include "plugins/families/matmul/host/warp_tiles.hpp"

namespace kernlet::plugin {
namespace {

double general_cycles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows) {
  const Costs& costs = problem.gpu->costs;
  const double terms = static_cast<double>(problem.token_tiles(tokens, kernel.tile.tokens) * kernel.tile.tokens) *
                       static_cast<double>(rows * problem.whole.columns);
  return costs.general_start + terms / (costs.general_terms_per_cycle * static_cast<double>(problem.multiprocessors));
}

double dots_cycles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows, int experts) {
  const GpuModel& gpu = *problem.gpu;
  const Costs& costs = gpu.costs;
  const kernels::MatmulTile& tile = kernel.tile;
  const TokenTiles expected = expected_tiles(kernel, problem, tokens, experts);
  const double blocks = std::ceil(expected.count * static_cast<double>(divide_up<i64>(rows, tile.rows)) /
                                  static_cast<double>(gpu.multiprocessors));
  const auto row_bytes = static_cast<double>(problem.whole.w_pitch);
  const double per_weight = (kernel.weights == Takes::kPlain ? costs.dots_per_value : costs.dots_per_code) +
                            tile.tokens * costs.dots_per_term;
  const double block_cycles = static_cast<double>(problem.whole.columns * tile.rows) * per_weight;
  const double waiting =
      std::ceil(row_bytes / (16 * kernels::kWarpSize)) * costs.dots_latency + block_cycles * costs.dots_alone_factor;
  const double readings = expected.experts + (expected.count - expected.experts) * costs.gemv_share_read_again;
  return costs.dots_start + overlapped({blocks * block_cycles, std::ceil(blocks / tile.blocks_per_sm) * waiting,
                                        gpu.streaming_cycles(readings * static_cast<double>(rows) * row_bytes)});
}

double few_rows_cycles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows) {
  const Costs& costs = problem.gpu->costs;
  const kernels::MatmulTile& tile = kernel.tile;
  const Grid grid = grid_of(kernel, problem, tokens, rows);
  const i64 blocks_each = divide_up(grid.token_blocks * grid.row_blocks, problem.multiprocessors);
  const auto waves = static_cast<double>(divide_up<i64>(blocks_each, problem.gpu->occupancy_of(kernel).blocks));
  const auto slabs = static_cast<double>(divide_up<i64>(divide_up(rows, grid.row_blocks), kernels::kMmaRows));
  const auto own_tokens = static_cast<double>(std::min<i64>(tokens, tile.tokens));
  const i64 round_columns = i64{tile.columns_per_step} * tile.warps;
  const double k_tiles = static_cast<double>(blocks_each * round_columns) / kernels::kKTileColumns;
  const double round_cycles =
      waves * costs.few_rows_per_round + k_tiles * (slabs * (costs.few_rows_per_slab + tile.tokens) + own_tokens / 2);
  const double streaming = problem.gpu->streaming_cycles(static_cast<double>(rows * problem.whole.w_pitch));
  const double looping = static_cast<double>(divide_up(problem.whole.columns, round_columns)) * round_cycles;
  const bool scales_too_often = kernel.span < kernels::kKTileColumns && !problem.whole.scale_per_run;
  const double between =
      kernel.span < kernels::kKTileColumns && tile.warps > 8 ? (waves - 1) * costs.few_rows_between_waves : 0;
  const double starting = waves * (costs.few_rows_block_start + own_tokens * tile.rows) + between;
  return (scales_too_often ? 2 : 1) * (costs.few_rows_launch + overlapped({looping, streaming}) + starting);
}

// The estimates are between those of chained calls and of lone ones. One choice serves both, so that they give the
// same bits.
TimedSchedule timed(const Costs& costs, const std::optional<TimedStream>& fastest) {
  if (!fastest) return {INFINITY};
  return {costs.stream_alone_factor * fastest->cycles + costs.stream_alone, {.stream = fastest->schedule}};
}

TimedSchedule gemv_schedule(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens) {
  kernels::MatmulArguments batch = problem.whole;
  batch.tokens = tokens;
  const kernels::GemvArguments a = gemv_arguments(kernel, problem, batch);
  // Experts make between the fewest items and the most that any counts could give.
  const i64 fewest = std::max(std::min<i64>(batch.experts, tokens), divide_up<i64>(tokens, a.item_tokens));
  const i64 busy = (fewest + a.items) / 2;
  return timed(problem.gpu->costs, fastest_gemv(kernel, *problem.gpu, a, busy));
}

// A cluster's blocks must be near each other, which leaves some multiprocessors without one. How many differs from
// card to card, and these are the lowest seen.
struct Split {
  u32 blocks;
  int usable_percent;
};
constexpr Split kSplits[] = {{1, 100}, {2, 100}, {3, 89}, {4, 85}, {6, 78}, {kLargestCluster, 79}};

// A split that is not in the table is judged by the next larger one.
Split split_of(i64 blocks) {
  const Split& larger = *std::ranges::lower_bound(kSplits, blocks, {}, &Split::blocks);
  return {.blocks = static_cast<u32>(blocks), .usable_percent = larger.usable_percent};
}

// One matrix, whose values the tensor cores take as they are.
bool is_plain_product(const MatmulKernel& kernel, const MatmulProblem& problem) {
  return !problem.is_decoded_by(kernel) && !problem.has_experts() && kernel.form != XForm::kSplit;
}

// The time of one launch of matmul_tiles.
class Estimate {
 public:
  Estimate(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows, int experts, int tile_rows)
      : costs_(problem.gpu->costs),
        tile_(kernel.tile),
        multiprocessors_(problem.multiprocessors),
        resident_(problem.gpu->occupancy_of(kernel).blocks),
        epilogue_(epilogue_for(kernel, problem, rows)) {
    tile_.rows = tile_rows;
    const kernels::MatmulArguments& a = problem.whole;
    const bool decodes = problem.is_decoded_by(kernel);
    const auto step_k_tiles =
        static_cast<int>(problem.step_columns(kernel) * problem.value_bytes() / kernels::kKTileBytes);
    steps_ = problem.steps_of(kernel);
    has_table_ = kernel.fills_pair_table;

    const TokenTiles token_tiles = expected_tiles(kernel, problem, tokens, experts);
    tiles_ = static_cast<i64>(std::ceil(token_tiles.count * static_cast<double>(divide_up<i64>(rows, tile_.rows))));
    const double tile_tokens = token_tiles.tokens;
    outputs_ = tile_tokens * tile_.rows;
    // A plain product waits for its weights, so it gains nothing from the short mainloop, and from the direct epilogue
    // only over several waves of full tiles. No product gains by persisting if its large tiles are mostly empty.
    const bool is_plain = is_plain_product(kernel, problem);
    const bool has_full_waves = tiles_ > multiprocessors_ && tokens >= tile_.tokens;
    if ((is_plain && epilogue_ == kernels::Epilogue::kDirect && !has_full_waves) ||
        (kernels::can_tma_store(tile_) && 4 * tokens <= tile_.tokens))
      epilogue_ = kernels::Epilogue::kReduce;
    scaling_ = kernel.form == XForm::kFp8 ? tile_.tokens * costs_.scale_per_token : 0;

    const double groups = tile_.rows / double{kernels::kWgmmaRows};
    const bool is_wgmma = kernels::uses_wgmma(kernel.tile);
    const double decoding = step_k_tiles * kernel.decode_cycles * costs_.decoding_factor;
    mma_ = step_k_tiles * groups * tile_.tokens * costs_.mma_per_token * (is_plain ? 1 : token_tiles.share_multiplied);
    if (kernel.form == XForm::kSplit) mma_ *= costs_.split_f32_factor;
    if (kernel.form == XForm::kFp8) mma_ *= costs_.decoded_fp8_factor;
    if (is_wgmma && a.scale_per_k_tile && !kernel.swaps_operands)
      mma_ = mma_ * costs_.staged_scales_factor + costs_.staged_scales;
    issuing_ = groups * decoding + mma_ * (is_wgmma ? costs_.wgmma_share_in_issuing : 1);
    waiting_ = decoding * costs_.waiting_per_decoding;

    const double k_tiles = static_cast<double>(a.columns * problem.value_bytes()) / kernels::kKTileBytes;
    const double row_bytes = decodes ? static_cast<double>(a.w_pitch) / k_tiles : kernels::kKTileBytes;
    const double w_bytes = tile_.rows * row_bytes;
    const double x_bytes = tile_tokens * kernels::kKTileBytes;
    const bool uses_cp_async = decodes && a.w_pitch % 16 != 0;
    const double w_factor = uses_cp_async ? costs_.unaligned_factor : 1;
    if (uses_cp_async) issuing_ += step_k_tiles * w_bytes / costs_.copied_bytes_per_issue;
    loading_ = step_k_tiles * (costs_.load_per_k_tile + (w_factor * w_bytes + x_bytes) / costs_.lone_bytes_per_cycle);
    if (is_wgmma && !decodes) loading_ = std::max(loading_, costs_.least_per_stage);
    const double memory_bytes = static_cast<double>(rows) * token_tiles.experts * row_bytes;
    streaming_ = k_tiles / static_cast<double>(multiprocessors_) *
                 overlapped({memory_bytes / costs_.memory_bytes_per_cycle,
                             static_cast<double>(tiles_) * (w_bytes + x_bytes) / costs_.l2_bytes_per_cycle});
  }

  [[nodiscard]] i64 tiles() const { return tiles_; }

  [[nodiscard]] Split fastest_split(int largest_cluster) const {
    Split fastest = kSplits[0];
    double least = cycles(fastest);
    for (const Split& split : std::span(kSplits).subspan(1)) {
      if (std::cmp_greater(split.blocks, largest_cluster) || !is_worth_trying(split)) break;
      if (const double own = cycles(split); own < least) {
        least = own;
        fastest = split;
      }
    }
    return fastest;
  }

  [[nodiscard]] double cycles(const Split& split) const {
    const i64 usable = std::max<i64>(multiprocessors_ * split.usable_percent / 100, split.blocks);
    const i64 waves = divide_up(tiles_, usable * resident_ / split.blocks);
    const i64 own_steps = divide_up<i64>(steps_, split.blocks);
    const auto steps = static_cast<double>(std::max(divide_up(tiles_ * split.blocks, usable), waves) * own_steps);
    const auto rounds = static_cast<double>(waves * divide_up<i64>(own_steps, tile_.k_slices));
    return overlapped({steps * mma_, steps * issuing_ + rounds * waiting_, steps * loading_, streaming_}) +
           prologue_and_epilogue(split, static_cast<double>(waves)) + static_cast<double>(waves) * scaling_;
  }

 private:
  [[nodiscard]] bool is_worth_trying(const Split& split) const {
    // Blocks that share a multiprocessor leave no room for the next kernel's, which short ones do not make up for.
    const bool is_crowded = tiles_ * split.blocks > multiprocessors_;
    const i64 least_steps = is_crowded && resident_ > 1 ? 2 * tile_.k_slices : 1;
    return split.blocks * least_steps <= steps_ && tiles_ * split.blocks <= 3 * multiprocessors_ * resident_;
  }

  // The prologues and epilogues of all waves.
  [[nodiscard]] double prologue_and_epilogue(const Split& split, double waves) const {
    if (epilogue_ == kernels::Epilogue::kTma && split.blocks == 1)
      return costs_.persistent_start + waves * outputs_ / costs_.tma_outputs_per_cycle;
    if (epilogue_ == kernels::Epilogue::kDirect && split.blocks == 1)
      return costs_.direct_start + waves * (costs_.direct_per_tile + outputs_ / costs_.direct_outputs_per_cycle);
    const double start = costs_.block_start + (has_table_ ? costs_.table_start : 0) + tile_.warps * costs_.warp_start;
    const double reduction = costs_.reduction + split.blocks * costs_.reduction_per_block;
    return waves * (start * (resident_ > 1 ? costs_.start_share_shown : 1) + outputs_ / costs_.outputs_per_cycle +
                    (split.blocks > 1 ? reduction : 0));
  }

  const Costs& costs_;
  kernels::MatmulTile tile_;
  i64 multiprocessors_;
  i64 resident_;
  kernels::Epilogue epilogue_;
  bool has_table_;
  i64 steps_;
  i64 tiles_;
  double outputs_;
  double scaling_;  // The cycles in which a tile of FP8 by 4 bits applies its tokens' scales.
  // The cycles of one step: on the tensor cores, issuing instructions, waiting for the decoder, and loading.
  double mma_;
  double issuing_;
  double waiting_;
  double loading_;
  double streaming_;  // The cycles in which the whole launch could read its operands.
};

}  // namespace

// The router's choices are taken to be uniform, and four counts stand for their spread. A batch has its share of the
// experts, and so has a panel.
TokenTiles expected_tiles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, int experts) {
  constexpr double kDeviations[] = {-1.15, -0.32, 0.32, 1.15};
  constexpr double kShareOfShortMainloop = 0.5;
  const double all_experts = problem.whole.experts;
  const auto all_tokens = static_cast<double>(problem.all_tokens);
  const double chosen = all_experts > 1 ? all_experts * (1 - std::exp(-all_tokens / all_experts)) : 1;
  const double busy = std::max(chosen * static_cast<double>(tokens) / all_tokens, 1.0);
  const double mean = static_cast<double>(tokens) / busy;
  double tiles = 0;
  double short_tiles = 0;
  for (const double deviation : kDeviations) {
    const double count = std::max(mean + (busy > 1 ? deviation * std::sqrt(mean) : 0), 1.0);
    const double own = std::ceil(count / kernel.tile.tokens);
    tiles += own;
    short_tiles += count - (own - 1) * kernel.tile.tokens <= kernels::kShortTileTokens ? 1 : 0;
  }
  const double each = tiles / std::size(kDeviations);
  const double served = std::max(busy * experts / all_experts, 1.0);
  return {.experts = served,
          .count = served * each,
          .tokens = std::min<double>(busy > 1 ? mean / each : mean, kernel.tile.tokens),
          .share_multiplied = kernel.has_short_mainloop ? 1 - (1 - kShareOfShortMainloop) * short_tiles / tiles : 1};
}

double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

kernels::Epilogue epilogue_for(const MatmulKernel& kernel, const MatmulProblem& problem, i64 rows) {
  const kernels::MatmulArguments& a = problem.whole;
  const bool is_any_type = problem.is_scaled() || problem.has_scaled_copy();
  const bool has_type = a.y_dtype == KL_F32 || a.y_dtype == problem.x_type || is_any_type;
  if (!kernels::can_persist(kernel.tile) || !has_type || a.accumulates || (rows | a.y_stride) % 4 != 0)
    return kernels::Epilogue::kReduce;
  // A plain product's small tiles are bound by memory, and gain nothing by persisting.
  if (!kernels::can_tma_store(kernel.tile) && is_plain_product(kernel, problem)) return kernels::Epilogue::kReduce;
  // TMA writes whole chunks of 16 bytes.
  const bool suits_tma = a.y_dtype != KL_F32 && (rows | a.y_stride) % 8 == 0 && 2 * a.y_stride <= kLargestTmaPitch;
  return kernels::can_tma_store(kernel.tile) && suits_tma && !problem.has_experts() ? kernels::Epilogue::kTma
                                                                                    : kernels::Epilogue::kDirect;
}

double copying_cycles(const MatmulProblem& problem, i64 values) {
  const auto bytes = static_cast<double>(2 * values * problem.value_bytes());
  return problem.gpu->costs.helper_start + problem.gpu->streaming_cycles(bytes);
}

TimedSchedule best_schedule(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows,
                            int experts) {
  if (kernel.kind == MatmulKind::kGeneral) return {.cycles = general_cycles(kernel, problem, tokens, rows)};
  if (kernel.kind == MatmulKind::kGemv) return gemv_schedule(kernel, problem, tokens);
  if (kernel.kind == MatmulKind::kWarpSteps)
    return timed(problem.gpu->costs, fastest_warp_steps(kernel, problem, tokens));
  if (kernel.kind == MatmulKind::kFewRows) return {.cycles = few_rows_cycles(kernel, problem, tokens, rows)};
  if (kernel.kind == MatmulKind::kDots) return {.cycles = dots_cycles(kernel, problem, tokens, rows, experts)};
  if (kernel.kind == MatmulKind::kWarpTiles) return fastest_warp_tiles(kernel, problem, tokens, rows, experts);

  TimedSchedule fastest{.cycles = INFINITY};
  const int largest_cluster = problem.gpu->occupancy_of(kernel).cluster;
  const int fewest_rows = kernels::may_lose_rows(kernel.tile) ? 3 * kernels::kMmaRows : kernel.tile.rows;
  for (int tile_rows = kernel.tile.rows; tile_rows >= fewest_rows; tile_rows -= kernels::kMmaRows) {
    const Estimate estimate(kernel, problem, tokens, rows, experts, tile_rows);
    const Split split =
        problem.forced_split_k != 0 ? split_of(problem.forced_split_k) : estimate.fastest_split(largest_cluster);
    const double cycles = estimate.cycles(split);
    if (cycles >= fastest.cycles) continue;
    // Multicast ties two blocks to each other's pace, and pays only where the L2 cache is busy for long.
    const bool fills_tiles = tokens >= 2 * i64{kernel.tile.tokens} && divide_up<i64>(rows, tile_rows) % 2 == 0;
    const bool multicast_x = split.blocks == 1 && largest_cluster > 1 && kernels::can_tma_store(kernel.tile) &&
                             fills_tiles && !problem.has_experts() && estimate.tiles() > 2 * problem.multiprocessors;
    fastest = {cycles, {.split_k = split.blocks, .tile_rows = static_cast<u16>(tile_rows), .multicast_x = multicast_x}};
  }
  return fastest;
}

}  // namespace kernlet::plugin
