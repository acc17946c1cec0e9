// The gated activation of a feed-forward layer, on the host and on a GPU.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

// The C API's KL_ACTIVATION_ values.
enum class Activation : u8 { kSilu, kGelu, kGeluTanh, kGptOss };

struct Gate {
  Activation activation;
  float alpha;  // The factor of the sigmoid's argument, which is 1 in SiLU.
  float limit;  // Infinity if nothing is clamped.

  [[nodiscard]] KL_PORTABLE float of(float gate, float up) const {
    gate = lesser(gate, limit);
    up = greater(lesser(up, limit), -limit);
    if (activation == Activation::kGelu) return 0.5F * gate * erfc_of(-0.70710678F * gate) * up;
    // (1 + tanh(u)) / 2 is the sigmoid of 2u, and 1.5957691 is 2 * sqrt(2 / pi).
    const float slope = activation == Activation::kGeluTanh ? 1.5957691F * (1 + 0.044715F * gate * gate) : alpha;
    return quotient_of(gate, 1 + exp_of(-slope * gate)) * (activation == Activation::kGptOss ? up + 1 : up);
  }

 private:
#ifdef __CUDA_ARCH__
  static KL_PORTABLE float exp_of(float value) { return __expf(value); }
  static KL_PORTABLE float quotient_of(float a, float b) { return __fdividef(a, b); }
  static KL_PORTABLE float erfc_of(float value) { return erfcf(value); }
#else
  static KL_PORTABLE float exp_of(float value) { return __builtin_expf(value); }
  static KL_PORTABLE float quotient_of(float a, float b) { return a / b; }
  static KL_PORTABLE float erfc_of(float value) { return __builtin_erfcf(value); }
#endif
};

}  // namespace kernlet
