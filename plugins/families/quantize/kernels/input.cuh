// Loads a thread's run of the values to quantize, and reports those that the format cannot take.
#pragma once

#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// A lane reads 64 or 128 neighbouring bytes, and the L1 cache makes whole lines of them.
__device__ __forceinline__ void load_values(const void* x, int dtype, i64 first, int length, RunValues& values) {
  const auto load_words = [&]<class Word, int kWords>(u32(&words)[kWords], const Word* from) {
    if (length == kRunLength && reinterpret_cast<u64>(from) % 16 == 0) {
      const auto packed = Packed<4 * kWords>::template load<16>(reinterpret_cast<const u8*>(from));
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = packed.words[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (i < length) words[i * sizeof(Word) / 4] |= static_cast<u32>(from[i]) << (i * sizeof(Word) % 4 * 8);
    }
  };
  if (dtype == F32::kDtype) {
    u32 words[kRunLength] = {};
    load_words(words, static_cast<const u32*>(x) + first);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) values[i] = float_from_bits(words[i]);
    return;
  }
  u32 words[kRunLength / 2] = {};
  load_words(words, static_cast<const u16*>(x) + first);
  if (dtype == F16::kDtype) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) values[i] = F16{static_cast<u16>(words[i / 2] >> (i % 2 * 16))}.widen();
  } else {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      values[i] = float_from_bits(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
  }
}

// Reports the first value of a run that the format cannot take.
__device__ __noinline__ inline void report_value(const QuantizeArguments& a, i64 row, i64 column, int length,
                                                 float limit) {
#pragma unroll 1
  for (i64 i = column; i < column + length; ++i) {
    const float value = load_float(a.x, a.x_dtype, row * a.x_stride + i);
    if (magnitude_bits(value) <= bits_of(limit)) continue;
    report_fault(a.report, is_finite(value) ? Report::kTooLarge : Report::kNotFinite, a.origin + a.q.index_of(row, i));
    return;
  }
}

}  // namespace kernlet::kernels
