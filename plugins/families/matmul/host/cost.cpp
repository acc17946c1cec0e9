// Times are in cycles of a multiprocessor. The constants are fitted to timings of every tile and split on an H100, so
// they rank choices and are not the hardware's own figures. Other GPUs differ less in their proportions.
#include "plugins/families/matmul/host/cost.hpp"

#include <algorithm>
#include <cmath>

namespace kernlet::plugin {
namespace {

// For each multiprocessor.
constexpr double kMemoryBytesPerCycle = 16.3;
constexpr double kCacheBytesPerCycle = 60;  // If all draw at once.
constexpr double kMostBytesPerCycle = 77;

// Of things that run side by side: a little more than the longest, and more so the closer the others come.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

i64 resident_blocks(const MatmulKernel& row) { return row.shared_bytes <= 113 * 1024 ? row.tile.blocks_per_sm : 1; }

double few_rows_cycles(const MatmulKernel& row, const Problem& problem, i64 tokens, i64 rows) {
  constexpr double kCyclesToLaunch = 540;
  constexpr double kCyclesToStartBlock = 1010;
  constexpr double kCyclesBetweenWaves = 5000;  // Of the widest blocks, with a scale for each run.
  constexpr double kCyclesPerTurn = 940;
  constexpr double kCyclesPerSlab = 24;  // For a box, and one more for each token.
  const kernels::MatmulTile& tile = row.tile;
  const Grid grid = grid_of(row, problem, tokens, rows);
  const i64 blocks_each = divide_up(grid.token_blocks * grid.row_blocks, problem.multiprocessors);
  const auto waves = static_cast<double>(divide_up(blocks_each, resident_blocks(row)));
  const auto slabs = static_cast<double>(divide_up<i64>(divide_up(rows, grid.row_blocks), kernels::kMmaRows));
  const auto own_tokens = static_cast<double>(std::min<i64>(tokens, tile.tokens));
  const i64 turn_columns = i64{tile.columns_per_step} * tile.warps;
  const double boxes = static_cast<double>(blocks_each * turn_columns) / kernels::kKTileColumns;
  const double turn = waves * kCyclesPerTurn + boxes * (slabs * (kCyclesPerSlab + tile.tokens) + own_tokens / 2);
  const double streaming = static_cast<double>(rows * problem.whole.w_pitch) /
                           (kMemoryBytesPerCycle * static_cast<double>(problem.multiprocessors));
  const double looping = static_cast<double>(divide_up(problem.whole.columns, turn_columns)) * turn;
  const bool scales_too_often = row.span < kernels::kKTileColumns && !problem.whole.scale_per_run;
  const double between = row.span < kernels::kKTileColumns && tile.warps > 8 ? (waves - 1) * kCyclesBetweenWaves : 0;
  const double starting = waves * (kCyclesToStartBlock + own_tokens * tile.rows) + between;
  return (scales_too_often ? 2 : 1) * (kCyclesToLaunch + overlapped({looping, streaming}) + starting);
}

// A cluster's blocks must be near each other, which leaves some multiprocessors without one. How many differs from
// card to card, and these are the lowest seen.
struct Split {
  u32 blocks;
  int usable_percent;
};
constexpr Split kSplits[] = {{1, 100}, {2, 100}, {3, 89}, {4, 85}, {6, 78}, {8, 79}};

// One launch of a tiled kernel, and what it takes of each tile.
class Estimate {
 public:
  Estimate(const MatmulKernel& row, const Problem& problem, i64 tokens, i64 rows, int experts)
      : tile_(row.tile),
        multiprocessors_(problem.multiprocessors),
        resident_(resident_blocks(row)),
        tma_store_(can_tma_store(row, problem, rows) && 4 * tokens > tile_.tokens) {
    const kernels::MatmulArguments& a = problem.whole;
    const bool decodes = problem.is_decoded_by(row);
    const int step_boxes = decodes ? kernels::kKTilesPerStep : 1;
    steps_ = divide_up<i64>(a.columns * problem.value_bytes(), i64{step_boxes} * kernels::kKTileBytes);
    has_table_ = row.fills_pair_table;

    // A batch has its share of the experts, and some of those have more than their share of its tokens.
    const i64 busy = divide_up(std::min<i64>(a.experts, problem.all_tokens) * tokens, problem.all_tokens);
    const i64 own_tokens = divide_up(tokens, busy) + (busy > 1 ? tokens / busy / 2 : 0);
    const i64 served = divide_up<i64>(busy * experts, a.experts);
    tiles_ = divide_up<i64>(own_tokens, tile_.tokens) * served * divide_up<i64>(rows, tile_.rows);
    const auto tile_tokens = static_cast<double>(std::min<i64>(own_tokens, tile_.tokens));
    outputs_ = tile_tokens * tile_.rows;

    const double groups = tile_.rows / double{kernels::kWgmmaRows};
    const bool is_wgmma = row.kind == MatmulKind::kTiles && kernels::uses_wgmma(tile_);
    const double decoding = step_boxes * row.decode_cycles;
    products_ = step_boxes * groups * tile_.tokens * kCyclesPerToken;
    if (is_wgmma && a.scale_per_box && !row.scales_by_token)
      products_ = products_ * kFactorOfStagedScales + kCyclesToStageScales;
    issuing_ = groups * decoding + products_ * (is_wgmma ? kShareOfWgmmaInIssuing : 1);
    waiting_ = decoding * kWaitingPerDecoding;

    const double boxes = static_cast<double>(a.columns * problem.value_bytes()) / kernels::kKTileBytes;
    const double row_bytes = decodes ? static_cast<double>(a.w_pitch) / boxes : kernels::kKTileBytes;
    const double w_bytes = tile_.rows * row_bytes;
    const double x_bytes = tile_tokens * kernels::kKTileBytes;
    const bool helpers_copy = decodes && a.w_pitch % 16 != 0;
    const double w_factor = helpers_copy ? kUnalignedFactor : 1;
    if (helpers_copy) issuing_ += step_boxes * w_bytes / kCopiedBytesPerIssue;
    loading_ = step_boxes * (kCyclesPerBox + (w_factor * w_bytes + x_bytes) / kMostBytesPerCycle);
    if (is_wgmma && !decodes) loading_ = std::max(loading_, kLeastCyclesPerStage);
    streaming_ = boxes / static_cast<double>(multiprocessors_) *
                 overlapped({static_cast<double>(rows * served) * row_bytes / kMemoryBytesPerCycle,
                             static_cast<double>(tiles_) * (w_bytes + x_bytes) / kCacheBytesPerCycle});
  }

