// Launches an optimizer's step, for as many parameters at once as a launch holds.
#include "plugins/families/optimize/host/kernels.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using Op = op::Optimize;

void choose_step(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[Op::kValues].dtype));
}

void run_step(Backend& backend, const Job& job, const kl_choice& choice) {
  const int values_in_block = kernels::values_in_block(backend.kernel<OptimizeKernel>(choice.kernel).tile);
  kernels::OptimizeArguments a{.settings = optimize::Settings::of(job.options<Op>()),
                               .rate = job[Op::kRate].data,
                               .skipped = job.data<u64>(Op::kSkipped),
                               .rate_dtype = job[Op::kRate].dtype,
                               .count = 0,
                               .parameters = {}};
  const int parameters = Op::parameters_in(job);
  i64 blocks = 0;
  for (int parameter = 0; parameter < parameters; ++parameter) {
    const auto own = [&](const TensorSlot& slot) -> const kl_tensor& { return job[Op::of_parameter(parameter, slot)]; };
    const i64 count = own(Op::kValues).shape[0];
    a.parameters[a.count++] = {
        .values = own(Op::kValues).data,
        .gradient = own(Op::kGradient).data,
        .moments = {own(Op::kFirst).data, own(Op::kSecond).data},
        .scales = {static_cast<float*>(own(Op::kFirstScales).data), static_cast<float*>(own(Op::kSecondScales).data)},
        .step = own(Op::kStep).data,
        .count = count,
        .first_block = static_cast<u32>(blocks),
        .step_dtype = own(Op::kStep).dtype};
    blocks += divide_up<i64>(count, values_in_block);
    if (a.count < kernels::OptimizeArguments::kMostParameters && parameter + 1 < parameters) continue;
    backend.launch(choice.kernel, blocks, &a, job.stream());
    blocks = a.count = 0;
  }
}

}  // namespace

Operations optimize_operations() { return {{.name = Op::kName, .choose = choose_step, .run = run_step}}; }

}  // namespace kernlet::plugin
