// Where NVRTC may be.
#pragma once

#include <functional>

#include "plugins/jit/platform.hpp"

namespace kernlet::plugin::jit {

// Offers each library in turn until one is taken, and says whether one was. A bare name is for the system to find. With
// a `setting`, which is a file or a folder, nothing else is offered. `core` is the core's own file.
bool search_for_nvrtc(const fs::path& setting, const fs::path& core, const std::function<bool(const fs::path&)>& takes);

// The files beside NVRTC that it will open by their names alone.
std::vector<fs::path> builtins_beside(const fs::path& nvrtc);

}  // namespace kernlet::plugin::jit
