// Has Python run the model on a text. kernlet/_calibrate.py is the other side: it reads a request from a folder beside
// the output, and leaves its results there, where they outlast an interruption.
#pragma once

#include <nlohmann/json.hpp>

#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"
#include "core/cli/source.hpp"

namespace kernlet::cli {

class Calibration {
 public:
  Calibration(const Options& options, const files::Checkpoint& input, kl_context* context);
  Calibration(const Calibration&) = delete;
  Calibration& operator=(const Calibration&) = delete;
  ~Calibration();

  // As Fitting takes it.
  [[nodiscard]] Importance sensitivity_of(const std::vector<Source>& sources) const;

  // Gives the tensor's number.
  size_t add(const Source& source, const Encoding& encoding);
  // Quantizes those, and gives the report on the held-out text.
  [[nodiscard]] Json run() const;
  [[nodiscard]] HostQuantized result(size_t number, const kl_quantized& layout) const;

  // The output is written, so nothing is kept to resume from.
  void finish() { is_finished_ = true; }

 private:
  [[nodiscard]] Json ask(const char* step, const Json& tensors) const;

  std::string folder_;
  Json request_;
  Json tensors_ = Json::array();
  bool is_finished_ = false;
};

}  // namespace kernlet::cli
