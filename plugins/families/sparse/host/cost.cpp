// Estimates of a sparse product's time, fitted to an H100. They need only rank the kernels.
#include <algorithm>
#include <cmath>

#include "plugins/families/sparse/host/csr.hpp"
#include "plugins/families/sparse/host/slabs.hpp"
#include "plugins/families/sparse/host/stream.hpp"

namespace kernlet::plugin {
namespace {

constexpr double kMultiprocessors = 132;
// What the whole GPU does in a microsecond. A byte pair is a byte of a's row against one of b's.
constexpr double kDramBytes = 2.6e6;
constexpr double kL2Bytes = 8.3e6;
constexpr double kCudaCoreProducts = 1e6;
constexpr double kWgmmaBytePairs = 900e6;
constexpr double kMmaBytePairs = 350e6;
// Times, in microseconds.
constexpr double kLaunch = 1;
constexpr double kPicosecond = 1e-6;
constexpr double kLoadLatency = 0.45;

constexpr double kOutputBytes = 2;  // Every output is costed as 16 bits, so that its type does not change the choice.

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

  double share;  // This GPU's multiprocessors, as a share of an H100's.
  double batches;
  double rows;
  double columns;
  double depth;
  double length;
  double in_band;  // The entries of an average band.
  double bands;
  double entries;
  double vector_length;
};

// A gathered entry's time is a line in the bytes of b that it reads.
struct EntryCost {
  double picoseconds_per_byte;
  double overhead_bytes;

  [[nodiscard]] double of(double bytes) const {
    return kPicosecond * (picoseconds_per_byte * (bytes + overhead_bytes));
  }
};

// The time is bound by throughput, or by the chain of dependent loads in one band.
double on_cuda_cores(const Work& work, bool is_sampled) {
  constexpr double kProductsPerEntryRead = 32;
  constexpr double kColumnsInFlight = 64;  // An SDDMM warp loads two for each lane.
  const double throughput =
      work.entries * work.vector_length * (work.length + kProductsPerEntryRead) / (kCudaCoreProducts * work.share);
  const double chain = is_sampled ? work.vector_length * work.length / kColumnsInFlight : work.in_band;
  return 4 * kLaunch + std::max(throughput, 2 * kLoadLatency * chain);
}

double gathering_for_spmm(const SparseKernel& kernel, const Work& work) {
  constexpr EntryCost kTwoPlanes{0.128, 24};
  constexpr EntryCost kOnePlane{0.053, 110};
  constexpr EntryCost kFloats{0.061, 110};
  constexpr double kEntriesPerBandStart = 55;
  constexpr double kBusyWarps = 1200;  // A lone warp goes through its band as fast as if it were one of this many.
  const double tile_bytes = std::get<kernels::SpmmTile>(kernel.tile).column_bytes;
  const double tiles = std::max(std::ceil(work.length * sparse::bits_in(kernel.dtype) / 8 / tile_bytes), 1.0);
  const EntryCost cost = kernel.sparse_dtype == KL_I16      ? kTwoPlanes
                         : sparse::is_integer(kernel.dtype) ? kOnePlane
                                                            : kFloats;
  const double each = cost.of(tile_bytes);
  const double epilogue = kOutputBytes * work.batches * work.rows * work.columns / kDramBytes;
  return 3 * kLaunch +
         std::max((work.bands * (work.in_band + kEntriesPerBandStart) * tiles * each + epilogue) / work.share,
                  kBusyWarps * work.in_band * each);
}

double gathering_for_sddmm(const SparseKernel& kernel, const Work& work) {
  constexpr int kCacheLine = 128;
  constexpr double kEntriesPerBandStart = 45;
  const auto& tile = std::get<kernels::SddmmTile>(kernel.tile);
  const EntryCost by_lines{0.103, 260};
  const EntryCost by_quads{0.108, 40 + 90.0 * tile.steps_in_flight};
  const double bytes = work.length * sparse::bits_in(kernel.dtype) / 8;
  const double each = (tile.bytes_per_step == kCacheLine ? by_lines : by_quads).of(bytes);
  const double rounds = std::ceil(bytes / (tile.bytes_per_step * tile.steps_in_flight));
  return 1.5 * kLaunch + kLoadLatency / 3 * rounds +
         work.bands * (work.in_band + kEntriesPerBandStart) * each / work.share;
}

// A tile's mainloop is bound by the tensor cores or by L2, and its epilogue by DRAM.
double one_tiled_panel(const SparseKernel& kernel, const Work& work, const PanelShape& panel) {
  constexpr double kTwoOfFourShare = 0.6;  // 2:4 takes this share of the dense time, and of a's bytes.
  const auto& tile = std::get<kernels::PanelTile>(kernel.tile);
  const double saving = kernel.is_two_of_four ? kTwoOfFourShare : 1;
  const double bytes = work.depth * sparse::bits_in(kernel.dtype) / 8;
  const double rate = (kernel.kind == SparseKind::kTiles ? kWgmmaBytePairs : kMmaBytePairs) / kMultiprocessors;
  const double multiplying = saving * tile.a_rows * tile.b_rows * bytes / rate;
  const double loading = (saving * tile.a_rows + tile.b_rows * (kernels::multicasts_b(tile) ? 0.5 : 1)) * bytes /
                         (kL2Bytes / kMultiprocessors);
  const double epilogue = kOutputBytes * tile.a_rows * tile.b_rows / (kDramBytes / kMultiprocessors);
  const double waves =
      std::ceil(pieces(panel.rows, tile.a_rows) * pieces(panel.columns, tile.b_rows) / (kMultiprocessors * work.share));
  return 1.5 * kLaunch + waves * (std::max(multiplying, loading) + epilogue);
}

}  // namespace

double mean_entries(const sparse::Pattern& pattern) {
  const auto columns = static_cast<double>(pattern.columns.count);
  if (pattern.is_two_of_four) return columns / 2;
  const double positions =
      pieces(pattern.rows.whole, pattern.vector_length()) * static_cast<double>(pattern.columns.whole);
  return positions > 0 ? static_cast<double>(pattern.entries.whole) / positions * columns : 0;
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
    return times * (kLaunch + 1.5 * bytes / (kDramBytes * work.share));
  };
  double time = (route.copies_a ? copying(panels, work.rows, route.panel.rows) : 0) +
                (route.copies_b ? copying(stripes, work.columns, route.panel.columns) : 0);
  if (kernel.kind == SparseKind::kRows || kernel.kind == SparseKind::kRuns) return time + 2;
  if (kernel.kind == SparseKind::kSlabs) return time + 10000;
  if (kernel.kind == SparseKind::kStream) return time + 10000;
  if (!is_tiled(kernel)) return time + (problem.is_sampled ? gathering_for_sddmm : gathering_for_spmm)(kernel, work);
  // sample_panel and expand_bands take some picoseconds for each entry, and more for each of its values.
  const double all_entries = kPicosecond * work.entries / work.share;
  if (problem.is_sampled) time += 2 * kLaunch * panels + all_entries * (21 + 1.5 * work.vector_length);
  if (!problem.is_sampled && route.copies_a) time += kLaunch * panels + all_entries * (10 + work.vector_length);
  return time + panels * one_tiled_panel(kernel, work, route.panel);
}

}  // namespace kernlet::plugin
