// Writes the little JSON that the core needs. Every value is already JSON text.
#pragma once

#include <initializer_list>
#include <utility>

#include "core/base/text.hpp"

namespace kernlet {

inline std::string json_string_or_null(std::string_view text) { return text.empty() ? "null" : json_string(text); }
inline std::string json_string_or_null(const char* text) {
  return text == nullptr ? "null" : json_string_or_null(std::string_view(text));
}

inline std::string json_array(const std::vector<std::string>& values) { return "[" + join(values, ", ") + "]"; }

inline std::string json_object(std::initializer_list<std::pair<const char*, std::string>> members) {
  std::vector<std::string> fields;
  for (const auto& [key, value] : members) fields.push_back(json_string(key) + ": " + value);
  return "{" + join(fields, ", ") + "}";
}

}  // namespace kernlet
