// An add-on's operation that sums many terms, as kl_declaration.total_bytes describes it.
#pragma once

#include "core/runtime/call.hpp"

namespace kernlet {

// `work` and `result` are the first and the last operand as the caller gave them.
void check_sum(const Operands& whole, const kl_tensor& work, const kl_tensor& result);

// `whole` has all the rows, and the declared operands.
void run_sum(Call& call, const Step& whole, int64_t total_bytes);

}  // namespace kernlet
