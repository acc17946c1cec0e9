// JSON from files that may be damaged or hostile.
#pragma once

#include <nlohmann/json.hpp>

#include "core/base/tensors.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::files {

void refuse_large_json(const MappedFile& file, const std::string& what, std::string_view text);

// Refuses, as `what`, text that is not an object, passes a limit or repeats a key. It may start with a BOM.
nlohmann::json parse_object(const MappedFile& file, const std::string& what, std::string_view text);

// A member that is an array of sizes. Nothing if it is absent or anything else.
std::optional<Shape> sizes_in(const nlohmann::json& object, const char* key);

// Empty if the member is absent or not a string.
std::string string_in(const nlohmann::json& object, const char* key);

// Nothing if it is absent or null. A setting of another type would be misread, so it is refused.
template <class T>
std::optional<T> setting(const MappedFile& file, const nlohmann::json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) return std::nullopt;
  constexpr bool kIsText = std::is_same_v<T, std::string>;
  constexpr bool kIsFlag = std::is_same_v<T, bool>;
  if (kIsText ? !found->is_string() : (kIsFlag ? !found->is_boolean() : !found->is_number_integer())) {
    file.refuse("its \"{}\" is {}; expected {}", key, found->dump(-1, ' ', true).substr(0, 40),
                kIsText ? "a string" : (kIsFlag ? "true or false" : "a whole number"));
  }
  return found->get<T>();
}

}  // namespace kernlet::files
