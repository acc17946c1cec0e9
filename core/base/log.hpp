// The process's log.
#pragma once

#include <kernlet/status.h>

#include <string_view>

namespace kernlet {

void log(int32_t level, std::string_view text) noexcept;

// See kl_set_log.
void set_log(const char* level, kl_log_function function, void* user);

}  // namespace kernlet
