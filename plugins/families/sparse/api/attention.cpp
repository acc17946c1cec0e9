// One kernel where the backend has it, and otherwise SDDMM, softmax and SpMM. What needs memory in between, as
// quantizing does too, takes a few heads at a time.
#include <cmath>
#include <utility>

#include "core/api/arguments.hpp"
#include "core/api/plans.hpp"
#include "core/formats/row_int8.hpp"
#include "plugins/families/quantize/operations.hpp"
#include "plugins/families/sparse/api/work.hpp"

namespace kernlet {
namespace {

constexpr int64_t kMostTemporary = 48'000'000;  // Unless one head needs more.

struct Attention {
  std::array<DenseMatrices, 3> inputs;  // q, k and v.
  DenseMatrices y;
  SparseMatrix mask;
  double scale;
  bool quantizes;
  int32_t probability_type;
};

Attention read_attention(const std::array<const kl_tensor*, 3>& inputs, const kl_sparse* mask, const kl_tensor* y,
                         const kl_sparse_attention_options* given) {
  const auto options = read_struct("options", given);
  Attention all{{read_matrices("q", inputs[0]), read_matrices("k", inputs[1]), read_matrices("v", inputs[2])},
                read_matrices("y", y),
                read_sparse(KL_SPARSE_NAMES("mask"), mask),
                0,
                options.bits != 0,
                0};
  const auto& [q, k, v] = all.inputs;
  all.mask.require_vectors();
  if (all.mask.scales.exists()) fail(KL_INVALID, "mask.scales is set; a mask has no scales");
  if (all.mask.values.exists()) require_type(all.mask.values.name, all.mask.values.dtype, {KL_BOOL, KL_U8});
  require_batch(all.mask.values.name, all.mask.values.batch, "y", all.y.batch);
  for (const DenseMatrices* floats : {&q, &std::as_const(all.y)})
    require_type(floats->name, floats->dtype, {KL_F32, KL_F16, KL_BF16});
  q.require_shape(all.mask.rows, q.columns);
  k.require_shape(all.mask.columns, q.columns);
  v.require_shape(all.mask.columns, v.columns);
  all.y.require_shape(q.rows, v.columns);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DenseMatrices& input = all.inputs[i];
    require_type(input.name, input.dtype, {q.dtype});
    as_vector(input.name, *inputs[i]);
    if (input.batch != all.y.batch) {
      fail(KL_INVALID, "{} has a batch of {}; expected {} as y has", input.name, shape_text(input.batch),
           shape_text(all.y.batch));
    }
  }
  if (options.bits != 0 && options.bits != 8) fail(KL_INVALID, "options.bits is {}; expected 0 or 8", options.bits);
  if (const int32_t bits = options.probability_bits; bits != 0 && (!all.quantizes || (bits != 8 && bits != 16)))
    fail(KL_INVALID, "options.probability_bits is {}; expected 0, or with options.bits 8 or 16", bits);
  all.quantizes = all.quantizes && q.columns > 0 && v.columns > 0;
  all.scale = read_scale(options.scale, 1 / std::sqrt(static_cast<double>(std::max<int64_t>(q.columns, 1))));
  all.probability_type = !all.quantizes ? q.dtype : options.probability_bits == 8 ? KL_U8 : KL_U16;
  return all;
}

// What passes between the steps, for some heads.
struct Intermediates {
  Intermediates(const Attention& all, int64_t heads, bool keeps_scores, const kl_tensor& room) {
    const auto take = [&](int32_t dtype, const Shape& shape) {
      kl_tensor tensor = host_tensor(advance(room.data, bytes), dtype, shape);
      tensor.device = room.device;
      tensor.device_id = room.device_id;
      bytes += round_up(packed_bytes(dtype, shape), kAlignment);
      return tensor;
    };
    if (keeps_scores) {
      scores = take(KL_F32, {heads, all.mask.entries, all.mask.vector_length});
      probabilities = take(all.probability_type, extents_of(scores));
      row_scales = take(KL_F32, {heads, all.mask.rows});
    }
    for (size_t i = 0; all.quantizes && i < codes.size(); ++i) {
      codes[i] = take(KL_I8, {heads, all.inputs[i].rows, all.inputs[i].columns});
      scales[i] = take(KL_F32, {heads, all.inputs[i].rows});
    }
  }

