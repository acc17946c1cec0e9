// llm_int8_skip_modules. transformers expects every linear layer that it does not match to be quantized.
#pragma once

#include "core/cli/architecture.hpp"
#include "core/cli/conversion.hpp"

namespace kernlet::cli {

std::vector<std::string> modules_to_skip(const files::Checkpoint& input, const Architecture& architecture,
                                         const std::vector<Task>& tasks);

}  // namespace kernlet::cli
