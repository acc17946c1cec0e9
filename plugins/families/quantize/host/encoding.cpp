// Launches the kernels that encode.
#include <algorithm>
#include <bit>

#include "plugins/families/quantize/host/operations.hpp"
#include "plugins/families/quantize/jobs.hpp"
#include "plugins/families/quantize/kernels/search_arguments.hpp"

namespace kernlet::plugin {
namespace {

using kernels::QuantizeArguments;

// These operations have one kernel for each type, or for each type and format.
template <const TensorSlot& kTyped>
void choose_by_type(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[kTyped].dtype));
}
template <const TensorSlot& kTyped, const QuantizedSlot& kQuantized>
void choose_by_format(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[kTyped].dtype, job[kQuantized].format));
}

// Launches at least one block, and enough for `items`.
void launch_items(Backend& backend, const Job& job, uint32_t index, i64 items, const void* arguments,
                  const Launch& how = {}) {
  const auto& kernel = backend.kernel<QuantizeKernel>(index);
  const i64 blocks = std::max<i64>(1, divide_up(items, i64{kernel.threads} * kernel.tile.items_per_thread));
  backend.launch(index, blocks, arguments, job.stream(), how);
}

QuantizeArguments input_of(const Job& job, const kl_tensor& x) {
  QuantizeArguments a{};
  a.x = x.data;
  a.x_dtype = x.dtype;
  a.x_stride = x.strides[0];
  a.report = job.report();
  return a;
}

// A team of threads takes each block of values that share a scale.
void launch_teams(Backend& backend, const Job& job, uint32_t kernel, QuantizeArguments& a, const Launch& how = {}) {
  if (a.q.one_scale) {  // The scale is known, so each run may stand for a block.
    a.q.block_columns = kRunLength;
    a.q.blocks_per_row = divide_up(a.q.columns, a.q.block_columns);
  }
  a.blocks = divide_up(a.q.rows, a.q.block_rows) * a.q.blocks_per_row;
  const auto row_runs = divide_up<i64>(std::min(a.q.block_columns, a.q.columns), kRunLength);
  const i64 block_runs = std::min(a.q.block_rows, a.q.rows) * row_runs;
  if (block_runs > INT32_MAX / 2) throw Failure{KL_UNSUPPORTED, "too many values share a scale"};
  a.row_runs = static_cast<int>(row_runs);
  a.block_runs = static_cast<int>(block_runs);
  const auto team = std::min<u64>(std::bit_ceil<u64>(a.block_runs), backend.kernel(kernel).threads);
  a.team_shift = std::countr_zero(team);
  launch_items(backend, job, kernel, a.blocks << a.team_shift, &a, how);
}

void quantize(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Quantize;
  QuantizeArguments a = input_of(job, job[Op::kX]);
  a.q = weights_of(job[Op::kQ]);
  a.x_stride = a.q.columns;
  a.origin = job.axis(Op::kValues).first;
  if (job[Op::kScales].dtype != 0) a.q.parts[kScales] = job[Op::kScales].data;
  a.given = job.data<const float>(Op::kGiven);
  if (a.q.format == Nvfp4::kId)
    return launch_items(backend, job, choice.kernel, divide_up<i64>(a.q.count, kRunLength), &a);
  launch_teams(backend, job, choice.kernel, a);
}

void search_blocks(Backend& backend, const Job& job, const kl_choice& choice) {
  const kernels::SearchArguments<search::BlocksJob> a{search::blocks_job_of(job), job.report()};
  launch_items(backend, job, choice.kernel, a.job.blocks(), &a);
}

void round_columns(Backend& backend, const Job& job, const kl_choice& choice) {
  const kernels::SearchArguments<search::ColumnsJob> a{search::columns_job_of(job), job.report()};
  launch_items(backend, job, choice.kernel, a.job.q.rows * kernels::kWarpSize, &a);
}

