// The words that every family's rows may use for a type. Each format's header defines its own word, and a family's
// vocabulary.hpp adds its words and its tiles.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"
#include "core/formats/formats.hpp"
#include "plugins/kernels/base.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using f32 = F32;
using f64 = F64;
using f16 = F16;
using bf16 = Bf16;

// For a kernel that takes every type at run time, or that has no use for a format.
struct each {
  static constexpr int kDtype = 0;
};

// Plain weights, or a decoded panel.
using dense = kernels::Dense;
using transposed = kernels::Transposed;

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
