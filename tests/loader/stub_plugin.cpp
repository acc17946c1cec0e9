// A plugin with no kernels, whose record the tests overwrite in a copy of the file. A line "test=..." in the record
// makes it misbehave. It says on stderr when it is loaded, if STUB_ANNOUNCE is set.
#include <kernlet/plugin.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

__attribute__((section(KL_PLUGIN_RECORD_SECTION), used)) char record[512] = "RECORD GOES HERE";

bool asked_to(const char* line) { return std::strstr(record, line) != nullptr; }

__attribute__((constructor)) void announce() {
  if (std::getenv("STUB_ANNOUNCE") != nullptr) {
    std::fprintf(stderr, "loaded %.*s\n", static_cast<int>(std::strcspn(record, "\n")), record);
  }
}

kl_status open(const kl_host* host, void** /*backend*/) {
  if (!asked_to("test=refuse")) return KL_OK;
  host->set_error(host->self, "it does not like this GPU");
  return KL_DEVICE_ERROR;
}

constexpr kl_plugin kTable = {
    .open = open,
    .close = [](void*) {},
    .find_operation =
        [](void*, const char* name) { return asked_to("test=no_matmul") && std::strcmp(name, "matmul") == 0 ? -1 : 0; },
    .choose = [](void*, int32_t, const kl_job*, kl_choice*) -> kl_status { return KL_OK; },
    .run = [](void*, int32_t, const kl_job*, const kl_choice*) -> kl_status { return KL_OK; },
    .describe_kernel = [](void*, uint32_t, kl_kernel_info*) { return 0; },
    .load = [](void*, int32_t) -> kl_status { return asked_to("test=cold") ? KL_NO_MEMORY : KL_OK; },
};

}  // namespace

const kl_plugin* kl_plugin_entry(uint32_t /*core_abi*/) { return asked_to("test=other_abi") ? nullptr : &kTable; }
