// The conformance cases of the compress family.
#pragma once

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void compress_cases(Suite& suite, const Session& session);
void damage_cases(Suite& suite, const Session& session);

}  // namespace kernlet::check
