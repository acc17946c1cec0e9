// An add-on's operation. Its declaration says all that the core needs to check the operands and to cut the work.
#pragma once

#include "core/runtime/call.hpp"

namespace kernlet {

void run_declared(Call& call, const kl_declaration& operation, int64_t count, const kl_tensor* operands,
                  const void* options);

}  // namespace kernlet
