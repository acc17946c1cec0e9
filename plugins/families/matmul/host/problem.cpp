#include "plugins/families/matmul/host/problem.hpp"

#include <algorithm>

#include "core/base/hash.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;
using Op = op::Matmul;

constexpr i64 kMostReorderedBytes = 60 << 10;

// The formats whose blocks run over the flattened tensor, and so may cross the end of a row.
template <class... Formats>
constexpr u64 with_flat_blocks(FormatList<Formats...> /*all*/) {
  return ((u64{Formats::kRules.blocks == Blocks::kPowerOfTwo} << Formats::kId) | ...);
}
constexpr u64 kFlatFormats = with_flat_blocks(EveryFormat{});

i64 runs_in(i64 group_columns) {
  return std::min<i64>(divide_up<i64>(group_columns, kRunLength), kernels::kMostFusedColumns / kRunLength);
}

bool has_scale_per_k_tile(const Weights& q) { return q.block_columns < q.columns; }

kernels::ScaleGrid scale_grid_of(const Weights& q) {
  return {.values = q.part<float>(kScales),
          .first_row = 0,
          .block_rows = static_cast<u32>(q.one_scale ? 1 : q.block_rows),
          .block_k_tiles = static_cast<u32>(divide_up<i64>(q.block_columns, kernels::kKTileBytes)),
          .per_row = static_cast<u32>(q.one_scale ? 0 : q.blocks_per_row)};
}

void describe_weights(const kl_quantized& w, MatmulArguments& a) {
  a.w = weights_of(w);
  if (w.format == kDenseFormat) {
    a.w_dtype = w.view.dtype;
    a.w_pitch = w.view.strides[0] * bytes_of(a.w_dtype);
    return;
  }
  a.w_pitch = static_cast<i64>(w.parts[kCodes].bytes) / std::max<i64>(a.w.rows, 1);
  a.group_multiplier = group_multiplier_for(a.w.block_columns);
  const bool blocks_cross_rows = (kFlatFormats >> w.format & 1) != 0;
  a.scales_per_row =
      static_cast<u32>(blocks_cross_rows ? a.columns / kRunLength : (a.w.one_scale ? 0 : a.w.blocks_per_row));
  a.scale_per_run = blocks_cross_rows ? (a.w.block_columns | a.columns) % kernels::kKTileColumns != 0
                                      : has_scale_per_k_tile(a.w) && runs_in(a.w.block_columns) % 2 != 0;
}

}  // namespace

u32 group_multiplier_for(i64 group_columns) { return static_cast<u32>((i64{1} << 31) / runs_in(group_columns) + 1); }

MatmulProblem::MatmulProblem(const Backend& backend, const kl_tensor& x, const kl_quantized& w, const kl_tensor& y,
                             const kl_tensor& bias)
    : given_x_type(x.dtype),
      x_type(x.dtype),
      all_tokens(y.shape[0]),
      multiprocessors(backend.host().multiprocessors),
      l2_bytes(backend.host().l2_bytes),
      most_reordered_bytes(std::min<i64>(backend.shared_bytes(), kMostReorderedBytes)),
      lacks_bf16_mma(backend.recipe().has_tensor_cores && !backend.recipe().has_bf16) {
  MatmulArguments& a = whole;
  a.tokens = y.shape[0];
  a.rows = y.shape[1];
  a.columns = x.shape[1];
  a.x = x.data;
  a.x_stride = x.strides[0];
  a.y = y.data;
  a.y_stride = y.strides[0];
  a.y_dtype = y.dtype;
  a.bias = bias.dtype != 0 ? bias.data : nullptr;
  a.bias_dtype = bias.dtype;
  a.bias_stride = bias.rank == 2 ? bias.strides[0] : 0;
  a.scale_factor = 1;
  a.experts = 1;
  describe_weights(w, a);
}

