// What quantize and dequantize share: each tensor is a task, whose outputs go to a file or a folder.
#pragma once

#include <optional>

#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"
#include "core/files/checkpoint.hpp"
#include "core/files/gguf.hpp"

namespace kernlet::cli {

enum class Container : uint8_t { kSafetensors, kGguf, kNpy, kFolder };

// By the output's suffix, and otherwise as the input is.
Container container_for(const Options& options, const files::Checkpoint& input);

// Of all that the output holds but its tensors' bytes and GGUF's padding after each.
int64_t most_bytes_beside_tensors(const files::Checkpoint& input, Container container);

struct Task {
  const files::Entry* entry;
  std::string type;  // As it will be.
  std::vector<files::PlannedTensor> outputs;
  // Writes them, and gives the relative error.
  std::function<double(files::TensorWriter&)> run;
  std::string kept_because = {};
  std::string note = {};
};

// Copies a plain tensor.
Task keep(const files::Checkpoint& input, const files::Entry& entry, const std::string& reason);

struct Conversion {
  Container container;
  std::vector<Task> tasks = {};
  std::string config = {};  // For a folder.
  int file_type = 0;        // For GGUF.
  // Work that the tasks need, which starts only once the output is known to be writable. It gives calibration's report.
  std::function<Json()> prepare = {};
  bool tells_losses = false;
};

// Runs the tasks in the order of the input's bytes, commits the output, and prints what became of each tensor.
void convert(const Options& options, const files::Checkpoint& input, Conversion conversion);

// Opens a checkpoint, and tells its warnings.
files::Checkpoint open_checkpoint(const std::string& path);

}  // namespace kernlet::cli
