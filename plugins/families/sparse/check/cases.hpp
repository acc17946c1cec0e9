// The conformance cases of the sparse family.
#pragma once

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {

void sparse_product_cases(Suite& suite, const Session& session);
void sparse_attention_cases(Suite& suite, const Session& session);

}  // namespace kernlet::check
