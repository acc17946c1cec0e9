// What the commands msm and bench know of the msm add-on.
#pragma once

#include <kernlet/msm.h>

#include "core/cli/commands.hpp"

namespace kernlet::cli {

// In the order of their numbers.
inline std::vector<std::string> every_curve() { return {"bn254", "bls12-381", "bls12-377"}; }

kl_msm_options msm_options(const std::string& curve, const std::string& group);

}  // namespace kernlet::cli
