// Where a sub-block's search starts, and which of the scales that its format can store it then tries.
#pragma once

#include "core/formats/search/lines.hpp"
#include "core/formats/search/stored.hpp"

namespace kernlet::search {

struct Span {
  float lowest;
  float highest;
};

KL_PORTABLE float magnitude_of(float value) { return float_from_bits(magnitude_bits(value)); }
KL_PORTABLE float clamped(float value, float lowest, float highest) { return lesser(greater(value, lowest), highest); }
KL_PORTABLE int line_count_of(const Scheme& s) { return s.book.grid_points > 0 ? kLines / 2 : kLines; }

// Values are searched in units of their block's largest. A scale within these bounds keeps the sums finite.
KL_PORTABLE float usable_scale(float scale) {
  return magnitude_of(scale) < 0x1p-40F ? 0x1p-40F : clamped(scale, -0x1p40F, 0x1p40F);
}

KL_PORTABLE Line line_of(const Scheme& s, const Scale& stored, float inverse_unit) {
  const float scale = usable_scale(rounded_product(scale_of(s, stored), inverse_unit));
  if (s.zeros == Zeros::kNone || s.zeros == Zeros::kInteger) return {scale, static_cast<float>(stored.minimum)};
  return {scale, rounded_product(-offset_of(s, stored), inverse_unit) / scale};
}

KL_PORTABLE void start_lines(const Scheme& s, const Starts& starts, Span span, Lines& lines) {
  if (s.zeros == Zeros::kNone) {
    const float extreme = -span.lowest > span.highest ? span.lowest : span.highest;
    const float width = usable_scale(s.has_signed_scales ? extreme : magnitude_of(extreme));
    for (int i = 0; i < kLines; ++i) {
      lines.scales[i] = rounded_product(width, starts.factors[i]);
      lines.zeros[i] = 0;
    }
    return;
  }
  if (s.zeros != Zeros::kFloat) span.lowest = lesser(span.lowest, 0.0F);
  if (s.zeros == Zeros::kInteger) span.highest = greater(span.highest, 0.0F);
  const float width = usable_scale(greater(span.highest - span.lowest, magnitude_of(span.lowest) / 1024));
  const float least_zero = s.zeros == Zeros::kFloat ? -kLargestFloat : 0;
  for (int i = 0; i < kLines; ++i) {
    lines.scales[i] = rounded_product(width, starts.factors[i]);
    lines.zeros[i] = greater(-span.lowest / lines.scales[i] - starts.margins[i], least_zero);
  }
  if (s.zeros != Zeros::kInteger) return;
  for (float& zero : lines.zeros) zero = static_cast<float>(nearest_integer(lesser(zero, s.book.highest)));
}

// The nearest finite number of the type. Where those are far apart, the next one outwards.
KL_PORTABLE float storable(int dtype, float exact) {
  if (dtype == F32::kDtype) return scale_of_block(lesser(magnitude_bits(exact), bits_of(kLargestFloat)));
  if (dtype == Bf16::kDtype) return Bf16::from(clamped(exact, -0x1p127F, 0x1p127F)).widen();
  F16 half = F16::from(clamped(exact, -kLargestHalf, kLargestHalf));
  const float wanted = magnitude_of(exact);
  if (wanted < 0x1p-14F && wanted > 0x1p-32F && magnitude_of(half.widen()) < wanted) ++half.bits;
  return half.widen();
}
KL_PORTABLE float storable_scale(const Scheme& s, float exact) {
  const float stored = storable(s.scale_dtype, exact);
  return s.scale_dtype == F32::kDtype && exact < 0 ? -stored : stored;
}

// A line of a block with one scale, as it can be stored.
KL_PORTABLE Scale stored_line(const Scheme& s, const Line& line, float unit) {
  const float scale = rounded_product(line.scale, unit);
  if (s.zeros != Zeros::kFloat) return {.d = storable_scale(s, scale), .minimum = static_cast<int>(line.zero)};
  return {storable_scale(s, scale), storable(F16::kDtype, -rounded_product(line.zero, scale))};
}

// The d and dmin of a super-block, with which the largest scale and minimum of its lines take the last multiple.
KL_PORTABLE Scale super_scale(const Scheme& s, const Line* lines, int count, float unit) {
  float scale = 0;
  float minimum = 0;
  KL_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    if (magnitude_of(lines[i].scale) > magnitude_of(scale)) scale = lines[i].scale;
    minimum = greater(minimum, rounded_product(lines[i].scale, lines[i].zero));
  }
  const float last = scale_of(s, {.d = 1, .multiple = s.has_signed_scales ? s.lowest_multiple : s.highest_multiple});
  return {storable(F16::kDtype, rounded_product(scale, unit) / last),
          storable(F16::kDtype, rounded_product(minimum, unit) / magnitude_of(last))};
}

// The multiples just below a line's scale and minimum.
KL_PORTABLE Scale multiples_below(const Scheme& s, Scale block, const Line& line, float unit) {
  const float scale = rounded_product(line.scale, unit);
  const auto below = [](float value, float d) {
    return d != 0 ? nearest_integer(clamped(value / d, -999, 999) - 0.5F) : 0;
  };
  if (s.scales == Scales::kE8m0) {
    block.multiple = static_cast<int>(bits_of(scale) >> 23);
  } else if (s.scales == Scales::kE4m3) {
    block.multiple = static_cast<int>(E4m3::encode(scale / block.d));
  } else if (s.scales == Scales::kOddMultiple) {
    block.multiple = (below(scale, rounded_product(block.d, s.odd_unit)) - 1) / 2;
  } else {
    block.multiple = below(scale, block.d);
    block.minimum = below(rounded_product(scale, line.zero), block.dmin);
  }
  return block;
}

// Candidate `line` around those: with minimums a 4 x 4 grid, and with signed multiples eight of each sign.
KL_PORTABLE Scale neighbour_of(const Scheme& s, Scale scale, int line) {
  if (s.zeros == Zeros::kMultiple) {
    scale.multiple += line / 4 - 1;
    scale.minimum = lesser(greater(scale.minimum + line % 4 - 1, 0), s.highest_multiple);
  } else if (s.has_signed_scales) {
    scale.multiple = (line < kLines / 2 ? scale.multiple : -scale.multiple - 1) + line % (kLines / 2) - 3;
  } else {
    scale.multiple += line - (line_count_of(s) / 2 - 1);
  }
  scale.multiple = lesser(greater(scale.multiple, s.lowest_multiple), s.highest_multiple);
  return scale;
}

// Lowers a scale until no code decodes to more than the ceiling.
KL_PORTABLE Scale held_under(const Scheme& s, Scale stored, float ceiling) {
  for (;;) {
    const float scale = scale_of(s, stored);
    const auto exceeds = [&](float level) {
      if (s.zeros == Zeros::kInteger) level -= static_cast<float>(stored.minimum);
      const float offset = s.zeros == Zeros::kInteger ? 0 : offset_of(s, stored);
      return magnitude_of(rounded_product(scale, level) + offset) > ceiling;
    };
    if (s.zeros == Zeros::kMultiple && exceeds(0)) {
      --stored.minimum;
    } else if (!exceeds(s.book.lowest) && !exceeds(s.book.highest)) {  // NOLINT(bugprone-branch-clone)
      return stored;
    } else if (s.scales == Scales::kFloat) {
      stored.d = storable_scale(s, rounded_product(stored.d, 1 - 0x1p-7F));
    } else if (stored.multiple == 0) {
      return stored;
    } else {
      stored.multiple += stored.multiple > 0 ? -1 : 1;
    }
  }
}

}  // namespace kernlet::search
