#include "core/api/boundary.hpp"
#include "loader/diagnosis.hpp"

using namespace kernlet;

namespace {

void give_text(const std::string& text, char* json, uint64_t capacity, uint64_t* needed) {
  required("needed", needed) = text.size() + 1;
  if (capacity == 0) return;
  if (capacity < *needed) fail(KL_INVALID, "capacity is {}, and the text needs {} bytes", capacity, *needed);
  std::memcpy(&required("json", json), text.c_str(), *needed);
}

}  // namespace

kl_status kl_describe(kl_context* context, const char* topic, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const std::string_view name = &required("topic", topic);
    if (name == "context") {
      give_text(context_of(context).describe(), json, capacity, needed);
    } else if (name == "system") {
      const Settings settings = context != nullptr ? context_of(context).settings() : resolve_plugin_settings({});
      give_text(describe_machine(this_machine(), settings), json, capacity, needed);
    } else {
      fail(KL_INVALID, "topic is \"{}\"; expected system or context", name);
    }
  });
}

kl_status kl_describe_coverage(const char* gpus, const char* driver, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const Machine machine = imagined_machine(&required("gpus", gpus), &required("driver", driver));
    give_text(describe_machine(machine, resolve_plugin_settings({})), json, capacity, needed);
  });
}
