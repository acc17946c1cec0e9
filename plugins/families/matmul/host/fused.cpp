// Serves op::FusedMatmul with matmul_gemv, and refuses it where separate products are faster.
#include <cmath>

#include "plugins/families/matmul/host/gemv.hpp"
#include "plugins/families/matmul/host/layers.hpp"

namespace kernlet::plugin {
namespace {

using Fused = op::FusedMatmul;
static_assert(Fused::kMostMatrices == kernels::kMostGemvMatrices);

bool has_choices(const Job& job) { return job[Fused::kIndices].dtype != 0; }

std::optional<kernels::GemvMatrix> fused_matrix(const Job& job, int index) {
  const Fused::Options& options = job.options<Fused>();
  const kl_tensor& y = job[Fused::y(options.has_gate ? 0 : index)];
  const kl_tensor& bias = job[Fused::bias(index)];
  const Weights w = weights_of(job[Fused::w(index)]);
  const i64 rows = y.shape[1] * (options.has_gate && options.matrices == 1 ? 2 : 1);
  std::optional<kernels::GemvMatrix> matrix = gemv_matrix_of(w, rows, options.experts);
  if (!matrix || w.has(kReordered)) return std::nullopt;
  matrix->first_row = index == 1 ? static_cast<u32>(options.first_up_row) : 0;
  matrix->outputs = static_cast<u32>(y.shape[1]);
  matrix->bias = job.data<const void>(Fused::bias(index));
  matrix->bias_stride = bias.strides[0];
  matrix->bias_dtype = bias.dtype;
  matrix->y = y.data;
  matrix->y_stride = y.strides[0];
  matrix->y_dtype = y.dtype;
  return matrix;
}

// False if the kernel cannot read the operands.
bool describe_fused(const MatmulKernel& kernel, const Job& job, kernels::GemvArguments& a) {
  const Fused::Options& options = job.options<Fused>();
  for (int index = 0; index < options.matrices; ++index) {
    const std::optional<kernels::GemvMatrix> matrix = fused_matrix(job, index);
    if (!matrix) return false;
    a.matrices[index] = *matrix;
  }
  a.matrix_count = options.matrices;
  if (options.has_gate)
    a.gating = options.matrices == 1 ? kernels::Gating::kAlternateRows : kernels::Gating::kTwoMatrices;
  a.gate = options.gate;

  const kl_tensor& x = job[Fused::kX];
  const i64 rows = job[Fused::y(0)].shape[0];
  a.weights_ready = (job.call().flags & KL_CALL_WEIGHTS_READY) != 0;
  if (has_choices(job)) {
    const kl_tensor& indices = job[Fused::kIndices];
    a.weights_ready = options.follows_sibling;
    a.indices = indices.data;
    a.wide_indices = indices.dtype == KL_I64;
    a.routing = job.data<const void>(Fused::kRouting);
    a.routing_dtype = job[Fused::kRouting].dtype;
    a.first_choice = job.axis(Fused::kChoices).first;
    a.experts = static_cast<int>(options.experts);
    a.slots = static_cast<int>(indices.shape[0] / rows);
    a.x_repeats = static_cast<int>(indices.shape[0] / x.shape[0]);
  }
  set_gemv_input(kernel, x.data, x.dtype, x.strides[0], x.shape[1], rows, a);
  const bool are_alike = a.gating != kernels::Gating::kTwoMatrices || a.matrices[0].layout == a.matrices[1].layout;
  return are_alike && a.slots <= kernels::kMostSummedExperts && has_aligned_rows(a.x, x.shape[0] > 1 ? a.x_pitch : 0);
}

// With more tokens or choices, separate products are faster even if matmul_gemv makes them.
bool is_small(const Job& job) {
  constexpr i64 kMostTokens = 4;
  if (!has_choices(job)) return job[Fused::kX].shape[0] <= kMostTokens;
  return job[Fused::kIndices].shape[0] <= greater<i64>(2 * job.options<Fused>().experts, kMostTokens);
}

// The time of tiled products over that of reading their weights. Infinite if no tiled kernel has a fast decoder.
double tiled_factor(const Backend& backend, int format, int dtype) {
  const auto factor = [](const MatmulKernel& kernel) -> std::optional<double> {
    if (kernel.decode_cycles == 0 || kernel.decode_cycles >= kCyclesOfGeneralDecoder) return std::nullopt;
    return kernel.kind == MatmulKind::kTiles ? 1.3 : 2.0;
  };
  const Wanted wanted{.operation = op::Matmul::kName, .format = format, .dtype = dtype};
  const std::optional<uint32_t> index = cheapest_kernel<MatmulKernel>(backend, wanted, factor);
  return index ? factor(backend.kernel<MatmulKernel>(*index)).value_or(INFINITY) : INFINITY;
}

// A rough time of the launches that would take the job's place, fitted on an H100.
double separate_cycles(const Backend& backend, const Job& job, const kernels::GemvArguments& a) {
  constexpr double kCyclesPerProduct = 4400;
  constexpr double kCyclesForGate = 3500;
  constexpr double kCyclesToRoute = 22000;
  constexpr double kFactorOfExperts = 1.3;
  // Sorted choices read each expert once. About this many are chosen if the routing is uniform.
  const double choices = static_cast<double>(a.items) * a.slots;
  const double experts = has_choices(job) ? kFactorOfExperts * choices / (1 + 0.62 * choices / a.experts) : 1;
  double cycles = (a.gating != kernels::Gating::kNone ? kCyclesForGate : 0) + (has_choices(job) ? kCyclesToRoute : 0);
  for (int i = 0; i < a.matrix_count; ++i) {
    const kernels::GemvMatrix& w = a.matrices[i];
    const double rows = w.outputs * (a.gating == kernels::Gating::kAlternateRows ? 2.0 : 1.0);
    cycles += kCyclesPerProduct + tiled_factor(backend, job[Fused::w(i)].format, a.x_dtype) *
                                      GpuSize(backend).streaming_cycles(experts * rows * w.layout.pitch);
  }
  return cycles;
}

void choose_fused(const Backend& backend, const Job& job, kl_choice& choice) {
  constexpr double kMargin = 1.1;  // One launch also saves the host's time.
  if (!is_small(job)) throw wanted_for(job).refusal();
  std::optional<TimedGemv> fastest;
  for (const uint32_t index : backend.kernels_of(op::Matmul::kName)) {
    const auto& kernel = backend.kernel<MatmulKernel>(index);
    if (kernel.kind != MatmulKind::kGemv) continue;
    kernels::GemvArguments a{};
    const auto own = describe_fused(kernel, job, a) ? fastest_gemv(kernel, GpuSize(backend), a, a.items) : std::nullopt;
    if (!own || (fastest && fastest->cycles <= own->cycles)) continue;
    if (own->cycles > kMargin * separate_cycles(backend, job, a)) continue;
    fastest = own;
    choice.kernel = index;
    if (a.item_tokens == a.tokens || has_choices(job)) break;  // The recipe's next tile has only more room for tokens.
  }
  if (!fastest) throw wanted_for(job).refusal();
  store_state(choice, fastest->schedule);
}

void run_fused(Backend& backend, const Job& job, const kl_choice& choice) {
  kernels::GemvArguments a{};
  describe_fused(backend.kernel<MatmulKernel>(choice.kernel), job, a);
  launch_gemv(backend, job, choice.kernel, state_of<GemvSchedule>(choice), a.weights_ready || has_choices(job), a);
}

}  // namespace

Operation fused_operation() { return {.name = Fused::kName, .choose = choose_fused, .run = run_fused}; }

}  // namespace kernlet::plugin