MatmulProblem::MatmulProblem(const Backend& backend, const Job& job)
    : MatmulProblem(backend, job[Op::kX].view, job[Op::kW], job[Op::kY], job[Op::kBias]) {
  options = job.options<Op>();
  expert_rows = job[Op::kExpertRows];
  first_token = job.axis(Op::kTokens).first;
  forced_split_k = job.forced().split_k;
  MatmulArguments& a = whole;
  a.transposed = options.transposes;
  a.accumulates = options.accumulates;
  a.weights_ready = (options.follows_sibling || (job.call().flags & KL_CALL_WEIGHTS_READY) != 0) && !has_experts();
  if (has_experts()) {
    all_tokens = job.axis(Op::kTokens).whole;
    a.experts = static_cast<int>(expert_rows.shape[0]);
  }
  if (std::max<i64>({a.tokens, a.w.rows, a.w.columns, expert_rows.shape[0]}) >= kLongestAxis)
    throw Failure{KL_UNSUPPORTED, "on a GPU, each axis of a matmul must be shorter than 2^30"};

  const kl_quantized& x = job[Op::kX];
  if (x.format != kDenseFormat) {
    x_type = given_x_type = x.format;
    a.x = x.parts[kCodes].data;
    a.x_stride = a.columns;
  }
  if (a.columns == 0) {  // Neither operand is read, so they may as well be plain.
    x_type = given_x_type = a.w_dtype = is_scaled() ? KL_F32 : x_type;
    a.w = {};
  } else if (is_scaled()) {
    const Weights codes = weights_of(x);
    a.x_scales = scale_grid_of(codes);
    a.w_scales = scale_grid_of(a.w);
    a.scale_per_k_tile = has_scale_per_k_tile(codes) || has_scale_per_k_tile(a.w);
    if (x_type == RowInt8::kId) a.scale_factor = 1 / (RowInt8::kLargestCode * RowInt8::kLargestCode);
  }
}

std::optional<MatmulProblem> MatmulProblem::through(XForm wanted) const {
  const bool may_narrow = options.narrows_x && x_type == KL_F32;
  const bool is_allowed[] = {true, may_narrow, options.allows_fp8_x, x_type == KL_F32,
                             lacks_bf16_mma && (may_narrow || x_type == KL_BF16)};
  if (!is_allowed[static_cast<int>(wanted)]) return std::nullopt;
  std::optional<MatmulProblem> copy = *this;
  copy->take_form(wanted);
  return copy;
}

void MatmulProblem::take_form(XForm wanted) {
  form = wanted;
  if (form == XForm::kBf16) x_type = KL_BF16;
  if (form == XForm::kFp8) x_type = Fp8E4m3::kId;
  if (form == XForm::kF16) x_type = KL_F16;
}

i64 MatmulProblem::token_tiles(i64 tokens, int tile_tokens) const {
  if (!has_experts()) return divide_up<i64>(tokens, tile_tokens);
  const i64 busy = std::min<i64>(whole.experts, tokens);
  return busy + (tokens - busy) / tile_tokens;
}

// An x of f32 that may be rounded meets the same kernels as one of bf16.
u64 MatmulProblem::layer() const {
  const MatmulArguments& a = whole;
  const int type = options.narrows_x && given_x_type == KL_F32 ? KL_BF16 : given_x_type;
  const i64 facts[] = {a.rows,
                       a.columns,
                       a.experts,
                       a.transposed ? 1 : 0,
                       a.w.format,
                       a.w.flags,
                       a.w.block_columns,
                       a.w.block_rows,
                       a.w_dtype,
                       a.scale_per_k_tile ? 1 : 0,
                       type,
                       a.y_dtype == KL_F32 ? 1 : 0,
                       options.allows_fp8_x ? 1 : 0};
  return fnv1a({reinterpret_cast<const char*>(facts), sizeof(facts)});
}

Grid grid_of(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows) {
  const Grid grid{problem.token_tiles(tokens, kernel.tile.tokens), divide_up<i64>(rows, kernel.tile.rows)};
  if (kernel.kind != MatmulKind::kFewRows) return grid;
  // The grid is whole waves of blocks, so that every multiprocessor streams the same number of rows.
  const i64 filled = round_up(grid.row_blocks * grid.token_blocks, problem.multiprocessors) / grid.token_blocks;
  return {grid.token_blocks, std::min(filled, divide_up<i64>(rows, kernels::kMmaRows))};
}

i64 list_bytes(const MatmulProblem& problem, i64 tokens, int tile_tokens) {
  if (!problem.has_experts()) return 0;
  return round_up<i64>(problem.token_tiles(tokens, tile_tokens) * static_cast<i64>(sizeof(kernels::TokenTile)), 256);
}

}  // namespace kernlet::plugin
