// The plain references for the products. They sum in double.
#include <bit>

#include "core/cpu/matmul/operands.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/row_int8.hpp"

namespace kernlet::cpu {
namespace {

int run_length(int64_t first, int64_t end) { return static_cast<int>(lesser<int64_t>(kRunLength, end - first)); }

// A run of one token's outputs, from `row` on.
void multiply_run(const MatmulOperands& op, int64_t token, int64_t row) {
  const int rows = run_length(row, op.rows);
  double sums[kRunLength] = {};
  for (int64_t column = 0; column < op.columns; column += kRunLength) {
    const int columns = run_length(column, op.columns);
    RunValues inputs;
    RunValues weights;
    op.load_input(token, column, columns, inputs);
    for (int stored = 0; stored < (op.transposed ? columns : rows); ++stored) {
      if (op.transposed) {
        op.w.decode(op.first_weight_row() + column + stored, row, rows, weights);
        for (int i = 0; i < rows; ++i) sums[i] += static_cast<double>(inputs[stored]) * weights[i];
      } else {
        op.w.decode(op.first_weight_row() + row + stored, column, columns, weights);
        for (int i = 0; i < columns; ++i) sums[stored] += static_cast<double>(inputs[i]) * weights[i];
      }
    }
  }
  for (int i = 0; i < rows; ++i) op.epilogue(token, row + i, static_cast<float>(sums[i]));
}

}  // namespace

void matmul_reference(const Job& job) {
  MatmulOperands op(job);
  const auto runs = divide_up<int64_t>(op.rows, kRunLength);
  op.for_each_expert(job, [&] {
    parallel_for(job.threads, op.tokens * runs, 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) multiply_run(op, item / runs, item % runs * kRunLength);
    });
  });
}

namespace {

void add_outliers_reference(const Job& job) {
  MatmulOperands op(job);
  op.accumulates = true;
  const kl_tensor& x = job[op::AddOutliers::kX].view;
  const auto* words = job.data<const u32>(op::AddOutliers::kOutliers);
  op.for_each_expert(job, [&] {
    parallel_for(job.threads, op.tokens * op.rows, 4096, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t token = item / op.rows;
        const int64_t row = item % op.rows;
        double sum = 0;
        for (int64_t run = 0; run < job[op::AddOutliers::kOutliers].shape[0]; ++run) {
          for (u32 bits = words[run]; bits != 0; bits &= bits - 1) {
            const int64_t column = run * kRunLength + std::countr_zero(bits);
            const double input = load_float(x.data, x.dtype, (op.first_token + token) * x.strides[0] + column);
            sum += input * RowInt8::value_at(op.w.weights(), op.first_weight_row() + row, column);
          }
        }
        op.epilogue(token, row, static_cast<float>(sum));
      }
    });
  });
}

}  // namespace

template <>
Kernels kernels_of<op::AddOutliers>() {
  return {.reference = add_outliers_reference};
}

}  // namespace kernlet::cpu
