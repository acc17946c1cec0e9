// The weights that matmul_dots takes, which the host must know.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

// Stands for the formats whose bytes index a table of levels, told apart at run time.
struct Table8 {
  using Formats = FormatList<Map8, Fp8E4m3, Fp8E5m2, Mxfp8>;
  static constexpr int kCodeBits = 8;
  static constexpr int kTableSize = 256;

  static KL_PORTABLE float level(const Weights& w, u32 code) {
    if (w.format == Map8::kId) return Map8::level(w, code);
    return w.format == Fp8E5m2::kId ? Fp8E5m2::level(w, code) : Fp8E4m3::level(w, code);
  }
};

// The columns of a row that a lane takes at once: a chunk of codes, or eight plain values.
template <class W>
KL_PORTABLE constexpr int dot_columns() {
  return kIsSame<W, Table4> ? 32 : (kIsSame<W, Table8> ? 16 : 8);
}

template <class W>
bool dots_accept(const MatmulArguments& args) {
  const bool is_aligned = (reinterpret_cast<u64>(args.w.parts[kCodes]) | args.w_pitch) % 16 == 0;
  if (kIsSame<W, Dense>) return is_aligned && args.columns % dot_columns<W>() == 0;
  return is_aligned && args.columns % kRunLength == 0 && args.columns <= kMostFusedColumns &&
         args.w.rows * (args.columns / kRunLength) < i64{1} << 31;
}

}  // namespace kernlet::kernels
