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
constexpr double kCudaCoreProducts = 2e5;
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
  const double chain = is_sampled ? work.vector_length * work.length / kColumnsInFlight
                                  : work.in_band * std::min(work.length / kernels::kWarpSize, 1.0);
  return 10 * kLaunch + std::max(throughput, 2 * kLoadLatency * chain);
}

// The CSR kernels take a time for each entry and each row, in each slice of 128 bytes or 32 values.
double by_rows(const SparseKernel& kernel, const sparse::Product& p, const Work& work, i64 multiprocessors) {
  const RowTeams teams(kernel, p, multiprocessors);
  const int chunks = std::get<kernels::CsrTile>(kernel.tile).chunks;
  const double slices = static_cast<double>(teams.slices) * std::max(chunks, 1);
  const bool is_cached = work.in_band >= 0.01 * work.depth;
  const double of_entry = chunks == 0 ? 3.5 : is_cached ? 9.5 : 14;
  const double of_row = chunks == 0 ? 50 : 70;
  // Two chunks save instructions, unless the team must grow so large that a block holds few rows.
  const double saving = chunks < 2 ? 1 : teams.team <= 16 && work.rows * work.length >= 2e5 ? 0.9 : 1.1;
  return 2 * kLaunch + saving * kPicosecond * slices * (of_entry * work.entries + of_row * work.bands) / work.share;
}

double by_runs(const SparseKernel& kernel, const sparse::Product& p, const Work& work) {
  const MergeGroups groups(kernel, p);
  const auto lanes = static_cast<double>(groups.lanes);
  const double of_entry = kernel.kind == SparseKind::kWarpRuns                 ? 5
                          : std::get<kernels::CsrTile>(kernel.tile).chunks > 0 ? 1.8 * std::max(lanes, 6.0)
                                                                               : 10 + 0.4 * lanes;
  return 8 * kLaunch +
         kPicosecond * static_cast<double>(groups.slices) * of_entry * (work.entries + 4 * work.bands) / work.share;
}

double sampling_entries(const SparseKernel& kernel, const Work& work) {
  const bool has_chunks = std::get<kernels::CsrTile>(kernel.tile).chunks > 0;
  const double steps = std::ceil(has_chunks ? work.length * sparse::bits_in(kernel.dtype) / 8 / 128 : work.length / 8);
  return 3.5 * kLaunch + kPicosecond * work.entries * (6 + (has_chunks ? 15 : 8) * steps) / work.share;
}

// A tile takes as long as b's slabs take to come, or as its gathers take to share the memory with them.
double from_slabs(const SparseKernel& kernel, const Work& work, const PanelShape& panel) {
  const double bands = std::ceil(static_cast<double>(panel.rows) / work.vector_length);
  const double tiles = 2 * std::ceil(bands / 2 / std::get<kernels::SlabTile>(kernel.tile).bands()) *
                       pieces(sparse::bytes_for(kernel.dtype, panel.columns), kernels::kKTileBytes);
  const double each = 3.5 + std::max(0.0019 * work.depth, 0.00105 * work.depth + 0.0232 * work.in_band);
  const double packing = 4 * kLaunch + 24 * kPicosecond * bands * work.in_band / work.share;
  return packing + each * std::ceil(tiles / (kMultiprocessors * work.share));
}

// Each pass over some columns of b decodes the values again.
double streaming(const SparseKernel& kernel, const sparse::Product& p, const Work& work) {
  const int columns = std::get<kernels::StreamTile>(kernel.tile).columns;
  const int bits = sparse::bits_in(kernel.sparse_dtype);
  const double of_value = kPicosecond * (0.14 + 0.005 * columns + 0.02 * bits);
  const double decoding = work.entries * of_value * std::ceil(work.columns / columns) / work.share;
  return (stream_parts(kernel, p) > 1 ? 6 : 4.5) * kLaunch + decoding +
         0.1 * work.entries * (bits + 2) / 8 / kDramBytes;
}

double gathering_for_spmm(const SparseKernel& kernel, const Work& work, i64 ways) {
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
                  kBusyWarps * work.in_band / static_cast<double>(ways) * each);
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
  const double tiles = pieces(panel.rows, tile.a_rows) * pieces(panel.columns, tile.b_rows);
  // A multiprocessor loads faster while others are idle. TMA is slow to fill the rows that b lacks with zeros.
  const double loaders =
      kernel.is_two_of_four ? std::clamp(tiles, 0.7 * kMultiprocessors, kMultiprocessors) : kMultiprocessors;
  const double missing =
      kernel.kind == SparseKind::kTiles ? static_cast<double>(std::max<i64>(tile.b_rows - panel.columns, 0)) : 0;
  const double loading =
      (saving * tile.a_rows + tile.b_rows * (kernels::multicasts_b(tile) ? 0.5 : 1) + 1.5 * missing) * bytes /
      (kL2Bytes / loaders);
  const double epilogue = kOutputBytes * tile.a_rows * tile.b_rows / (kDramBytes / kMultiprocessors);
  const double waves = std::ceil(tiles / (kMultiprocessors * work.share));
  return 1.5 * kLaunch + waves * (std::max(multiplying, loading) + epilogue);
}

double with_equal_rows(const SparseKernel& kernel, const SparseProblem& problem, const SparseRoute& route,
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
  double time = (route.copies_a ? copying(panels, work.rows, route.panel.rows) / (kernel.is_two_of_four ? 2 : 1) : 0) +
                (route.copies_b ? copying(stripes, work.columns, route.panel.columns) : 0);
  const sparse::Product& p = problem.whole;
  switch (kernel.kind) {
    case SparseKind::kRows: return time + by_rows(kernel, p, work, multiprocessors);
    case SparseKind::kRuns:
    case SparseKind::kWarpRuns:
      return time + (problem.is_sampled ? sampling_entries(kernel, work) : by_runs(kernel, p, work));
    case SparseKind::kGather:
      return time + (problem.is_sampled ? gathering_for_sddmm(kernel, work)
                                        : gathering_for_spmm(kernel, work, gather_ways(kernel, p, multiprocessors)));
    case SparseKind::kSlabs: return time + panels * from_slabs(kernel, work, route.panel);
    case SparseKind::kStream: return time + streaming(kernel, p, work);
    default: break;
  }
  // sample_panel and expand_bands take some picoseconds for each entry, and more for each of its values.
  const double all_entries = kPicosecond * work.entries / work.share;
  if (problem.is_sampled) time += 2 * kLaunch * panels + all_entries * (21 + 1.5 * work.vector_length);
  if (marks_bands(kernel, problem)) time += kLaunch * panels + all_entries * (10 + work.vector_length);
  return time + panels * one_tiled_panel(kernel, work, route.panel);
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
  // CSR with more columns is likely a graph, whose rows are far from equal. Only the kernels with runs are proof
  // against that.
  constexpr i64 kMostEvenColumns = 50'000;
  const sparse::Pattern& pattern = problem.whole.pattern;
  const double time = with_equal_rows(kernel, problem, route, multiprocessors);
  const bool may_be_skewed = !pattern.is_two_of_four && pattern.vector_shift == 0 &&
                             std::min(pattern.columns.whole, pattern.entries.whole) > kMostEvenColumns;
  return may_be_skewed && !has_runs(kernel) ? 8 * time + 10 * kLaunch : time;
}

}  // namespace kernlet::plugin
