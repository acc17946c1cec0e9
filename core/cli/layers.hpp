// What a model's tensors are for, as far as their names and shapes tell.
#pragma once

#include "core/cli/architecture.hpp"
#include "core/cli/conversion.hpp"

namespace kernlet::cli {

// A shell pattern, against the whole name.
bool matches(const std::string& pattern, const std::string& name);

// The name without its ".weight". Empty if it has none.
std::string module_of(const std::string& name);

// What the name shares with those of the other experts of its layer. Empty if it is not of experts.
std::string experts_of(const std::string& name);

// A stack holds one matrix of every expert. This is its name in floats, to which ".weight" is added once it is
// quantized. Empty if the tensor is not a stack.
std::string stack_of(const files::Entry& entry);

class Layers {
 public:
  Layers(const files::Checkpoint& input, Container container);

  // Why the programs that load this container expect the tensor unquantized. Empty for a layer's weights.
  [[nodiscard]] std::string reason_not_a_layer(const files::Entry& entry) const;
  [[nodiscard]] const Architecture& architecture() const { return architecture_; }

 private:
  [[nodiscard]] std::string reason_in_gguf(const files::Entry& entry) const;
  [[nodiscard]] std::string reason_in_folder(const files::Entry& entry) const;

  const files::Checkpoint& input_;
  Container container_;
  Architecture architecture_;
};

// Whether that reason is an embedding's or the head's, which nobody expects to be quantized.
bool is_usually_kept(const std::string& reason);

// Whether transformers stores the last two axes the other way round when the tensor is not quantized.
bool is_stored_transposed(const files::Checkpoint& input, const files::Entry& entry, Container container);

}  // namespace kernlet::cli
