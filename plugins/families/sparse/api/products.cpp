// SpMM and SDDMM.
#include "core/api/plans.hpp"
#include "plugins/families/sparse/api/work.hpp"

namespace kernlet {
namespace {

struct Typed {
  const char* name;
  int32_t dtype;
};

// Whether these are a pruned layer's types: floats by weights that are narrower.
bool are_mixed(int32_t of_a, int32_t of_b) {
  const int widest = sparse::is_integer(of_a) ? 8 : of_b == KL_F32 ? 16 : 0;
  return is_float_dtype(of_b) && sparse::bits_in(of_a) <= widest;
}

void require_types(const Typed& a, const Typed& b, const Typed& c, bool is_scaled, bool may_mix) {
  const auto integers = {+KL_I4, +KL_U4, +KL_I8, +KL_U8, +KL_I16, +KL_U16};
  require_type(a.name, a.dtype, {KL_I4, KL_U4, KL_I8, KL_U8, KL_I16, KL_U16, KL_F16, KL_BF16, KL_F32, KL_F64});
  if (!may_mix || !are_mixed(a.dtype, b.dtype))
    require_type(b.name, b.dtype, sparse::is_integer(a.dtype) ? integers : std::initializer_list{a.dtype});
  if (b.dtype == KL_F64) {
    require_type(c.name, c.dtype, {KL_F64});
  } else if (!sparse::is_integer(b.dtype)) {
    require_type(c.name, c.dtype, {KL_F32, KL_F16, KL_BF16});
  } else {
    require_type(c.name, c.dtype, {KL_I32, KL_I64, KL_F32, KL_F16, KL_BF16});
  }
  if (is_scaled && sparse::is_integer(c.dtype))
    fail(KL_INVALID, "{}.dtype is {}; with scales it must be f32, f16 or bf16", c.name, dtype_name(c.dtype));
}

void spmm(Call& call, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c, const kl_spmm_options* options) {
  const SparseMatrix left = read_sparse(KL_SPARSE_NAMES("a"), a);
  const DenseMatrices right = read_matrices("b", b);
  const DenseMatrices output = read_matrices("c", c);
  run_alone(call, spmm_work(left, right, output, read_struct("options", options)));
}

void sddmm(Call& call, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c, const kl_sddmm_options* options) {
  const DenseMatrices left = read_matrices("a", a);
  const DenseMatrices right = read_matrices("b", b);
  const SparseMatrix output = read_sparse(KL_SPARSE_NAMES("c"), c);
  run_alone(call, sddmm_work(left, right, output, read_struct("options", options)));
}

}  // namespace

SparseWork spmm_work(const SparseMatrix& a, const DenseMatrices& b, const DenseMatrices& c,
                     const kl_spmm_options& options) {
  b.require_shape(a.columns, b.columns);
  c.require_shape(a.rows, b.columns);
  const Runs b_scales = read_scales("options.b_scales", options.b_scales, b.columns);
  const double scale = read_scale(options.scale);
  if (a.has_block_scales()) require_type(b.name, b.dtype, {KL_F32, KL_F16, KL_BF16});
  require_types({a.values.name, a.values.dtype}, {b.name, b.dtype}, {c.name, c.dtype},
                a.scales.exists() || b_scales.exists() || scale != 1, true);
  require_batch(b.name, b.batch, c.name, c.batch);
  for (const Runs* runs : {&a.values, &a.scales, &b_scales}) require_batch(runs->name, runs->batch, c.name, c.batch);

  using Op = op::Spmm;
  Op::Options settings{.scale = scale};
  settings.elements[Op::kB.index] = b.elements();
  settings.elements[Op::kC.index] = c.elements();
  const auto operands = [=](const SparsePart& part) {
    Operands all = a.part(Op::kValues, part);
    all.insert(
        all.end(),
        {a.scales.in(Op::kAScales, part.batches, part.rows), b.in(Op::kB, part.batches, part.columns, part.length),
         b_scales.in(Op::kBScales, part.batches, part.length), c.in(Op::kC, part.batches, part.rows, part.length)});
    return all;
  };
  return {Op::kName, a, element_count(c.batch), b.columns, SparseWork::Cut::kLength, settings, operands};
}

SparseWork sddmm_work(const DenseMatrices& a, const DenseMatrices& b, const SparseMatrix& c,
                      const kl_sddmm_options& options) {
  c.require_vectors();
  if (c.scales.exists()) fail(KL_INVALID, "{} is set; the output of SDDMM has no scales", c.scales.name);
  a.require_shape(c.rows, a.columns);
  b.require_shape(c.columns, a.columns);
  const Runs a_scales = read_scales("options.a_scales", options.a_scales, a.rows);
  const Runs b_scales = read_scales("options.b_scales", options.b_scales, b.rows);
  const double scale = read_scale(options.scale);
  require_types({a.name, a.dtype}, {b.name, b.dtype}, {c.values.name, c.values.dtype},
                a_scales.exists() || b_scales.exists() || scale != 1, false);
  for (const DenseMatrices* dense : {&a, &b}) require_batch(dense->name, dense->batch, c.values.name, c.values.batch);
  for (const Runs* runs : {&a_scales, &b_scales}) require_batch(runs->name, runs->batch, c.values.name, c.values.batch);

  using Op = op::Sddmm;
  Op::Options settings{.scale = scale};
  settings.elements[Op::kA.index] = a.elements();
  settings.elements[Op::kB.index] = b.elements();
  const auto operands = [=](const SparsePart& part) {
    Operands all = c.part(Op::kValues, part);
    all.insert(
        all.end(),
        {a_scales.in(Op::kAScales, part.batches, part.rows), b.in(Op::kB, part.batches, part.columns, part.length),
         b_scales.in(Op::kBScales, part.batches, part.columns), a.in(Op::kA, part.batches, part.rows, part.length)});
    return all;
  };
  const auto cut = b.lines.device == KL_CPU ? SparseWork::Cut::kColumnsIfStaged : SparseWork::Cut::kNothing;
  return {Op::kName, c, element_count(c.values.batch), a.columns, cut, settings, operands};
}

}  // namespace kernlet