  int64_t bytes = 0;
  kl_tensor scores{};
  kl_tensor probabilities{};
  kl_tensor row_scales{};
  std::array<kl_tensor, 3> codes{};
  std::array<kl_tensor, 3> scales{};
};

DenseMatrices heads_of(DenseMatrices dense, Range heads) {
  dense.lines = dense.part(heads, {0, dense.rows}, {0, dense.columns});
  dense.batch = {heads.length()};
  return dense;
}

void quantize_rows(Call& call, const DenseMatrices& input, const kl_tensor& codes, const kl_tensor& scales) {
  kl_tensor values = as_matrix(input.name, codes);
  values.dtype = input.dtype;
  auto q = sized<kl_quantized>();
  q.format = RowInt8::kId;
  q.view = values;
  q = lay_out_quantized(input.name, q);
  q.parts[KL_PART_CODES].data = codes.data;
  q.parts[KL_PART_SCALES].data = scales.data;
  values.data = input.lines.data;
  values.device = input.lines.device;
  values.device_id = input.lines.device_id;
  using Op = op::QuantizeInputs;
  const auto operands = [&](const Piece& piece) {
    return Operands{{Op::kX.named(input.name), slice(values, piece[Op::kTokens], {0, input.columns})},
                    {Op::kQ, slice(q, piece[Op::kTokens])}};
  };
  const Op::Options without_outliers;
  call.run(
      {.operation = Op::kName, .axes = {Axis{values.shape[0]}}, .operands = operands, .options = &without_outliers});
}

// The problem of some heads, once they are quantized. Its scale then also undoes that of the codes of q and k.
Attention heads_of(Attention all, Range heads, const Intermediates& between) {
  for (size_t i = 0; i < all.inputs.size(); ++i)
    all.inputs[i] =
        all.quantizes ? read_matrices(all.inputs[i].name, &between.codes[i]) : heads_of(all.inputs[i], heads);
  all.y = heads_of(all.y, heads);
  if (Runs& mask = all.mask.values; !mask.batch.empty()) {
    mask.matrix = mask.part(heads, {0, all.mask.entries});
    mask.batch = {heads.length()};
  }
  if (all.quantizes) all.scale /= RowInt8::kLargestCode * RowInt8::kLargestCode;
  return all;
}

std::vector<SparseWork> three_steps(const Attention& some, const Intermediates& between) {
  const auto& [q, k, v] = some.inputs;
  SparseMatrix scores = some.mask;
  scores.values = read_values("the scores", between.scores, scores);
  SparseMatrix weights = some.mask;
  weights.values = read_values("the probabilities", between.probabilities, weights);
  weights.scales = read_scales("their scales", between.row_scales, weights.rows);
  return {sddmm_work(q, k, scores, {0, 0, some.scale, between.scales[0], between.scales[1]}),
          softmax_work(scores, some.mask.values, between.scales[2], between.probabilities, between.row_scales, 1),
          spmm_work(weights, v, some.y, {0, 0, some.quantizes ? 1.0 / RowInt8::kLargestCode : 1, {}})};
}

SparseWork one_step(const Attention& some, const Intermediates& between) {
  using Op = op::SparseAttention;
  Op::Options options{.scale = some.scale};
  for (const TensorSlot& slot : {Op::kQ, Op::kK, Op::kV}) options.elements[slot.index].dtype = some.inputs[0].dtype;
  options.elements[Op::kY.index] = some.y.elements();
  std::array<Runs, 3> scales;
  for (size_t i = 0; i < scales.size(); ++i)
    scales[i] = read_scales("the scales", between.scales[i], some.inputs[i].rows);
  const auto operands = [=](const SparsePart& part) {
    const auto& [q, k, v] = some.inputs;
    const auto& [q_scales, k_scales, v_scales] = scales;
    Operands each = some.mask.part(Op::kValues, part);
    each.insert(
        each.end(),
        {q.in(Op::kQ, part.batches, part.rows, part.length), k.in(Op::kK, part.batches, part.columns, part.length),
         v.in(Op::kV, part.batches, part.columns, {0, v.columns}),
         some.y.in(Op::kY, part.batches, part.rows, {0, v.columns}), q_scales.in(Op::kQScales, part.batches, part.rows),
         k_scales.in(Op::kKScales, part.batches, part.columns), v_scales.in(Op::kVScales, part.batches, part.columns)});
    return each;
  };
  return {Op::kName, some.mask, element_count(some.y.batch), some.inputs[0].columns, SparseWork::Cut::kNothing,
          options,   operands};
}

// False if there is no room for the k and v of a head, and the caller has not asked for this kernel.
bool run_if_it_fits(Call& call, const SparseWork& work) {
  try {
    run_steps(call, work);
    return true;
  } catch (const Error& error) {
    if (error.status() != KL_NO_MEMORY || call.forced_operation() == work.operation) throw;
    return false;
  }
}

void attend_by_heads(Call& call, const Attention& all, bool has_one_step) {
  const int64_t heads = element_count(all.y.batch);
  const bool keeps_scores = !has_one_step || call.is_staged();
  const auto bytes_for = [&](int64_t count) { return Intermediates(all, count, keeps_scores, {}).bytes; };
  const int64_t most = std::max<int64_t>(kMostTemporary / bytes_for(1), 1);
  const Call::Temporary temporary = call.temporary({divide_up(heads, divide_up(heads, most))},
                                                   [&](const Piece& piece) { return bytes_for(piece[0].length()); });
  for (int64_t first = 0; first < heads; first += temporary.length) {
    const Range own{first, std::min(first + temporary.length, heads)};
    const Intermediates between(all, own.length(), keeps_scores, temporary.bytes);
    const Attention some = heads_of(all, own, between);
    std::vector<SparseWork> steps = has_one_step ? std::vector{one_step(some, between)} : three_steps(some, between);
    int64_t work = all.quantizes ? all.mask.rows + 2 * all.mask.columns : 0;
    for (const SparseWork& step : steps) work += work_of(call, step) / own.length();
    call.expect_work(heads * work);
    for (size_t i = 0; all.quantizes && i < all.inputs.size(); ++i)
      quantize_rows(call, heads_of(all.inputs[i], own), between.codes[i], between.scales[i]);
    if (has_one_step && keeps_scores) {
      if (run_if_it_fits(call, steps[0])) continue;
      steps = three_steps(some, between);
    }
    for (const SparseWork& step : steps) run_steps(call, step);
  }
}

void attend(Call& call, const Attention& all) {
  const int64_t heads = element_count(all.y.batch);
  if (!checked_size(std::array<int64_t, 3>{heads, all.mask.entries, all.mask.vector_length}, sizeof(float)))
    fail(KL_UNSUPPORTED, "mask has too many entries for this batch");
  Operands operands =
      all.mask.part(op::OnSparse::kValues, {{0, heads}, {0, all.mask.rows}, {}, {0, all.mask.entries}, {}});
  for (const DenseMatrices& input : all.inputs) operands.emplace_back(input.name, Access::kRead, input.lines);
  operands.emplace_back("y", Access::kWrite, all.y.lines);
  call.begin(operands, {op::SparseAttention::kName, op::Sddmm::kName, op::SparseSoftmax::kName, op::Spmm::kName,
                        op::QuantizeInputs::kName});
  if (element_count(all.y.lines) == 0) return;

  const Intermediates unplaced(all, heads, false, {});
  const SparseWork whole = one_step(heads_of(all, {0, heads}, unplaced), unplaced);
  const bool has_one_step =
      call.forced_operation().empty() ? has_kernel(call, whole) : call.forced_operation() == whole.operation;
  if (has_one_step && !all.quantizes) {
    call.expect_work(work_of(call, whole));
    if (run_if_it_fits(call, whole)) return;
  }
  attend_by_heads(call, all, has_one_step && all.quantizes);
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_sparse_attention(kl_context* context, const kl_tensor* q, const kl_tensor* k, const kl_tensor* v,
                              const kl_sparse* mask, const kl_tensor* y, const kl_sparse_attention_options* options,
                              const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { attend(current, read_attention({q, k, v}, mask, y, options)); });
}

kl_status kl_sparse_attention_scratch(kl_context* context, const kl_tensor* q, const kl_tensor* k, const kl_tensor* v,
                                      const kl_sparse* mask, const kl_tensor* y,
                                      const kl_sparse_attention_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { attend(current, read_attention({q, k, v}, mask, y, options)); });
}

kl_status kl_sparse_attention_plan(kl_context* context, const kl_tensor* q, const kl_tensor* k, const kl_tensor* v,
                                   const kl_sparse* mask, const kl_tensor* y,
                                   const kl_sparse_attention_options* options, const kl_plan_options* plan_options,
                                   kl_plan** plan) {
  const auto operation = [](Call& call, const kl_tensor* q, const kl_tensor* k, const kl_tensor* v,
                            const auto*... rest) { attend(call, read_attention({q, k, v}, rest...)); };
  return plan_operation({__func__, context, plan_options, plan}, operation, argument("q", q), argument("k", k),
                        argument("v", v), growable("mask", mask, kInSparse), argument("y", y),
                        growable("options", options));
}
