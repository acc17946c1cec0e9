#include "plugins/families/matmul/host/launch.hpp"

#include <algorithm>

#include "plugins/families/matmul/host/few_rows.hpp"
#include "plugins/families/matmul/host/gemv.hpp"
#include "plugins/families/matmul/host/warp_steps.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;
using kernels::TilesArguments;

int short_tokens_of(const MatmulKernel& kernel) { return kernel.has_short_mainloop ? kernels::kShortTileTokens : 0; }

// Encodes the tensor map for full tiles of tokens and the one for the others, where there are such tiles.
void encode_x_maps(const Backend& backend, const MatmulKernel& kernel, const MatmulProblem& problem,
                   TilesArguments& a) {
  const MatmulArguments& part = a.matmul;
  const i64 size = problem.value_bytes();
  const TmaMatrices x{
      .data = part.x, .value_bytes = size, .rows = part.tokens, .columns = part.columns, .pitch = part.x_stride * size};
  const auto encode = [&](int which, i64 tokens) {
    // With multicast each block loads half, in whole swizzle patterns of 8 rows.
    const int own = static_cast<int>(a.multicast_x ? round_up<i64>(divide_up<i64>(tokens, 2), 8) : tokens);
    const int x_rows = own * (a.multicast_x ? 2 : kernels::k_tiles_per_stage(kernel.tile));
    a.x[which] = backend.tensor_map(x, {.rows = own});
    a.tma_box_tokens[which] = own;
    a.expect_tx_bytes[which] = (x_rows + (problem.is_decoded_by(kernel) ? 0 : kernel.tile.rows)) * kernels::kKTileBytes;
  };
  const i64 longest = std::min<i64>(kernel.tile.tokens, part.tokens);
  a.few_tokens = problem.has_experts() ? short_tokens_of(kernel) : kernel.tile.tokens - 1;
  if (longest > a.few_tokens) encode(0, longest);
  const i64 few = problem.has_experts() ? std::min<i64>(longest, a.few_tokens) : part.tokens % kernel.tile.tokens;
  if (few > 0) encode(1, few);
}

void encode_w_map(const Backend& backend, const MatmulKernel& kernel, const MatmulProblem& problem, TilesArguments& a) {
  const MatmulArguments& part = a.matmul;
  TmaMatrices w{.data = part.w.parts[kCodes],
                .value_bytes = problem.value_bytes(),
                .count = part.experts,
                .rows = part.rows,
                .columns = part.columns,
                .pitch = part.w_pitch};
  TmaBox box{.rows = a.tile_rows};
  a.tma_loads_w = has_aligned_rows(w.data, w.pitch);
  if (kernel.weights == Takes::kTransposed) {
    std::swap(w.rows, w.columns);
    box.rows = kernels::kKTileColumns;
  } else if (problem.is_decoded_by(kernel)) {
    if (!a.tma_loads_w) return;
    // Packed weights count as 32-bit words, since a box has at most 256 values in a row.
    w.value_bytes = sizeof(u32);
    w.columns = w.pitch / w.value_bytes;
    w.are_quantized = true;
    box.bytes = kernel.tma_pitch;
    box.swizzles = box.bytes == kernels::kKTileBytes;
  }
  a.w = backend.tensor_map(w, box);
}

void launch_tiles(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                  const Schedule& schedule, const MatmulArguments& part) {
  constexpr i64 kGroupTokens = 4096;
  const auto& kernel = backend.kernel<MatmulKernel>(index);
  const u32 cluster = schedule.multicast_x ? 2 : schedule.split_k;
  const i64 token_tiles = problem.token_tiles(part.tokens, kernel.tile.tokens);
  const auto row_tiles = divide_up<i64>(part.rows, i64{schedule.tile_rows} * (schedule.multicast_x ? 2 : 1));
  if (token_tiles * row_tiles * cluster > INT32_MAX) throw Failure{KL_UNSUPPORTED, "the product has too many tiles"};

  TilesArguments a{};
  a.matmul = part;
  a.matmul.slab_has_one_scale =
      part.scale_per_k_tile && (part.w_scales.block_rows | part.w_scales.first_row) % kernels::kMmaRows == 0;
  // The empty tiles of a list are its last, and so start last.
  const i64 group_tiles = problem.has_experts() ? 1 : std::min(kGroupTokens / kernel.tile.tokens, token_tiles);
  a.order = {static_cast<u32>(token_tiles), static_cast<u32>(group_tiles), static_cast<u32>(group_tiles * row_tiles)};
  a.items = static_cast<u32>(token_tiles * row_tiles);
  a.split_k = schedule.split_k;
  a.multicast_x = schedule.multicast_x;
  a.tile_rows = schedule.tile_rows;
  if (schedule.split_k == 1 && is_aligned(part.y, 16)) a.epilogue = epilogue_for(kernel, problem, part.rows);
  // The tiles of experts that a panel lacks look empty, and would end a persistent block.
  const bool persists = a.epilogue != kernels::Epilogue::kReduce && part.experts == problem.whole.experts;
  a.clusters = persists ? static_cast<u32>(std::clamp<i64>(problem.multiprocessors / cluster, 1, a.items)) : a.items;
  a.steps = static_cast<int>(problem.steps_of(kernel));
  a.steps_per_split = divide_up(a.steps, static_cast<int>(schedule.split_k));
  a.reads_w_once = divide_up<i64>(part.tokens, problem.whole.experts) <= kernel.tile.tokens;
  encode_x_maps(backend, kernel, problem, a);
  encode_w_map(backend, kernel, problem, a);
  if (a.epilogue == kernels::Epilogue::kTma) {
    a.y = backend.tensor_map(
        {.data = part.y, .value_bytes = 2, .rows = part.tokens, .columns = part.rows, .pitch = 2 * part.y_stride},
        {.rows = kernels::kTmaStoreTokens});
  }
  backend.launch(index, i64{a.clusters} * cluster, &a, job.stream(),
                 {.use_pdl = may_overlap(problem, part), .cluster = cluster});
}

}  // namespace

