// The one list of quantized formats. format.hpp says what each provides.
#pragma once

#include "core/formats/fp8.hpp"
#include "core/formats/gguf_iq.hpp"
#include "core/formats/gguf_linear.hpp"
#include "core/formats/gguf_tables.hpp"
#include "core/formats/gguf_ternary.hpp"
#include "core/formats/grouped.hpp"
#include "core/formats/mxfp4.hpp"
#include "core/formats/nvfp4.hpp"
#include "core/formats/row_int8.hpp"
#include "core/formats/table4.hpp"

namespace kernlet {

template <class... Formats>
struct FormatList {
  static constexpr int kCount = sizeof...(Formats);
  static constexpr u64 kMask = ((u64{1} << Formats::kId) | ...);  // A bit for each number, so those are below 64.
  static_assert(kMask == ((u64{1} << Formats::kId) + ...), "two formats have the same number");

  template <class Visitor>
  static void for_each(const Visitor& visit) {
    (visit(Formats{}), ...);
  }
};

using EveryFormat = FormatList<Nf4, Fp4, Map8, RowInt8, Grouped<4>, Grouped<8>, Fp8E4m3, Fp8E5m2, Mxfp4, Nvfp4, Mxfp8,
                               Grouped<2>, Grouped<3>, gguf::Q40, gguf::Q41, gguf::Q50, gguf::Q51, gguf::Q80, gguf::Q2K,
                               gguf::Q3K, gguf::Q4K, gguf::Q5K, gguf::Q6K, gguf::Iq4Nl, gguf::Iq4Xs, gguf::Mxfp4,
                               gguf::Iq1S, gguf::Iq1M, gguf::Iq2Xxs, gguf::Iq2Xs, gguf::Iq2S, gguf::Iq3Xxs, gguf::Iq3S,
                               gguf::Tq10, gguf::Tq20, gguf::Q10, gguf::Q20, gguf::Nvfp4>;

// Calls `visit` with the format that has this number. False if there is none.
template <class Visitor>
bool with_format(int id, const Visitor& visit) {
  bool found = false;
  EveryFormat::for_each([&]<class Format>(Format format) {
    if (Format::kId != id) return;
    found = true;
    visit(format);
  });
  return found;
}

}  // namespace kernlet
