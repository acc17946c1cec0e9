// The built-in backend, behind the same table as a plugin.
#pragma once

#include <kernlet/plugin.h>

#include "core/base/settings.hpp"

namespace kernlet::cpu {

// What the CPU backend takes kl_host::self to point to.
struct Config {
  uint32_t threads = 1;
  InstructionSet instruction_set = InstructionSet::kScalar;
};

// The settings, within what this processor has.
Config configure(const Settings& settings);

const kl_plugin& backend_table();

}  // namespace kernlet::cpu