  [[nodiscard]] i64 tiles() const { return tiles_; }
  [[nodiscard]] bool is_worth_trying(const Split& split) const {
    // Blocks that share a multiprocessor leave no room for the next kernel's, which short ones do not make up for.
    const bool is_crowded = tiles_ * split.blocks > multiprocessors_;
    const i64 least_steps = is_crowded && resident_ > 1 ? 2 * tile_.k_slices : 1;
    return split.blocks * least_steps <= steps_ && tiles_ * split.blocks <= 3 * multiprocessors_ * resident_;
  }

  [[nodiscard]] double cycles(const Split& split) const {
    const i64 usable = std::max<i64>(multiprocessors_ * split.usable_percent / 100, split.blocks);
    const i64 waves = divide_up(tiles_, usable * resident_ / split.blocks);
    const i64 own_steps = divide_up<i64>(steps_, split.blocks);
    const auto steps = static_cast<double>(std::max(divide_up(tiles_ * split.blocks, usable), waves) * own_steps);
    const auto rounds = static_cast<double>(waves * divide_up<i64>(own_steps, tile_.k_slices));
    return overlapped({steps * products_, steps * issuing_ + rounds * waiting_, steps * loading_, streaming_}) +
           ends(split, static_cast<double>(waves));
  }

 private:
  static constexpr double kCyclesPerToken = 1.72;  // For 64 rows of a box.
  static constexpr double kFactorOfStagedScales = 1.8;
  static constexpr double kCyclesToStageScales = 480;
  static constexpr double kShareOfWgmmaInIssuing = 0.664;
  static constexpr double kWaitingPerDecoding = 1.195;
  static constexpr double kCyclesPerBox = 12;
  static constexpr double kLeastCyclesPerStage = 200;
  static constexpr double kUnalignedFactor = 2.75;
  static constexpr double kCopiedBytesPerIssue = 90;
  static constexpr double kCyclesToStartBlock = 5040;
  static constexpr double kCyclesToFillTable = 423;
  static constexpr double kShareOfStartShown = 0.756;  // Where two blocks fit a multiprocessor.
  static constexpr double kCyclesToMeet = 970;
  static constexpr double kCyclesToStartWarp = 25.6;
  static constexpr double kCyclesToMeetEach = 371;
  static constexpr double kOutputsPerCycle = 3.34;
  static constexpr double kCyclesToStartMapped = 1320;
  static constexpr double kMappedOutputsPerCycle = 13;

