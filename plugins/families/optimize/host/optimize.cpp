// Launches an optimizer's step, for as many parameters at once as a launch holds.
#include "plugins/families/optimize/host/kernels.hpp"
#include "plugins/families/optimize/host/operations.hpp"
#include "plugins/families/optimize/kernels/arguments.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using namespace optimize;

uint32_t choose_optimizer(const Backend& backend, const Job& job) {
  const int operands = job.operand_count() - kSharedOperands;
  if (operands <= 0 || operands % kRoles != 0 || job.optimize_options().rule > KL_RULE_SGD)
    throw Failure{KL_UNSUPPORTED, "it lacks this optimizer; install a newer plugin"};
  return choose_kernel<OptimizeKernel>(backend,
                                       {"optimize", 0, job.tensor(kSharedOperands + kValues).dtype, job.call().kernel},
                                       [](const OptimizeKernel&) { return std::optional(0); });
}

void step_parameters(Backend& backend, const Job& job, uint32_t kernel) {
  kernels::OptimizeArguments a{.settings = Settings::of(job.optimize_options()),
                               .rate = job.tensor(0).data,
                               .skipped = static_cast<u64*>(job.tensor(1).data),
                               .rate_dtype = job.tensor(0).dtype,
                               .count = 0,
                               .parameters = {}};
  i64 blocks = 0;
  for (int first = kSharedOperands; first < job.operand_count(); first += kRoles) {
    const auto data = [&](Role role) { return job.tensor(first + role).data; };
    const i64 count = job.tensor(first + kValues).shape[0];
    a.parameters[a.count++] = {
        .values = data(kValues),
        .gradient = data(kGradient),
        .moments = {data(kFirst), data(kSecond)},
        .scales = {static_cast<float*>(data(kFirstScales)), static_cast<float*>(data(kSecondScales))},
        .step = data(kStep),
        .count = count,
        .first_block = static_cast<u32>(blocks),
        .step_dtype = job.tensor(first + kStep).dtype};
    blocks += divide_up<i64>(count, kernels::values_in_block(backend.kernel<OptimizeKernel>(kernel).tile));
    if (a.count < kernels::OptimizeArguments::kMostParameters && first + kRoles < job.operand_count()) continue;
    backend.launch(kernel, blocks, &a, job.call().stream);
    blocks = a.count = 0;
  }
}

}  // namespace

const Operation kOptimize = {"optimize",      kAnyOperands, choose_optimizer,
                             step_parameters, nullptr,      Options::kOfOptimizer};

}  // namespace kernlet::plugin
