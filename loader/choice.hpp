// Which plugin serves a GPU, and why the others do not.
#pragma once

#include "loader/driver.hpp"
#include "loader/plugin_file.hpp"

namespace kernlet {

struct Choice {
  std::vector<size_t> ranking;        // The files that fit, best first.
  std::vector<std::string> refusals;  // One for each file; empty where it fits.
  std::string advice;                 // If none fits: the cause and the remedy.
  std::string package;                // The one that is meant for the GPU, if there is one.
};

Choice choose_plugin(const std::vector<PluginFile>& files, const Gpu& gpu, int driver_version,
                     const PluginRequest& request);

// Such as "GPU 0 (Tesla T4, compute capability 7.5)".
std::string gpu_label(const Gpu& gpu);

}  // namespace kernlet
