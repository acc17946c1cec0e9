// Times are in cycles of a multiprocessor. The constants are fitted to an H100; other GPUs differ less in their
// proportions.
#include "plugins/host/matmul/cost.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace kernlet::plugin {
namespace {

constexpr double kMemoryBytesPerCycle = 13;  // For each multiprocessor, if all draw at once.
constexpr double kCacheBytesPerCycle = 24;
constexpr double kMostBytesPerCycle = 40;  // What one can draw.
constexpr double kCyclesToLaunch = 4000;
constexpr double kCyclesToStartBlock = 3000;
constexpr double kCyclesToMeet = 1200;
constexpr u32 kMostSplits = 8;

// For 64 rows of a box.
double decoding_cycles(const Row& row, int format) {
  if (row.weights != Takes::kStored) return 0;
  switch (format) {
    case Grouped<4>::kId:
    case gguf::Q40::kId:
    case gguf::Q4K::kId: return 150;
    case Nf4::kId:
    case Fp4::kId:
    case Mxfp4::kId: return 170;
    case gguf::Q80::kId:
    case gguf::Q6K::kId: return 200;
    default: return 300;
  }
}

// Clusters of more than two blocks leave some multiprocessors without one.
i64 clusters_at_once(i64 multiprocessors, u32 blocks) {
  return std::max<i64>((blocks <= 2 ? multiprocessors : multiprocessors * 10 / 11) / blocks, 1);
}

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
  const kernels::MatmulArguments& a = problem.whole;
  const kernels::Tile& tile = row.tile;
  const bool is_wgmma = row.kind == Kind::kTiles && kernels::uses_wgmma(tile);
  const bool decodes = row.weights == Takes::kStored && !problem.is_scaled();
  const int step_boxes = decodes ? kernels::kStepBoxes : 1;
  const auto steps = divide_up<i64>(a.columns * problem.value_bytes(), i64{step_boxes} * kernels::kBoxBytes);

  // Experts are taken to have equal counts.
  const i64 busy = std::min<i64>(a.experts, tokens);
  const i64 own_tokens = divide_up(tokens, busy);
  const i64 token_tiles = divide_up(
      divide_up<i64>(own_tokens + (busy > 1 ? own_tokens / 2 : 0), tile.tokens) * busy * experts, i64{a.experts});
  const auto row_tiles = divide_up<i64>(rows, tile.rows);

  const double groups = tile.rows / 64.0;
  const double products = groups * std::max(2 * tile.tokens, 64) * (is_wgmma ? 1 : 1.6);
  const double decoding = decodes ? groups * decoding_cycles(row, a.w.format) : 0;
  const double work = std::max(products, decoding) + 0.15 * std::min(products, decoding);
  const double row_bytes = decodes
                               ? static_cast<double>(a.w_pitch * kernels::kBoxColumns) / static_cast<double>(a.columns)
                               : kernels::kBoxBytes;
  const double x_bytes = static_cast<double>(std::min<i64>(own_tokens, tile.tokens)) * kernels::kBoxBytes;
  const auto multiprocessors = static_cast<double>(problem.multiprocessors);
  const double streaming = static_cast<double>(steps * step_boxes * rows * busy * experts) / a.experts * row_bytes /
                           (kMemoryBytesPerCycle * multiprocessors);

  const auto cut_of = [&](u32 splits, bool shares_x) {
    const u32 blocks = shares_x ? 2 : splits;
    const i64 units = token_tiles * divide_up<i64>(row_tiles, shares_x ? 2 : 1);
    const i64 at_once = clusters_at_once(problem.multiprocessors, blocks);
    const auto waves = static_cast<double>(divide_up(units, at_once));
    const double sharing = static_cast<double>(std::min(units, at_once) * blocks) / multiprocessors;
    const double loading = (tile.rows * row_bytes + (shares_x ? x_bytes / 2 : x_bytes)) /
                           std::min(kMostBytesPerCycle, kCacheBytesPerCycle / sharing);
    const auto boxes = static_cast<double>(round_up<i64>(divide_up<i64>(steps, splits), tile.depth) * step_boxes);
    const double outputs = x_bytes / kernels::kBoxBytes * tile.rows;
    const double ends = splits == 1 && can_map_y(row, problem, rows)
                            ? outputs / 16
                            : kCyclesToStartBlock + outputs / 6 + (blocks > 1 ? kCyclesToMeet : 0);
    const double looping = boxes * (std::max(work, loading) + 0.1 * std::min(work, loading));
    return Cut{kCyclesToLaunch + std::max(waves * looping, streaming) + waves * ends, splits, shares_x};
  };

  if (const char* forced = std::getenv("KL_CUT"); forced != nullptr && forced[0] != 0)
    return cut_of(forced[0] - '0', forced[1] == 's');  // TUNING
  Cut best = cut_of(1, false);
  const auto consider = [&](const Cut& cut) { best = cut.cycles < best.cycles ? cut : best; };
  if (!is_wgmma) return best;
  if (row_tiles > 1 && tile.tokens >= 32) consider(cut_of(1, true));
  for (u32 splits = 2;
       splits <= std::min<i64>(kMostSplits, steps) && token_tiles * row_tiles * splits <= 3 * problem.multiprocessors;
       ++splits)
    consider(cut_of(splits, false));
  return best;
}

}  // namespace kernlet::plugin
