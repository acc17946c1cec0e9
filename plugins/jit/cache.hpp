// Compiled code on the disk. An entry is its bytes and their checksum, and appears whole, so processes need no lock.
#pragma once

#include <optional>
#include <string>

#include "core/base/paths.hpp"

namespace kernlet::plugin::jit {

class Cache {
 public:
  // In the folder `key` under `setting`, or under the user's own cache if that is empty.
  Cache(const fs::path& setting, const std::string& key);

  [[nodiscard]] const fs::path& folder() const { return folder_; }

  // Nothing if it is absent or damaged.
  [[nodiscard]] std::optional<std::string> read(const std::string& name) const;
  // Why it was not stored. Empty if it was.
  [[nodiscard]] std::string write(const std::string& name, const std::string& bytes) const;

 private:
  [[nodiscard]] std::string problem() const;

  fs::path folder_;
};

}  // namespace kernlet::plugin::jit
