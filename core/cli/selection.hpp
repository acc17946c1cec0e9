// Which tensors `quantize` takes, and what it says of those that it keeps.
#pragma once

#include "core/cli/layers.hpp"

namespace kernlet::cli {

class Selection {
 public:
  Selection(const Options& options, const files::Checkpoint& input, Container container)
      : options_(options), input_(input), container_(container), layers_(input, container) {}

  // Refuses a pattern that matches no tensor.
  void check_patterns() const;
  [[nodiscard]] bool is_included(const files::Entry& entry) const;
  // Empty if the tensor is to be quantized.
  [[nodiscard]] std::string reason_to_keep(const files::Entry& entry) const;
  [[nodiscard]] const Architecture& architecture() const { return layers_.architecture(); }

  [[noreturn]] void refuse_as_all_are_kept(const std::vector<Task>& tasks) const;
  // A line for each reason, if such tensors together are over a tenth of the model.
  [[nodiscard]] std::vector<std::string> large_shares_kept(const std::vector<Task>& tasks) const;

 private:
  const Options& options_;
  const files::Checkpoint& input_;
  Container container_;
  Layers layers_;
};

}  // namespace kernlet::cli
