#include "plugins/families/matmul/host/warp_tiles.hpp"

#include <algorithm>
#include <cmath>

#include "plugins/families/matmul/host/launch.hpp"

namespace kernlet::plugin {
namespace {

using kernels::kMmaRows;

// The bytes of one row of the weights, as the kernel reads them.
double row_bytes_of(const MatmulKernel& kernel, const MatmulProblem& problem) {
  const kernels::MatmulArguments& a = problem.whole;
  return static_cast<double>(problem.is_decoded_by(kernel) ? a.w_pitch : a.columns * problem.value_bytes());
}

// The tiles of tokens in a group of the rasterization: as many as half the L2 cache keeps, or else so many that a wave
// reads as much of x as of the weights.
i64 group_tiles_of(const MatmulKernel& kernel, const MatmulProblem& problem, i64 token_tiles) {
  const auto x_bytes = static_cast<double>(kernel.tile.tokens * problem.whole.columns * problem.value_bytes());
  const double w_bytes = kernel.tile.rows * row_bytes_of(kernel, problem);
  const double most = std::max({static_cast<double>(problem.l2_bytes) / 2 / x_bytes,
                                std::sqrt(static_cast<double>(problem.multiprocessors) * w_bytes / x_bytes), 1.0});
  return divide_up(token_tiles, divide_up(token_tiles, static_cast<i64>(most)));
}

// The time of one launch. In a round, each of a block's K slices takes one step.
class WarpEstimate {
 public:
  WarpEstimate(const MatmulKernel& kernel, const MatmulProblem& problem, const TokenTiles& expected, i64 rows,
               int tile_rows)
      : gpu_(*problem.gpu),
        costs_(gpu_.costs),
        expected_(expected),
        has_experts_(problem.has_experts()),
        resident_(gpu_.occupancy_of(kernel).blocks),
        steps_(problem.steps_of(kernel)) {
    const kernels::MatmulTile& tile = kernel.tile;
    const bool decodes = problem.is_decoded_by(kernel);
    slices_in_round_ = decodes ? tile.k_slices : 1;
    warps_ = tile_rows / tile.warp_rows * kernels::token_warps(tile) * tile.k_slices;
    const double slabs = static_cast<double>(tile.warp_rows) / kMmaRows;
    const double tokens = kernels::warp_tokens(tile);
    const double round_columns = static_cast<double>(problem.step_columns(kernel) * slices_in_round_);
    const double round_bytes = round_columns * static_cast<double>(problem.value_bytes());
    const double k_tiles = round_bytes / kernels::kKTileBytes / tile.k_slices;  // A warp's.
    const double mmas = slabs * tokens / kernels::kMmaTokens * 4 * k_tiles;
    const double w_bytes =
        tile_rows * row_bytes_of(kernel, problem) * round_columns / static_cast<double>(problem.whole.columns);
    const double copied_bytes = w_bytes + tile.tokens * round_bytes;
    const double stages = decodes ? kernels::kStepColumns / kernel.stage_columns : 1;

    tensor_ = mmas * costs_.warp_per_mma * gpu_.mma_slowness * mma_factor(kernel, problem);
    const double promoted = kernel.promotes_often ? slabs * tokens / 2 * (problem.whole.scale_per_k_tile ? 3 : 1) : 0;
    issuing_ = costs_.warp_per_round + mmas * costs_.warp_issue_per_mma + stages * costs_.warp_per_stage +
               slabs * k_tiles * kernel.decode_cycles * costs_.warp_decoding_factor +
               promoted * costs_.warp_per_promoted + copied_bytes / (16.0 * tile.threads()) * costs_.warp_per_chunk;
    const double read_rows = tokens + (decodes ? 0 : tile.warp_rows) + (kernel.fills_pair_table ? tile.warp_rows : 0);
    shared_ = (warps_ * read_rows * k_tiles * kernels::kKTileBytes + copied_bytes + (decodes ? w_bytes : 0)) /
              costs_.shared_bytes_per_cycle;
    loading_ = (w_bytes + expected.tokens * round_bytes) / costs_.warp_l2_bytes_per_cycle;
    const double steps_ahead = decodes ? 1 : tile.stages - 1;
    const double x_latency = decodes ? stages * costs_.x_latency / (kernel.x_stages - 1) : 0;
    waiting_ = overlapped({costs_.w_latency / steps_ahead, x_latency,
                           issuing_ * costs_.warp_issue_latency + tensor_ * costs_.warp_mma_latency});

    const double outputs = std::max<double>(expected.tokens, kernels::kMmaTokens) * tile.rows;
    starting_ = (decodes ? costs_.slabs_start : costs_.plain_start) +
                (kernel.fills_pair_table ? costs_.pair_table_start : 0) + tile.warps * costs_.start_per_warp +
                outputs * (costs_.per_output + tile.k_slices * costs_.per_sliced_output);
    row_tiles_ = static_cast<double>(divide_up<i64>(rows, tile_rows));
    streaming_ = gpu_.streaming_cycles(memory_bytes(kernel, problem, rows)) * costs_.warp_memory_factor;
  }

