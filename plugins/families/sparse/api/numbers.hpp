// Elements of any type of number, as the conversions read and write them.
#pragma once

#include <cstdint>

#include "core/formats/sparse/elements.hpp"

namespace kernlet {

void require_number(const char* name, int32_t dtype);

// The integers that the type holds and that a double tells apart. Only for integer types and bool.
double lowest_of(int32_t dtype);
double highest_of(int32_t dtype);

double load_number(const u8* line, int32_t dtype, int64_t index);

// False if an integer type does not hold it exactly, or a floating-point type would make it infinite.
[[nodiscard]] bool store_number(u8* line, int32_t dtype, int64_t index, double value);

}  // namespace kernlet
