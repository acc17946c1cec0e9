// The scalar arithmetic that the CPU and the kernels share. The enums have the numbers of kernlet/llm.h.
#pragma once

#include "plugins/addons/llm/kernels/array.hpp"

// A function of the C library, without its header.
#ifdef __CUDA_ARCH__
#define KL_MATH(function) function
#else
#define KL_MATH(function) __builtin_##function
#endif

namespace kernlet::kernels {

constexpr float kLog2E = 1.44269504F;
KL_PORTABLE float minus_infinity() { return -float_from_bits(kInfinityBits); }
KL_PORTABLE float sigmoid_of(float x) { return 1 / (1 + KL_MATH(expf)(-x)); }

struct Function {
  enum Kind : u8 {
    kIdentity,
    kAffine,
    kClamp,
    kAbs,
    kSign,
    kStep,
    kSquare,
    kSqrt,
    kExp,
    kLog,
    kTanh,
    kSigmoid,
    kSoftplus,
    kRelu,
    kElu,
    kSilu,
    kGelu,
    kGeluTanh
  };

  Kind kind;
  float alpha;
  float beta;
};

KL_RARE float evaluate(Function function, float x) {
  const auto [kind, alpha, beta] = function;
  switch (kind) {
    case Function::kIdentity: break;
    case Function::kAffine: return alpha * x + beta;
    case Function::kClamp: return greater(lesser(x, beta), alpha);
    case Function::kAbs: return float_from_bits(magnitude_bits(x));
    case Function::kSign: return x > 0 ? 1.0F : (x < 0 ? -1.0F : 0.0F);
    case Function::kStep: return x > 0 ? 1 : 0;
    case Function::kSquare: return x * x;
    case Function::kSqrt: return KL_MATH(sqrtf)(x);
    case Function::kExp: return KL_MATH(expf)(x);
    case Function::kLog: return KL_MATH(logf)(x);
    case Function::kTanh: return KL_MATH(tanhf)(x);
    case Function::kSigmoid: return sigmoid_of(x);
    case Function::kSoftplus: return x > 20 ? x : KL_MATH(log1pf)(KL_MATH(expf)(x));
    case Function::kRelu: return x < 0 ? (alpha != 0 ? alpha * x : 0) : x;
    case Function::kElu: return x > 0 ? x : KL_MATH(expm1f)(x);
    case Function::kSilu: return x * sigmoid_of(alpha * x);
    case Function::kGelu: return 0.5F * x * KL_MATH(erfcf)(-0.70710678F * x);
    // (1 + tanh(u)) / 2 is the sigmoid of 2u, and 1.5957691 is 2 * sqrt(2 / pi).
    case Function::kGeluTanh: return x * sigmoid_of(1.5957691F * x * (1 + 0.044715F * x * x));
  }
  return x;
}

enum class Combination : u8 { kAdd, kSubtract, kMultiply, kDivide, kMultiplyPlusOne };

KL_PORTABLE float combine(Combination combination, float a, float b) {
  if (combination == Combination::kAdd) return a + b;
  if (combination == Combination::kSubtract) return a - b;
  if (combination == Combination::kDivide) return a / b;
  return a * (combination == Combination::kMultiply ? b : b + 1);
}

// ALiBi's slopes fall by equal factors over a power of two of heads. Further heads lie between those.
struct Alibi {
  float max_bias;
  u32 power_of_two;

  [[nodiscard]] KL_PORTABLE float slope(u32 head) const {
    if (max_bias == 0) return 1;
    const u32 half_steps = head < power_of_two ? 2 * (head + 1) : 2 * (head - power_of_two) + 1;
    return KL_MATH(exp2f)(-max_bias * static_cast<float>(half_steps) / static_cast<float>(2 * power_of_two));
  }
};

// Floats as integers that sort as they do. -0 counts as 0, and NaN comes after infinity.
KL_PORTABLE u32 sort_key(float value) {
  const u32 magnitude = lesser(magnitude_bits(value), kInfinityBits + 1);
  return value < 0 ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}

// Which columns of a head RoPE takes together. The pairs that turn come first, and then the other columns two by two.
struct Pairing {
  struct Columns {
    u32 first;
    u32 second;
  };

  u32 turned;
  u32 offset;
  bool by_halves;

  [[nodiscard]] KL_PORTABLE Columns columns_of(u32 pair) const {
    if (pair < turned && by_halves) return {offset + pair, offset + pair + turned};
    const u32 first =
        pair < turned ? offset + 2 * pair : (2 * (pair - turned) < offset ? 2 * (pair - turned) : 2 * pair);
    return {first, first + 1};
  }
};

struct Rotation {
  enum Mode : u8 { kNeighbours, kHalves, kSections, kInterleaved, kVision };

  Mode mode;
  u32 sections[4];
  float log2_step;  // From one pair's frequency to the next.
  float position_scale;
  float magnitude;
  float direction;  // 1 or -1.
  float yarn_share;
  float yarn_low;
  float yarn_slope;

  // `positions` is a token's, and `factors` may have no type.
  [[nodiscard]] KL_PORTABLE float angle_of(u32 pair, const Row& positions, const Row& factors) const {
    u32 section = 0;
    u32 step = pair;
    if (mode >= kSections) {
      u32 sector = pair % (sections[0] + sections[1] + sections[2] + sections[3]);
      if (mode == kInterleaved) {
        const u32 turn = sector % 3;
        section = sector / 3 < (turn == 0 ? sections[0] : (turn == 1 ? sections[1] : sections[2])) ? turn : 3;
      } else {
        KL_UNROLL
        for (u32 i = 0; i < 3; ++i) {
          if (section != i || sector < sections[i]) continue;
          sector -= sections[i];
          ++section;
        }
        if (mode == kVision) step = sector;
      }
    }
    float angle = static_cast<float>(positions.index(section)) * KL_MATH(exp2f)(log2_step * static_cast<float>(step));
    if (factors.type != 0) angle /= factors[pair];
    const float ramp = greater(lesser((static_cast<float>(pair) - yarn_low) * yarn_slope, 1.0F), 0.0F);
    const float unscaled = yarn_share * (1 - ramp);
    return direction * angle * (position_scale * (1 - unscaled) + unscaled);
  }
};

}  // namespace kernlet::kernels
