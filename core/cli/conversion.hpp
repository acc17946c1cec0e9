// What quantize and dequantize print: each tensor's size before and after, and its error or why it was left alone.
#pragma once

#include <optional>

#include "core/cli/checkpoint.hpp"
#include "core/cli/commands.hpp"

namespace kernlet::cli {

struct Outcome {
  std::string name;
  Shape shape;
  std::string type;  // As it is now.
  uint64_t bytes_before = 0;
  uint64_t bytes_after = 0;
  std::optional<double> error = {};
  std::string kept_because = {};
};

// Copies a tensor unchanged.
Outcome keep(files::SafetensorsWriter& writer, const std::string& name, const files::StoredTensor& tensor,
             const std::string& reason);

void print_outcomes(const Options& options, const Checkpoint& input, std::vector<Outcome> outcomes,
                    uint64_t output_bytes);

}  // namespace kernlet::cli
