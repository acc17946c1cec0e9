// The conformance cases of the optimize family.
#pragma once

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void optimize_cases(Suite& suite, const Session& session);

}  // namespace kernlet::check
