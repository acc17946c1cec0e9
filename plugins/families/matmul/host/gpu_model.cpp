#include "plugins/families/matmul/host/gpu_model.hpp"

#include <algorithm>
#include <cmath>

namespace kernlet::plugin {
namespace {

// An H100 SXM has 3352 GB/s for 132 multiprocessors at 1980 MHz, and its mma reaches 63% of wgmma's rate.
constexpr double kFittedBytesPerCycle = 1e3 * 3352 / 1980 / 132;
constexpr double kFittedMmaRate = 1290;

// A multiprocessor's multiply-adds of 16 bits in a cycle. A GeForce sums in f32 at half of this, but the driver does
// not tell it from its professional twin.
double mma_rate_of(int compute_capability) {
  if (compute_capability / 10 == 9) return kFittedMmaRate;
  return compute_capability == 80 || compute_capability == 87 || compute_capability / 10 == 10 ? 1024 : 512;
}

constexpr Costs costs_of(std::string_view recipe) {
  Costs costs;
#define KL_COST(name, value) costs.name = value;
  // NOLINTBEGIN(bugprone-branch-clone): one recipe may include another's costs.
  if (recipe == "sm90") {
#include "plugin-sm90/costs.def"
  } else if (recipe == "sm89" || recipe == "blackwell") {
#include "plugin-sm89/costs.def"
  } else if (recipe == "sm80") {
#include "plugin-sm80/costs.def"
  } else if (recipe == "sm75") {
#include "plugin-sm75/costs.def"
  } else {
#include "plugins/cuda_cores/costs.def"
  }
  // NOLINTEND(bugprone-branch-clone)
#undef KL_COST
  return costs;
}

struct NamedCost {
  std::string_view name;
  double Costs::* field;
};
constexpr NamedCost kNamedCosts[] = {
#define KL_COST(name, value) {#name, &Costs::name},
#include "plugin-sm90/costs.def"
#undef KL_COST
};

}  // namespace

GpuModel::GpuModel(const Backend& backend)
    : backend(backend),
      costs(costs_of(backend.recipe().name)),
      multiprocessors(backend.host().multiprocessors),
      l2_bytes(backend.host().l2_bytes > 0 ? backend.host().l2_bytes : HUGE_VAL) {
  for (const auto& [name, factor] : backend.tuning().cost_factors()) {
    const auto* found = std::ranges::find(kNamedCosts, name, &NamedCost::name);
    if (found != std::end(kNamedCosts)) costs.*found->field *= factor;
  }
  const kl_host& host = backend.host();
  if (host.memory_bytes_per_cycle > 0)
    costs.memory_bytes_per_cycle *= host.memory_bytes_per_cycle / kFittedBytesPerCycle;
  if (backend.recipe().has_tensor_cores) mma_slowness = kFittedMmaRate / mma_rate_of(host.compute_capability);
}

Occupancy GpuModel::occupancy_of(const KernelInfo& kernel) const {
  if (const auto found = asked_.find(&kernel); found != asked_.end()) return found->second;
  return {.blocks = std::min(backend.blocks_with(kernel.shared_bytes), kernel.blocks_per_sm),
          .cluster = kLargestCluster};
}

bool GpuModel::confirms(uint32_t index) {
  const KernelInfo& kernel = backend.kernel(index);
  if (kernel.has_any_size || asked_.contains(&kernel)) return true;
  const Occupancy assumed = occupancy_of(kernel);
  return (asked_[&kernel] = backend.occupancy_within(index, assumed)) == assumed;
}

}  // namespace kernlet::plugin
