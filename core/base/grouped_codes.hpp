// For code that packs the grouped formats, and may not see core/formats.
#pragma once

#include <cstdint>

#include "core/formats/grouped.hpp"

namespace kernlet {

// Where in a row the code of a stored column starts. `bits` is 4 or 8.
constexpr int64_t grouped_code_bit(int bits, int64_t column) {
  return bits * (bits == 4 ? Grouped<4>::slot_of(column) : Grouped<8>::slot_of(column));
}

}  // namespace kernlet
