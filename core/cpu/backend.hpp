// The built-in backend, behind the same table as a plugin.
#pragma once

#include <kernlet/plugin.h>

#include "core/base/settings.hpp"

namespace kernlet::cpu {

// Among the flags of kl_product_options: x is rounded to 8 bits. The core passes it to no plugin.
constexpr uint32_t kRoundsInput = 1U << 31;

// What the CPU backend takes kl_host::self to point to.
struct Config {
  uint32_t threads = 1;
  InstructionSet instruction_set = InstructionSet::kScalar;
};

// The settings, within what this processor has.
Config configure(const Settings& settings);

const kl_plugin& backend_table();

}  // namespace kernlet::cpu
