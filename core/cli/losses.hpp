// What quantizing lost, layer by layer: as a table, JSON and a chart.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/cli/output.hpp"

namespace kernlet::cli {

class Losses {
 public:
  // `error` is the tensor's relative one.
  void add(const std::string& tensor, int64_t values, double error);
  // The report of kernlet.calibration.
  void set_calibration(Json report) { calibration_ = std::move(report); }

  // Adds "layers" and "calibration".
  void add_to(Json& result) const;
  // Only a calibrated model's, since the others have no more to tell than their tensors do.
  void print() const;
  [[nodiscard]] std::string chart() const;

 private:
  struct Sums {
    double values = 0;
    double squares = 0;
  };
  struct Layer {
    std::string name;
    double weight_error;
    std::optional<double> output_error;
  };
  [[nodiscard]] std::vector<Layer> layers() const;
  [[nodiscard]] std::string summary() const;

  std::map<std::string, Sums> sums_;
  Json calibration_;
};

}  // namespace kernlet::cli
