// The CPU kernels of an add-on's host library, behind the same table as a plugin.
#pragma once

#include <kernlet/plugin.h>

#include <string>
#include <vector>

namespace kernlet::cpu {

// The state that the table takes. Each operation has one kernel, of the same index.
struct AddonKernels {
  AddonKernels(const kl_addon& addon, const kl_host& host);

  const kl_addon& addon;
  const kl_host& host;
  std::vector<std::string> names;
};

const kl_plugin& addon_table();

}  // namespace kernlet::cpu
