// The optimizers' reference, a block at a time.
#include <algorithm>
#include <atomic>

#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/optimize/rules.hpp"

namespace kernlet::cpu {
namespace {

using namespace optimize;
using Block = float[kBlock];

template <class Map>
struct Moment {
  const kl_tensor& values;
  const kl_tensor& scales;

  void load(i64 first, int length, Block& block) const {
    static constexpr typename Map::Levels kLevels = Map::levels();
    if (values.dtype == KL_F32) {
      std::copy_n(static_cast<const float*>(values.data) + first, length, block);
    } else if (values.dtype != 0) {
      const u8* codes = static_cast<const u8*>(values.data) + first;
      const float scale = static_cast<const float*>(scales.data)[first / kBlock];
      for (int i = 0; i < length; ++i) block[i] = kLevels.of[codes[i]] * scale;
    }
  }

  void store(i64 first, int length, const Block& block) const {
    if (values.dtype == KL_F32) {
      std::copy_n(block, length, static_cast<float*>(values.data) + first);
    } else if (values.dtype != 0) {
      u32 largest = 0;
      for (int i = 0; i < length; ++i) largest = std::max(largest, magnitude_bits(block[i]));
      const MomentScale scale(largest);
      static_cast<float*>(scales.data)[first / kBlock] = scale.scale;
      u8* codes = static_cast<u8*>(values.data) + first;
      for (int i = 0; i < length; ++i) codes[i] = static_cast<u8>(Map::code_of(block[i] * scale.factor));
    }
  }
};

// Gives the number of values skipped.
i64 step_block(const Job& job, int operand, Rule rule, const Update& update, i64 first) {
  const kl_tensor& parameter = job.tensor(operand + kValues);
  const Moment<FirstMap> first_moment{job.tensor(operand + kFirst), job.tensor(operand + kFirstScales)};
  const Moment<SecondMap> second_moment{job.tensor(operand + kSecond), job.tensor(operand + kSecondScales)};
  const int length = static_cast<int>(std::min<i64>(parameter.shape[0] - first, kBlock));
  Block values;
  Block gradients;
  Block firsts{};
  Block seconds{};
  with_float_type(parameter.dtype, [&]<class T>(T) {
    for (int i = 0; i < length; ++i) {
      values[i] = static_cast<const T*>(parameter.data)[first + i].widen();
      gradients[i] = static_cast<const T*>(job.tensor(operand + kGradient).data)[first + i].widen();
    }
  });
  first_moment.load(first, length, firsts);
  second_moment.load(first, length, seconds);

  int skipped = 0;
  with_rule(rule, [&]<Rule kRule>() {
    for (int i = 0; i < length; ++i) {
      State state{values[i], firsts[i], seconds[i]};
      skipped += update.apply<kRule>(gradients[i], state) ? 0 : 1;
      values[i] = state.value;
      firsts[i] = state.first;
      seconds[i] = state.second;
    }
  });

  with_float_type(parameter.dtype, [&]<class T>(T) {
    for (int i = 0; i < length; ++i) static_cast<T*>(parameter.data)[first + i] = T::from(values[i]);
  });
  first_moment.store(first, length, firsts);
  second_moment.store(first, length, seconds);
  return skipped;
}

}  // namespace

void optimize_reference(const Job& job) {
  constexpr i64 kBlocksInTask = 64;
  const auto settings = optimize::Settings::of(*static_cast<const kl_optimize_options*>(job.job.options));
  std::atomic<i64> skipped = 0;
  for (int operand = kSharedOperands; operand < static_cast<int>(job.job.operand_count); operand += kRoles) {
    const kl_tensor& rate = job.tensor(0);
    const kl_tensor& step = job.tensor(operand + kStep);
    parallel_for(job.threads, job.tensor(operand).shape[0], kBlocksInTask * kBlock, [&](i64 begin, i64 end) {
      const Update update(settings, read_number(step.data, step.dtype, settings.step),
                          read_number(rate.data, rate.dtype, settings.learning_rate));
      i64 own = 0;
      for (i64 first = begin; first < end; first += kBlock)
        own += step_block(job, operand, settings.rule, update, first);
      skipped += own;
    });
  }
  if (job.tensor(1).dtype != 0) *static_cast<i64*>(job.tensor(1).data) += skipped;
}

}  // namespace kernlet::cpu
