#include <nlohmann/json.hpp>

#include "core/base/text.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {
namespace {

std::string text_of(const Json& value, const char* otherwise = "") {
  return value.is_string() ? value.get<std::string>() : otherwise;
}

void print_driver(const Json& driver) {
  if (driver["error"].is_null()) {
    print_line(
        format("Driver: CUDA {} ({})", text_of(driver["version"], "of unknown version"), text_of(driver["path"])));
  } else {
    print_line(format("Driver: {}", text_of(driver["error"])));
  }
}

void print_gpu(const Json& gpu) {
  print_line(format("GPU {}: {}, compute capability {}", gpu["id"].get<int>(), text_of(gpu["name"]),
                    text_of(gpu["compute_capability"])));
  if (gpu["plugin"].is_null()) {
    print_line(format("  no plugin: {}", text_of(gpu["advice"])));
  } else {
    print_line(format("  uses {} ({})", text_of(gpu["plugin"]), text_of(gpu["plugin_path"])));
  }
}

void print_plugin(const Json& plugin, const Json& gpus) {
  const std::string record = plugin["name"].is_null() ? ""
                                                      : format(": {} {}, build {}", text_of(plugin["name"]),
                                                               text_of(plugin["version"]), text_of(plugin["build"]));
  print_line(format("  {}{}", text_of(plugin["path"]), record));
  if (gpus.empty() && !plugin["problem"].is_null()) print_line(format("    unusable: {}", text_of(plugin["problem"])));
  for (const Json& gpu : gpus) {
    if (gpu["plugin_path"] == plugin["path"]) print_line(format("    chosen for GPU {}", gpu["id"].get<int>()));
    for (const Json& other : gpu["not_chosen"]) {
      if (other["path"] == plugin["path"])
        print_line(format("    not for GPU {}: {}", gpu["id"].get<int>(), text_of(other["reason"])));
    }
  }
}

}  // namespace

int doctor(const Options& options) {
  const Json system = Json::parse(describe(nullptr, "system"));
  if (options.json) {
    print_json(system);
    return 0;
  }
  print_line(format("kernlet {}", text_of(system["version"])));
  print_driver(system["driver"]);
  for (const Json& gpu : system["devices"]) print_gpu(gpu);
  print_line(format("Plugins in {}:{}", join(system["plugin_folders"].get<std::vector<std::string>>(), ", "),
                    system["plugins"].empty() ? " none" : ""));
  for (const Json& plugin : system["plugins"]) print_plugin(plugin, system["devices"]);
  if (std::ranges::all_of(system["devices"], [](const Json& gpu) { return gpu["plugin"].is_null(); })) {
    print_line("No GPU can be used. Everything works on the CPU.");
  }
  return 0;
}

}  // namespace kernlet::cli
