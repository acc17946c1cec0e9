#include <nlohmann/json.hpp>

#include "core/base/text.hpp"
#include "core/check/selftest.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/installation.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {
namespace {

std::string text_of(const Json& value, const char* otherwise = "") {
  return value.is_string() ? value.get<std::string>() : otherwise;
}

void print_driver(const Json& driver) {
  if (driver["error"].is_null()) {
    print_line(formatted("Driver: CUDA {} ({})", text_of(driver["version"], "of unknown version"),
                         text_of(driver["path"], "as given")));
  } else {
    print_line(formatted("Driver: {}", text_of(driver["error"])));
  }
}

void print_gpu(const Json& gpu) {
  print_line(formatted("GPU {}: {}, compute capability {}", gpu["id"].get<int>(), text_of(gpu["name"]),
                       text_of(gpu["compute_capability"])));
  if (gpu["plugin"].is_null()) {
    print_line(formatted("  no plugin: {}", text_of(gpu["advice"])));
    if (gpu["install"].is_string()) print_line(formatted("  to install it: {}", text_of(gpu["install"])));
  } else {
    print_line(formatted("  uses {} ({})", text_of(gpu["plugin"]), text_of(gpu["plugin_path"])));
  }
  if (gpu.contains("warm"))
    print_line(formatted("  warm: {}", text_of(gpu["warm"]["error"], "every kernel is loaded")));
  if (gpu.contains("check")) {
    print_line(formatted("  check: {}", text_of(gpu["check"]["error"], "a kernel ran and gave the right answer")));
  }
}

void print_plugin(const Json& plugin, const Json& gpus) {
  const std::string record = plugin["name"].is_null() ? ""
                                                      : formatted(": {} {}, build {}", text_of(plugin["name"]),
                                                                  text_of(plugin["version"]), text_of(plugin["build"]));
  print_line(formatted("  {}{}", text_of(plugin["path"]), record));
  if (gpus.empty() && !plugin["problem"].is_null())
    print_line(formatted("    unusable: {}", text_of(plugin["problem"])));
  for (const Json& gpu : gpus) {
    if (gpu["plugin_path"] == plugin["path"]) print_line(formatted("    chosen for GPU {}", gpu["id"].get<int>()));
    for (const Json& other : gpu["not_chosen"]) {
      if (other["path"] == plugin["path"]) {
        print_line(formatted("    not for GPU {}: {}", gpu["id"].get<int>(), text_of(other["reason"])));
      }
    }
  }
}

void print_addon(const Json& addon) {
  print_line(formatted(
      "Add-on {}{}", text_of(addon["name"]),
      addon["problem"].is_null() ? formatted(" {} ({})", text_of(addon["version"]), text_of(addon["path"])) : ""));
  if (!addon["problem"].is_null()) print_line(formatted("  unusable: {}", text_of(addon["problem"])));
  for (const Json& gpu : addon["devices"]) {
    if (!gpu["plugin"].is_null()) continue;
    print_line(formatted("  no plugin for GPU {}: {}", gpu["id"].get<int>(), text_of(gpu["advice"])));
    if (gpu["install"].is_string()) print_line(formatted("    to install it: {}", text_of(gpu["install"])));
  }
  for (const Json& plugin : addon["plugins"]) print_plugin(plugin, addon["devices"]);
}

bool has_plugin(const Json& gpu) { return !gpu["plugin"].is_null(); }

void print_system(const Json& system) {
  print_line(formatted("kernlet {}", text_of(system["version"])));
  print_driver(system["driver"]);
  for (const Json& gpu : system["devices"]) print_gpu(gpu);
  print_line(formatted("Plugins in {}:{}", join(system["plugin_folders"].get<std::vector<std::string>>(), ", "),
                       system["plugins"].empty() ? " none" : ""));
  for (const Json& plugin : system["plugins"]) print_plugin(plugin, system["devices"]);
  for (const Json& addon : system["addons"]) print_addon(addon);
  if (system["ggml_backend"].is_string())
    print_line("To use it in llama.cpp: " + command_to_set("GGML_BACKEND_PATH", system["ggml_backend"]));
  if (std::ranges::none_of(system["devices"], has_plugin)) {
    print_line("No GPU can be used. Everything works on the CPU.");
  }
}

// Adds the outcome to the GPU's entry.
bool try_gpu(ContextChoice choice, Json& gpu, const char* trial, const std::function<void(kl_context*)>& run) {
  choice.device = formatted("cuda:{}", gpu["id"].get<int>());
  try {
    run(create_context(choice).get());
    gpu[trial] = {{"passed", true}, {"error", nullptr}};
  } catch (const Error& error) {
    gpu[trial] = {{"passed", false}, {"error", error.what()}};
  }
  return gpu[trial]["passed"];
}

// Those that have a plugin for the GPU.
void open_addons(kl_context* context, const Json& addons, size_t gpu) {
  for (const Json& addon : addons) {
    if (has_plugin(addon["devices"][gpu])) kl::check(kl_addon_open(context, text_of(addon["name"]).c_str(), nullptr));
  }
}

// Installing is no remedy where the package is there, and only the driver is too old for it.
bool lacks_package(const Json& gpu) {
  return !has_plugin(gpu) && gpu["package"].is_string() &&
         text_of(gpu["advice"]).find("the package ") != std::string::npos;
}

}  // namespace

std::string coverage_of(const std::string& gpus, const std::string& driver) {
  return text_from([&](char* json, uint64_t capacity, uint64_t* needed) {
    return kl_describe_coverage(gpus.c_str(), driver.c_str(), json, capacity, needed);
  });
}

int doctor(const Options& options) {
  const bool imagined = !options.gpus.empty();
  Json system =
      Json::parse(imagined ? coverage_of(join(options.gpus, ","), options.driver) : describe(nullptr, "system"));
  const std::string core_folder = text_of(system["core_folder"]);
  const auto add_remedy = [&](Json& gpu) {
    gpu["install"] = lacks_package(gpu) ? Json(install_command(core_folder, gpu["package"])) : Json();
  };
  const std::string backend = ggml_backend_in(core_folder);
  system["ggml_backend"] = backend.empty() ? Json() : Json(backend);
  for (Json& addon : system["addons"]) std::ranges::for_each(addon["devices"], add_remedy);
  size_t failed = 0;
  for (Json& gpu : system["devices"]) {
    add_remedy(gpu);
    const auto warm = [&](kl_context* context) {
      open_addons(context, system["addons"], gpu["id"]);
      kl::check(kl_context_warm(context));
    };
    const auto check_one = [&](kl_context* context) {
      check::run_one_product(context);
      open_addons(context, system["addons"], gpu["id"]);
    };
    const bool is_warm = !options.warm || try_gpu(options.context, gpu, "warm", warm);
    const bool is_right = !options.check || try_gpu(options.context, gpu, "check", check_one);
    if (!is_warm || !is_right || (imagined && !has_plugin(gpu))) ++failed;
  }
  if (options.json) {
    print_json(system);
  } else {
    print_system(system);
  }
  if ((options.check || options.warm) && system["devices"].empty())
    fail(KL_NO_BACKEND, "there is no GPU to {}", options.check ? "check" : "warm");
  if (failed > 0) {
    fail(KL_NO_BACKEND, "{} of {} GPUs {}", failed, system["devices"].size(),
         imagined        ? "would have no plugin"
         : options.check ? "failed the check"
                         : "could not be warmed");
  }
  return 0;
}

}  // namespace kernlet::cli
