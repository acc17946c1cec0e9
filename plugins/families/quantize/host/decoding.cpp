// Launches the kernels that decode.
#include "plugins/families/quantize/host/decoding.hpp"

#include <algorithm>

#include "plugins/families/quantize/host/kernels.hpp"
#include "plugins/families/quantize/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using kernels::DequantizeArguments;

bool can_take(const DequantizeKernel& row, const DequantizeArguments& a) {
  if (a.q.has(kReordered) == (row.unit == DequantizeKernel::Unit::kRun)) return false;
  if (row.unit != DequantizeKernel::Unit::kReorderedRows) return true;
  return a.rows.indices == nullptr && a.columns == a.q.columns && is_aligned(a.y, 16) &&
         is_aligned(a.q.parts[kCodes], 16) && a.q.columns % kRunLength == 0 && a.q.columns / kRunLength <= row.threads;
}

uint32_t choose_for(const Backend& backend, const DequantizeArguments& a, const char* forced) {
  return choose_kernel<DequantizeKernel>(
      backend, {a.q.format == kDenseFormat ? "gather_plain" : "dequantize", a.q.format, a.y_dtype, forced},
      [&](const DequantizeKernel& row) { return can_take(row, a) ? std::optional(row.unit) : std::nullopt; });
}

void launch(Backend& backend, const Job& job, uint32_t kernel, DequantizeArguments a) {
  const DequantizeKernel& row = backend.kernel<DequantizeKernel>(kernel);
  const i64 threads = row.threads;
  const auto row_runs = divide_up<i64>(a.columns, kRunLength);
  i64 blocks = divide_up(a.rows.count * (row.unit == DequantizeKernel::Unit::kRun ? row_runs : a.columns), threads);
  if (row.unit == DequantizeKernel::Unit::kReorderedRows) {
    a.rows_per_block = static_cast<int>(threads / row_runs);
    blocks = std::min<i64>(divide_up<i64>(a.rows.count, a.rows_per_block), backend.host().multiprocessors);
  }
  backend.launch(kernel, blocks, &a, job.call().stream);
}

DequantizeArguments arguments_of(const Job& job) {
  const Weights q = weights_of(job.quantized(0));
  const kl_tensor& y = job.tensor(1);
  const kl_tensor& indices = job.tensor(2);
  if (indices.dtype != 0 && indices.dtype != KL_I32 && indices.dtype != KL_I64) {
    throw Failure{KL_UNSUPPORTED, "it cannot gather by this type of index; install a newer plugin"};
  }
  const RowSelection rows{y.shape[0] / q.columns, job.second_origin(), indices.data, indices.dtype == KL_I64,
                          job.second_length()};
  return {q, rows, y.data, job.report(), job.origin(), 0, q.columns, q.columns, y.dtype, 0, false};
}

uint32_t choose(const Backend& backend, const Job& job) {
  return choose_for(backend, arguments_of(job), job.call().kernel);
}
void run(Backend& backend, const Job& job, uint32_t kernel) { launch(backend, job, kernel, arguments_of(job)); }

}  // namespace

void decode_window(Backend& backend, const Job& job, const Weights& w, const Window& window, void* y, int dtype,
                   i64 y_stride) {
  const RowSelection rows{window.rows, window.first_row, nullptr, false, 0};
  const DequantizeArguments a{w,        rows,  y, job.report(), 0, window.first_column, window.columns,
                              y_stride, dtype, 0, true};
  launch(backend, job, choose_for(backend, a, nullptr), a);
}

const Operation kDequantize = {"dequantize", 3, choose, run};
const Operation kGatherPlain = {"gather_plain", 3, choose, run};

}  // namespace kernlet::plugin
