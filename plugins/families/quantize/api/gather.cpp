#include "core/api/arguments.hpp"
#include "core/api/plans.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet {
namespace {

void check_shapes(const kl_tensor& q, const kl_tensor& indices, const kl_tensor& y) {
  if (q.rank != 2) fail(KL_INVALID, "q has shape {}; expected a matrix [N, K]", shape_text(shape_of(q)));
  if (indices.dtype != KL_I32 && indices.dtype != KL_I64) {
    fail(KL_INVALID, "indices.dtype is {}; expected i32 or i64", dtype_name(indices.dtype));
  }
  if (indices.rank == KL_MAX_RANK)
    fail(KL_INVALID, "indices.rank is {}, which leaves y no axis for a row", indices.rank);
  if (q.shape[0] == 0 && element_count(indices) > 0) fail(KL_INVALID, "q has no rows, so every index is out of range");
  kl_tensor rows = indices;
  rows.shape[rows.rank++] = q.shape[1];
  require_same_shape("y", y, "the rows", rows);
}

// The rows from the lowest index to the highest, so that a table on the host does not travel whole. Never empty.
Range rows_named(const kl_tensor& indices, const kl_quantized& q) {
  const int64_t last = q.view.shape[0] - 1;
  Range rows{last, 0};
  for (int64_t i = 0; i < indices.shape[0]; ++i) {
    const auto row = std::clamp<int64_t>(load_index(indices.data, indices.dtype == KL_I64, i), 0, last);
    rows = {std::min(rows.begin, row), std::max(rows.end, row + 1)};
  }
  const int64_t step = cut_step(q);
  return {rows.begin / step * step, rows.end};
}

void gather(Call& call, const kl_quantized* given_q, const kl_tensor* given_indices, const kl_tensor* given_y,
            const kl_gather_options* options) {
  using Op = op::Dequantize;
  read_struct("options", options);
  kl_quantized q = read_weights("q", "q.view", given_q);
  const kl_tensor shaped_indices = read_tensor("indices", given_indices);
  const kl_tensor shaped_y = read_float_tensor("y", given_y);
  check_shapes(q.view, shaped_indices, shaped_y);
  const bool is_plain = q.format == KL_FORMAT_DENSE;
  if (is_plain) q.view = as_matrix("q", q.view);
  const char* operation = is_plain ? op::GatherPlain::kName : Op::kName;
  const kl_tensor indices = as_vector("indices", shaped_indices);
  const kl_tensor y = as_vector("y", shaped_y);
  call.begin({{Op::kQ, q}, {Op::kIndices, indices}, {Op::kY, y}}, {operation});
  if (y.shape[0] == 0) return;

  const int64_t columns = q.view.shape[1];
  const Range rows = call.is_staged() && indices.device == KL_CPU ? rows_named(indices, q) : Range{0, q.view.shape[0]};
  // Each piece of y stays where it is while the pieces of q pass, and each of those fills the rows that it holds.
  const auto operands = [&](const Piece& piece) {
    const Range wanted = piece[Op::kWanted];
    const Range held = piece[Op::kTableRows];
    return Operands{{Op::kQ, slice(q, {rows.begin + held.begin, rows.begin + held.end})},
                    {Op::kY, slice(y, {wanted.begin * columns, wanted.end * columns})},
                    {Op::kIndices, slice(indices, wanted)}};
  };
  // A table that is in place is never cut.
  const int64_t step = call.is_staged() && q.view.device == KL_CPU ? cut_step(q) : rows.length();
  call.run({.operation = operation,
            .axes = {Axis{indices.shape[0]},
                     Axis{.length = rows.length(), .step = step, .origin = rows.begin, .whole = q.view.shape[0]}},
            .operands = operands});
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_gather(kl_context* context, const kl_quantized* q, const kl_tensor* indices, const kl_tensor* y,
                    const kl_gather_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { gather(current, q, indices, y, options); });
}

kl_status kl_gather_scratch(kl_context* context, const kl_quantized* q, const kl_tensor* indices, const kl_tensor* y,
                            const kl_gather_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { gather(current, q, indices, y, options); });
}

kl_status kl_gather_plan(kl_context* context, const kl_quantized* q, const kl_tensor* indices, const kl_tensor* y,
                         const kl_gather_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_operation({__func__, context, plan_options, plan}, &gather, argument("q", q),
                        argument("indices", indices), argument("y", y), growable("options", options));
}
