// The plain reference for matmul. It sums in double.
#include "core/cpu/matmul/operands.hpp"
#include "core/cpu/thread_pool.hpp"

namespace kernlet::cpu {

void matmul_reference(const Job& job) {
  const MatmulOperands op(job);
  with_format(op.format, [&]<class Format>(Format) {
    parallel_for(job.threads, op.rows, 8, [&](int64_t begin, int64_t end) {
      constexpr Levels kLevels = Format::levels();
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t token = 0; token < op.tokens; ++token) {
          double sum = 0;
          for (int64_t k = 0; k < op.columns; ++k) {
            sum += static_cast<double>(op.input(token, k)) * Format::value_at(op.w, kLevels, row * op.columns + k);
          }
          op.finish(token, row, static_cast<float>(sum));
        }
      }
    });
  });
}

}  // namespace kernlet::cpu
