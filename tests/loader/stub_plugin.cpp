// A plugin with no kernels, whose record the tests overwrite in a copy of the file. A line "test=..." in the record
// makes it misbehave. It says on stderr when it is loaded, if STUB_ANNOUNCE is set.
#include <kernlet/plugin.h>

#include <cstddef>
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

constexpr kl_operation kDoNothing = {sizeof(kl_operation), 0,
                                     [](void*, const kl_job*, kl_plan*) -> kl_status { return KL_OK; },
                                     [](void*, const kl_job*, const kl_plan*) -> kl_status { return KL_OK; }};

kl_status open(const kl_host* host, void** /*backend*/) {
  if (!asked_to("test=refuse")) return KL_OK;
  host->set_error(host->self, "it does not like this GPU");
  return KL_DEVICE_ERROR;
}

uint32_t table_size() {
  if (asked_to("test=short")) return offsetof(kl_plugin, describe_kernel);
  if (asked_to("test=stump")) return offsetof(kl_plugin, find_operation);
  return sizeof(kl_plugin) + (asked_to("test=long") ? sizeof(void*) : 0);
}

}  // namespace

const kl_plugin* kl_plugin_entry(uint32_t /*core_abi*/) {
  // As a later release's table might be. Past an earlier one's end lie entries that must not be called.
  static const struct {
    kl_plugin known;
    void (*later)();
  } kTable = {{table_size(), asked_to("test=other_abi") ? 2U : 1U, open, [](void*) {},
               [](void*, const char* name) {
                 return asked_to("test=no_matmul") && std::strcmp(name, "matmul") == 0 ? nullptr : &kDoNothing;
               },
               [](void*, uint32_t, const char**) -> const char* {
                 if (asked_to("test=short")) std::abort();
                 return nullptr;
               },
               [](void*, const char*) -> kl_status {
                 return asked_to("test=short") || asked_to("test=cold") ? KL_NO_MEMORY : KL_OK;
               }},
              std::abort};
  return &kTable.known;
}
