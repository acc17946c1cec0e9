// Chooses each tensor's encoding so that a model fits a size with the least loss.
#pragma once

#include "core/cli/conversion.hpp"
#include "core/cli/source.hpp"

namespace kernlet::cli {

// From the smallest to the largest, which takes any row that another does.
std::vector<Encoding> encodings_to_fit(Container container);

class Fitting {
 public:
  // `sources` are the model's tensors to quantize. It refuses a --size or --bits that no choice reaches.
  Fitting(const Options& options, const std::vector<Source>& sources, Container container);

  // Estimates each candidate's KL divergence from a sample of rows. `sensitivity` is what calibration measured: the
  // divergence is the sum over the columns of that times the squared error, over the matrix's own sum of squares. A
  // tensor without it gets a figure for its role, spread over its columns by their importance.
  void measure(kl_context* context, const Importance& importance, const Importance& sensitivity);

  // By the tensors' names.
  std::map<std::string, Encoding> choose();

 private:
  struct Candidate {
    Encoding encoding;
    int64_t bytes = 0;
    double loss = 0;
  };
  // Tensors that must have the same encoding.
  struct Choice {
    std::vector<Source> sources;
    std::vector<Candidate> candidates;
    size_t chosen = 0;
  };

  bool take_best_step();

  std::map<std::string, Choice> choices_;
  int64_t room_ = 0;  // The bytes that are left.
};

}  // namespace kernlet::cli
