#include "core/cpu/matmul/panels.hpp"

#include "core/cpu/thread_pool.hpp"

namespace kernlet::cpu {
namespace {

constexpr int64_t kValuesPerTask = 65536;

int64_t padded_columns(const Job& job) { return round_up<int64_t>(job.quantized(0).view.shape[1], kRunLength); }

}  // namespace

uint64_t matmul_panels_scratch(const Job& job) {
  return std::min<int64_t>(job.tensor(2).shape[0], kBatchTokens) * padded_columns(job) * sizeof(float);
}

void matmul_by_panels(const Job& job, RowsKernel kernel) {
  MatmulOperands op(job);
  auto* values = static_cast<float*>(job.job.call->scratch.data);
  const int64_t stride = padded_columns(job);
  const auto rows_per_task =
      round_up<int64_t>(1 + kValuesPerTask / (stride + 1), op.transposed ? kRunLength : kRowsAtOnce);
  op.for_each_expert(job, [&] {
    for (int64_t first = 0; first < op.tokens; first += kBatchTokens) {
      const TokenBatch batch{values, stride, first,
                             static_cast<int>(std::min<int64_t>(kBatchTokens, op.tokens - first))};
      parallel_for(job.threads, batch.count, rows_per_task, [&](int64_t begin, int64_t end) {
        for (int64_t token = begin; token < end; ++token) {
          float* own = values + token * stride;
          op.x.decode(op.first_token + first + token, 0, op.columns, own);
          std::fill(own + op.columns, own + stride, 0.0F);
        }
      });
      parallel_for(job.threads, op.rows, rows_per_task,
                   [&](int64_t begin, int64_t end) { kernel(op, batch, begin, end); });
    }
  });
}

}  // namespace kernlet::cpu
