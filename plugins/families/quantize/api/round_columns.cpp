#include "core/api/arguments.hpp"
#include "core/api/plans.hpp"
#include "core/formats/search/schemes.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet {
namespace {

kl_tensor read_f32_matrix(const char* name, const kl_tensor* given, int64_t rows, int64_t columns) {
  const kl_tensor matrix = read_tensor(name, given);
  if (matrix.dtype != KL_F32 || matrix.rank != 2 || matrix.shape[0] != rows || matrix.shape[1] != columns) {
    fail(KL_INVALID, "{} is {} of shape {}; expected f32 of shape [{}, {}]", name, dtype_name(matrix.dtype),
         shape_text(shape_of(matrix)), rows, columns);
  }
  return as_vector(name, matrix);
}

void check_rounded(const kl_quantized& q, const kl_tensor& columns) {
  if (q.view.rank != 2) fail(KL_INVALID, "q has shape {}; expected a matrix [N, K]", shape_text(shape_of(q.view)));
  if (!search::is_searched(q.format) || (q.flags & KL_QUANTIZED_REORDERED) != 0)
    fail(KL_UNSUPPORTED, "q is in a format without a search, or has reordered columns");
  const search::Scheme scheme = search::scheme_of(weights_of(q));
  if (scheme.layout == search::Layout::kNibbles && q.view.shape[1] % 2 != 0)
    fail(KL_UNSUPPORTED, "q has rows of {}, which share bytes; expected an even length", q.view.shape[1]);
  if (q.view.shape[1] > search::kLongestRow)
    fail(KL_UNSUPPORTED, "q has rows of {}; expected at most {}", q.view.shape[1], search::kLongestRow);
  const int step = scheme.book.grid_points > 0 ? search::kOctetLength : 1;
  if (columns.dtype != KL_I32 || columns.rank != 1 || columns.shape[0] % step != 0 ||
      columns.shape[0] > q.view.shape[1]) {
    fail(KL_INVALID, "columns is {} of shape {}; expected a vector of at most {} i32{}", dtype_name(columns.dtype),
         shape_text(shape_of(columns)), q.view.shape[1], step > 1 ? ", in groups of eight" : "");
  }
}

void round_columns(Call& call, const kl_tensor* given_x, const kl_tensor* given_columns,
                   const kl_tensor* given_feedback, const kl_quantized* given_q, const kl_tensor* given_y,
                   const kl_round_options* options) {
  using Op = op::RoundColumns;
  read_struct("options", options);
  const kl_quantized q = read_quantized("q", given_q);
  const kl_tensor shaped_columns = read_tensor("columns", given_columns);
  check_rounded(q, shaped_columns);
  const kl_tensor columns = as_vector("columns", shaped_columns);
  const int64_t rows = q.view.shape[0];
  const int64_t count = columns.shape[0];
  const kl_tensor x = read_f32_matrix("x", given_x, rows, count);
  const kl_tensor feedback = read_f32_matrix("feedback", given_feedback, count, count);
  const kl_tensor y = read_f32_matrix("y", given_y, rows, count);
  const auto operands = [&](const Piece& piece) {
    const Range values{piece[0].begin * count, piece[0].end * count};
    return Operands{{Op::kX, slice(x, values)},
                    {Op::kColumns, columns},
                    {Op::kFeedback, feedback},
                    {Op::kQ, slice(q, piece[0])},
                    {Op::kY, slice(y, values)}};
  };
  call.begin(operands({Range{0, rows}}), {Op::kName});
  constexpr int64_t kToRound = 100000;  // What a column costs a GPU, whose other lanes wait, in multiply-adds.
  if (count > 0)
    call.run({.operation = Op::kName,
              .axes = {Axis{rows, cut_step(q)}},
              .operands = operands,
              .depth = count * (count + kToRound)});
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_round_columns(kl_context* context, const kl_tensor* x, const kl_tensor* columns, const kl_tensor* feedback,
                           const kl_quantized* q, const kl_tensor* y, const kl_round_options* options,
                           const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { round_columns(current, x, columns, feedback, q, y, options); });
}

kl_status kl_round_columns_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* columns,
                                   const kl_tensor* feedback, const kl_quantized* q, const kl_tensor* y,
                                   const kl_round_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { round_columns(current, x, columns, feedback, q, y, options); });
}

kl_status kl_round_columns_plan(kl_context* context, const kl_tensor* x, const kl_tensor* columns,
                                const kl_tensor* feedback, const kl_quantized* q, const kl_tensor* y,
                                const kl_round_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_operation({__func__, context, plan_options, plan}, &round_columns, argument("x", x),
                        argument("columns", columns), argument("feedback", feedback), argument("q", q),
                        argument("y", y), growable("options", options));
}
