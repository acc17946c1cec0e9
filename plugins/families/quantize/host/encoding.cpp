// Launches the kernels that encode.
#include <algorithm>
#include <bit>

#include "plugins/families/quantize/host/kernels.hpp"
#include "plugins/families/quantize/host/operations.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using kernels::Report;
static_assert(sizeof(Report) == sizeof(kl_report) && Report::kBadData == KL_BAD_DATA &&
              +Report::kNotFinite == KL_CAUSE_NOT_FINITE && +Report::kTooLarge == KL_CAUSE_TOO_LARGE &&
              +Report::kBadTable == KL_CAUSE_BAD_TABLE && +Report::kBadIndex == KL_CAUSE_BAD_INDEX &&
              +Report::kBadOrder == KL_CAUSE_BAD_ORDER && +Report::kBadCounts == KL_CAUSE_BAD_COUNTS);

// For the operations that have one kernel for each format. The indices name the operands that give the type and format.
template <const Operation* kOperation, int kDense, int kQuantized = -1>
uint32_t choose_only(const Backend& backend, const Job& job) {
  const int format = kQuantized < 0 ? 0 : job.quantized(kQuantized).format;
  return choose_kernel<QuantizeKernel>(backend, {kOperation->name, format, job.tensor(kDense).dtype, job.call().kernel},
                                       [](const QuantizeKernel&) { return std::optional(0); });
}

// Launches at least one block, and enough for `items`, of which a thread takes one in each of its stages.
template <class Arguments>
void launch(Backend& backend, const Job& job, uint32_t kernel, i64 items, const Arguments& arguments,
            const Launch& how = {}) {
  const kernels::QuantizeTile& tile = backend.kernel<QuantizeKernel>(kernel).tile;
  const i64 blocks = std::max<i64>(1, divide_up(items, i64{tile.threads()} * tile.stages));
  backend.launch(kernel, blocks, &arguments, job.call().stream, how);
}

kernels::QuantizeArguments input_of(const Job& job) {
  kernels::QuantizeArguments a{};
  a.x = job.tensor(0).data;
  a.x_dtype = job.tensor(0).dtype;
  a.x_stride = job.tensor(0).strides[0];
  a.threshold = job.options().outlier_threshold;
  a.report = job.report();
  a.origin = job.origin();
  return a;
}

void launch_teams(Backend& backend, const Job& job, uint32_t kernel, kernels::QuantizeArguments a,
                  const Launch& how = {}) {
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
  launch(backend, job, kernel, a.blocks << a.team_shift, a, how);
}

void quantize(Backend& backend, const Job& job, uint32_t kernel) {
  kernels::QuantizeArguments a = input_of(job);
  a.q = weights_of(job.quantized(1));
  a.x_stride = a.q.columns;
  if (job.tensor(2).dtype != 0) a.q.parts[kScales] = job.tensor(2).data;
  a.given = static_cast<const float*>(job.tensor(3).data);
  launch_teams(backend, job, kernel, a);
}

void quantize_inputs(Backend& backend, const Job& job, uint32_t kernel) {
  kernels::QuantizeArguments a = input_of(job);
  a.q = weights_of(job.quantized(1));
  a.outliers = static_cast<u32*>(job.tensor(2).data);
  a.origin *= a.q.columns;
  a.is_input = true;
  launch_teams(backend, job, kernel, a, {.use_pdl = a.outliers != nullptr && a.q.format == RowInt8::kId});
}

void find_outliers(Backend& backend, const Job& job, uint32_t kernel) {
  kernels::QuantizeArguments a = input_of(job);
  const i64 tokens = job.tensor(0).shape[0];
  a.q.columns = job.tensor(0).shape[1];
  a.outliers = static_cast<u32*>(job.tensor(1).data);
  a.row_runs = static_cast<int>(job.tensor(1).shape[0]);
  const i64 first = job.origin() == 0 ? std::min<i64>(tokens, kernels::kStartingTokens) : 0;
  if (first > 0) {
    a.q.rows = first;
    a.starts_outliers = true;
    launch(backend, job, kernel, i64{kernels::kStartingTokens} * a.row_runs, a,
           {.use_pdl = (job.call().flags & KL_CALL_WEIGHTS_READY) != 0});
  }
  if (first == tokens) return;
  a.x = static_cast<const u8*>(a.x) + first * a.x_stride * bytes_of(a.x_dtype);
  a.q.rows = tokens - first;
  a.starts_outliers = false;
  launch(backend, job, kernel, a.q.rows * a.row_runs, a, {.use_pdl = first > 0});
}

void reduce(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_tensor& x = job.tensor(0);
  launch(backend, job, kernel, divide_up<i64>(x.shape[0], kRunLength),
         kernels::ReduceArguments{x.data, job.tensor(1).data, job.report(), x.shape[0], x.dtype});
}

template <bool kNests>
void launch_on_scales(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_tensor& scales = job.tensor(0);
  launch(backend, job, kernel, scales.shape[0],
         kernels::ScaleArguments{static_cast<const float*>(scales.data), scales.shape[0],
                                 static_cast<u64*>(job.tensor(1).data),
                                 kNests ? weights_of(job.quantized(2)) : Weights{}});
}

}  // namespace

const Operation kQuantize = {"quantize", 4, choose_only<&kQuantize, 0, 1>, quantize};
const Operation kQuantizeInputs = {"quantize_inputs", 3,       choose_only<&kQuantizeInputs, 0, 1>,
                                   quantize_inputs,   nullptr, Options::kOfProduct};
const Operation kFindOutliers = {"find_outliers", 2,       choose_only<&kFindOutliers, 0>,
                                 find_outliers,   nullptr, Options::kOfProduct};
const Operation kSetTable = {"set_table", 2, choose_only<&kSetTable, 1>, reduce};
const Operation kFindLargest = {"find_largest", 2, choose_only<&kFindLargest, 0>, reduce};
const Operation kSumScales = {"sum_scales", 2, choose_only<&kSumScales, 0>, launch_on_scales<false>};
const Operation kNestScales = {"nest_scales", 3, choose_only<&kNestScales, 0, 2>, launch_on_scales<true>};

}  // namespace kernlet::plugin
