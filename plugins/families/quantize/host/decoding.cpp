// Launches the kernels that decode.
#include "plugins/families/quantize/host/decoding.hpp"

#include <algorithm>

#include "plugins/families/quantize/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using kernels::DequantizeArguments;
using Unit = DequantizeKernel::Unit;

bool can_take(const DequantizeKernel& kernel, const DequantizeArguments& a, bool gathers) {
  if (a.q.has(kReordered) == (kernel.unit == Unit::kRun)) return false;
  if (kernel.unit != Unit::kReorderedRows) return true;
  return !gathers && a.columns == a.q.columns && is_aligned(a.y, 16) && is_aligned(a.q.parts[kCodes], 16) &&
         a.q.columns % kRunLength == 0 && a.q.columns / kRunLength <= kernel.threads;
}

uint32_t choose_decoder(const Backend& backend, const Wanted& wanted, const DequantizeArguments& a, bool gathers) {
  return choose_kernel<DequantizeKernel>(backend, wanted, [&](const DequantizeKernel& kernel) {
    return can_take(kernel, a, gathers) ? std::optional(kernel.unit) : std::nullopt;
  });
}

void launch_decoder(Backend& backend, const Job& job, uint32_t index, DequantizeArguments& a) {
  const auto& kernel = backend.kernel<DequantizeKernel>(index);
  const auto row_runs = divide_up<i64>(a.columns, kRunLength);
  i64 blocks = divide_up<i64>(a.rows.count * (kernel.unit == Unit::kRun ? row_runs : a.columns), kernel.threads);
  if (kernel.unit == Unit::kReorderedRows) {
    a.rows_per_block = static_cast<int>(kernel.threads / row_runs);
    blocks = std::min<i64>(divide_up<i64>(a.rows.count, a.rows_per_block), backend.host().multiprocessors);
  }
  backend.launch(index, blocks, &a, job.stream());
}

DequantizeArguments dequantize_arguments(const Job& job) {
  using Op = op::Dequantize;
  const kl_tensor& y = job[Op::kY];
  const kl_tensor& indices = job[Op::kIndices];
  const kl_extent table = indices.dtype != 0 ? job.axis(Op::kTableRows) : kl_extent{};
  DequantizeArguments a{};
  a.q = weights_of(job[Op::kQ]);
  a.rows = {y.shape[0] / a.q.columns, table.first, indices.data, indices.dtype == KL_I64, table.whole};
  a.y = y.data;
  a.y_dtype = y.dtype;
  a.origin = job.axis(Op::kWanted).first;
  a.columns = a.y_stride = a.q.columns;
  return a;
}

void choose_dequantize(const Backend& backend, const Job& job, kl_choice& choice) {
  const DequantizeArguments a = dequantize_arguments(job);
  const bool gathers = job[op::Dequantize::kIndices].dtype != 0;
  choice.kernel = choose_decoder(backend, wanted_for(job, a.y_dtype, a.q.format), a, gathers);
}

void dequantize(Backend& backend, const Job& job, const kl_choice& choice) {
  DequantizeArguments a = dequantize_arguments(job);
  a.report = job.report();
  launch_decoder(backend, job, choice.kernel, a);
}

}  // namespace

uint32_t choose_panel_decoder(const Backend& backend, const Weights& w, i64 columns, int dtype) {
  DequantizeArguments a{};
  a.q = w;
  a.columns = columns;
  return choose_decoder(backend, {.operation = op::Dequantize::kName, .format = w.format, .dtype = dtype}, a, false);
}

void launch_panel_decoder(Backend& backend, const Job& job, uint32_t kernel, const Weights& w, const Window& window,
                          const Panel& panel) {
  DequantizeArguments a{.q = w,
                        .rows = {window.rows, window.first_row, nullptr, false, 0},
                        .y = panel.data,
                        .report = job.report(),
                        .origin = 0,
                        .first_column = window.first_column,
                        .columns = window.columns,
                        .y_stride = panel.stride,
                        .y_dtype = panel.dtype,
                        .rows_per_block = 0,
                        .is_panel = true};
  launch_decoder(backend, job, kernel, a);
}

Operations decoding_operations() {
  return {
      {.name = op::Dequantize::kName, .choose = choose_dequantize, .run = dequantize},
      {.name = op::GatherPlain::kName, .choose = choose_dequantize, .run = dequantize},
  };
}

}  // namespace kernlet::plugin
