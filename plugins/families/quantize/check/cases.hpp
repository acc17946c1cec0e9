// The conformance cases of the quantize family.
#pragma once

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void quantize_cases(Suite& suite, const Session& session);
void search_cases(Suite& suite, const Session& session);
void fault_cases(Suite& suite, const Session& session);
void gather_cases(Suite& suite, const Session& session);

}  // namespace kernlet::check
