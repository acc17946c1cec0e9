// Chooses and launches the example's kernels. The core has checked the operands and brought them to the GPU.
#include "example.h"
#include "gpu/kernels/arguments.hpp"
#include "plugins/host/strided.hpp"

namespace kernlet::plugin {
namespace {

static_assert(+kernels::kBadRow == EXAMPLE_CAUSE_BAD_ROW);

// Both kernels loop over their work, so one wave of blocks is enough.
void launch_wave(Backend& backend, const Job& job, uint32_t kernel, i64 blocks_of_work, const void* arguments) {
  const i64 wave = i64{backend.host().multiprocessors} * backend.kernel(kernel).blocks_per_sm;
  backend.launch(kernel, std::min(blocks_of_work, wave), arguments, job.stream());
}

struct Add {
  static constexpr TensorSlot kX{EXAMPLE_ADD_X, "x"};
  static constexpr TensorSlot kB{EXAMPLE_ADD_B, "b"};
  static constexpr TensorSlot kY{EXAMPLE_ADD_Y, "y"};
  using Options = example_add_options;

  static void choose(const Backend& backend, const Job& job, kl_choice& choice) {
    choice.kernel = choose_kernel(backend, wanted_for(job, job[kX].dtype));
  }

  static void run(Backend& backend, const Job& job, const kl_choice& choice) {
    const double alpha = job.options<Add>().alpha;
    const kernels::AddArguments args{.piece = piece_of(job),
                                     .x = strided_of(job[kX]),
                                     .b = strided_of(job[kB]),
                                     .y = strided_of(job[kY]),
                                     .alpha = alpha != 0 ? static_cast<float>(alpha) : 1};
    const i64 count = args.piece.rows() * args.piece.row_length();
    launch_wave(backend, job, choice.kernel, divide_up<i64>(count, backend.kernel(choice.kernel).threads), &args);
  }
};

struct RmsNorm {
  static constexpr TensorSlot kX{EXAMPLE_NORM_X, "x"};
  static constexpr TensorSlot kWeight{EXAMPLE_NORM_WEIGHT, "weight"};
  static constexpr TensorSlot kY{EXAMPLE_NORM_Y, "y"};
  using Options = example_rms_norm_options;

  // The cost of a kernel is how far its block is from giving each thread about eight values of a row.
  static void choose(const Backend& backend, const Job& job, kl_choice& choice) {
    const i64 best_threads = job.axis(kernels::kLastAxis).count / 8;
    choice.kernel = choose_kernel(backend, wanted_for(job, job[kX].dtype), [&](const KernelInfo& kernel) {
      return std::optional(std::abs(kernel.threads - best_threads));
    });
  }

  static void run(Backend& backend, const Job& job, const kl_choice& choice) {
    const double epsilon = job.options<RmsNorm>().epsilon;
    const kernels::NormArguments args{.piece = piece_of(job),
                                      .x = strided_of(job[kX]),
                                      .weight = strided_of(job[kWeight]),
                                      .y = strided_of(job[kY]),
                                      .report = job.report(),
                                      .epsilon = static_cast<float>(epsilon != 0 ? epsilon : EXAMPLE_DEFAULT_EPSILON)};
    launch_wave(backend, job, choice.kernel, args.piece.rows(), &args);
  }
};

}  // namespace

// The plugin finds this function by the name of the family's folder.
Operations gpu_operations() {
  return {
      {.name = "add", .choose = Add::choose, .run = Add::run},
      {.name = "rms_norm", .choose = RmsNorm::choose, .run = RmsNorm::run},
  };
}

}  // namespace kernlet::plugin
