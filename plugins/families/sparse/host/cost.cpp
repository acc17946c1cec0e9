// Estimates of a sparse product's time, fitted to an H100. They need only rank the kernels.
#include <algorithm>
#include <cmath>

#include "plugins/families/sparse/host/route.hpp"

namespace kernlet::plugin {
namespace {

constexpr double kMultiprocessors = 132;
// In a microsecond, on the whole GPU.
constexpr double kStreamedBytes = 2.6e6;
constexpr double kCachedBytes = 8.3e6;
constexpr double kPlainProducts = 1e6;
constexpr double kWgmmaBytePairs = 900e6;
constexpr double kMmaBytePairs = 350e6;
// Microseconds.
constexpr double kLaunch = 1;
constexpr double kPicosecond = 1e-6;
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
        bands(static_cast<double>(problem.whole.pattern.bands()) * batches),
        entries(in_band * bands),
        vector_length(problem.whole.pattern.vector_length()) {}

  double share;
  double batches;
  double rows;
  double columns;
  double depth;
  double length;
  double in_band;
  double bands;
  double entries;
  double vector_length;
};

double on_cuda_cores(const Work& work, bool is_sampled) {
  const double throughput = work.entries * work.vector_length * (work.length + 32) / (kPlainProducts * work.share);
  return 4 * kLaunch +
         std::max(throughput, 2 * kLoadLatency * (is_sampled ? work.vector_length * work.length / 64 : work.in_band));
}

// An entry costs for each slab something that does not shrink with it, and a band's start is worth some entries.
double gathering_for_spmm(const SparseKernel& kernel, const Work& work) {
  const double slab = kernel.tile.columns;
  const double slabs = std::max(std::ceil(work.length * sparse::bits_in(kernel.dtype) / 8 / slab), 1.0);
  const double each = kPicosecond * (kernel.sparse_dtype == KL_I16      ? 0.128 * (slab + 24)
                                     : sparse::is_integer(kernel.dtype) ? 0.053 * (slab + 110)
                                                                        : 0.061 * (slab + 110));
  const double writing = 2 * work.batches * work.rows * work.columns / kStreamedBytes;
  // One warp goes through a band, as fast as if it were one of so many.
  constexpr double kBusyWarps = 1200;
  return 3 * kLaunch + std::max((work.bands * (work.in_band + 55) * slabs * each + writing) / work.share,
                                kBusyWarps * work.in_band * each);
}

double gathering_for_sddmm(const SparseKernel& kernel, const Work& work) {
  const bool takes_lines = kernel.tile.columns > 1;
  const double step = takes_lines ? kernel.tile.columns : 64.0 * kernel.tile.stages;
  const double bytes = work.length * sparse::bits_in(kernel.dtype) / 8;
  const double each =
      kPicosecond * (takes_lines ? 0.103 * (bytes + 260) : 0.108 * (bytes + 40 + 90 * kernel.tile.stages));
  return 1.5 * kLaunch + kLoadLatency / 3 * std::ceil(bytes / step) +
         work.bands * (work.in_band + 45) * each / work.share;
}

double one_tiled_panel(const SparseKernel& kernel, const Work& work, const PanelShape& panel) {
  const kernels::SparseTile& tile = kernel.tile;
  const double saving = kernel.is_two_of_four ? 0.6 : 1;
  const double bytes = work.depth * sparse::bits_in(kernel.dtype) / 8;
  const double rate = (kernel.kind == SparseKind::kTiles ? kWgmmaBytePairs : kMmaBytePairs) / kMultiprocessors;
  const double multiplying = saving * tile.rows * tile.tokens * bytes / rate;
  const double loading = (saving * tile.rows + tile.tokens * (kernels::multicasts_b(tile) ? 0.5 : 1)) * bytes /
                         (kCachedBytes / kMultiprocessors);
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

double estimate(const SparseKernel& kernel, const SparseProblem& problem, const SparseRoute& route,
                i64 multiprocessors) {
  const Work work(problem, multiprocessors);
  if (kernel.kind == SparseKind::kGeneral) return on_cuda_cores(work, problem.is_sampled);
  const PanelShape whole = problem.shape();
  const double stripes =
      pieces(whole.batches, route.panel.batches) * (whole.columns > 0 ? pieces(whole.columns, route.panel.columns) : 1);
  const double panels = stripes * pieces(whole.rows, route.panel.rows);
  const auto copying = [&](double times, double lines, i64 at_once) {
    const double bytes = std::min(lines, static_cast<double>(at_once)) * static_cast<double>(route.panel.batches) *
                         work.depth * sparse::bits_in(kernel.dtype) / 8;
    return times * (kLaunch + 1.5 * bytes / (kStreamedBytes * work.share));
  };
  double time = (route.copies_a ? copying(panels, work.rows, route.panel.rows) : 0) +
                (route.copies_b ? copying(stripes, work.columns, route.panel.columns) : 0);
  if (!is_tiled(kernel)) return time + (problem.is_sampled ? gathering_for_sddmm : gathering_for_spmm)(kernel, work);
  const double all_entries = kPicosecond * work.entries / work.share;
  if (problem.is_sampled) time += 2 * kLaunch * panels + all_entries * (21 + 1.5 * work.vector_length);
  if (!problem.is_sampled && route.copies_a) time += kLaunch * panels + all_entries * (10 + work.vector_length);
  return time + panels * one_tiled_panel(kernel, work, route.panel);
}

}  // namespace kernlet::plugin
