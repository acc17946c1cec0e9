// The plain reference for matmul. It sums in double.
#include "core/cpu/matmul/operands.hpp"
#include "core/cpu/thread_pool.hpp"

namespace kernlet::cpu {

void matmul_reference(const Job& job) {
  const MatmulOperands op(job);
  parallel_for(job.threads, op.rows, 8, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t token = 0; token < op.tokens; ++token) {
        double sum = 0;
        for (int64_t column = 0; column < op.columns; column += kRunLength) {
          const int length = static_cast<int>(lesser<int64_t>(kRunLength, op.columns - column));
          RunValues weights;
          op.decoder.decode(row, column, length, weights);
          for (int i = 0; i < length; ++i) sum += static_cast<double>(op.input(token, column + i)) * weights[i];
        }
        op.finish(token, row, static_cast<float>(sum));
      }
    }
  });
}

}  // namespace kernlet::cpu