  [[nodiscard]] double ends(const Split& split, double waves) const {
    if (tma_store_ && split.blocks == 1) return kCyclesToStartMapped + waves * outputs_ / kMappedOutputsPerCycle;
    const double start = kCyclesToStartBlock + (has_table_ ? kCyclesToFillTable : 0) + tile_.warps * kCyclesToStartWarp;
    const double meeting = kCyclesToMeet + split.blocks * kCyclesToMeetEach;
    return waves * (start * (resident_ > 1 ? kShareOfStartShown : 1) + outputs_ / kOutputsPerCycle +
                    (split.blocks > 1 ? meeting : 0));
  }

  const kernels::MatmulTile& tile_;
  i64 multiprocessors_;
  i64 resident_;
  bool tma_store_;  // Which saves nothing if most of the tile is empty.
  bool has_table_;
  i64 steps_;
  i64 tiles_;
  double outputs_;
  double products_;  // These four are for a step.
  double issuing_;
  double waiting_;
  double loading_;
  double streaming_;
};

}  // namespace

bool can_tma_store(const MatmulKernel& row, const Problem& problem, i64 rows) {
  const kernels::MatmulArguments& a = problem.whole;
  const bool has_type = problem.is_scaled() ? a.y_dtype != KL_F32 : a.y_dtype == problem.x_type;
  // The engine writes whole pieces of 16 bytes.
  return row.kind == MatmulKind::kTiles && kernels::can_tma_store(row.tile) && has_type && !a.accumulates &&
         !problem.has_experts() && rows % 8 == 0 && a.y_stride % 8 == 0 && 2 * a.y_stride <= Backend::kLargestMapPitch;
}

double copying_cycles(const Problem& problem, i64 values) {
  constexpr double kCyclesForAnotherKernel = 6790;
  const auto bytes = static_cast<double>(2 * values * problem.value_bytes());
  return kCyclesForAnotherKernel + bytes / (kMemoryBytesPerCycle * static_cast<double>(problem.multiprocessors));
}

Schedule best_schedule(const MatmulKernel& row, const Problem& problem, i64 tokens, i64 rows, int experts) {
  constexpr double kFactorWithoutEngine = 1.5;
  if (row.kind == MatmulKind::kGeneral) return {};
  if (row.kind == MatmulKind::kFewRows) return {few_rows_cycles(row, problem, tokens, rows)};
  const Estimate estimate(row, problem, tokens, rows, experts);
  Schedule best{estimate.cycles(kSplits[0])};
  if (row.kind == MatmulKind::kWarpTiles) return {kFactorWithoutEngine * best.cycles};
  for (const Split& split : std::span(kSplits).subspan(1)) {
    if (!estimate.is_worth_trying(split)) break;
    if (const double cycles = estimate.cycles(split); cycles < best.cycles) best = {cycles, split.blocks};
  }
  // Sharing ties two blocks to each other's pace, and pays only where the cache is busy for long.
  const bool fills_tiles = tokens >= 2 * i64{row.tile.tokens} && divide_up<i64>(rows, row.tile.rows) % 2 == 0;
  best.multicast_x = best.split_k == 1 && kernels::can_tma_store(row.tile) && fills_tiles && !problem.has_experts() &&
                     estimate.tiles() > 2 * problem.multiprocessors;
  return best;
}

}  // namespace kernlet::plugin
