// What transformers does with the modules of a checkpoint, where their names do not tell.
//
// architectures.def has the facts, under the TYPES of model that they hold for. A name there lacks the base model's
// prefix and has # for a number, and it matches the end of a module's name.
//   RENAMED(saved, loaded)  A whole name, the part up to its first number, or the part from there on.
//   KEPT(saved)             It is no plain linear layer, is tied to another, or is split or merged as it loads.
//   FLOATS(loaded)          A linear layer that cannot be loaded quantized.
#pragma once

#include <string>
#include <vector>

#include "core/files/model_config.hpp"

namespace kernlet::cli {

// The name with # for each component that is a number.
std::string without_numbers(const std::string& name);

class Architecture {
 public:
  // It takes the facts of the model's type and of its parts'.
  explicit Architecture(const files::ModelConfig& config);

  // The module's name once it is loaded, or several if the model's parts rename it differently. The first components
  // depend on the class that loads it.
  [[nodiscard]] std::vector<std::string> loaded_names(const std::string& module) const;
  [[nodiscard]] bool needs_floats(const std::string& module) const;
  [[nodiscard]] const std::vector<std::string>& floats() const { return floats_; }

 private:
  [[nodiscard]] std::vector<std::string> renamed(const std::string& part) const;

  std::vector<std::pair<std::string, std::string>> renamed_;  // The longest first.
  std::vector<std::string> kept_;
  std::vector<std::string> floats_;
};

}  // namespace kernlet::cli
