#include "plugins/families/matmul/host/problem.hpp"

#include <algorithm>

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;

// Every kernel counts tokens, rows and bytes of a row in 32 bits.
constexpr i64 kLongestAxis = i64{1} << 30;

[[noreturn]] void refuse(const char* what) {
  throw Failure{KL_UNSUPPORTED, std::string("it has no matmul for ") + what + "; install a newer plugin"};
}

bool has_scale_per_box(const Weights& q) { return q.block_columns < q.columns; }

kernels::ScaleGrid scale_grid_of(const Weights& q) {
  if (has_scale_per_box(q) && q.block_columns % kernels::kKTileBytes != 0) refuse("8-bit blocks of this size");
  return {.values = q.part<float>(kScales),
          .first_row = 0,
          .block_rows = static_cast<u32>(q.one_scale ? 1 : q.block_rows),
          .block_boxes = static_cast<u32>(divide_up<i64>(q.block_columns, kernels::kKTileBytes)),
          .per_row = static_cast<u32>(q.one_scale ? 0 : q.blocks_per_row)};
}

void describe_weights(const kl_quantized& w, MatmulArguments& a) {
  a.w = weights_of(w);
  if (w.format == kDenseFormat) {
    if (!is_float_dtype(w.view.dtype)) refuse("weights of this type");
    a.w_dtype = w.view.dtype;
    a.w_pitch = w.view.strides[0] * bytes_of(a.w_dtype);
    return;
  }
  if (static_cast<u32>(w.format) >= 64 || (EveryFormat::kMask >> w.format & 1) == 0) refuse("this format");
  a.w_pitch = static_cast<i64>(w.parts[kCodes].bytes) / std::max<i64>(a.w.rows, 1);
  const i64 group_runs =
      std::min<i64>(divide_up<i64>(a.w.block_columns, kRunLength), kernels::kMostFusedColumns / kRunLength);
  a.group_multiplier = static_cast<u32>((i64{1} << 31) / group_runs + 1);
  bool blocks_cross_rows = false;
  with_format(w.format,
              [&]<class Format>(Format) { blocks_cross_rows = Format::kRules.blocks == Blocks::kPowerOfTwo; });
  a.scales_per_row =
      static_cast<u32>(blocks_cross_rows ? a.columns / kRunLength : (a.w.one_scale ? 0 : a.w.blocks_per_row));
  a.scale_per_run = blocks_cross_rows ? (a.w.block_columns | a.columns) % kernels::kKTileColumns != 0
                                      : has_scale_per_box(a.w) && group_runs % 2 != 0;
}

}  // namespace

