// Times are in cycles of a multiprocessor. The constants are fitted to timings of every tile and split on an H100, so
// they rank choices and are not the hardware's own figures. Other GPUs differ less in their proportions.
#include "plugins/host/matmul/cost.hpp"

#include <algorithm>
#include <cstdlib>

namespace kernlet::plugin {
namespace {

constexpr double kMemoryBytesPerCycle = 15;  // For each multiprocessor.
constexpr double kCacheBytesPerCycle = 60;
constexpr double kCyclesToLaunch = 2000;
constexpr double kCyclesToStartBlock = 3500;
constexpr double kShareOfStartShown = 0.57;  // Where two blocks fit a multiprocessor.
constexpr double kCyclesToMeet = 1200;
constexpr double kCyclesToMeetMore = 600;
constexpr double kOutputsPerCycle = 4.9;
constexpr double kMappedOutputsPerCycle = 5.7;
constexpr double kCyclesPerToken = 1.3;  // For 64 rows of a box.
constexpr double kCyclesPerTokenOnMma = 0.84;
constexpr double kCyclesPerBox = 8;
constexpr double kWarpsLostToWaiting = 4.8;
constexpr double kShareOfProductsShown = 0.56;
constexpr double kShareOfLoadingShown = 0.44;
constexpr double kShareOfStreamingShown = 0.36;

// For 64 rows of a box.
double decoding_cycles(int format) {
  switch (format) {
    case Grouped<4>::kId: return 84;
    case gguf::Q40::kId:
    case gguf::Q4K::kId: return 94;
    case Nf4::kId:
    case Fp4::kId:
    case Mxfp4::kId: return 102;
    case gguf::Q80::kId:
    case gguf::Q6K::kId: return 121;
    case RowInt8::kId:
    case Grouped<8>::kId:
    case Fp8E4m3::kId:
    case Fp8E5m2::kId: return 138;
    default: return 295;
  }
}

// Of two things that run side by side, the shorter still shows in part.
double overlapped(double a, double b, double share) { return std::max(a, b) + share * std::min(a, b); }

// A cluster's blocks must be near each other, which leaves some multiprocessors without one.
struct Split {
  u32 blocks;
  int usable_percent;
};
constexpr Split kSplits[] = {{1, 100}, {2, 100}, {3, 89}, {4, 85}, {6, 78}, {8, 79}};

// One launch, and what it takes of each tile.
class Estimate {
 public:
  Estimate(const Row& row, const Problem& problem, i64 tokens, i64 rows, int experts)
      : tile_(row.tile),
        multiprocessors_(problem.multiprocessors),
        resident_(row.shared_bytes <= 113 * 1024 ? tile_.resident : 1),
        maps_y_(can_map_y(row, problem, rows)) {
    const kernels::MatmulArguments& a = problem.whole;
    const bool decodes = problem.is_decoded_by(row);
    step_boxes_ = decodes ? kernels::kStepBoxes : 1;
    steps_ = divide_up<i64>(a.columns * problem.value_bytes(), step_boxes_ * kernels::kBoxBytes);

    // Some experts have more than their share of the tokens.
    const i64 busy = std::min<i64>(a.experts, tokens);
    const i64 own_tokens = divide_up(tokens, busy) + (busy > 1 ? tokens / busy / 2 : 0);
    const i64 served = divide_up<i64>(busy * experts, a.experts);
    tiles_ = divide_up<i64>(own_tokens, tile_.tokens) * served * divide_up<i64>(rows, tile_.rows);

    const double groups = tile_.rows / double{kernels::kGroupRows};
    const bool is_wgmma = row.kind == Kind::kTiles && kernels::uses_wgmma(tile_);
    products_ = groups * tile_.tokens * (is_wgmma || row.kind != Kind::kTiles ? kCyclesPerToken : kCyclesPerTokenOnMma);
    decoding_ = decodes ? groups * decoding_cycles(a.w.format) : 0;
    const double row_bytes =
        decodes ? static_cast<double>(a.w_pitch * kernels::kBoxColumns) / static_cast<double>(a.columns)
                : kernels::kBoxBytes;
    const auto tile_tokens = static_cast<double>(std::min<i64>(own_tokens, tile_.tokens));
    loading_ = kCyclesPerBox + (tile_.rows * row_bytes + tile_tokens * kernels::kBoxBytes) / kCacheBytesPerCycle;
    outputs_ = tile_tokens * tile_.rows;
    streaming_ = static_cast<double>(steps_ * step_boxes_ * rows * served) * row_bytes /
                 (kMemoryBytesPerCycle * static_cast<double>(multiprocessors_));
  }

