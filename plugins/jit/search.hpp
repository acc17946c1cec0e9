// Where NVRTC may be.
#pragma once

#include <vector>

#include "core/base/paths.hpp"

namespace kernlet::plugin::jit {

// The libraries to try, each file once. A bare name is for the system to find. With a `setting`, which is a file or a
// folder, there are no others. `core` is the core's own file.
std::vector<fs::path> nvrtc_candidates(const fs::path& setting, const fs::path& core);

// The files beside NVRTC that it will open by their names alone.
std::vector<fs::path> builtins_beside(const fs::path& nvrtc);

}  // namespace kernlet::plugin::jit
