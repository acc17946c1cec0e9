// Cuts scalars into signed digits, for Pippenger's buckets.
//
// A scalar is any number below 2^256, and is not reduced, since a point may be outside the subgroup. With the sign it
// has 257 bits. Those are shared out among the copies of a prepared point, and each copy's bits are cut into windows.
// The windows at the same place in each copy share a set of buckets.
#pragma once

#include "plugins/addons/msm/kernels/math/natural.hpp"

namespace kernlet::msm {

using Scalar = Natural<256>;
constexpr int kDigitBits = 257;

KL_PORTABLE constexpr int bits_of_each_copy(int copies) { return divide_up(kDigitBits, copies); }

struct Windows {
  int bits;       // Of a window. The last of a copy may have fewer.
  int narrow;     // So many windows at a copy's start have a bit less. That evens out the sizes of the buckets.
  int copy_bits;  // Between two copies that are used.
  int copies;     // That are used.
  int copy_step;  // They are every so many of the table's.
  int sets;
  int usual_sets;    // Those that a reduced scalar has digits in,
  int usual_digits;  // and how many it has.

  // Uses every `step`th copy of a table. A reduced scalar has `usual_bits`, with its sign.
  static KL_PORTABLE constexpr Windows of(int bits, int table_copies, int step, int usual_bits) {
    const int copy_bits = lesser(bits_of_each_copy(table_copies) * step, kDigitBits);
    const int covered = lesser(copy_bits, usual_bits);
    const int usual_sets = divide_up(covered, bits);
    const int narrow = lesser(usual_sets * bits - covered, usual_sets);
    return {bits,       narrow,
            copy_bits,  divide_up(kDigitBits, copy_bits),
            step,       divide_up(copy_bits + narrow, bits),
            usual_sets, divide_up(usual_bits * usual_sets, covered)};
  }

  [[nodiscard]] KL_PORTABLE constexpr int first_bit(int set) const { return set * bits - lesser(set, narrow); }
  // That reduced scalars can reach, in all the sets.
  [[nodiscard]] KL_PORTABLE constexpr double usual_buckets() const { return (usual_sets - narrow / 2.0) * buckets(); }
  [[nodiscard]] KL_PORTABLE constexpr int count() const { return copies * sets; }
  // Of a set. They are for the magnitudes from 1 to this.
  [[nodiscard]] KL_PORTABLE constexpr u32 buckets() const { return 1U << (bits - 1); }

  // Booth's digit, which needs no carry from the window below but its top bit.
  [[nodiscard]] KL_INLINE int digit(const Scalar& scalar, int copy, int set) const {
    const int width = lesser(first_bit(set + 1), copy_bits) - first_bit(set);
    const int below = copy * copy_bits + first_bit(set) - 1;
    const auto limb = [&](int index) { return index < scalar.kLimbs ? scalar[index] : 0; };
    Limb field = scalar[0] << 1;
    if (below >= 0) {
      const int index = below / kLimbBits;
      const int shift = below % kLimbBits;
      field = limb(index) >> shift | limb(index + 1) << 1 << (kLimbBits - 1 - shift);
    }
    const auto own = static_cast<int>(field & ((Limb{2} << width) - 1));
    return (own + 1) / 2 - (own >> width << width);
  }
};

}  // namespace kernlet::msm
