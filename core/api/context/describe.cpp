#include "core/api/boundary.hpp"
#include "core/base/json.hpp"
#include "core/formats/formats.hpp"
#include "loader/diagnosis.hpp"

using namespace kernlet;

namespace {

std::string describe_formats() {
  std::vector<std::string> formats;
  EveryFormat::for_each([&]<class Format>(Format) {
    const char* encoder = Format::kEncoder == Encoder::kSearch ? "cpu" : "everywhere";
    formats.push_back(json_object({{"name", json_string(Format::kName)},
                                   {"id", std::to_string(Format::kId)},
                                   {"column_multiple", std::to_string(Format::kRules.column_multiple)},
                                   {"encoder", Format::kEncoder == Encoder::kNone ? "null" : json_string(encoder)}}));
  });
  return json_object({{"formats", json_array(formats)}});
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
    } else if (name == "formats") {
      give_text(describe_formats(), json, capacity, needed);
    } else {
      fail(KL_INVALID, "topic is \"{}\"; expected system, context or formats", name);
    }
  });
}

kl_status kl_describe_coverage(const char* gpus, const char* driver, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const Machine machine = imagined_machine(&required("gpus", gpus), &required("driver", driver));
    give_text(describe_machine(machine, resolve_plugin_settings({})), json, capacity, needed);
  });
}