bool can_store_vectors(const MatmulArguments& a) {
  return a.y_stride % 4 == 0 && (a.y_dtype == KL_F32 ? is_aligned(a.y, 16) : is_aligned(a.y, 8));
}

bool may_overlap(const MatmulProblem& problem, const MatmulArguments& part) {
  const bool follows_helper =
      part.x != problem.whole.x || part.w.parts[kCodes] != problem.whole.w.parts[kCodes] || problem.has_experts();
  return follows_helper || problem.whole.weights_ready;
}

Grid set_grid(const MatmulKernel& kernel, const MatmulProblem& problem, MatmulArguments& part) {
  const Grid grid = grid_of(kernel, problem, part.tokens, part.rows);
  part.token_blocks = static_cast<u32>(grid.token_blocks);
  part.block_rows = kernel.tile.rows;
  return grid;
}

void launch_matmul(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                   const Schedule& schedule, const MatmulArguments& part) {
  const auto& kernel = backend.kernel<MatmulKernel>(index);
  if (kernel.kind == MatmulKind::kTiles) {
    launch_tiles(backend, job, index, problem, schedule, part);
    return;
  }
  if (kernel.kind == MatmulKind::kGemv) {
    kernels::GemvArguments a = gemv_arguments(kernel, problem, part);
    launch_gemv(backend, job, index, schedule.stream, part.weights_ready || problem.has_experts(), a);
    return;
  }
  if (kernel.kind == MatmulKind::kWarpSteps) {
    launch_warp_steps(backend, job, index, schedule.stream, part);
    return;
  }
  if (kernel.kind == MatmulKind::kFewRows) {
    launch_few_rows(backend, job, index, problem, part);
    return;
  }
  MatmulArguments a = part;
  const Grid grid = set_grid(kernel, problem, a);
  backend.launch(index, grid.token_blocks * grid.row_blocks, &a, job.stream(),
                 {.use_pdl = kernel.kind != MatmulKind::kGeneral && a.weights_ready});  // That one has no PDL wait.
}

const kernels::TokenTile* launch_tile_list(Backend& backend, const Job& job, uint32_t index,
                                           const MatmulProblem& problem, i64 first_token, i64 tokens,
                                           const MatmulKernel& kernel) {
  const MatmulArguments& whole = problem.whole;
  const kernels::ListArguments a{
      .counts = problem.expert_rows.data,
      .list = job.scratch<kernels::TokenTile>(),
      .report = job.report(),
      .all_tokens = problem.all_tokens,
      .first_token = problem.first_token + first_token,
      .tokens = tokens,
      .capacity = problem.token_tiles(tokens, kernel.tile.tokens),
      .experts = whole.experts,
      .tile_tokens = kernel.tile.tokens,
      .short_tokens = short_tokens_of(kernel),
      .wide_counts = problem.expert_rows.dtype == KL_I64,
      .may_fall_short = problem.options.counts_may_fall_short,
      .y = static_cast<u8*>(whole.y) + first_token * whole.y_stride * bytes_of(whole.y_dtype),
      .y_stride = whole.y_stride,
      .rows = whole.rows,
      .y_dtype = whole.y_dtype};
  backend.launch(index, 1, &a, job.stream(), {.use_pdl = true});
  return a.list;
}

}  // namespace kernlet::plugin
