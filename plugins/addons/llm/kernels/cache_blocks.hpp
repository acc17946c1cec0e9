// Encodes a run of a KV cache.
#pragma once

#include "plugins/addons/llm/kernels/array.hpp"

namespace kernlet::kernels {

// The value of largest magnitude takes the lowest level. The step is then fitted by least squares, with each error
// weighted by the square of its value, as llama.cpp does for a cache.
KL_RARE void encode_iq4_nl(const RunValues& values, bool faulty, u8* block) {
  using gguf::Iq4Nl;
  constexpr float kNegligible = 1e-15F;
  const Levels levels = gguf::iq4_levels();
  float extreme = 0;
  for (const float value : values) extreme = magnitude_bits(value) > magnitude_bits(extreme) ? value : extreme;
  const bool is_zero = faulty || magnitude_bits(extreme) < bits_of(kNegligible);
  const float inverse = is_zero ? 0 : rounded_reciprocal(rounded_quotient(extreme, levels.of[0]));
  float products = 0;
  float squares = 0;
  KL_NO_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    u32 code = 0;
    while (code < 15 && rounded_product(inverse, values[i]) >= (levels.of[code] + levels.of[code + 1]) / 2) ++code;
    const float weighted = rounded_product(rounded_product(values[i], values[i]), levels.of[code]);
    products = rounded_sum(products, rounded_product(weighted, values[i]));
    squares = rounded_sum(squares, rounded_product(weighted, levels.of[code]));
    u8& pair = block[Iq4Nl::kCodesAt + i % kHalfRun];
    pair = static_cast<u8>(i < kHalfRun ? code : pair | code << 4);
  }
  const float step = is_zero ? 0 : rounded_quotient(products, squares);
  *reinterpret_cast<F16*>(block + Iq4Nl::kDAt) = F16::from(faulty ? float_from_bits(kNanBits) : step);
}

// A run that holds NaN, infinity or a value too large for its scale decodes to NaN.
KL_PORTABLE void encode_run(const RunValues& values, const Row& to, u32 run) {
  with_block_format(to.type, [&]<class Format>(Format) {
    u8* block = to.data + i64{run} * Format::kBlockBytes;
    if constexpr (kIsSame<Format, gguf::Iq4Nl>) {
      RunValues copy;  // A GPU keeps it in local memory, which the other formats need not pay for.
      KL_UNROLL
      for (int i = 0; i < kRunLength; ++i) copy[i] = values[i];
      encode_iq4_nl(copy, Extremes::of(values).exceed(100 * kLargestHalf), block);
    } else {
      Format::encode_block(values, Extremes::of(values).exceed(Format::limit({})), block);
    }
  });
}

}  // namespace kernlet::kernels