  [[nodiscard]] i64 tiles() const { return tiles_; }
  [[nodiscard]] bool is_worth_trying(const Split& split) const {
    return split.blocks <= steps_ && tiles_ * split.blocks <= 3 * multiprocessors_ * resident_;
  }

  [[nodiscard]] double cycles(const Split& split) const {
    const i64 usable = std::max<i64>(multiprocessors_ * split.usable_percent / 100, split.blocks);
    const i64 waves = divide_up(tiles_, usable * resident_ / split.blocks);
    const i64 blocks_each = std::max(divide_up(tiles_ * split.blocks, usable), waves);
    const auto warps =
        static_cast<double>(tile_.rows * tile_.depth * std::min(blocks_each, resident_)) / kernels::kSlabRows;
    const double work = overlapped(products_, decoding_ * (1 + kWarpsLostToWaiting / warps), kShareOfProductsShown);
    const i64 boxes = round_up<i64>(divide_up<i64>(steps_, split.blocks), tile_.depth) * step_boxes_;
    const double looping = static_cast<double>(blocks_each * boxes) * overlapped(work, loading_, kShareOfLoadingShown);
    return kCyclesToLaunch + overlapped(looping, streaming_, kShareOfStreamingShown) +
           static_cast<double>(waves) * ends(split);
  }

 private:
  [[nodiscard]] double ends(const Split& split) const {
    if (maps_y_ && split.blocks == 1) return outputs_ / kMappedOutputsPerCycle;
    return kCyclesToStartBlock * (resident_ > 1 ? kShareOfStartShown : 1) + outputs_ / kOutputsPerCycle +
           (split.blocks > 1 ? kCyclesToMeet : 0) + (split.blocks > 2 ? kCyclesToMeetMore : 0);
  }

  const kernels::Tile& tile_;
  i64 multiprocessors_;
  i64 resident_;
  bool maps_y_;
  i64 step_boxes_;
  i64 steps_;
  i64 tiles_;
  double products_;  // These three are for a box.
  double decoding_;
  double loading_;
  double outputs_;
  double streaming_;
};

}  // namespace

bool can_map_y(const Row& row, const Problem& problem, i64 rows) {
  const kernels::MatmulArguments& a = problem.whole;
  const bool has_type = problem.is_scaled() ? a.y_dtype != KL_F32 : a.y_dtype == problem.x_type;
  // The engine writes whole pieces of 16 bytes.
  return row.kind == Kind::kTiles && kernels::can_map_y(row.tile) && has_type && !a.accumulates &&
         !problem.has_experts() && rows % 8 == 0 && a.y_stride % 8 == 0 && 2 * a.y_stride <= Backend::kLargestMapPitch;
}

double copying_cycles(const Problem& problem, i64 values) {
  const double bytes = 1.3 * static_cast<double>(values * problem.value_bytes());
  return kCyclesToLaunch + bytes / (kMemoryBytesPerCycle * static_cast<double>(problem.multiprocessors));
}

Cut best_cut(const Row& row, const Problem& problem, i64 tokens, i64 rows, int experts) {
  const Estimate estimate(row, problem, tokens, rows, experts);
  Cut best{estimate.cycles(kSplits[0])};
  if (row.kind != Kind::kTiles) return best;
  if (const char* forced = std::getenv("KL_CUT"); forced != nullptr && forced[0] != 0)
    return {0, u32(forced[0] - '0'), forced[1] == 's'};  // TUNING
  for (const Split& split : std::span(kSplits).subspan(1)) {
    if (!estimate.is_worth_trying(split)) break;
    if (const double cycles = estimate.cycles(split); cycles < best.cycles) best = {cycles, split.blocks};
  }
  // Sharing ties two blocks to each other's pace, and pays only where the cache is busy for long.
  const bool fills_tiles = tokens >= 2 * i64{row.tile.tokens} && divide_up<i64>(rows, row.tile.rows) % 2 == 0;
  best.shares_x = best.splits == 1 && kernels::can_map_y(row.tile) && fills_tiles && !problem.has_experts() &&
                  estimate.tiles() > 2 * problem.multiprocessors;
  return best;
}

}  // namespace kernlet::plugin
