// The add-on's operations on a GPU.
#include "plugins/addons/msm/host/sum.hpp"

namespace kernlet::plugin {
namespace {

void choose_for_each_point(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_for_group(backend, job);
}

template <class Arguments>
void launch_for_each_point(Backend& backend, const Job& job, const kl_choice& choice, const Arguments& args) {
  const i64 blocks = divide_up<i64>(args.rows * args.terms, backend.kernel(choice.kernel).threads);
  backend.launch(choice.kernel, blocks, &args, job.stream());
}

void run_convert(Backend& backend, const Job& job, const kl_choice& choice) {
  msm::ConvertArguments args = msm::MsmJob(job).conversion();
  args.report = job.report();
  launch_for_each_point(backend, job, choice, args);
}

void run_generate(Backend& backend, const Job& job, const kl_choice& choice) {
  launch_for_each_point(backend, job, choice, msm::MsmJob(job).generation());
}

}  // namespace

uint32_t choose_for_group(const Backend& backend, const Job& job) {
  const int group = msm::MsmJob(job).group();
  return choose_kernel<MsmKernel>(backend, wanted_for(job), [&](const MsmKernel& kernel) {
    return kernel.group == group ? std::optional(0) : std::nullopt;
  });
}

Operations msm_operations() {
  return {
      {.name = "sum", .choose = choose_sum, .run = run_sum},
      {.name = "convert", .choose = choose_for_each_point, .run = run_convert},
      {.name = "generate", .choose = choose_for_each_point, .run = run_generate},
  };
}

}  // namespace kernlet::plugin
