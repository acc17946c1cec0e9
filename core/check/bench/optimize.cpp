#include <deque>

#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/optimizer_data.hpp"

namespace kernlet::check {

double bench_optimizer(const Session& session, int64_t rule, int32_t dtype, int64_t tensors, int64_t length) {
  Random random(1);
  const HostParameter start(random, dtype, length, rule);
  std::vector<std::deque<DeviceArray>> arrays(tensors);
  std::vector<kl_parameter> parameters;
  parameters.reserve(tensors);
  for (std::deque<DeviceArray>& own : arrays) {
    parameters.push_back(
        parameter_of(start, [&](size_t role) { return own.emplace_back(session, start.arrays[role]).tensor; }));
  }
  const kl_optimize_options options = usual_options(rule);
  const kl_call call = session.call();
  const auto step = [&] { kl::check(kl_optimize(session.context(), tensors, parameters.data(), &options, &call)); };

  step();
  const kl_parameter reference = start.view();
  kl::check(kl_optimize(cpu_context().get(), 1, &reference, &options, nullptr));
  expect_same_values(arrays.back().front().download(session, 0, length), start.arrays[HostParameter::kValues]);
  return median_seconds(session, Replay::kGraph, step);
}

}  // namespace kernlet::check
