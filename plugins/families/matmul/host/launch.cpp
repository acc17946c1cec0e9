#include "plugins/families/matmul/host/launch.hpp"

#include <algorithm>

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;

bool writes_fours(const MatmulArguments& a) { return is_aligned(a.y, 4 * bytes_of(a.y_dtype)) && a.y_stride % 4 == 0; }

void map_operands(const Backend& backend, const MatmulKernel& row, const Problem& problem, kernels::TilesArguments& a) {
  const MatmulArguments& part = a.product;
  const i64 size = problem.value_bytes();
  const bool decodes = problem.is_decoded_by(row);
  const auto map_x = [&](int which, i64 tokens) {
    const int own = static_cast<int>(a.multicast_x ? round_up<i64>(divide_up<i64>(tokens, 2), 8) : tokens);
    const int rows = own * (a.multicast_x ? 2 : kernels::k_tiles_per_stage(row.tile)) + (decodes ? 0 : row.tile.rows);
    a.x[which] = backend.map_matrices({part.x, size, 1, part.tokens, part.columns, part.x_stride * size}, own);
    a.box_tokens[which] = own;
    a.stage_bytes[which] = rows * kernels::kKTileBytes;
  };
  const i64 longest = std::min<i64>(row.tile.tokens, part.tokens);
  if (longest == row.tile.tokens) map_x(0, longest);
  if (const i64 rest = problem.has_experts() ? longest : part.tokens % row.tile.tokens; rest > 0) map_x(1, rest);
  a.tma_loads_w = has_aligned_rows(part.w.parts[kCodes], part.w_pitch);
  if (row.weights == Takes::kTransposed) {
    a.w = backend.map_matrices({part.w.parts[kCodes], size, part.experts, part.columns, part.rows, part.w_pitch},
                               kernels::kKTileColumns);
  } else if (!decodes) {
    a.w = backend.map_matrices({part.w.parts[kCodes], size, part.experts, part.rows, part.columns, part.w_pitch},
                               row.tile.rows);
  } else if (a.tma_loads_w) {
    a.w = backend.map_matrices({part.w.parts[kCodes], 4, part.experts, part.rows, part.w_pitch / 4, part.w_pitch, true},
                               row.tile.rows, row.mapped_pitch, row.mapped_pitch == kernels::kKTileBytes);
  }
  if (a.tma_store)
    a.y = backend.map_matrices({part.y, 2, 1, part.tokens, part.rows, 2 * part.y_stride}, kernels::kOutputTokens);
}

void launch_tiles(Backend& backend, const Job& job, uint32_t kernel, const Problem& problem,
                  const MatmulArguments& part) {
  constexpr i64 kBandTokens = 4096;
  const MatmulKernel& row = backend.kernel<MatmulKernel>(kernel);
  const Schedule schedule = best_schedule(row, problem, part.tokens, part.rows, part.experts);
  const bool decodes = problem.is_decoded_by(row);
  const u32 cluster = schedule.multicast_x ? 2 : schedule.split_k;
  const i64 token_tiles = problem.token_tiles(part.tokens, row.tile.tokens);
  const auto row_tiles = divide_up<i64>(part.rows, i64{row.tile.rows} * (schedule.multicast_x ? 2 : 1));
  if (token_tiles * row_tiles * cluster > INT32_MAX) throw Failure{KL_UNSUPPORTED, "the product has too many tiles"};

  kernels::TilesArguments a{};
  a.product = part;
  a.product.writes_fours = writes_fours(part);
  a.product.slab_has_one_scale =
      part.scale_per_box && (part.w_scales.block_rows | part.w_scales.first_row) % kernels::kMmaRows == 0;
  a.token_tiles = static_cast<u32>(token_tiles);
  // The empty tiles of a list are its last, and so start last.
  a.band_tiles = static_cast<u32>(problem.has_experts() ? 1 : std::min(kBandTokens / row.tile.tokens, token_tiles));
  a.band_units = static_cast<u32>(a.band_tiles * row_tiles);
  a.units = static_cast<u32>(token_tiles * row_tiles);
  a.split_k = schedule.split_k;
  a.multicast_x = schedule.multicast_x;
  a.tma_store = schedule.split_k == 1 && can_tma_store(row, problem, part.rows) && is_aligned(part.y, 16);
  a.clusters = a.tma_store ? static_cast<u32>(std::clamp<i64>(problem.multiprocessors / cluster, 1, a.units)) : a.units;
  a.steps = static_cast<int>(
      divide_up<i64>(part.columns, decodes ? kernels::kStepColumns : kernels::kKTileBytes / problem.value_bytes()));
  a.steps_per_split = divide_up(a.steps, static_cast<int>(schedule.split_k));
  a.reads_w_once = token_tiles == 1;
  map_operands(backend, row, problem, a);
  // Unless the weights are ready it waits before it reads anything, so it may always follow a kernel of ours closely.
  const bool use_pdl = (job.call().flags & KL_CALL_WEIGHTS_READY) != 0 || part.x != problem.whole.x ||
                       part.w.parts[kCodes] != problem.whole.w.parts[kCodes] || problem.has_experts();
  backend.launch(kernel, i64{a.clusters} * cluster, &a, job.call().stream, {.use_pdl = use_pdl, .cluster = cluster});
}

}  // namespace

Grid share_out(const MatmulKernel& row, const Problem& problem, MatmulArguments& part) {
  const Grid grid = grid_of(row, problem, part.tokens, part.rows);
  part.writes_fours = writes_fours(part);
  part.token_blocks = static_cast<u32>(grid.token_blocks);
  part.block_rows = row.tile.rows;
  if (row.kind != MatmulKind::kFewRows) return grid;
  part.block_rows = static_cast<u32>(part.rows / grid.row_blocks);
  part.taller_blocks = static_cast<u32>(part.rows % grid.row_blocks);
  return grid;
}

void launch_product(Backend& backend, const Job& job, uint32_t kernel, const Problem& problem, MatmulArguments part) {
  const MatmulKernel& row = backend.kernel<MatmulKernel>(kernel);
  if (row.kind == MatmulKind::kTiles) {
    launch_tiles(backend, job, kernel, problem, part);
    return;
  }
  const Grid grid = share_out(row, problem, part);
  // The others do not wait for the kernel before.
  backend.launch(kernel, grid.token_blocks * grid.row_blocks, &part, job.call().stream,
                 {.use_pdl = row.kind == MatmulKind::kFewRows && part.weights_ready});
}

}  // namespace kernlet::plugin
