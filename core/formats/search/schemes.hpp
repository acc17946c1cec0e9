// The scheme of each format that can be searched. Only host code includes this.
#pragma once

#include "core/formats/formats.hpp"
#include "core/formats/search/scheme.hpp"

namespace kernlet::search {

using SearchedFormats = FormatList<Nf4, Fp4, Grouped<2>, Grouped<3>, Grouped<4>, Grouped<8>, Mxfp4, Nvfp4, gguf::Q40,
                                   gguf::Q41, gguf::Q50, gguf::Q51, gguf::Q80, gguf::Q2K, gguf::Q3K, gguf::Q4K,
                                   gguf::Q5K, gguf::Q6K, gguf::Iq4Nl, gguf::Iq4Xs, gguf::Iq3Xxs, gguf::Iq3S>;

constexpr bool is_searched(int format) { return (SearchedFormats::kMask >> format & 1) != 0; }

constexpr Codebook integers(int lowest, int highest) {
  return {.lowest = static_cast<float>(lowest), .highest = static_cast<float>(highest)};
}

// `by_code` gives each code's level. Of two zeros, the first is used.
constexpr Codebook table_of(const Levels& by_code, float factor = 1) {
  Codebook book{.has_table = true};
  for (int code = 15; code >= 0; --code) {
    int below = 0;
    int equal = 0;
    for (const float other : by_code.of) {
      below += other < by_code.of[code] ? 1 : 0;
      equal += other == by_code.of[code] ? 1 : 0;
    }
    for (int rank = below; rank < below + equal; ++rank) {
      book.levels[rank] = by_code.of[code] * factor;
      book.codes[rank] = static_cast<u8>(code);
    }
  }
  for (int rank = 0; rank < 15; ++rank) book.thresholds[rank] = (book.levels[rank] + book.levels[rank + 1]) / 2;
  book.lowest = book.levels[0];
  book.highest = book.levels[15];
  return book;
}

inline void describe_nibbles(const Codebook& book, Scales scales, int highest_multiple, Scheme& s) {
  s.book = book;
  s.layout = Layout::kNibbles;
  s.scales = scales;
  s.scale_dtype = F32::kDtype;
  s.highest_multiple = highest_multiple;
  s.codes = {{0, 4}};
}

inline void describe_grouped(int bits, const Weights& w, Scheme& s) {
  const int middle = w.has(kZeroPoints) ? 0 : 1 << (bits - 1);
  s.book = integers(-middle, (1 << bits) - 1 - middle);
  s.layout = Layout::kGrouped;
  s.zeros = w.has(kZeroPoints) ? Zeros::kInteger : Zeros::kNone;
  s.scale_dtype = w.scale_dtype;
  s.codes = {{0, static_cast<u8>(bits)}, {}, middle};
}

// The sub-blocks of a super-block. A format with signed codes has signed multiples.
inline void describe_multiples(int sub_block, int bits, Scheme& s) {
  const int middle = s.book.lowest < 0 && s.book.grid_points == 0 ? 1 << (bits - 1) : 0;
  s.scales = s.book.grid_points == 0 ? Scales::kMultiple : Scales::kOddMultiple;
  s.sub_block = sub_block;
  s.lowest_multiple = -middle;
  s.highest_multiple = (1 << bits) - 1 - middle;
  s.multiples.bias = bits == 8 ? 0 : middle;
}

template <class Format>
void describe(const Weights& w, Scheme& s) {
  using namespace gguf;
  constexpr int kId = Format::kId;
  static constexpr Codebook kIq4 = table_of(iq4_levels());
  s.limit = Format::limit(w);
  if constexpr (requires { Format::kBlockBytes; }) {
    s.block_bytes = Format::kBlockBytes;
    s.d_at = Format::kDAt;
  }
  if constexpr (kId == Nf4::kId || kId == Fp4::kId) {
    static constexpr Codebook kBook = table_of(Format::levels());
    describe_nibbles(kBook, Scales::kFloat, 0, s);
  } else if constexpr (kId == kernlet::Mxfp4::kId || kId == kernlet::Nvfp4::kId) {
    static constexpr Codebook kBook = table_of(doubled_e2m1(), 0.5F);
    constexpr bool kIsMx = kId == kernlet::Mxfp4::kId;
    describe_nibbles(kBook, kIsMx ? Scales::kE8m0 : Scales::kE4m3, kIsMx ? 254 : 0x7E, s);
  } else if constexpr (Format::kRules.has_scale_dtype) {
    describe_grouped(Format::kCodeBits, w, s);
  } else if constexpr (requires { Format::kMAt; }) {
    s.book = integers(-Format::kZero, Format::kLargestCode - Format::kZero);
    s.zeros = Format::kZero == 0 ? Zeros::kFloat : Zeros::kNone;
    s.dmin_at = Format::kMAt;
    s.codes = {{Format::kCodesAt, 4, 4}, {Format::kHighAt, Format::kLargestCode / 16}, Format::kZero};
  } else if constexpr (kId == Q80::kId) {
    s.book = integers(-127, 127);
    s.codes = {{Q80::kCodesAt, 8}};
  } else if constexpr (kId == Q2K::kId) {
    s.book = integers(0, 3);
    s.codes = {{Q2K::kCodesAt, 2, 5}};
    s.multiples = {{Q2K::kScalesAt, 8}};
    describe_multiples(kHalfRun, 4, s);
  } else if constexpr (kId == Q3K::kId) {
    s.book = integers(-4, 3);
    s.codes = {{Q3K::kLowAt, 2, 5}, {Q3K::kHighAt, 1, 5}, 4};
    s.multiples = {{Q3K::kScalesLowAt, 4, 3}, {Q3K::kScalesHighAt, 2, 2}};
    describe_multiples(kHalfRun, 6, s);
  } else if constexpr (kId == Q4K::kId || kId == Q5K::kId) {
    s.book = integers(0, Format::kLargestCode);
    s.codes = {{Format::kLowAt, 4, 5}, {Format::kHighAt, Format::kLargestCode / 16, 5}};
    describe_multiples(kRunLength, 6, s);
  } else if constexpr (kId == Q6K::kId) {
    s.book = integers(-Q6K::kZero, Q6K::kZero - 1);
    s.codes = {{Q6K::kLowAt, 4, 6}, {Q6K::kHighAt, 2, 5}, Q6K::kZero};
    s.multiples = {{Q6K::kScalesAt, 8}};
    describe_multiples(kHalfRun, 8, s);
  } else if constexpr (kId == Iq4Nl::kId) {
    s.book = kIq4;
    s.codes = {{Iq4Nl::kCodesAt, 4, 4}};
  } else if constexpr (kId == Iq4Xs::kId) {
    s.book = kIq4;
    s.codes = {{Iq4Xs::kCodesAt, 4, 4}};
    s.multiples = {{Iq4Xs::kScalesLowAt, 4}, {Iq4Xs::kScalesHighAt, 2}};
    describe_multiples(kRunLength, 6, s);
  } else if constexpr (kId == Iq3Xxs::kId) {
    s.book = {.lowest = -62, .highest = 62, .grid_points = 256, .has_parity = true};
    s.codes = {{Iq3Xxs::kIndicesAt, 8}};
    s.multiples = {{Iq3Xxs::kSignsAt, 4}};
    s.signs_at = Iq3Xxs::kSignsAt;
    s.odd_unit = 0.25F;
    describe_multiples(kRunLength, 4, s);
  } else {
    static_assert(kId == Iq3S::kId, "the format has no scheme");
    s.book = {.lowest = -15, .highest = 15, .grid_points = 512};
    s.codes = {{Iq3S::kLowAt, 8}, {Iq3S::kHighAt, 1}};
    s.multiples = {{Iq3S::kScalesAt, 4}};
    s.signs_at = Iq3S::kSignsAt;
    describe_multiples(kRunLength, 4, s);
  }
  if constexpr (requires { Format::kDminAt; }) {
    s.zeros = Zeros::kMultiple;
    s.dmin_at = Format::kDminAt;
  }
}

// The format must be one of SearchedFormats.
inline Scheme scheme_of(const Weights& w) {
  Scheme s;
  SearchedFormats::for_each([&]<class Format>(Format) {
    if (Format::kId == w.format) describe<Format>(w, s);
  });
  // A negative scale takes the largest magnitude to the side that reaches further. NF4's scale is a magnitude.
  s.has_signed_scales = s.zeros == Zeros::kNone && s.book.lowest < -s.book.highest;
  return s;
}

// These numbers gave the least divergence on real models. Without importance, clipping the largest weights costs more
// than its squared error says.
inline Starts starts_for(const Scheme& s, bool has_importance) {
  Starts starts{.factors = {}, .margins = {}, .passes = has_importance ? 2 : 1, .emphasis = has_importance ? 0 : 0.35F};
  const bool is_grid = s.book.grid_points > 0;
  const float steps = s.book.has_table || is_grid ? 8 : (s.book.highest - s.book.lowest + 1) / 2;
  const float inside = lesser(1 + steps / 16, steps / 3);
  const float outside = has_importance ? 2.5F : 1.2F;
  // With signed scales, most lines take the extreme to the side that reaches further.
  const int far_lines = s.has_signed_scales ? 10 : (is_grid ? kLines / 2 : kLines);
  for (int line = 0; line < kLines; ++line) {
    const bool is_far = line < far_lines;
    const float share = static_cast<float>(is_far ? line : line - far_lines) /
                        static_cast<float>((is_far ? far_lines : kLines - far_lines) - 1);
    const float last = s.has_signed_scales && is_far ? s.book.lowest : s.book.highest;
    starts.factors[line] = 1 / (last * (1 + (share * (inside + outside) - inside) / steps));
    if (s.zeros == Zeros::kNone) continue;
    // The lines are a 4 x 4 grid of margins at the two ends.
    const auto margin = [&](int index) {
      return (static_cast<float>(index) - (s.zeros == Zeros::kInteger ? 1 : 1.5F)) / 2;
    };
    starts.margins[line] = margin(line / 4);
    starts.factors[line] = 1 / (s.book.highest + margin(line / 4) + margin(line % 4));
  }
  if (is_grid) starts.passes = 1;
  return starts;
}

}  // namespace kernlet::search
