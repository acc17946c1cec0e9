// Loading the very build whose record was read. The system knows libraries by path, so it would answer a path whose
// file has been replaced with the old one.
#pragma once

#include "loader/plugin_file.hpp"

namespace kernlet {

// Null if it does not load. `kept` must then stay open for as long as the process runs.
void* open_plugin_library(PluginFile& file, Descriptor& kept);

}  // namespace kernlet
