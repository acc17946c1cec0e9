// The built-in backend, behind the same table as a plugin.
#pragma once

#include <kernlet/plugin.h>

#include "core/base/settings.hpp"

namespace kernlet::cpu {

// The state that the table takes.
struct Config {
  uint32_t threads = 1;
  InstructionSet instruction_set = InstructionSet::kScalar;
};

// The settings, within what this processor has.
Config configure(const Settings& settings);

const kl_plugin& backend_table();

// Keeps the fault with the lowest index, whichever thread comes first.
void keep_first_fault(kl_report& report, int32_t cause, int64_t index);

}  // namespace kernlet::cpu
