// A file's tensors as a user thinks of them: the parts of a quantized tensor are one.
#pragma once

#include "core/base/text.hpp"
#include "core/files/bitsandbytes.hpp"

namespace kernlet::cli {

struct Checkpoint {
  explicit Checkpoint(const std::string& path);

  // An empty name means the only one.
  [[nodiscard]] const files::QuantizedEntry& find_quantized(const std::string& name) const;
  [[nodiscard]] uint64_t stored_bytes(const files::QuantizedEntry& entry) const;

  files::TensorFile file;
  std::map<std::string, files::QuantizedEntry> quantized;
  std::map<std::string, files::StoredTensor> dense;
};

}  // namespace kernlet::cli
