// NVRTC, opened at run time and set for one GPU.
#pragma once

#include "core/base/paths.hpp"
#include "plugins/host/code.hpp"

namespace kernlet::plugin::jit {

class Compiler {
 public:
  // Takes the newest that serves the host's GPU and driver. Throws, with what it tried, if there is none.
  explicit Compiler(const kl_host& host);

  // A file name that differs whenever the code for one source would.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  // A cubin, or PTX for a GPU that is newer than the compiler. Thread-safe.
  [[nodiscard]] std::string compile(const std::string& source, std::span<const EmbeddedFile> headers) const;

 private:
  Compiler() = default;
  // Why the library is of no use. Empty if it serves.
  std::string open(const fs::path& path, const kl_host& host);
  template <class... Args>
  int call(const char* name, Args... arguments) const;

  void* library_ = nullptr;
  fs::path file_;
  std::string target_;
  std::string identity_;
  int version_ = 0;  // As the driver's: 12040 is 12.4.
};

}  // namespace kernlet::plugin::jit
