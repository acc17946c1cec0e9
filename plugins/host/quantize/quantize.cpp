// Launches the quantization kernels.
#include <algorithm>

#include "plugins/host/operations.hpp"
#include "plugins/kernels/quantize/arguments.hpp"

namespace kernlet::plugin {
namespace {

using kernels::Report;
static_assert(sizeof(Report) == sizeof(kl_report) && Report::kBadData == KL_BAD_DATA &&
              Report::kNotFinite == KL_CAUSE_NOT_FINITE);

uint32_t choose_first(const Backend& backend, const Job& job, const Wanted& wanted) {
  return choose_kernel(backend, job, wanted, [](const Row&) { return std::optional(0); });
}

// The blocks that cover `count` items, of which a thread takes `run` in each of its stages.
int64_t blocks_for(const Backend& backend, uint32_t kernel, int64_t count, int64_t run) {
  const kernels::Tile& tile = backend.rows()[kernel]->tile;
  return std::max<int64_t>(1, divide_up(count, run * tile.threads() * tile.stages));
}

int64_t run_length(const kl_tensor& dense) { return kernels::kRunBytes / (dense.dtype == KL_F32 ? 4 : 2); }

bool moves_whole_runs(const kl_tensor& dense, const Weights& q) {
  return is_aligned(dense.data, kernels::kRunBytes) && is_aligned(q.parts[kCodes], 4);
}

void quantize(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_tensor& x = job.tensor(0);
  Weights q = weights_of(job.quantized(1));
  q.parts[kScales] = job.tensor(2).data;
  const kernels::QuantizeArguments arguments{x.data, q, reinterpret_cast<Report*>(job.call().report), job.origin(),
                                             moves_whole_runs(x, q)};
  backend.launch(kernel, blocks_for(backend, kernel, q.count, run_length(x)), &arguments, job.call().stream);
}

void dequantize(Backend& backend, const Job& job, uint32_t kernel) {
  const Weights q = weights_of(job.quantized(0));
  const kl_tensor& y = job.tensor(1);
  const kernels::DequantizeArguments arguments{q, y.data, moves_whole_runs(y, q)};
  backend.launch(kernel, blocks_for(backend, kernel, q.count, run_length(y)), &arguments, job.call().stream);
}

void launch_on_scales(Backend& backend, const Job& job, uint32_t kernel, const Weights& q) {
  const kl_tensor& scales = job.tensor(0);
  const kernels::ScaleArguments arguments{static_cast<const float*>(scales.data), scales.shape[0],
                                          static_cast<u64*>(job.tensor(1).data), q};
  backend.launch(kernel, blocks_for(backend, kernel, arguments.count, 1), &arguments, job.call().stream);
}

}  // namespace

const Operation kQuantize = {"quantize", 3,
                             [](const Backend& backend, const Job& job) {
                               return choose_first(backend, job,
                                                   {"quantize", job.quantized(1).format, job.tensor(0).dtype});
                             },
                             quantize};

const Operation kDequantize = {"dequantize", 2,
                               [](const Backend& backend, const Job& job) {
                                 return choose_first(backend, job,
                                                     {"dequantize", job.quantized(0).format, job.tensor(1).dtype});
                               },
                               dequantize};

const Operation kSumScales = {
    "sum_scales", 2,
    [](const Backend& backend, const Job& job) {
      return choose_first(backend, job, {"sum_scales", 0, job.tensor(0).dtype});
    },
    [](Backend& backend, const Job& job, uint32_t kernel) { launch_on_scales(backend, job, kernel, {}); }};

const Operation kNestScales = {"nest_scales", 3,
                               [](const Backend& backend, const Job& job) {
                                 return choose_first(backend, job,
                                                     {"nest_scales", job.quantized(2).format, job.tensor(0).dtype});
                               },
                               [](Backend& backend, const Job& job, uint32_t kernel) {
                                 launch_on_scales(backend, job, kernel, weights_of(job.quantized(2)));
                               }};

}  // namespace kernlet::plugin
