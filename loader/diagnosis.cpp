#include "loader/diagnosis.hpp"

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

}  // namespace

std::string describe_machine(const Machine& machine, const Settings& settings) {
  const std::vector<PluginFile> files = find_plugins(settings);

  std::vector<Choice> choices;
  std::vector<std::string> devices;
  for (const Gpu& gpu : machine.gpus) {
    choices.push_back(choose_plugin(files, gpu, machine.driver_version, settings));
    devices.push_back(describe_gpu(gpu, choices.back(), files));
  }
  std::vector<std::string> plugins;
  for (size_t i = 0; i < files.size(); ++i) {
    const Record& record = files[i].record;
    plugins.push_back(json_object({{"path", json_string(files[i].path)},
                                   {"name", json_string_or_null(record.name)},
                                   {"version", json_string_or_null(record.version)},
                                   {"build", json_string_or_null(record.build)},
                                   {"min_driver", version_or_null(record.min_driver)},
                                   {"problem", json_string_or_null(problem_of(files[i], i, choices))}}));
  }
  std::vector<std::string> folders = plugin_folders(settings);
  for (std::string& folder : folders) folder = json_string(folder);

  return json_object(
      {{"version", json_string(formatted("{}.{}.{}", KL_VERSION_MAJOR, KL_VERSION_MINOR, KL_VERSION_PATCH))},
       {"driver", json_object({{"path", json_string_or_null(machine.driver_path)},
                               {"version", version_or_null(machine.driver_version)},
                               {"error", json_string_or_null(machine.driver_problem)}})},
       {"devices", json_array(devices)},
       {"core_folder", json_string_or_null(core_folder())},
       {"plugin_folders", json_array(folders)},
       {"plugins", json_array(plugins)}});
}

}  // namespace kernlet
