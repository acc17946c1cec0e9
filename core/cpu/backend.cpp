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

namespace kernlet::cpu {
namespace {

struct Operation {
  const char* name;
  void (*reference)(const Job&);
  void (*on_variant)(const Job&) = nullptr;
  uint64_t (*scratch)(const Job&) = nullptr;  // On a variant.
  bool has_scalar_variant = true;
};

constexpr Operation kOperations[] = {
    {"quantize", quantize_by_blocks, quantize_by_blocks, nullptr, false},
    {"set_table", set_table_reference},
    {"find_largest", find_largest_reference},
    {"sum_scales", sum_scales_reference},
    {"nest_scales", nest_scales_reference},
    {"dequantize", dequantize_by_rows, dequantize_by_rows},
    {"gather_plain", dequantize_by_rows, dequantize_by_rows},
    {"find_outliers", find_outliers_reference},
    {"quantize_inputs", quantize_inputs_by_blocks, quantize_inputs_by_blocks, nullptr, false},
    {"add_outliers", add_outliers_reference},
    {"matmul", matmul_reference, matmul_by_tiles, matmul_scratch},
    {"summarize", nullptr, summarize_by_chunks},
    {"find_bound", find_bound_reference},
    {"compress", nullptr, compress_by_chunks, compress_scratch},
    {"finish_stream", finish_stream_reference},
    {"decompress", nullptr, decompress_by_chunks},
    {"spmm", spmm_reference, spmm_by_slabs, spmm_scratch},
    {"sddmm", sddmm_reference, sddmm_by_groups},
    {"sparse_softmax", sparse_softmax_reference},
    {"optimize", nullptr, optimize_by_blocks},
};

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
  return made_once([] {
    auto* found = new std::vector<Kernel>;
    for (const Operation& each : kOperations) {
      if (each.reference != nullptr) found->push_back({&each, nullptr, std::string(each.name) + "_reference"});
    }
    for (const Variant* variant : kVariants) {
      for (const Operation& each : kOperations) {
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

[[gnu::noinline]] kl_status plan_for(const Operation& operation, void* backend, const kl_job& job, kl_plan& plan) {
  const char* forced = job.call->kernel;
  for (uint32_t index = 0; can_run(backend, index); ++index) {
    const Kernel& kernel = kernels()[index];
    if (kernel.operation == &operation && (forced == nullptr || kernel.name == forced)) plan.kernel = index;
  }
  const Variant* variant = kernels()[plan.kernel].variant;
  const bool has_scratch = variant != nullptr && operation.scratch != nullptr;
  plan.scratch_bytes = has_scratch ? operation.scratch({job, config_of(backend).threads, variant}) : 0;
  return KL_OK;
}

template <size_t kIndex>
kl_status plan(void* backend, const kl_job* job, kl_plan* plan) {
  return plan_for(kOperations[kIndex], backend, *job, *plan);
}

kl_status run(void* backend, const kl_job* job, const kl_plan* plan) {
  const Kernel& kernel = kernels()[plan->kernel];
  const auto body = kernel.variant != nullptr ? kernel.operation->on_variant : kernel.operation->reference;
  body({*job, config_of(backend).threads, kernel.variant});
  return KL_OK;
}

template <size_t... kIndex>
const kl_operation* find_among(std::string_view name, std::index_sequence<kIndex...> /*all*/) {
  static constexpr kl_operation kEntries[] = {{sizeof(kl_operation), 0, plan<kIndex>, run}...};
  const auto* found = std::ranges::find(kOperations, name, &Operation::name);
  return found != std::end(kOperations) ? &kEntries[found - kOperations] : nullptr;
}

constexpr kl_plugin kTable = {
    .size = sizeof(kl_plugin),
    .abi = KL_PLUGIN_ABI,
    .open = [](const kl_host* host, void** backend) -> kl_status {
      *backend = host->self;
      return KL_OK;
    },
    .close = [](void*) {},
    .find_operation =
        [](void*, const char* name) { return find_among(name, std::make_index_sequence<std::size(kOperations)>()); },
    .describe_kernel = [](void* backend, uint32_t index, const char** operation) -> const char* {
      if (!can_run(backend, index)) return nullptr;
      *operation = kernels()[index].operation->name;
      return kernels()[index].name.c_str();
    },
    .warm = [](void*, const char*) -> kl_status { return KL_OK; },
};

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

void Job::report(int32_t cause, int64_t index) const {
  const std::lock_guard lock(made_once([] { return new PerProcess<std::mutex>; }).get());
  const auto position = static_cast<uint64_t>(index) + 1;
  kl_report& seen = *job.call->report;
  if (seen.position == 0 || position < seen.position) seen = {KL_BAD_DATA, cause, position};
}

Config configure(const Settings& settings) {
  // In a virtual machine each question about the processor traps.
  const Config& most = made_once([] { return new Config{cores_in_quota("/"), best_instruction_set()}; });
  return {settings.threads != 0 ? settings.threads : std::min(system::usable_cores(), most.threads),
          std::min(settings.highest_instruction_set, most.instruction_set)};
}

const kl_plugin& backend_table() { return kTable; }

}  // namespace kernlet::cpu
