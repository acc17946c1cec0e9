// Serves op::FusedMatmul with matmul_gemv or matmul_few_rows, and refuses it where separate products are faster.
#include <algorithm>
#include <cmath>
#include <span>

#include "plugins/families/matmul/host/few_rows.hpp"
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
  matrix->outputs = static_cast<u32>(y.shape[1]);
  matrix->biases[0] = {job.data<const void>(Fused::bias(index)), bias.strides[0], bias.dtype};
  matrix->y = y.data;
  matrix->y_stride = y.strides[0];
  matrix->y_dtype = y.dtype;
  return matrix;
}

// With a gate, a slab's lower half is the up projection's.
bool pair_halves(const Fused::Options& options, kernels::GemvArguments& a) {
  kernels::GemvMatrix& first = a.matrices[0];
  if (!options.has_gate) {
    return std::ranges::all_of(std::span(a.matrices, options.matrices),
                               [](kernels::GemvMatrix& w) { return set_lower_half(w, kernels::kHalfRows, 1, w); });
  }
  kernels::GemvBias& up_bias = first.biases[1] = a.matrices[options.matrices - 1].biases[0];
  if (options.matrices == 1) {
    if (up_bias.values != nullptr) up_bias.values = static_cast<const u8*>(up_bias.values) + bytes_of(up_bias.dtype);
    return set_lower_half(first, 1, 2, first);
  }
  // Slabs that are eight rows apart must start alike in their chunks.
  return first.layout.pitch % 2 == 0 && set_lower_half(a.matrices[1], options.first_up_row, 1, first);
}

// False if the kernel cannot read the operands.
bool describe_fused(const MatmulKernel& kernel, const Job& job, kernels::GemvArguments& a) {
  const Fused::Options& options = job.options<Fused>();
  for (int index = 0; index < options.matrices; ++index) {
    const std::optional<kernels::GemvMatrix> matrix = fused_matrix(job, index);
    if (!matrix) return false;
    a.matrices[index] = *matrix;
  }
  a.has_gate = options.has_gate;
  a.matrix_count = options.has_gate ? 1 : options.matrices;
  a.row_step = options.has_gate && options.matrices == 1 ? 2 : 1;
  if (!pair_halves(options, a)) return false;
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
  return has_aligned_rows(a.x, x.shape[0] > 1 ? a.x_pitch : 0);
}

// With more tokens or choices, separate products are faster even if matmul_gemv makes them.
bool is_small(const Job& job) {
  constexpr i64 kMostTokens = 4;
  if (!has_choices(job)) return job[Fused::kX].shape[0] <= kMostTokens;
  return job[Fused::kIndices].shape[0] <= greater<i64>(2 * job.options<Fused>().experts, kMostTokens);
}

// The time of tiled products over that of reading their weights. Infinite if no tiled kernel has a fast decoder.
double tiled_factor(const GpuModel& gpu, int format, int dtype) {
  const Backend& backend = gpu.backend;
  const auto factor = [&](const MatmulKernel& kernel) -> std::optional<double> {
    if (kernel.decode_cycles == 0 || kernel.decode_cycles >= kCyclesOfGeneralDecoder) return std::nullopt;
    return kernel.kind == MatmulKind::kTiles ? gpu.costs.separate_tiles_factor : gpu.costs.separate_warp_tiles_factor;
  };
  const Wanted wanted{.operation = op::Matmul::kName, .format = format, .dtype = dtype};
  const std::optional<uint32_t> index = cheapest_kernel<MatmulKernel>(backend, wanted, factor);
  return index ? factor(backend.kernel<MatmulKernel>(*index)).value_or(INFINITY) : INFINITY;
}

// A rough time of the launches that would take the job's place.
double separate_cycles(const GpuModel& gpu, const Job& job, const kernels::GemvArguments& a) {
  const Costs& costs = gpu.costs;
  // Sorted choices read each expert once. About this many are chosen if the routing is uniform.
  const double choices = static_cast<double>(a.items) * a.slots;
  const double experts =
      has_choices(job) ? costs.separate_experts_factor * choices / (1 + 0.62 * choices / a.experts) : 1;
  double cycles = (a.has_gate ? costs.separate_gate : 0) + (has_choices(job) ? costs.separate_routing : 0);
  for (int i = 0; i < job.options<Fused>().matrices; ++i) {
    const kernels::GemvMatrix& w = a.matrices[i];
    const double rows = w.outputs * a.row_step;
    cycles += costs.separate_per_product + tiled_factor(gpu, job[Fused::w(i)].format, a.x_dtype) *
                                               gpu.streaming_cycles(experts * rows * w.layout.pitch);
  }
  return cycles;
}

void choose_fused(const Backend& backend, const Job& job, kl_choice& choice) {
  constexpr double kMargin = 1.05;  // One launch also saves the host's time.
  if (choose_fused_few_rows(backend, job, choice)) return;
  if (!is_small(job)) throw wanted_for(job).refusal();
  const auto is_gemv = [](const MatmulKernel& each) {
    return each.kind == MatmulKind::kGemv ? std::optional(0) : std::nullopt;
  };
  const auto index = cheapest_kernel<MatmulKernel>(backend, Wanted{.operation = op::Matmul::kName}, is_gemv);
  if (!index) throw wanted_for(job).refusal();
  const auto& kernel = backend.kernel<MatmulKernel>(choice.kernel = *index);
  kernels::GemvArguments a{};
  if (!describe_fused(kernel, job, a)) throw wanted_for(job).refusal();
  const GpuModel gpu(backend);
  const std::optional<TimedStream> fastest = fastest_gemv(kernel, gpu, a, a.items);
  if (!fastest || fastest->cycles > kMargin * separate_cycles(gpu, job, a)) throw wanted_for(job).refusal();
  store_state(choice, fastest->schedule);
}

void add_fused_key(const Job& job, ChoiceKey& key) {
  const Fused::Options& options = job.options<Fused>();
  const kl_tensor& x = job[Fused::kX];
  key.add(x.shape[0], x.shape[1], x.strides[0], x.dtype, ChoiceKey::offset_of(x.data), job[Fused::y(0)].shape[0],
          has_choices(job) ? job[Fused::kIndices].shape[0] : 0, options.matrices, options.experts, options.has_gate);
  for (int index = 0; index < options.matrices; ++index) {
    key.add(job[Fused::w(index)].view.shape[0], job[Fused::y(index)].shape[1]);
    key.add_encoding(job[Fused::w(index)]);
  }
}

void run_fused(Backend& backend, const Job& job, const kl_choice& choice) {
  if (backend.kernel<MatmulKernel>(choice.kernel).kind == MatmulKind::kFewRows) {
    launch_fused_few_rows(backend, job, choice);
    return;
  }
  kernels::GemvArguments a{};
  describe_fused(backend.kernel<MatmulKernel>(choice.kernel), job, a);
  launch_gemv(backend, job, choice.kernel, state_of<StreamSchedule>(choice), a.weights_ready || has_choices(job), a);
}

}  // namespace

Operation fused_operation() {
  return {.name = Fused::kName, .choose = choose_fused, .run = run_fused, .key = add_fused_key};
}

}  // namespace kernlet::plugin
