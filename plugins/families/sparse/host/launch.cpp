#include "plugins/families/sparse/host/launch.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "plugins/families/sparse/host/csr.hpp"
#include "plugins/families/sparse/host/slabs.hpp"
#include "plugins/families/sparse/host/stream.hpp"

namespace kernlet::plugin {
namespace {

using kernels::PanelArguments;
using sparse::Product;

class Launcher {
 public:
  Launcher(Backend& backend, const Job& job, uint32_t kernel, const SparsePlan& plan)
      : backend_(backend), job_(job), index_(kernel), kernel_(backend.kernel<SparseKernel>(kernel)), plan_(plan) {}

  void run(const SparseProblem& problem) {
    const SparseRoute& route = plan_.route;
    const PanelShape whole = problem.shape();
    const auto from = [](i64 first, i64 count, i64 end) { return Span{first, std::min(first + count, end)}; };
    for (i64 batch = 0; batch < whole.batches; batch += route.panel.batches) {
      // Without columns SDDMM must still look at the entries, which are all faulty.
      for (i64 column = 0; column < std::max<i64>(whole.columns, 1); column += std::max<i64>(route.panel.columns, 1)) {
        for (i64 row = 0; row < whole.rows; row += route.panel.rows) {
          const SparseProblem part =
              problem.part(from(batch, route.panel.batches, whole.batches), from(row, route.panel.rows, whole.rows),
                           from(column, route.panel.columns, whole.columns));
          run_panel(part, route, row == 0, column == 0 || route.panel.rows < whole.rows);
        }
      }
    }
  }

 private:
  void run_panel(const SparseProblem& part, const SparseRoute& route, bool has_new_b, bool has_new_a) {
    Product p = part.whole;
    const PanelShape shape = part.shape();
    u8* scratch = job_.scratch();
    u8* rest = route.scratch_bytes > route.rest_offset ? scratch + route.rest_offset : nullptr;
    if (route.copies_b && has_new_b) {
      const bool is_k_major = part.is_sampled || route.b_by_columns;
      b_ = arrange(backend_, job_, plan_.arrange_lines, p.b, route.b_by_columns, p.batches,
                   is_k_major ? shape.columns : part.depth(), is_k_major ? part.depth() : shape.columns,
                   scratch + route.b_offset);
    }
    if (route.copies_a && has_new_a) {
      a_ = part.is_sampled
               ? arrange(backend_, job_, plan_.arrange_lines, p.a, false, p.batches, shape.rows, p.length, scratch)
           : kernel_.is_two_of_four ? widen(backend_, job_, plan_.helper, p, scratch)
                                    : expand(backend_, job_, plan_.helper, p, scratch, rest);
    }
    if (route.copies_a) p.a = a_;
    if (route.copies_b) p.b = b_;

    const PanelLaunch launch{backend_, job_, index_, plan_.helper, {p, part.is_sampled}, route.panel, rest};
    switch (kernel_.kind) {
      case SparseKind::kGeneral:
      case SparseKind::kGather: launch_by_bands(index_, p, parts_for(p, part.is_sampled), is_general_spmm(part)); break;
      case SparseKind::kRows: launch_rows(launch); break;
      case SparseKind::kRuns:
      case SparseKind::kWarpRuns: launch_runs(launch); break;
      case SparseKind::kSlabs: launch_slabs(launch); break;
      case SparseKind::kStream: launch_stream(launch); break;
      default: part.is_sampled ? sample_tiles(p, shape, rest) : multiply_tiles(p, rest);
    }
    constexpr i64 kThreadsPerMarkedBand = 128;
    if (marks_bands(kernel_, part)) launch_by_bands(plan_.general, part.whole, kThreadsPerMarkedBand, true, rest);
  }

  [[nodiscard]] bool is_general_spmm(const SparseProblem& part) const {
    return kernel_.kind == SparseKind::kGeneral && !part.is_sampled;
  }

  // The dense product is computed transposed, so that a band's results for one column are neighbours.
  void sample_tiles(Product p, const PanelShape& shape, u8* room) {
    const sparse::Matrices dense_product{room, round_up<i64>(shape.rows, 8) * 4, 0,
                                         sparse::is_integer(p.b.dtype) ? KL_I32 : KL_F32, false};
    PanelArguments a{};
    a.a = lines_of(p.b, shape.columns, p.length);
    a.b = lines_of(p.a, shape.rows, p.length);
    a.c = {dense_product, {}, {}, 1, 0, 0, 0};
    launch_tiles(a);
    p.b = dense_product;
    launch_by_bands(plan_.helper, p, warps_per_band(p, kernels::kWarpSize), false);
  }

  // The warps that share a band's entries in SDDMM. They fill the GPU several times, but each gets at least `least`
  // entries of an average band.
  [[nodiscard]] i64 warps_per_band(const Product& p, int least) const {
    // Short rows leave a warp too little work to pay for its start.
    const i64 warps_per_sm = is_tiled(kernel_) || sparse::bytes_for(p.b.dtype, p.length) > 512 ? 128 : 32;
    // A piece of the columns has its entries side by side, so more parts find them no sooner.
    const double entries = mean_entries(p.pattern) * static_cast<double>(p.pattern.columns.whole) /
                           static_cast<double>(std::max<i64>(p.pattern.columns.count, 1));
    // The factor allows for bands that are a quarter longer than the average.
    const auto most = static_cast<i64>(std::ceil(std::min(1.25 * entries / least, 1e6)));
    return std::clamp<i64>(warps_per_sm * backend_.host().multiprocessors / (p.batches * p.pattern.bands()), 1,
                           std::max<i64>(most, 1));
  }

