// A checked call of layers.h, and the ways to run one.
#pragma once

#include <optional>
#include <span>

#include "plugins/families/matmul/api/problem.hpp"

namespace kernlet {

// The experts' rows follow each other in `w`, and each has a row of the bias.
struct Projection {
  kl_quantized w = {};
  kl_tensor bias = {};
  int64_t rows = 0;  // Of each expert.

  [[nodiscard]] bool exists() const { return w.view.dtype != 0; }
};

// One product, or two with a gate, and with experts perhaps `down` after that. Every tensor is a matrix or a vector.
struct Layer {
  kl_tensor x;
  kl_tensor y;
  Projection first;  // With a gate and no `up`, it holds both.
  Projection up = {};
  Projection down = {};
  std::optional<Gate> gate = {};
  bool is_interleaved = false;
  bool narrows_x = false;
  int32_t x_format = 0;  // FP8, which 4-bit weights allow, or 0.

  // Each row of x has equally many choices, and so has each row of y.
  kl_tensor indices = {};
  kl_tensor routing = {};
  int64_t experts = 1;

  [[nodiscard]] bool has_choices() const { return indices.dtype != 0; }
};

// Each checks its arguments and begins the call.
Layer begin_gated(Call& call, const kl_tensor* given_x, const kl_quantized* gate, const kl_quantized* up,
                  const kl_tensor* given_y, const kl_gated_options* given);
Layer begin_indexed(Call& call, const kl_tensor* given_x, const kl_tensor* given_indices, const kl_quantized* w,
                    const kl_tensor* given_y, const kl_matmul_options* given);
Layer begin_experts(Call& call, const kl_tensor* given_x, const kl_tensor* given_indices,
                    const kl_tensor* given_routing, const kl_quantized* gate, const kl_quantized* up,
                    const kl_quantized* down, const kl_tensor* given_y, const kl_gated_options* given);
std::vector<MatmulProblem> begin_many(Call& call, const kl_tensor* x, const kl_quantized* w, const kl_tensor* biases,
                                      const kl_tensor* y, int64_t count, const kl_matmul_options* given);

void run_layer(Call& call, const Layer& layer);
void run_many(Call& call, std::span<const MatmulProblem> products);

}  // namespace kernlet
