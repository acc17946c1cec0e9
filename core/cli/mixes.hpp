// The mixes of types that a GGUF model is named after, such as Q4_K_M. They choose as llama-quantize does.
#pragma once

#include "core/files/checkpoint.hpp"

namespace kernlet::cli {

// The names, in lower case, that are not also those of a format.
std::vector<std::string> names_of_mixes();

class Mix {
 public:
  // `name` is one of those, or a GGUF format with an encoder.
  Mix(const files::Checkpoint& model, const std::string& name, bool has_importance);

  // That of most layers.
  [[nodiscard]] const std::string& main_format() const { return main_format_; }
  [[nodiscard]] int file_type() const { return file_type_; }
  // The tensor's rows may not be whole blocks of it.
  [[nodiscard]] std::string format_of(const std::string& tensor) const;

  // What the rules ask about a tensor.
  struct Facts {
    int64_t place = 0;  // Its layer, or for attention's values its place among those.
    int64_t places = 1;
    bool has_importance = false;
    bool shares_heads = false;  // Four heads or more have the same keys and values.
    bool has_eight_experts = false;
    bool is_70b = false;
    bool is_falcon = false;
  };

 private:
  std::string name_;
  std::string main_format_;
  int file_type_;
  bool is_head_tied_;
  Facts model_;
  std::vector<std::pair<int64_t, std::string>> values_;  // Their layers and names, in order.
};

}  // namespace kernlet::cli
