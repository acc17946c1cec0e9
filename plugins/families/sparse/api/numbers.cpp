#include "plugins/families/sparse/api/numbers.hpp"

#include <cmath>
#include <cstring>

#include "plugins/families/sparse/api/arguments.hpp"

namespace kernlet {

void require_number(const char* name, int32_t dtype) {
  require_type(name, dtype,
               {KL_F16, KL_BF16, KL_F32, KL_F64, KL_I4, KL_U4, KL_I8, KL_U8, KL_I16, KL_U16, KL_I32, KL_U32, KL_I64,
                KL_U64, KL_BOOL});
}

double highest_of(int32_t dtype) {
  const int bits = dtype == KL_BOOL ? 1 : sparse::bits_in(dtype) - (sparse::is_signed(dtype) ? 1 : 0);
  return std::ldexp(1.0, std::min(bits, 53)) - 1;
}

double lowest_of(int32_t dtype) {
  return !sparse::is_signed(dtype) ? 0 : -highest_of(dtype) - (dtype == KL_I64 ? 0 : 1);
}

double load_number(const u8* line, int32_t dtype, int64_t index) {
  const auto as = [&]<class T>(T) { return static_cast<double>(reinterpret_cast<const T*>(line)[index]); };
  switch (dtype) {
    case KL_BOOL: return line[index] != 0 ? 1 : 0;
    case KL_I32: return as(int32_t{});
    case KL_U32: return as(uint32_t{});
    case KL_I64: return as(int64_t{});
    case KL_U64: return as(uint64_t{});
    case KL_F64: return as(double{});
    default:
      return is_float_dtype(dtype) ? load_float(line, dtype, index)
                                   : static_cast<float>(sparse::load_integer(line, dtype, index));
  }
}

bool store_number(u8* line, int32_t dtype, int64_t index, double value) {
  if (dtype == KL_F64) {
    reinterpret_cast<double*>(line)[index] = value;
    return true;
  }
  if (is_float_dtype(dtype)) {
    store_float(line, dtype, index, static_cast<float>(value));
    return !std::isfinite(value) || is_finite(load_float(line, dtype, index));
  }
  if (value != std::trunc(value) || value < lowest_of(dtype) || value > highest_of(dtype)) return false;
  const auto integer = static_cast<int64_t>(value);
  if (sparse::bits_in(dtype) == 4) {
    const auto shift = index % 2 * 4;
    line[index / 2] = static_cast<u8>((line[index / 2] & ~(15 << shift)) | (integer & 15) << shift);
  } else {
    std::memcpy(line + index * element_bytes(dtype), &integer, element_bytes(dtype));
  }
  return true;
}

}  // namespace kernlet