  [[nodiscard]] double cycles(const WarpGrid& grid) const {
    const i64 tiles =
        has_experts_ ? static_cast<i64>(std::ceil(expected_.count * row_tiles_)) : grid.whole_tiles + grid.split_tiles;
    const i64 split_tiles = std::min(grid.split_tiles, tiles);
    const Time whole = time_of(tiles - split_tiles, steps_);
    const Time split = time_of(split_tiles * grid.split_k, divide_up(steps_, grid.split_k));
    const double partials = static_cast<double>(split_tiles * grid.split_k * grid.tile_rows) * expected_.tokens;
    const double adding =
        costs_.split_start + partials * costs_.split_per_partial / static_cast<double>(gpu_.multiprocessors);
    // The costs are of another card, so a close call goes to the grid that leaves less of this one idle.
    constexpr double kDoubt = 0.15;
    const i64 places = round_up(tiles - split_tiles, gpu_.multiprocessors) * grid.split_k +
                       round_up(split_tiles * grid.split_k, gpu_.multiprocessors);
    const double idle = 1 - static_cast<double>(tiles * grid.split_k) / static_cast<double>(places);
    const double looping = overlapped({whole.looping + split.looping, streaming_}) * (1 + kDoubt * idle);
    return costs_.warp_launch + looping + whole.starting + split.starting + (split_tiles > 0 ? adding : 0);
  }

 private:
  struct Time {
    double looping;
    double starting;
  };

  // Over that of 16 bits, for the same bytes of K.
  [[nodiscard]] double mma_factor(const MatmulKernel& kernel, const MatmulProblem& problem) const {
    if (kernel.form == XForm::kSplit) return 1.5;
    if (!problem.is_scaled()) return 1;
    return problem.x_type == RowInt8::kId ? costs_.warp_int8_factor : costs_.warp_fp8_factor;
  }

  // The weights are read once for each group of tiles. A group's x is read by each of its waves, unless the L2 cache
  // keeps it.
  [[nodiscard]] double memory_bytes(const MatmulKernel& kernel, const MatmulProblem& problem, i64 rows) const {
    const double w_bytes = static_cast<double>(rows) * row_bytes_of(kernel, problem);
    const double tile_bytes = expected_.tokens * static_cast<double>(problem.whole.columns * problem.value_bytes());
    if (has_experts_) return expected_.experts * w_bytes + expected_.count * tile_bytes;
    const auto group = static_cast<double>(group_tiles_of(kernel, problem, std::llround(expected_.count)));
    const double waves = std::max(group * row_tiles_ / static_cast<double>(gpu_.multiprocessors * resident_), 1.0);
    const double share_lost = std::max(1 - gpu_.l2_bytes / (group * tile_bytes), 0.0);
    return std::ceil(expected_.count / group) * w_bytes + (waves - 1) * share_lost * expected_.count * tile_bytes;
  }

  // A round of so many blocks on one multiprocessor, which has four schedulers.
  [[nodiscard]] double round_cycles(i64 blocks) const {
    const auto count = static_cast<double>(blocks);
    const double warps = std::ceil(count * warps_ / 4);
    return overlapped({warps * tensor_, warps * issuing_, count * shared_, count * loading_, waiting_});
  }

  // For the multiprocessor that gets the most of these blocks.
  [[nodiscard]] Time time_of(i64 blocks, i64 steps) const {
    const i64 own = divide_up(blocks, gpu_.multiprocessors);
    const i64 full_turns = own / resident_;
    const i64 rest = own % resident_;
    const double rounds =
        static_cast<double>(full_turns) * round_cycles(resident_) + (rest > 0 ? round_cycles(rest) : 0);
    const i64 turns = divide_up(own, resident_);
    // Blocks that share a multiprocessor hide most of each other's prologues and epilogues, but for the first.
    const double later = static_cast<double>(own - std::min<i64>(turns, 1));
    const double starts = (turns > 0 ? 1 : 0) + later * (resident_ > 1 ? costs_.warp_start_share_shown : 1);
    return {rounds * static_cast<double>(divide_up<i64>(steps, slices_in_round_)), starts * starting_};
  }

