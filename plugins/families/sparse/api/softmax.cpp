#include "core/api/plans.hpp"
#include "plugins/families/sparse/api/work.hpp"

namespace kernlet {
namespace {

void softmax(Call& call, const kl_sparse* x, const kl_tensor* y_values, const kl_tensor* y_scales,
             const kl_sparse_softmax_options* options) {
  const SparseMatrix input = read_sparse(KL_SPARSE_NAMES("x"), x);
  if (y_scales != nullptr) require_type("y_scales", y_scales->dtype, {KL_F32});
  input.require_vectors();
  const auto own = read_struct("options", options);
  if (own.mask.dtype != 0) require_type("options.mask", own.mask.dtype, {KL_BOOL, KL_U8});
  run_alone(call, softmax_work(input, read_values("options.mask", own.mask, input), own.column_factors,
                               required("y_values", y_values), y_scales != nullptr ? *y_scales : kl_tensor{},
                               read_scale(own.scale)));
}

}  // namespace

SparseWork softmax_work(const SparseMatrix& x, const Runs& mask, const kl_tensor& column_factors,
                        const kl_tensor& y_values, const kl_tensor& y_scales, double scale) {
  require_type(x.values.name, x.values.dtype, {KL_F32, KL_F16, KL_BF16, KL_I32});
  require_type("y_values", y_values.dtype, {KL_F32, KL_F16, KL_BF16, KL_U8, KL_U16});
  const Runs y = read_values("y_values", y_values, x);
  const Runs scales = read_scales("y_scales", y_scales, x.rows);
  const Runs factors = read_scales("options.column_factors", column_factors, x.columns);
  if (sparse::is_integer(y.dtype) && !scales.exists())
    fail(KL_INVALID, "y_values.dtype is {}, which needs y_scales", dtype_name(y.dtype));
  if (scales.exists() && scales.batch != y.batch) {
    fail(KL_INVALID, "y_scales has a batch of {}; expected {} as y_values has", shape_text(scales.batch),
         shape_text(y.batch));
  }
  for (const Runs* runs : {&x.values, &x.scales, &mask, &factors})
    require_batch(runs->name, runs->batch, y.name, y.batch);

  using Op = op::SparseSoftmax;
  Op::Options settings{.scale = scale};
  settings.elements[Op::kMask.index].dtype = mask.dtype;
  settings.elements[Op::kY.index].dtype = y.dtype;
  const auto operands = [=](const SparsePart& part) {
    Operands all = x.part(Op::kValues, part);
    all.insert(all.end(),
               {x.scales.in(Op::kXScales, part.batches, part.rows), mask.in(Op::kMask, part.batches, part.entries),
                factors.in(Op::kColumnFactors, part.batches, part.columns), y.in(Op::kY, part.batches, part.entries),
                scales.in(Op::kYScales, part.batches, part.rows)});
    return all;
  };
  return {Op::kName, x, element_count(y.batch), 0, SparseWork::Cut::kNothing, settings, operands};
}

}  // namespace kernlet

using namespace kernlet;

kl_status kl_sparse_softmax(kl_context* context, const kl_sparse* x, const kl_tensor* y_values,
                            const kl_tensor* y_scales, const kl_sparse_softmax_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { softmax(current, x, y_values, y_scales, options); });
}

kl_status kl_sparse_softmax_scratch(kl_context* context, const kl_sparse* x, const kl_tensor* y_values,
                                    const kl_tensor* y_scales, const kl_sparse_softmax_options* options,
                                    uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { softmax(current, x, y_values, y_scales, options); });
}

kl_status kl_sparse_softmax_plan(kl_context* context, const kl_sparse* x, const kl_tensor* y_values,
                                 const kl_tensor* y_scales, const kl_sparse_softmax_options* options,
                                 const kl_plan_options* plan_options, kl_plan** plan) {
  static constexpr TensorField kInOptions[] = {KL_TENSOR_FIELD(kl_sparse_softmax_options, mask),
                                               KL_TENSOR_FIELD(kl_sparse_softmax_options, column_factors)};
  return plan_operation({__func__, context, plan_options, plan}, &softmax, growable("x", x, kInSparse),
                        argument("y_values", y_values), argument("y_scales", y_scales),
                        growable("options", options, kInOptions));
}
