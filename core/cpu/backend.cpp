#include "core/cpu/backend.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <mutex>
#include <string_view>

#include "core/base/system.hpp"
#include "core/base/tensors.hpp"
#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"

namespace kernlet::cpu {
namespace {

struct Kernel {
  const char* operation;
  const char* name;
  InstructionSet needs;
  void (*run)(const Job&);
  uint64_t (*scratch)(const Job&) = nullptr;
};

// In rising order of instruction set. An operation takes the last of its kernels that the processor can run.
constexpr Kernel kKernels[] = {
    {"quantize", "quantize_reference", InstructionSet::kScalar, quantize_reference},
    {"set_table", "set_table_reference", InstructionSet::kScalar, set_table_reference},
    {"find_largest", "find_largest_reference", InstructionSet::kScalar, find_largest_reference},
    {"sum_scales", "sum_scales_reference", InstructionSet::kScalar, sum_scales_reference},
    {"nest_scales", "nest_scales_reference", InstructionSet::kScalar, nest_scales_reference},
    {"dequantize", "dequantize_reference", InstructionSet::kScalar, dequantize_reference},
    {"find_outliers", "find_outliers_reference", InstructionSet::kScalar, find_outliers_reference},
    {"quantize_inputs", "quantize_inputs_reference", InstructionSet::kScalar, quantize_inputs_reference},
    {"add_outliers", "add_outliers_reference", InstructionSet::kScalar, add_outliers_reference},
    {"matmul", "matmul_reference", InstructionSet::kScalar, matmul_reference},
    {"matmul", "matmul_scalar", InstructionSet::kScalar, matmul_scalar, matmul_panels_scratch},
    {"summarize", "summarize_reference", InstructionSet::kScalar, summarize_reference},
    {"find_bound", "find_bound_reference", InstructionSet::kScalar, find_bound_reference},
    {"compress", "compress_reference", InstructionSet::kScalar, compress_reference, compress_scratch},
    {"finish_stream", "finish_stream_reference", InstructionSet::kScalar, finish_stream_reference},
    {"decompress", "decompress_reference", InstructionSet::kScalar, decompress_reference},
    {"spmm", "spmm_reference", InstructionSet::kScalar, spmm_reference},
    {"sddmm", "sddmm_reference", InstructionSet::kScalar, sddmm_reference},
    {"sparse_softmax", "sparse_softmax_reference", InstructionSet::kScalar, sparse_softmax_reference},
    {"optimize", "optimize_reference", InstructionSet::kScalar, optimize_reference},
#if defined(__x86_64__)
    {"matmul", "matmul_avx2", InstructionSet::kAvx2, matmul_avx2, matmul_panels_scratch},
    {"summarize", "summarize_avx2", InstructionSet::kAvx2, summarize_avx2},
    {"compress", "compress_avx2", InstructionSet::kAvx2, compress_avx2, compress_scratch},
    {"decompress", "decompress_avx2", InstructionSet::kAvx2, decompress_avx2},
#endif
};
constexpr const char* kOperationNames[] = {"quantize",        "set_table",      "find_largest", "sum_scales",
                                           "nest_scales",     "dequantize",     "matmul",       "find_outliers",
                                           "quantize_inputs", "add_outliers",   "summarize",    "find_bound",
                                           "compress",        "finish_stream",  "decompress",   "spmm",
                                           "sddmm",           "sparse_softmax", "optimize"};

const Config& config_of(void* backend) { return *static_cast<const Config*>(backend); }

bool can_run(void* backend, uint32_t index) {
  return index < std::size(kKernels) && kKernels[index].needs <= config_of(backend).instruction_set;
}

template <size_t kOperation>
kl_status plan(void* backend, const kl_job* job, kl_plan* plan) {
  const char* forced = job->call->kernel;
  for (uint32_t index = 0; can_run(backend, index); ++index) {
    const Kernel& kernel = kKernels[index];
    if (std::string_view(kernel.operation) != kOperationNames[kOperation]) continue;
    if (forced == nullptr || std::string_view(forced) == kernel.name) plan->kernel = index;
  }
  const auto scratch = kKernels[plan->kernel].scratch;
  plan->scratch_bytes = scratch != nullptr ? scratch({*job, config_of(backend).threads}) : 0;
  return KL_OK;
}

kl_status run(void* backend, const kl_job* job, const kl_plan* plan) {
  kKernels[plan->kernel].run({*job, config_of(backend).threads});
  return KL_OK;
}

template <size_t... kOperation>
const kl_operation* find_among(std::string_view name, std::index_sequence<kOperation...> /*all*/) {
  static constexpr kl_operation kOperations[] = {{sizeof(kl_operation), 0, plan<kOperation>, run}...};
  const auto* found = std::ranges::find(kOperationNames, name);
  return found != std::end(kOperationNames) ? &kOperations[found - kOperationNames] : nullptr;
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
        [](void*, const char* name) {
          return find_among(name, std::make_index_sequence<std::size(kOperationNames)>());
        },
    .describe_kernel = [](void* backend, uint32_t index, const char** operation) -> const char* {
      if (!can_run(backend, index)) return nullptr;
      *operation = kKernels[index].operation;
      return kKernels[index].name;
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
    return InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kScalar;
}

}  // namespace

void Job::report(int32_t cause, int64_t index) const {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto position = static_cast<uint64_t>(index) + 1;
  kl_report& seen = *job.call->report;
  if (seen.position == 0 || position < seen.position) seen = {KL_BAD_DATA, cause, position};
}

Config configure(const Settings& settings) {
  static const InstructionSet best = best_instruction_set();  // In a virtual machine each question traps.
  return {settings.threads != 0 ? settings.threads : system::usable_cores(),
          std::min(settings.highest_instruction_set, best)};
}

const kl_plugin& backend_table() { return kTable; }

}  // namespace kernlet::cpu
