// How this copy was installed.
#pragma once

#include <string>

namespace kernlet::cli {

// The command that adds a package, such as kernlet-sm90, to the core in that folder.
std::string install_command(const std::string& core_folder, const std::string& package);

}  // namespace kernlet::cli
