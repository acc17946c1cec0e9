// Plugin files: finding them, reading their records, and loading one.
#pragma once

#include <kernlet/plugin.h>

#include <string>
#include <vector>

#include "core/base/descriptor.hpp"
#include "core/base/settings.hpp"

namespace kernlet {

enum class Reach : uint8_t { kItself, kLaterMinors, kEveryLater };

struct GpuTarget {
  int major = 0;
  int minor = 0;
  Reach reach = Reach::kItself;
};

// See KL_PLUGIN_RECORD_SECTION.
struct Record {
  std::string name;
  std::string version;
  std::string build;
  std::vector<GpuTarget> gpus;
  int min_driver = 0;
};

struct PluginFile {
  std::string path;
  Descriptor descriptor;  // The file whose record was read, even if the path is replaced since.
  Record record;
  std::string problem;  // Why it is of no use on any GPU, with the remedy. Empty if it is sound.
};

// As its record has it. Throws if the file is not a whole library.
std::string build_of(const Descriptor& plugin);

// The one that holds the core library, ending in a slash. Empty if that is not known.
std::string core_folder();

// The folders that the settings name, or else kernlet/ beside the core library.
std::vector<std::string> plugin_folders(const Settings& settings);

// The file that the settings name by path, or else every library in the folders, in order. Runs none of them.
std::vector<PluginFile> find_plugins(const Settings& settings);

// Plugins stay loaded, and the same build of one is loaded only once. Entries that its table is too short for are null.
kl_plugin load_plugin(PluginFile& file);

}  // namespace kernlet
