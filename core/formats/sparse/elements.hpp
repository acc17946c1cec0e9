// Matrices of any type of number, as the sparse operations read and write them.
#pragma once

#include "core/formats/floats.hpp"
#include "core/formats/poison.hpp"

namespace kernlet::sparse {

// A dtype is the C API's number: its kind is in byte 0, its bits are in byte 1, and its one lane is in byte 2.
KL_PORTABLE constexpr int integer_type(int bits, bool is_signed) { return 0x10000 | bits << 8 | (is_signed ? 0 : 1); }
KL_PORTABLE constexpr int bits_in(int dtype) { return dtype >> 8 & 0xFF; }
KL_PORTABLE constexpr bool is_integer(int dtype) { return (dtype & 0xFF) <= 1; }
KL_PORTABLE constexpr bool is_signed(int dtype) { return (dtype & 0xFF) == 0; }
KL_PORTABLE constexpr i64 bytes_for(int dtype, i64 count) { return (count * bits_in(dtype) + 7) >> 3; }
constexpr int kI32 = integer_type(32, true);
constexpr int kF64 = 0x14002;

// Loads an integer of 4, 8 or 16 bits. Of two in a byte, the first is in the low half.
KL_PORTABLE int load_integer(const u8* line, int dtype, i64 index) {
  const int bits = bits_in(dtype);
  const u32 code = bits == 16  ? reinterpret_cast<const u16*>(line)[index]
                   : bits == 8 ? line[index]
                               : line[index >> 1] >> (index & 1) * 4 & 15;
  const u32 sign = is_signed(dtype) ? 1U << (bits - 1) : 0;
  return static_cast<int>((code ^ sign) - sign);
}

// An accumulator is i64 or int for integers, double for f64, and float for the other types.
template <class Sum>
constexpr bool kIsExact = Sum{1} / 2 == 0;

template <class Sum>
KL_PORTABLE Sum load_operand(const u8* line, int dtype, i64 index) {
  if constexpr (kIsExact<Sum>) {
    return load_integer(line, dtype, index);
  } else if constexpr (sizeof(Sum) == 8) {
    return reinterpret_cast<const double*>(line)[index];
  } else {
    return is_integer(dtype) ? static_cast<float>(load_integer(line, dtype, index)) : load_float(line, dtype, index);
  }
}

// Returns false if an integer overflows, and stores poison for it. Integer outputs take no factor.
template <class Sum>
KL_PORTABLE bool store_sum(u8* line, int dtype, i64 index, Sum sum, double factor) {
  if constexpr (kIsExact<Sum>) {
    if (dtype == kI32) {
      const bool fits = static_cast<int>(sum) == sum;
      reinterpret_cast<int*>(line)[index] = fits ? static_cast<int>(sum) : kPoisonedI32;
      return fits;
    }
    if (is_integer(dtype)) return (reinterpret_cast<i64*>(line)[index] = sum) == sum;
  }
  if constexpr (!kIsExact<Sum> && sizeof(Sum) == 8) {
    reinterpret_cast<double*>(line)[index] = sum * factor;
  } else {
    store_float(line, dtype, index, static_cast<float>(sum) * static_cast<float>(factor));
  }
  return true;
}

// Matrices whose lines are their rows, or else their columns. Each line starts on a byte.
struct Matrices {
  u8* data;
  i64 pitch;
  i64 batch_pitch;  // 0 if one matrix serves the whole batch.
  int dtype;
  bool by_columns;

  [[nodiscard]] KL_PORTABLE u8* line(i64 batch, i64 index) const { return data + batch * batch_pitch + index * pitch; }

  template <class Sum>
  [[nodiscard]] KL_PORTABLE Sum at(i64 batch, i64 row, i64 column) const {
    return load_operand<Sum>(line(batch, by_columns ? column : row), dtype, by_columns ? row : column);
  }
};

struct Scales {
  float* values;  // Null if there are none.
  i64 batch_stride;

  [[nodiscard]] KL_PORTABLE float at(i64 batch, i64 index) const {
    return values != nullptr ? values[batch * batch_stride + index] : 1.0F;
  }
};

}  // namespace kernlet::sparse
