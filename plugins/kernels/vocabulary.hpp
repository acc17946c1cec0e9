// The words that every family's rows may use for a format or a type. A family's vocabulary.hpp adds its own words and
// its tiles.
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

using nf4 = Nf4;
using fp4 = Fp4;
using map8 = Map8;
using int8 = RowInt8;
using int4_grouped = Grouped<4>;
using int8_grouped = Grouped<8>;
using fp8_e4m3 = Fp8E4m3;
using fp8_e5m2 = Fp8E5m2;
using mxfp4 = Mxfp4;
using q4_0 = gguf::Q40;
using q4_1 = gguf::Q41;
using q5_0 = gguf::Q50;
using q5_1 = gguf::Q51;
using q8_0 = gguf::Q80;
using q2_k = gguf::Q2K;
using q3_k = gguf::Q3K;
using q4_k = gguf::Q4K;
using q5_k = gguf::Q5K;
using q6_k = gguf::Q6K;
using iq4_nl = gguf::Iq4Nl;
using iq4_xs = gguf::Iq4Xs;
using mxfp4_gguf = gguf::Mxfp4;

// NF4 and FP4, told apart at run time.
using table4 = Table4;
// Plain weights, or a decoded panel.
using dense = kernels::Dense;
using transposed = kernels::Transposed;
using input_int8 = InputInt8;

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
