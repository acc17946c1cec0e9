// The rules that an add-on's declarations must keep.
#pragma once

#include <kernlet/plugin.h>

#include <string>

namespace kernlet {

constexpr uint32_t kEveryAxis = (1U << KL_MAX_AXES) - 1;
constexpr uint32_t kMostDeclaredOperands = 32;  // As many as `in_place` has bits.

// Throws what is wrong with them, for the add-on's author.
void check_declarations(const std::string& path, const kl_addon& addon);

// The message for a cause that is not the core's, from the add-ons that have passed that check.
std::string text_of_addon_fault(int32_t cause, uint64_t index);

}  // namespace kernlet