  [[nodiscard]] i64 parts_for(const Product& p, bool is_sampled) const {
    if (kernel_.kind == SparseKind::kGeneral) return is_sampled ? warps_per_band(p, 1) : p.length;
    if (is_sampled) return warps_per_band(p, std::get<kernels::SddmmTile>(kernel_.tile).entries_per_warp);
    return divide_up<i64>(sparse::bytes_for(p.b.dtype, p.length),
                          std::get<kernels::SpmmTile>(kernel_.tile).column_bytes);
  }

  void launch_by_bands(uint32_t kernel, const Product& p, i64 parts, bool parts_are_threads,
                       const u8* marked = nullptr) {
    const int threads = backend_.kernel(kernel).threads;
    i64 ways = 1;
    if (parts_are_threads) {
      // With few columns, the rest of a warp's lanes share the entries.
      const auto useful = static_cast<i64>(mean_entries(p.pattern) / 2);
      ways = static_cast<i64>(std::bit_floor<u64>(std::max<i64>(std::min(kernels::kWarpSize / parts, useful), 1)));
    } else if (std::holds_alternative<kernels::SpmmTile>(kernel_.tile)) {
      ways = gather_ways(kernel_, p, backend_.host().multiprocessors);
    }
    const kernels::SparseArguments a{p, job_.report(), parts, marked, static_cast<int>(ways)};
    const i64 bands = p.pattern.bands() * ways;
    const i64 blocks = parts_are_threads ? divide_up<i64>(p.batches * bands * parts, threads)
                                         : p.batches * parts * divide_up<i64>(bands, threads / kernels::kWarpSize);
    backend_.launch(kernel, blocks, &a, job_.stream(), {.use_pdl = true});
  }

  static kernels::Lines lines_of(const sparse::Matrices& matrix, i64 count, i64 length) {
    return {matrix.data, matrix.pitch, static_cast<int>(count), static_cast<int>(arranged_pitch(matrix.dtype, length)),
            sparse::is_signed(matrix.dtype)};
  }

  void multiply_tiles(const Product& p, u8* marks) {
    const i64 depth = p.pattern.columns.count;
    const bool is_sparse = kernel_.is_two_of_four;
    PanelArguments a{};
    a.slots = sparse::two_of_four::slots_for(depth);
    a.a = lines_of(p.a, p.pattern.rows.count, is_sparse ? a.slots : depth);
    a.b = lines_of(p.b, p.length, depth);
    a.metadata = static_cast<const u32*>(p.pattern.indices);
    a.first_metadata_word = sparse::two_of_four::word_of(p.pattern.rows.first, 0, a.slots);
    a.c = p.c;
    a.marks = marks;
    a.vector_shift = p.pattern.vector_shift;
    launch_tiles(a);
  }

  void launch_tiles(PanelArguments& a) {
    const auto& tile = std::get<kernels::PanelTile>(kernel_.tile);
    const bool uses_tma = kernel_.kind == SparseKind::kTiles;
    const int cluster = uses_tma && kernels::multicasts_b(tile) ? 2 : 1;
    a.k_tiles = divide_up(a.b.bytes, kernels::kKTileBytes);
    a.row_tiles = divide_up(a.a.count, tile.a_rows * cluster);
    a.column_tiles = divide_up(a.b.count, tile.b_rows);
    a.report = job_.report();
    i64 clusters = i64{a.row_tiles} * a.column_tiles;
    if (clusters > INT32_MAX) throw Failure{KL_UNSUPPORTED, "the product has too many tiles"};
    if (uses_tma) {
      const bool is_sparse = kernel_.is_two_of_four;
      const auto map = [&](const kernels::Lines& lines, int box_rows, int box_bytes) {
        return backend_.tensor_map(
            {.data = lines.data, .value_bytes = 1, .rows = lines.count, .columns = lines.bytes, .pitch = lines.pitch},
            {.rows = box_rows, .bytes = box_bytes});
      };
      a.maps[kernels::kMapOfA] = map(a.a, tile.a_rows, kernels::kKTileBytes / (is_sparse ? 2 : 1));
      a.maps[kernels::kMapOfB] = map(a.b, tile.b_rows / cluster, kernels::kKTileBytes);
      if (is_sparse) {
        a.maps[kernels::kMapOfMetadata] =
            backend_.tensor_map({.data = a.metadata,
                                 .value_bytes = 4,
                                 .rows = divide_up(a.a.count, kernels::kMmaRows),
                                 .columns = a.slots,
                                 .pitch = 4 * a.slots},
                                {.rows = tile.a_rows / kernels::kMmaRows,
                                 .bytes = 2 * kernels::kKTileBytes * 8 / sparse::bits_in(kernel_.dtype),
                                 .swizzles = false});
      }
      clusters = std::clamp<i64>(backend_.host().multiprocessors / cluster, 1, clusters);
    }
    a.clusters = static_cast<u32>(clusters);
    backend_.launch(index_, clusters * cluster, &a, job_.stream(),
                    {.use_pdl = true, .cluster = static_cast<u32>(cluster)});
  }

  Backend& backend_;
  const Job& job_;
  uint32_t index_;
  const SparseKernel& kernel_;
  const SparsePlan& plan_;
  // The latest copies of the operands, which the next panel may reuse.
  sparse::Matrices a_{};
  sparse::Matrices b_{};
};

}  // namespace

void launch_sparse_product(Backend& backend, const Job& job, uint32_t kernel, const SparsePlan& plan,
                           const SparseProblem& problem) {
  Launcher(backend, job, kernel, plan).run(problem);
}

}  // namespace kernlet::plugin
