// NVRTC, opened at run time and set for one GPU.
#pragma once

#include "plugins/host/code.hpp"
#include "plugins/jit/platform.hpp"

namespace kernlet::plugin::jit {

class Compiler {
 public:
  // Throws, with what it tried, if there is none that serves the host's GPU and driver.
  explicit Compiler(const kl_host& host);

  // A file name that differs whenever the code for one source would.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  // A cubin, or PTX for a GPU that is newer than the compiler. Thread-safe.
  [[nodiscard]] std::string compile(const std::string& source, std::span<const EmbeddedFile> headers) const;

 private:
  // Why the library is of no use. Empty if it is.
  std::string open(const fs::path& path, const kl_host& host);
  template <class... Args>
  int call(const char* name, Args... arguments) const;

  void* library_ = nullptr;
  fs::path file_;
  std::string target_;
  std::string identity_;
  bool has_own_cache_ = false;  // It would keep a second copy of everything.
};

}  // namespace kernlet::plugin::jit
