// How this copy was installed.
#pragma once

#include <string>

namespace kernlet::cli {

// The command that adds a package, such as kernlet-sm90, to the core in that folder.
std::string install_command(const std::string& core_folder, const std::string& package);

// The path of the ggml backend, or empty if it is not installed.
std::string ggml_backend_in(const std::string& core_folder);

// The shell's line that sets an environment variable.
std::string command_to_set(const std::string& variable, const std::string& value);

}  // namespace kernlet::cli
