#include "loader/diagnosis.hpp"

#include <functional>

#include "core/base/format.hpp"
#include "core/base/json.hpp"
#include "loader/choice.hpp"

namespace kernlet {
namespace {

std::string version_or_null(int version) { return json_string_or_null(version > 0 ? cuda_version_text(version) : ""); }

std::string describe_gpu(const Gpu& gpu, const Choice& choice, const std::vector<PluginFile>& files) {
  const PluginFile* winner = choice.ranking.empty() ? nullptr : &files[choice.ranking.front()];
  std::vector<std::string> passed_over;
  for (size_t i = 0; i < files.size(); ++i) {
    if (&files[i] == winner) continue;
    const std::string reason = choice.refusals[i].empty() ? "it fits, but another ranks higher" : choice.refusals[i];
    passed_over.push_back(json_object({{"path", json_string(files[i].path)}, {"reason", json_string(reason)}}));
  }
  return json_object({{"id", std::to_string(gpu.id)},
                      {"name", json_string(gpu.name)},
                      {"pci_address", json_string_or_null(gpu.pci_address)},
                      {"compute_capability", json_string(formatted("{}.{}", gpu.major, gpu.minor))},
                      {"plugin", json_string_or_null(winner != nullptr ? winner->record.name : "")},
                      {"plugin_path", json_string_or_null(winner != nullptr ? winner->path : "")},
                      {"advice", json_string_or_null(choice.advice)},
                      {"package", json_string_or_null(choice.package)},
                      {"not_chosen", json_array(passed_over)}});
}

// A sound file has a problem too if there are GPUs and it fits none.
std::string problem_of(const PluginFile& file, size_t index, const std::vector<Choice>& choices) {
  for (const Choice& choice : choices) {
    if (choice.refusals[index].empty()) return "";
  }
  return choices.empty() ? file.problem : choices.front().refusals[index];
}

// The plugins that one request finds, and what each GPU makes of them.
struct Survey {
  // `request_for` takes the number of a GPU.
  Survey(const Machine& machine, const PluginRequest& request,
         const std::function<PluginRequest(size_t)>& request_for) {
    const std::vector<PluginFile> files = find_plugins(request);
    std::vector<Choice> choices;
    for (const Gpu& gpu : machine.gpus) {
      const Choice& choice =
          choices.emplace_back(choose_plugin(files, gpu, machine.driver_version, request_for(devices.size())));
      winners.push_back(choice.ranking.empty() ? "" : files[choice.ranking.front()].record.name);
      devices.push_back(describe_gpu(gpu, choice, files));
    }
    for (size_t i = 0; i < files.size(); ++i) {
      const Record& record = files[i].record;
      plugins.push_back(json_object({{"path", json_string(files[i].path)},
                                     {"name", json_string_or_null(record.name)},
                                     {"version", json_string_or_null(record.version)},
                                     {"build", json_string_or_null(record.build)},
                                     {"min_driver", version_or_null(record.min_driver)},
                                     {"problem", json_string_or_null(problem_of(files[i], i, choices))}}));
    }
  }

  std::vector<std::string> winners;  // Their names.
  std::vector<std::string> devices;  // These two are JSON.
  std::vector<std::string> plugins;
};

std::string describe_addon(const Machine& machine, const Settings& settings, const std::string& name,
                           const Survey& base) {
  const auto request_beside = [&](std::string_view base_name) {
    return request_for_addon(settings, name, base_name, settings.plugin);
  };
  PluginRequest request = request_beside("");
  const PluginFile library = find_host_library(request);
  request.version = library.record.version;
  const Survey own(machine, request, [&](size_t gpu) { return request_beside(base.winners[gpu]); });
  return json_object({{"name", json_string(name)},
                      {"version", json_string_or_null(library.record.version)},
                      {"path", json_string_or_null(library.path)},
                      {"problem", json_string_or_null(library.problem)},
                      {"devices", json_array(own.devices)},
                      {"plugins", json_array(own.plugins)}});
}

}  // namespace

std::string describe_machine(const Machine& machine, const Settings& settings) {
  const PluginRequest request = request_for_base(settings);
  const Survey base(machine, request, [&](size_t) { return request_for_base(settings); });
  std::vector<std::string> addons;
  for (const std::string& name : find_addons(request_for_addon(settings, "", "", settings.plugin)))
    addons.push_back(describe_addon(machine, settings, name, base));
  std::vector<std::string> folders = request.folders;
  for (std::string& folder : folders) folder = json_string(folder);

  return json_object({{"version", json_string(core_version())},
                      {"driver", json_object({{"path", json_string_or_null(machine.driver_path)},
                                              {"version", version_or_null(machine.driver_version)},
                                              {"error", json_string_or_null(machine.driver_problem)}})},
                      {"devices", json_array(base.devices)},
                      {"core_folder", json_string_or_null(core_folder())},
                      {"plugin_folders", json_array(folders)},
                      {"plugins", json_array(base.plugins)},
                      {"addons", json_array(addons)}});
}

}  // namespace kernlet