  const GpuModel& gpu_;
  const Costs& costs_;
  TokenTiles expected_;
  bool has_experts_;
  i64 resident_;
  i64 steps_;
  int slices_in_round_;
  int warps_;  // Those that have rows.
  double row_tiles_;
  // The cycles of a round. For one warp: on the tensor cores, and issuing instructions. For one block: in shared
  // memory, loading from the L2 cache, and at least.
  double tensor_;
  double issuing_;
  double shared_;
  double loading_;
  double waiting_;
  double starting_;   // A block's prologue and epilogue.
  double streaming_;  // The cycles in which the whole launch could read its operands.
};

}  // namespace

// Only the tiles of the last wave are split. Which tiles of experts are empty is not known, so all of theirs are.
WarpGrid::WarpGrid(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows,
                   const Schedule& schedule)
    : tile_tokens(std::min<i64>(tokens, kernel.tile.tokens)),
      tile_rows(schedule.tile_rows),
      token_tiles(problem.token_tiles(tokens, kernel.tile.tokens)),
      row_tiles(divide_up(rows, tile_rows)),
      split_k(schedule.split_k) {
  const i64 tiles = token_tiles * row_tiles;
  split_tiles = split_k == 1 ? 0 : (problem.has_experts() ? tiles : (tiles - 1) % problem.multiprocessors + 1);
  whole_tiles = tiles - split_tiles;
}

TimedSchedule fastest_warp_tiles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows,
                                 int experts) {
  constexpr i64 kMostUnsplitTokens = 4;  // Decoding takes one launch, and no scratch.
  const kernels::MatmulTile& tile = kernel.tile;
  const TokenTiles expected = expected_tiles(kernel, problem, tokens, experts);
  const i64 forced = problem.forced_split_k;
  const bool is_decoding = tokens <= kMostUnsplitTokens && problem.is_decoded_by(kernel);
  const i64 most = forced != 0 ? forced : (is_decoding ? 1 : most_split_k(kernel, problem));
  // A tile of slabs may leave up to half of its warps idle, so that the blocks fill the GPU evenly.
  const int fewest_rows = problem.is_decoded_by(kernel) ? tile.rows / 2 + 1 : tile.rows;
  TimedSchedule fastest{.cycles = INFINITY, .schedule = {.tile_rows = static_cast<u16>(tile.rows)}};
  for (int tile_rows = tile.rows; tile_rows >= fewest_rows; tile_rows -= tile.warp_rows) {
    const WarpEstimate estimate(kernel, problem, expected, rows, tile_rows);
    for (i64 split_k = std::max<i64>(forced, 1); split_k <= most; ++split_k) {
      const Schedule schedule{.split_k = static_cast<u32>(split_k), .tile_rows = static_cast<u16>(tile_rows)};
      const WarpGrid grid(kernel, problem, tokens, rows, schedule);
      if (grid.partial_bytes() > problem.most_partial_bytes()) break;
      if (const double cycles = estimate.cycles(grid); cycles < fastest.cycles) fastest = {cycles, schedule};
    }
  }
  return fastest;
}

void launch_warp_tiles(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                       const Schedule& schedule, const kernels::MatmulArguments& part, uint32_t add_splits,
                       float* partials) {
  const auto& kernel = backend.kernel<MatmulKernel>(index);
  const WarpGrid grid(kernel, problem, part.tokens, part.rows, schedule);
  const i64 group_tiles = problem.has_experts() ? 1 : group_tiles_of(kernel, problem, grid.token_tiles);
  const kernels::WarpTilesArguments a{.order = {static_cast<u32>(grid.token_tiles), static_cast<u32>(group_tiles),
                                                static_cast<u32>(group_tiles * grid.row_tiles)},
                                      .tile_tokens = static_cast<int>(grid.tile_tokens),
                                      .tile_rows = schedule.tile_rows,
                                      .whole_tiles = static_cast<u32>(grid.whole_tiles),
                                      .split_k = schedule.split_k,
                                      .steps = static_cast<u32>(problem.steps_of(kernel)),
                                      .partials = partials,
                                      .matmul = part};
  backend.launch(index, grid.blocks(), &a, job.stream(), {.use_pdl = may_overlap(problem, part)});
  if (grid.split_tiles == 0) return;
  const i64 tile_blocks = divide_up<i64>(grid.tile_tokens * grid.tile_rows / 4, backend.kernel(add_splits).threads);
  backend.launch(add_splits, grid.split_tiles * tile_blocks, &a, job.stream(), {.use_pdl = true});
}

}  // namespace kernlet::plugin
