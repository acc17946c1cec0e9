#include "core/cpu/addon_backend.hpp"

#include <string_view>

namespace kernlet::cpu {
namespace {

const AddonKernels& addon_kernels_of(void* state) { return *static_cast<const AddonKernels*>(state); }

constexpr kl_plugin kAddonTable = {
    .open = nullptr,
    .close = nullptr,
    .find_operation =
        [](void* state, const char* name) {
          const kl_addon& addon = addon_kernels_of(state).addon;
          for (int32_t index = 0; index < addon.operation_count; ++index) {
            if (std::string_view(addon.operations[index].name) == name) return index;
          }
          return -1;
        },
    .choose = [](void* state, int32_t operation, const kl_job* job, kl_choice* choice) -> kl_status {
      const AddonKernels& own = addon_kernels_of(state);
      const auto scratch = own.addon.operations[operation].scratch;
      choice->kernel = operation;
      choice->scratch_bytes = scratch != nullptr ? scratch(&own.host, job) : 0;
      return KL_OK;
    },
    .run =
        [](void* state, int32_t operation, const kl_job* job, const kl_choice*) {
          const AddonKernels& own = addon_kernels_of(state);
          return own.addon.operations[operation].run(&own.host, job);
        },
    .describe_kernel = [](void* state, uint32_t index, kl_kernel_info* info) -> int32_t {
      const AddonKernels& own = addon_kernels_of(state);
      if (index >= own.names.size()) return 0;
      *info = {own.names[index].c_str(), own.names[index].c_str(), nullptr, own.addon.operations[index].name};
      return 1;
    },
    .load = nullptr,
};

}  // namespace

AddonKernels::AddonKernels(const kl_addon& addon, const kl_host& host) : addon(addon), host(host) {
  for (int64_t index = 0; index < addon.operation_count; ++index)
    names.push_back(std::string(addon.operations[index].name) + "_reference");
}

const kl_plugin& addon_table() { return kAddonTable; }

}  // namespace kernlet::cpu
