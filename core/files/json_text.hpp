// Text on its way into JSON, for code that has no other need of the JSON library.
#pragma once

#include <string>
#include <string_view>

namespace kernlet::files {

bool is_utf8(std::string_view text);

// Control characters are escaped, not spelled out. A byte that is not UTF-8 becomes U+FFFD.
std::string exact_json_string(std::string_view text);

}  // namespace kernlet::files
