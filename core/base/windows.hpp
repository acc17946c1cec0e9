// For the files that call Windows themselves.
#pragma once

#include <windows.h>

#include <string>

namespace kernlet::system {

// Between UTF-8 and UTF-16.
std::wstring wide(std::string_view text);
std::string narrow(std::wstring_view text);

// Sets errno if a call has failed.
bool succeeded(BOOL result);

}  // namespace kernlet::system
