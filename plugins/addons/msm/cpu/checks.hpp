// The checks that the declarations cannot express.
#pragma once

#include <kernlet/plugin.h>

namespace kernlet::msm {

kl_status check_sum(const kl_host* host, const kl_job* whole);
kl_status check_convert(const kl_host* host, const kl_job* whole);
kl_status check_generate(const kl_host* host, const kl_job* whole);

}  // namespace kernlet::msm
