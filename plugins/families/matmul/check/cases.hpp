// The conformance cases of the matmul family.
#pragma once

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void matmul_cases(Suite& suite, const Session& session);
void eight_bit_cases(Suite& suite, const Session& session);
void expert_cases(Suite& suite, const Session& session);
void layer_cases(Suite& suite, const Session& session);
void rounding_cases(Suite& suite, const Session& session);
void call_cases(Suite& suite, const Session& session);
void plan_cases(Suite& suite, const Session& session);
void large_cases(Suite& suite, const Session& session);
void limit_cases(Suite& suite, const ContextChoice& choice);

}  // namespace kernlet::check
