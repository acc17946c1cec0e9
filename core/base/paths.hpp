// Paths are UTF-8 text. std::filesystem would read a plain string in another encoding on Windows, so it gets them only
// through these.
#pragma once

#include <filesystem>
#include <string>

namespace kernlet {

namespace fs = std::filesystem;

inline fs::path path_from(std::string_view text) { return std::u8string(text.begin(), text.end()); }

inline std::string path_text(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

inline std::string path_in(std::string_view folder, std::string_view name) {
  return path_text(path_from(folder) / path_from(name));
}

}  // namespace kernlet
