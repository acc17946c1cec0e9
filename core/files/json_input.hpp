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

}  // namespace kernlet::files
