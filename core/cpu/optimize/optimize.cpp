// Shares the blocks of an optimizer's step out among threads.
#include <atomic>

#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"

namespace kernlet::cpu {

namespace {

void optimize_by_blocks(const Job& job) {
  using namespace optimize;
  constexpr i64 kBlocksInTask = 64;
  using Op = op::Optimize;
  const auto settings = optimize::Settings::of(job.options<Op>());
  std::atomic<i64> skipped = 0;
  for (int parameter = 0; parameter < Op::parameters_in(job); ++parameter) {
    const kl_tensor& rate = job[Op::kRate];
    const kl_tensor& step = job[Op::of_parameter(parameter, Op::kStep)];
    const kl_tensor& values = job[Op::of_parameter(parameter, Op::kValues)];
    parallel_for(job.threads, values.shape[0], kBlocksInTask * kBlock, [&](i64 begin, i64 end) {
      const Update update(settings, read_number(step.data, step.dtype, settings.step),
                          read_number(rate.data, rate.dtype, settings.learning_rate), values.dtype);
      i64 own = 0;
      for (i64 first = begin; first < end; first += kBlock)
        own += job.variant->step_block(job, parameter, settings.rule, update, first);
      skipped += own;
    });
  }
  if (i64* total = job.data<i64>(Op::kSkipped)) *total += skipped;
}

}  // namespace

template <>
Kernels kernels_of<op::Optimize>() {
  return {.on_variant = optimize_by_blocks};
}

}  // namespace kernlet::cpu