Problem::Problem(const Backend& backend, const Job& job)
    : counts(job.tensor(4)),
      first_token(job.second_origin()),
      all_tokens(has_experts() ? job.second_length() : job.tensor(2).shape[0]),
      multiprocessors(backend.host().multiprocessors),
      most_scratch(job.options().most_scratch != 0 ? job.options().most_scratch : INT64_MAX) {
  const kl_quantized& x = job.quantized(0);
  const kl_tensor& y = job.tensor(2);
  const kl_tensor& bias = job.tensor(3);
  if (!is_float_dtype(y.dtype) || (bias.dtype != 0 && !is_float_dtype(bias.dtype)))
    refuse("this type of output or bias");
  if (has_experts() && counts.dtype != KL_I32 && counts.dtype != KL_I64) refuse("this type of counts");
  MatmulArguments& a = whole;
  a.tokens = y.shape[0];
  a.rows = y.shape[1];
  a.columns = x.view.shape[1];
  a.y = y.data;
  a.y_stride = y.strides[0];
  a.y_dtype = y.dtype;
  a.bias = bias.dtype != 0 ? bias.data : nullptr;
  a.bias_dtype = bias.dtype;
  a.bias_stride = bias.rank == 2 ? bias.strides[0] : 0;
  a.transposed = (job.options().flags & KL_MATMUL_TRANSPOSE) != 0;
  a.accumulates = (job.options().flags & KL_MATMUL_ACCUMULATE) != 0;
  a.weights_ready = (job.call().flags & KL_CALL_WEIGHTS_READY) != 0 && !has_experts();
  a.experts = has_experts() ? static_cast<int>(counts.shape[0]) : 1;
  describe_weights(job.quantized(1), a);
  if (std::max<i64>({a.tokens, a.w.rows, a.w.columns, counts.shape[0]}) >= kLongestAxis)
    throw Failure{KL_UNSUPPORTED, "on a GPU, each axis of a matmul must be shorter than 2^30"};

  x_type = x.format == kDenseFormat ? x.view.dtype : x.format;
  a.x = x.format == kDenseFormat ? x.view.data : x.parts[kCodes].data;
  a.x_stride = x.format == kDenseFormat ? x.view.strides[0] : a.columns;
  if (a.columns == 0) {  // Neither operand is read, so they may as well be plain.
    x_type = a.w_dtype = is_scaled() ? KL_F32 : x_type;
    a.w = {};
  } else if (is_scaled()) {
    const Weights codes = weights_of(x);
    a.x_scales = scale_grid_of(codes);
    a.w_scales = scale_grid_of(a.w);
    a.scale_per_box = has_scale_per_box(codes) || has_scale_per_box(a.w);
    a.scale_factor = x_type == RowInt8::kId ? 1 / (RowInt8::kLargestCode * RowInt8::kLargestCode) : 1;
  }
}

i64 Problem::token_tiles(i64 tokens, int tile_tokens) const {
  if (!has_experts()) return divide_up<i64>(tokens, tile_tokens);
  const i64 busy = std::min<i64>(whole.experts, tokens);
  return busy + (tokens - busy) / tile_tokens;
}

Grid grid_of(const MatmulKernel& row, const Problem& problem, i64 tokens, i64 rows) {
  const Grid grid{problem.token_tiles(tokens, row.tile.tokens), divide_up<i64>(rows, row.tile.rows)};
  if (row.kind != MatmulKind::kFewRows) return grid;
  // Whole waves of blocks, so that every multiprocessor streams the same number of rows.
  const i64 filled = round_up(grid.row_blocks * grid.token_blocks, problem.multiprocessors) / grid.token_blocks;
  return {grid.token_blocks, std::min(filled, divide_up<i64>(rows, kernels::kMmaRows))};
}

i64 list_bytes(const Problem& problem, i64 tokens, int tile_tokens) {
  if (!problem.has_experts()) return 0;
  return round_up<i64>(problem.token_tiles(tokens, tile_tokens) * static_cast<i64>(sizeof(kernels::TokenTile)), 256);
}

const kernels::TokenTile* list_tiles(Backend& backend, const Job& job, const Problem& problem, i64 first, i64 tokens,
                                     int tile_tokens) {
  if (!problem.has_experts()) return nullptr;
  const MatmulArguments& whole = problem.whole;
  const kernels::ListArguments a{.counts = problem.counts.data,
                                 .list = static_cast<kernels::TokenTile*>(job.call().scratch.data),
                                 .report = job.report(),
                                 .all_tokens = problem.all_tokens,
                                 .first_token = problem.first_token + first,
                                 .tokens = tokens,
                                 .capacity = problem.token_tiles(tokens, tile_tokens),
                                 .experts = whole.experts,
                                 .tile_tokens = tile_tokens,
                                 .wide_counts = problem.counts.dtype == KL_I64,
                                 .y = static_cast<u8*>(whole.y) + first * whole.y_stride * bytes_of(whole.y_dtype),
                                 .y_stride = whole.y_stride,
                                 .rows = whole.rows,
                                 .y_dtype = whole.y_dtype};
  backend.launch(backend.helper("list_tiles"), 1, &a, job.call().stream, {.use_pdl = true});
  return a.list;
}

}  // namespace kernlet::plugin
