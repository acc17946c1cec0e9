// A tensor to quantize, with its rows as they will be stored, and what is known of its columns' importance.
#pragma once

#include "core/files/checkpoint.hpp"

namespace kernlet::cli {

// By a tensor's name, a row for each of its matrices. A tensor of which nothing is known has no entry.
using Importance = std::map<std::string, std::vector<float>>;

struct Source {
  const files::Checkpoint& input;
  const files::Entry& entry;
  bool transposes;

  [[nodiscard]] int32_t dtype() const { return files::float_dtype(input.stored(entry).type); }
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] int64_t columns() const { return entry.shape.empty() ? 1 : shape().back(); }
  [[nodiscard]] int64_t matrices() const;
  [[nodiscard]] kl_quantized layout(const Encoding& encoding) const;

  // Calls `use` with the values. A fault in them is told with the tensor's name.
  void read(const std::function<void(const kl_tensor&)>& use) const;
};

// Reads an importance file of llama.cpp's for these tensors, and warns of those that it lacks.
Importance importance_from(const std::string& path, const std::vector<Source>& sources);

// Keeps importance from a tenth of its median to a thousand times that median, so that no column is thrown away for the
// sake of another. A matrix that the text never excited becomes uniform.
std::vector<float> tempered(std::vector<float> importance, int64_t columns);

}  // namespace kernlet::cli
