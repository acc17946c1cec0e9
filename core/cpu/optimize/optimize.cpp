// Shares the blocks of an optimizer's step out among threads.
#include <atomic>

#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"

namespace kernlet::cpu {

void optimize_by_blocks(const Job& job) {
  using namespace optimize;
  constexpr i64 kBlocksInTask = 64;
  const auto settings = optimize::Settings::of(*static_cast<const kl_optimize_options*>(job.job.options));
  std::atomic<i64> skipped = 0;
  for (int operand = kSharedOperands; operand < static_cast<int>(job.job.operand_count); operand += kRoles) {
    const kl_tensor& rate = job.tensor(0);
    const kl_tensor& step = job.tensor(operand + kStep);
    parallel_for(job.threads, job.tensor(operand).shape[0], kBlocksInTask * kBlock, [&](i64 begin, i64 end) {
      const Update update(settings, read_number(step.data, step.dtype, settings.step),
                          read_number(rate.data, rate.dtype, settings.learning_rate), job.tensor(operand).dtype);
      i64 own = 0;
      for (i64 first = begin; first < end; first += kBlock)
        own += job.variant->step_block(job, operand, settings.rule, update, first);
      skipped += own;
    });
  }
  if (job.tensor(1).dtype != 0) *static_cast<i64*>(job.tensor(1).data) += skipped;
}

}  // namespace kernlet::cpu
