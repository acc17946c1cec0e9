// Device code that NVRTC makes from the embedded sources. A call waits for its own kernel alone, and a warm-up compiles
// whole modules side by side.
#pragma once

#include <atomic>

#include "plugins/jit/cache.hpp"
#include "plugins/jit/compiler.hpp"

namespace kernlet::plugin {

class JitCode final : public Code {
 public:
  JitCode(const Contents& contents, const kl_host& host);

  [[nodiscard]] const Recipe& recipe() const override { return recipe_; }
  const void* image_for(const KernelInfo& kernel) override;
  void prepare(std::span<const KernelInfo* const> kernels) override;

 private:
  // A unit is a module or a kernel. The first gives null if it has yet to be compiled.
  const void* find(const std::string& unit);
  const void* compile(const std::string& module, const std::string& unit);

  const Contents& contents_;
  const kl_host& host_;
  const Recipe& recipe_;
  jit::Compiler compiler_;
  jit::Cache cache_;
  std::atomic<bool> has_warned_ = false;
};

}  // namespace kernlet::plugin
