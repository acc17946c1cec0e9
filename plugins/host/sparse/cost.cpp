// Estimates of a sparse product's time, fitted to an H100. They need only rank the kernels.
#include <algorithm>
#include <cmath>

#include "plugins/host/sparse/route.hpp"

namespace kernlet::plugin {
namespace {

constexpr double kMultiprocessors = 132;
// In a microsecond, on the whole GPU.
constexpr double kStreamedBytes = 2.6e6;
constexpr double kGatheredBytes = 7e6;
constexpr double kPlainProducts = 1e6;
constexpr double kWgmmaBytePairs = 800e6;
constexpr double kMmaBytePairs = 350e6;
// Microseconds.
constexpr double kLaunch = 2;
constexpr double kLoadLatency = 0.45;

double pieces(i64 length, i64 each) { return static_cast<double>(divide_up(length, each)); }

struct Work {
  Work(const SparseProblem& problem, i64 multiprocessors)
      : share(static_cast<double>(multiprocessors) / kMultiprocessors),
        batches(static_cast<double>(problem.whole.batches)),
        rows(static_cast<double>(problem.shape().rows)),
        columns(static_cast<double>(problem.shape().columns)),
        depth(static_cast<double>(problem.depth())),
        length(static_cast<double>(problem.whole.length)),
        in_band(mean_entries(problem.whole.pattern)),
        entries(in_band * static_cast<double>(problem.whole.pattern.bands()) * batches),
        vector_length(problem.whole.pattern.vector_length()) {}

  double share;
  double batches;
  double rows;
  double columns;
  double depth;
  double length;
  double in_band;
  double entries;
  double vector_length;
};

double on_ordinary_cores(const Work& work, bool is_sampled) {
  const double throughput = work.entries * work.vector_length * (work.length + 32) / (kPlainProducts * work.share);
  return 2 * kLaunch +
         std::max(throughput, 2 * kLoadLatency * (is_sampled ? work.vector_length * work.length / 64 : work.in_band));
}

double gathering(const Row& row, const Work& work, bool is_sampled) {
  const double step = is_sampled ? 64.0 * row.tile.stages : row.tile.columns;
  const double steps = std::max(std::ceil(work.length * sparse::bits_in(row.dtype) / 8 / step), 1.0);
  // Each step also costs something that does not shrink with it.
  const double throughput = work.entries * steps * (step + 32) * 0.8 / (kGatheredBytes * work.share);
  const double outputs = is_sampled ? work.entries * work.vector_length : work.batches * work.rows * work.columns;
  const double chain = is_sampled ? steps : work.in_band / (kernels::kWarpSize * row.tile.stages);
  return kLaunch + std::max(throughput + 2 * outputs / (kStreamedBytes * work.share), kLoadLatency * chain);
}

double one_tiled_panel(const Row& row, const Work& work, const PanelShape& panel) {
  const kernels::Tile& tile = row.tile;
  const double saving = row.weights == Takes::kTwoOfFour ? 0.6 : 1;
  const double bytes = work.depth * sparse::bits_in(row.dtype) / 8;
  const double rate = (row.kind == Kind::kTiles ? kWgmmaBytePairs : kMmaBytePairs) / kMultiprocessors;
  const double multiplying = saving * tile.rows * tile.tokens * bytes / rate;
  const double loading = (saving * tile.rows + tile.tokens * (kernels::shares_b(tile) ? 0.5 : 1)) * bytes /
                         (kGatheredBytes / kMultiprocessors);
  const double writing = 2.0 * tile.rows * tile.tokens / (kStreamedBytes / kMultiprocessors);
  const double waves =
      std::ceil(pieces(panel.rows, tile.rows) * pieces(panel.columns, tile.tokens) / (kMultiprocessors * work.share));
  return 1.5 * kLaunch + waves * (std::max(multiplying, loading) + writing);
}

}  // namespace

double mean_entries(const sparse::Pattern& pattern) {
  const auto columns = static_cast<double>(pattern.columns.count);
  if (pattern.is_two_of_four) return columns / 2;
  const double places =
      pieces(pattern.rows.whole, pattern.vector_length()) * static_cast<double>(pattern.columns.whole);
  return places > 0 ? static_cast<double>(pattern.entries.whole) / places * columns : 0;
}

double estimate(const Row& row, const SparseProblem& problem, const SparseRoute& route, i64 multiprocessors) {
  const Work work(problem, multiprocessors);
  if (row.kind == Kind::kPlain) return on_ordinary_cores(work, problem.is_sampled);
  const PanelShape whole = problem.shape();
  const double stripes =
      pieces(whole.batches, route.panel.batches) * (whole.columns > 0 ? pieces(whole.columns, route.panel.columns) : 1);
  const double panels = stripes * pieces(whole.rows, route.panel.rows);
  const auto copying = [&](double times, double lines, i64 at_once) {
    const double bytes = std::min(lines, static_cast<double>(at_once)) * static_cast<double>(route.panel.batches) *
                         work.depth * sparse::bits_in(row.dtype) / 8;
    return times * (kLaunch + 1.5 * bytes / (kStreamedBytes * work.share));
  };
  double time = (route.copies_a ? copying(panels, work.rows, route.panel.rows) : 0) +
                (route.copies_b ? copying(stripes, work.columns, route.panel.columns) : 0);
  if (!is_tiled(row)) return time + gathering(row, work, problem.is_sampled);
  if (problem.is_sampled)
    time += 2 * kLaunch * panels + 8 * work.entries * std::max(work.vector_length, 4.0) / (kStreamedBytes * work.share);
  if (!problem.is_sampled && route.copies_a)
    time += kLaunch * panels + work.entries * work.vector_length / (kStreamedBytes * work.share);
  return time + panels * one_tiled_panel(row, work, route.panel);
}

}  // namespace kernlet::plugin
