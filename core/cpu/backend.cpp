#include "core/cpu/backend.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <mutex>
#include <string_view>
#include <vector>

#include "core/base/fork.hpp"
#include "core/base/system.hpp"
#include "core/base/tensors.hpp"
#include "core/cpu/cgroup.hpp"
#include "core/cpu/kernels.hpp"
#include "core/cpu/variants/variant.hpp"
#include "plugins/families/families.hpp"

namespace kernlet::cpu {
namespace {

struct Operation : Kernels {
  const char* name;
};

template <class... Declared>
void add_family(std::vector<Operation>& all, OperationList<Declared...> /*family*/) {
  (all.push_back({kernels_of<Declared>(), Declared::kName}), ...);
}

const std::vector<Operation>& operations() {
  return made_once([] {
    auto* all = new std::vector<Operation>;
    std::apply([&](auto... family) { (add_family(*all, family), ...); }, op::Families{});
    return all;
  });
}

// In rising order of instruction set.
constexpr const Variant* kVariants[] = {
    &kScalarVariant,
#if defined(__x86_64__)
    &kAvx2Variant,
    &kAvx512Variant,
#elif defined(__aarch64__)
    &kNeonVariant,
    &kNeonDotVariant,
#endif
};

struct Kernel {
  const Operation* operation;
  const Variant* variant;
  std::string name;
};

// In the same order. An operation takes the last of its kernels that the processor can run.
const std::vector<Kernel>& kernels() {
  const std::vector<Operation>& all = operations();
  return made_once([&] {
    auto* found = new std::vector<Kernel>;
    for (const Operation& each : all) {
      if (each.reference != nullptr) found->push_back({&each, nullptr, std::string(each.name) + "_reference"});
    }
    for (const Variant* variant : kVariants) {
      for (const Operation& each : all) {
        if (each.on_variant == nullptr || (variant == &kScalarVariant && !each.has_scalar_variant)) continue;
        const bool is_reference = variant == &kScalarVariant && each.reference == nullptr;
        found->push_back({&each, variant, std::string(each.name) + '_' + (is_reference ? "reference" : variant->name)});
      }
    }
    return found;
  });
}

const Config& config_of(void* backend) { return *static_cast<const Config*>(backend); }

bool can_run(void* backend, uint32_t index) {
  if (index >= kernels().size()) return false;
  const Variant* variant = kernels()[index].variant;
  return variant == nullptr || variant->needs <= config_of(backend).instruction_set;
}

int32_t find_operation(void* /*backend*/, const char* name) {
  const auto found = std::ranges::find(operations(), std::string_view(name), &Operation::name);
  const bool is_offered = found != operations().end() && (found->reference != nullptr || found->on_variant != nullptr);
  return is_offered ? static_cast<int32_t>(found - operations().begin()) : -1;
}

kl_status choose(void* backend, int32_t number, const kl_job* job, kl_choice* choice) {
  const Operation& operation = operations()[number];
  const char* forced = job->forced.kernel;
  for (uint32_t index = 0; can_run(backend, index); ++index) {
    const Kernel& kernel = kernels()[index];
    if (kernel.operation == &operation && (forced == nullptr || kernel.name == forced)) choice->kernel = index;
  }
  const Variant* variant = kernels()[choice->kernel].variant;
  if (variant != nullptr && operation.scratch != nullptr)
    choice->scratch_bytes = operation.scratch({*job, config_of(backend).threads, variant});
  return KL_OK;
}

kl_status run(void* backend, int32_t /*operation*/, const kl_job* job, const kl_choice* choice) {
  const Kernel& kernel = kernels()[choice->kernel];
  const auto body = kernel.variant != nullptr ? kernel.operation->on_variant : kernel.operation->reference;
  body({*job, config_of(backend).threads, kernel.variant});
  return KL_OK;
}

int32_t describe_kernel(void* backend, uint32_t index, kl_kernel_info* info) {
  if (!can_run(backend, index)) return 0;
  const Kernel& kernel = kernels()[index];
  *info = {kernel.name.c_str(), kernel.name.c_str(), nullptr, kernel.operation->name};
  return 1;
}

// The core holds the state, and there is nothing to load.
constexpr kl_plugin kTable = {nullptr, nullptr, find_operation, choose, run, describe_kernel, nullptr};

InstructionSet best_instruction_set() {
#if defined(__x86_64__)
  // Not every compiler's built-in knows the last two. A virtual machine may hide any of them.
  const auto has_ecx_bit = [](unsigned leaf, unsigned bit) {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    return __get_cpuid(leaf, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit) != 0;
  };
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
      __builtin_cpu_supports("bmi2") && has_ecx_bit(1, bit_F16C) && has_ecx_bit(0x80000001, bit_LZCNT)) {
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                            __builtin_cpu_supports("avx512vnni");
    return has_avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
  return InstructionSet::kScalar;
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? InstructionSet::kNeonDot : InstructionSet::kNeon;
#else
  return InstructionSet::kScalar;
#endif
}

}  // namespace

void keep_first_fault(kl_report& report, int32_t cause, int64_t index) {
  const std::lock_guard lock(made_once([] { return new PerProcess<std::mutex>; }).get());
  const auto position = static_cast<uint64_t>(index) + 1;
  if (report.position == 0 || position < report.position) report = {KL_BAD_DATA, cause, position};
}

Config configure(const Settings& settings) {
  // In a virtual machine each question about the processor traps.
  const Config& most = made_once([] { return new Config{cores_in_quota("/"), best_instruction_set()}; });
  return {settings.threads != 0 ? settings.threads : std::min(system::usable_cores(), most.threads),
          std::min(settings.highest_instruction_set, most.instruction_set)};
}

const kl_plugin& backend_table() { return kTable; }

}  // namespace kernlet::cpu