void quantize_inputs(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::QuantizeInputs;
  QuantizeArguments a = input_of(job, job[Op::kX]);
  a.q = weights_of(job[Op::kQ]);
  a.origin = job.axis(Op::kTokens).first * a.q.columns;
  a.outliers = job.data<u32>(Op::kOutliers);
  a.threshold = job.options<Op>().outlier_threshold;
  a.is_input = true;
  launch_teams(backend, job, choice.kernel, a, {.use_pdl = a.outliers != nullptr && a.q.format == RowInt8::kId});
}

// The first tokens of the first piece have a launch of their own, which overwrites the masks. Later launches only
// set bits.
void find_outliers(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::FindOutliers;
  const kl_tensor& x = job[Op::kX];
  const i64 tokens = x.shape[0];
  QuantizeArguments a = input_of(job, x);
  a.q.columns = x.shape[1];
  a.origin = job.axis(Op::kTokens).first;
  a.outliers = job.data<u32>(Op::kOutliers);
  a.threshold = job.options<Op>().outlier_threshold;
  a.row_runs = static_cast<int>(job[Op::kOutliers].shape[0]);
  const i64 first = a.origin == 0 ? std::min<i64>(tokens, kernels::kFirstLaunchTokens) : 0;
  if (first > 0) {
    a.q.rows = first;
    a.overwrites_outliers = true;
    launch_items(backend, job, choice.kernel, i64{kernels::kFirstLaunchTokens} * a.row_runs, &a,
                 {.use_pdl = (job.call().flags & KL_CALL_WEIGHTS_READY) != 0});
  }
  if (first == tokens) return;
  a.x = static_cast<const u8*>(a.x) + first * a.x_stride * bytes_of(a.x_dtype);
  a.q.rows = tokens - first;
  a.overwrites_outliers = false;
  launch_items(backend, job, choice.kernel, a.q.rows * a.row_runs, &a, {.use_pdl = first > 0});
}

template <const TensorSlot& kInput, const TensorSlot& kResult>
void reduce(Backend& backend, const Job& job, const kl_choice& choice) {
  const kl_tensor& x = job[kInput];
  const kernels::ReduceArguments a{
      .x = x.data, .result = job[kResult].data, .report = job.report(), .count = x.shape[0], .x_dtype = x.dtype};
  launch_items(backend, job, choice.kernel, divide_up<i64>(a.count, kRunLength), &a);
}

template <class Op>
void launch_on_scales(Backend& backend, const Job& job, const kl_choice& choice) {
  kernels::ScaleArguments a{.scales = job.data<const float>(Op::kScales),
                            .count = job[Op::kScales].shape[0],
                            .sums = job.data<u64>(Op::kSums),
                            .q = {}};
  if constexpr (std::is_same_v<Op, op::NestScales>) a.q = weights_of(job[Op::kQ]);
  launch_items(backend, job, choice.kernel, a.count, &a);
}

}  // namespace

Operations encoding_operations() {
  using namespace op;
  return {
      {.name = Quantize::kName, .choose = choose_by_format<Quantize::kX, Quantize::kQ>, .run = quantize},
      {.name = Search::kName, .choose = choose_by_type<Search::kX>, .run = search_blocks},
      {.name = RoundColumns::kName, .choose = choose_by_type<RoundColumns::kX>, .run = round_columns},
      {.name = QuantizeInputs::kName,
       .choose = choose_by_format<QuantizeInputs::kX, QuantizeInputs::kQ>,
       .run = quantize_inputs},
      {.name = FindOutliers::kName, .choose = choose_by_type<FindOutliers::kX>, .run = find_outliers},
      {.name = SetTable::kName,
       .choose = choose_by_type<SetTable::kTable>,
       .run = reduce<SetTable::kGiven, SetTable::kTable>},
      {.name = FindLargest::kName,
       .choose = choose_by_type<FindLargest::kX>,
       .run = reduce<FindLargest::kX, FindLargest::kLargest>},
      {.name = SumScales::kName, .choose = choose_by_type<SumScales::kScales>, .run = launch_on_scales<SumScales>},
      {.name = NestScales::kName,
       .choose = choose_by_format<NestScales::kScales, NestScales::kQ>,
       .run = launch_on_scales<NestScales>},
  };
}

}  // namespace kernlet::plugin
