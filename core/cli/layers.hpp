// What a model's tensors are for, as far as their names and shapes tell.
#pragma once

#include "core/cli/conversion.hpp"

namespace kernlet::cli {

// A shell pattern, against the whole name.
bool matches(const std::string& pattern, const std::string& name);

// Why the programs that load this container expect the tensor unquantized. Empty for a layer's weights.
std::string reason_not_a_layer(const files::Checkpoint& input, const files::Entry& entry, Container container);

// Whether transformers stores the last two axes the other way round when the tensor is not quantized.
bool is_stored_transposed(const files::Checkpoint& input, const files::Entry& entry, Container container);

// For llm_int8_skip_modules. transformers expects every other linear layer to be quantized.
std::vector<std::string> modules_to_skip(const files::Checkpoint& input, const std::vector<Task>& tasks);

}  // namespace kernlet::cli
