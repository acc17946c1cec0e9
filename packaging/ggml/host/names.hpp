// ggml's operations and types. Their numbers change between versions, so they are known by their names.
#pragma once

#include <kernlet/llm.h>

#include "packaging/ggml/host/abi.hpp"

namespace kernlet::ggml {

enum class Op : uint8_t {
  kUnknown,  // Also a known one with a source or a parameter that it has gained since.
  kView,     // It computes nothing.
  kCopy,
  kConcat,
  kRepeat,
  kFill,
  kScale,
  kClamp,
  kFunction,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kGate,
  kNorm,
  kSumRows,
  kSoftmax,
  kArgsort,
  kTopK,
  kGetRows,
  kSetRows,
  kAddId,
  kRope,
  kAttention,
  kMulMat,
  kMulMatId,
  kConvolve,
  kDeltaNet
};

struct OpInfo {
  const char* name;
  Op op;
  int sources;
  uint32_t parameters;  // A bit for each that may be set.
  // For a function or a gate, the add-on's function and its alpha. For a norm its kind, and for RoPE its flags.
  int32_t variant = 0;
  float alpha = 0;
};

const OpInfo& info_of(const Tensor& node);
inline Op op_of(const Tensor& node) { return info_of(node).op; }

struct TypeInfo {
  int32_t dtype;   // 0 unless it is single numbers that kernlet has.
  int32_t format;  // 0 unless kernlet decodes it.
  int64_t block_values;
  int64_t block_bytes;

  [[nodiscard]] bool is_float() const { return dtype == KL_F32 || dtype == KL_F16 || dtype == KL_BF16; }
  // The add-on's operations take it.
  [[nodiscard]] bool is_for_caches() const;
  // kl_matmul takes it.
  [[nodiscard]] bool is_for_weights() const { return is_float() || (format != 0 && block_values > 1); }
};

const TypeInfo& type_of(const Tensor& tensor);
inline bool is_f32(const Tensor& tensor) { return type_of(tensor).dtype == KL_F32; }
inline bool is_float(const Tensor& tensor) { return type_of(tensor).is_float(); }

}  // namespace kernlet::ggml
