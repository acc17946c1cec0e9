// What an output holds where a fault in the data has spoiled it, so that nobody takes it for a result.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

constexpr int kPoisonedI32 = -0x7FFFFFFF - 1;

// Stores NaN, or the lowest integer. `dtype` is the C API's number for a type of whole bytes: its kind is in byte 0,
// and its bits are in byte 1.
KL_PORTABLE void store_poison(void* data, int dtype, i64 index) {
  const int bits = dtype >> 8 & 0xFF;
  const int kind = dtype & 0xFF;
  const u64 sign = u64{1} << (bits - 1);
  const u64 poison = kind == 0 ? sign : (kind == 1 ? 0 : sign - 1);
  if (bits == 8) static_cast<u8*>(data)[index] = static_cast<u8>(poison);
  if (bits == 16) static_cast<u16*>(data)[index] = static_cast<u16>(poison);
  if (bits == 32) static_cast<u32*>(data)[index] = static_cast<u32>(poison);
  if (bits == 64) static_cast<u64*>(data)[index] = poison;
}

}  // namespace kernlet
