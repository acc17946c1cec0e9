#include "plugins/families/sparse/host/route.hpp"

#include <algorithm>
#include <bit>

#include "plugins/families/sparse/host/csr.hpp"
#include "plugins/families/sparse/host/slabs.hpp"
#include "plugins/families/sparse/host/stream.hpp"

namespace kernlet::plugin {
namespace {

constexpr i64 kMostScratch = 64'000'000;
constexpr i64 kMostExtent = 1 << 30;                   // The tiled kernels count in int.
constexpr i64 kMostCsrExtent = INT32_MAX - (1 << 16);  // The CSR kernels count a little past the end.

// The type as a row of the recipe names it: integers are signed there.
int word_of(int dtype) {
  return sparse::is_integer(dtype) ? sparse::integer_type(sparse::bits_in(dtype), true) : dtype;
}

i64 largest_magnitude(int dtype) {
  return sparse::is_signed(dtype) ? 1 << (sparse::bits_in(dtype) - 1) : (1 << sparse::bits_in(dtype)) - 1;
}

bool takes_on_cuda_cores(const SparseKernel& kernel, int dtype) {
  return kernel.dtype == (sparse::is_integer(dtype) ? KL_I16 : dtype == KL_F64 ? KL_F64 : KL_F32);
}

// Whether the tensor cores can take SpMM's values in this type. 16-bit floats hold every integer of up to 8 bits.
bool widens_to(const sparse::Product& p, int dtype) {
  return sparse::is_integer(p.a.dtype) == sparse::is_integer(dtype) ? word_of(arranged_type(p.a.dtype)) == dtype
                                                                    : !sparse::is_integer(dtype) && dtype == p.b.dtype;
}

std::optional<SparseRoute> csr_route(const SparseKernel& kernel, const SparseProblem& problem) {
  const sparse::Product& p = problem.whole;
  const sparse::Pattern& pattern = p.pattern;
  if (pattern.is_two_of_four || pattern.vector_shift > 0 || p.a.dtype != kernel.dtype || p.b.dtype != kernel.dtype ||
      pattern.columns.whole == 0 || pattern.columns.whole > INT32_MAX || pattern.rows.count > kMostCsrExtent ||
      p.length > kMostCsrExtent)
    return {};
  if (kernel.kind == SparseKind::kRows && std::max(pattern.entries.whole, pattern.rows.whole) > kMostCsrExtent)
    return {};
  if (std::get<kernels::CsrTile>(kernel.tile).chunks > 0) {
    return SparseRoute{.copies_a = problem.is_sampled && !is_arranged(p.a, false, p.length),
                       .copies_b = !is_arranged(p.b, false, p.length)};
  }
  return std::max(p.a.pitch, p.b.pitch) <= UINT32_MAX ? std::optional(SparseRoute{}) : std::nullopt;
}

std::optional<SparseRoute> slab_route(const SparseKernel& kernel, const SparseProblem& problem) {
  const sparse::Product& p = problem.whole;
  if (p.pattern.is_two_of_four || problem.depth() == 0 || problem.depth() > most_slab_depth(kernel) ||
      !widens_to(p, kernel.dtype) || word_of(arranged_type(p.b.dtype)) != kernel.dtype)
    return {};
  return SparseRoute{.copies_b = sparse::bits_in(p.b.dtype) == 4 || !is_arranged(p.b, false, p.length)};
}

std::optional<SparseRoute> stream_route(const SparseKernel& kernel, const SparseProblem& problem) {
  const sparse::Product& p = problem.whole;
  if (!p.pattern.is_two_of_four || p.a.dtype != kernel.sparse_dtype || p.b.dtype != kernel.dtype ||
      problem.depth() == 0 || problem.depth() > kMostExtent / 2)
    return {};
  return SparseRoute{.copies_b = !is_arranged(p.b, true, problem.depth()), .b_by_columns = true};
}

std::optional<SparseRoute> gather_route(const SparseKernel& kernel, const SparseProblem& problem) {
  const sparse::Product& p = problem.whole;
  if (p.pattern.is_two_of_four || p.pattern.columns.whole > INT32_MAX) return {};
  SparseRoute route{.copies_b = !is_arranged(p.b, false, p.length)};
  if (problem.is_sampled) {
    if (p.length > (sparse::is_integer(p.b.dtype) ? kernels::kMostPlaneTerms : kMostExtent / 2)) return {};
    // A copy widens 4-bit values to bytes, and then the other operand must be widened too.
    route.copies_a = !is_arranged(p.a, false, p.length);
    const bool widens = route.copies_a || route.copies_b || word_of(p.a.dtype) != word_of(p.b.dtype);
    route.copies_a |= widens && sparse::bits_in(p.a.dtype) == 4;
    route.copies_b |= widens && sparse::bits_in(p.b.dtype) == 4;
    if (word_of(route.copies_a ? arranged_type(p.a.dtype) : p.a.dtype) != kernel.dtype) return {};
  } else if (!widens_to(p, kernel.sparse_dtype)) {
    return {};
  }
  if (word_of(route.copies_b ? arranged_type(p.b.dtype) : p.b.dtype) != kernel.dtype) return {};
  return route;
}

std::optional<SparseRoute> tiled_route(const SparseKernel& kernel, const SparseProblem& problem) {
  const sparse::Product& p = problem.whole;
  const i64 depth = problem.depth();
  const bool is_sparse = kernel.is_two_of_four;
  if (is_sparse && !p.pattern.is_two_of_four) return {};
  if (!widens_to(p, kernel.dtype) || word_of(arranged_type(p.b.dtype)) != kernel.dtype) return {};
  if (depth == 0 || depth > kMostExtent / 2 || p.pattern.columns.whole > INT32_MAX || problem.shape().columns == 0)
    return {};
  if (sparse::is_integer(p.b.dtype)) {
    const i64 terms = p.pattern.is_two_of_four ? depth / 2 + 1 : depth;
    if (terms * largest_magnitude(p.a.dtype) * largest_magnitude(p.b.dtype) > INT32_MAX) return {};
  }
  const auto needs_copy = [&](const sparse::Matrices& dense, bool by_columns) {
    return sparse::bits_in(dense.dtype) == 4 || !is_arranged(dense, by_columns, depth);
  };
  return SparseRoute{
      .copies_a = problem.is_sampled ? needs_copy(p.a, false) : !is_sparse || expanded_type(p) != p.a.dtype,
      .copies_b = needs_copy(p.b, !problem.is_sampled),
      .b_by_columns = !problem.is_sampled};
}

std::optional<SparseRoute> copies_for(const SparseKernel& kernel, const SparseProblem& problem) {
  switch (kernel.kind) {
    case SparseKind::kGeneral:
      return takes_on_cuda_cores(kernel, problem.whole.b.dtype) ? std::optional(SparseRoute{}) : std::nullopt;
    case SparseKind::kRows:
    case SparseKind::kRuns:
    case SparseKind::kWarpRuns: return csr_route(kernel, problem);
    case SparseKind::kGather: return gather_route(kernel, problem);
    case SparseKind::kSlabs: return slab_route(kernel, problem);
    case SparseKind::kStream: return stream_route(kernel, problem);
    default: return tiled_route(kernel, problem);
  }
}

i64 rest_bytes(const SparseKernel& kernel, const SparseProblem& problem, const PanelShape& panel) {
  if (has_runs(kernel)) return problem.is_sampled ? 0 : merge_scratch(kernel, problem.whole, panel);
  if (kernel.kind == SparseKind::kSlabs) return slab_scratch(kernel, problem.whole, panel);
  if (kernel.kind == SparseKind::kStream) return stream_scratch(kernel, problem.whole, panel);
  if (!is_tiled(kernel) || kernel.is_two_of_four) return 0;
  // SDDMM's dense product, or the marks of SpMM's bands.
  return problem.is_sampled ? panel.columns * round_up<i64>(panel.rows, 8) * 4 : panel.rows;
}

SparseRoute with_panel(SparseRoute route, const SparseKernel& kernel, const SparseProblem& problem,
                       const PanelShape& panel) {
  const sparse::Product& p = problem.whole;
  const i64 depth = problem.depth();
  const auto copy_bytes = [&](const sparse::Matrices& from, int dtype, i64 lines, i64 length) {
    return round_up<i64>((from.batch_pitch != 0 ? panel.batches : 1) * lines * arranged_pitch(dtype, length), 256);
  };
  route.panel = panel;
  if (route.copies_a) {
    route.b_offset = copy_bytes(p.a, problem.is_sampled ? p.a.dtype : expanded_type(p), panel.rows,
                                kernel.is_two_of_four ? sparse::two_of_four::slots_for(depth) : depth);
  }
  route.rest_offset = route.b_offset;
  if (route.copies_b) {
    const bool is_k_major = problem.is_sampled || route.b_by_columns;
    route.rest_offset += is_k_major ? copy_bytes(p.b, p.b.dtype, panel.columns, depth)
                                    : copy_bytes(p.b, p.b.dtype, depth, panel.columns);
  }
  route.scratch_bytes = route.rest_offset + rest_bytes(kernel, problem, panel);
  return route;
}

// Halves a panel's side, to a multiple of the tiles' sides.
i64 halved(i64 extent) {
  return extent <= 32 ? extent : round_up<i64>(divide_up<i64>(extent, 2), extent > 512 ? 256 : 32);
}

}  // namespace

i64 gather_ways(const SparseKernel& kernel, const sparse::Product& p, i64 multiprocessors) {
  constexpr double kFewestEntries = 96;
  if (sparse::is_integer(kernel.dtype) || p.pattern.entries.whole > kMostExtent) return 1;
  const auto& tile = std::get<kernels::SpmmTile>(kernel.tile);
  const i64 tasks =
      p.batches * p.pattern.bands() * divide_up<i64>(sparse::bytes_for(kernel.dtype, p.length), tile.column_bytes);
  const i64 ways = std::min(multiprocessors * tile.warps * tile.blocks_per_sm / tasks,
                            static_cast<i64>(mean_entries(p.pattern) / kFewestEntries));
  return static_cast<i64>(std::bit_floor<u64>(std::clamp<i64>(ways, 1, tile.warps)));
}

std::optional<SparseRoute> route_for(const SparseKernel& kernel, const SparseProblem& problem) {
  const std::optional<SparseRoute> copies = copies_for(kernel, problem);
  if (!copies) return {};
  const auto with = [&](const PanelShape& panel) { return with_panel(*copies, kernel, problem, panel); };
  PanelShape panel = problem.shape();
  if (is_tiled(kernel) || kernel.kind == SparseKind::kSlabs || kernel.kind == SparseKind::kStream)
    panel = {1, std::min(panel.rows, kMostExtent), std::min(panel.columns, kMostExtent)};
  while (with(panel).scratch_bytes > kMostScratch) {
    const PanelShape shorter{1, halved(panel.rows), panel.columns};
    const PanelShape narrower{1, panel.rows, halved(panel.columns)};
    const PanelShape smaller = panel.batches > 1 ? PanelShape{panel.batches / 2, panel.rows, panel.columns}
                               : with(shorter).scratch_bytes <= with(narrower).scratch_bytes ? shorter
                                                                                             : narrower;
    if (panel.batches == 1 && with(smaller).scratch_bytes == with(panel).scratch_bytes) return {};
    panel = smaller;
  }
  return with(panel);
}

}  // namespace kernlet::plugin