using namespace kernlet;

kl_status kl_spmm(kl_context* context, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c,
                  const kl_spmm_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { spmm(current, a, b, c, options); });
}

kl_status kl_spmm_scratch(kl_context* context, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c,
                          const kl_spmm_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { spmm(current, a, b, c, options); });
}

kl_status kl_spmm_plan(kl_context* context, const kl_sparse* a, const kl_tensor* b, const kl_tensor* c,
                       const kl_spmm_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  static constexpr TensorField kInOptions[] = {KL_TENSOR_FIELD(kl_spmm_options, b_scales)};
  return plan_operation({__func__, context, plan_options, plan}, &spmm, growable("a", a, kInSparse), argument("b", b),
                        argument("c", c), growable("options", options, kInOptions));
}

kl_status kl_sddmm(kl_context* context, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c,
                   const kl_sddmm_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { sddmm(current, a, b, c, options); });
}

kl_status kl_sddmm_scratch(kl_context* context, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c,
                           const kl_sddmm_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { sddmm(current, a, b, c, options); });
}

kl_status kl_sddmm_plan(kl_context* context, const kl_tensor* a, const kl_tensor* b, const kl_sparse* c,
                        const kl_sddmm_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  static constexpr TensorField kInOptions[] = {KL_TENSOR_FIELD(kl_sddmm_options, a_scales),
                                               KL_TENSOR_FIELD(kl_sddmm_options, b_scales)};
  return plan_operation({__func__, context, plan_options, plan}, &sddmm, argument("a", a), argument("b", b),
                        growable("c", c, kInSparse), growable("options", options, kInOptions));
}
