// Where a plugin's device code comes from: images that were built with it, or a compiler.
#pragma once

#include <kernlet/plugin.h>

#include <algorithm>
#include <memory>
#include <string>

#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

// What host code throws. The plugin's boundary turns it into a status and a message.
struct Failure {
  kl_status status;
  std::string message;
};

// A module's fatbin in xz, or a source's text by its path. A zero follows each.
struct EmbeddedFile {
  const char* name;
  const char* bytes;
  size_t size;
};

// What the build put into a plugin.
struct Contents {
  const char* record;
  std::span<const Recipe> recipes;
  std::span<const EmbeddedFile> files;
};

// Every function of a Code is thread-safe.
class Code {
 public:
  virtual ~Code() = default;

  [[nodiscard]] virtual const Recipe& recipe() const = 0;
  // An image that holds the kernel, and lasts as long as the process.
  virtual const void* image_for(const KernelInfo& kernel) = 0;
  // Says that all of these kernels will be asked for.
  virtual void prepare(std::span<const KernelInfo* const> /*kernels*/) {}
};

class BuiltCode final : public Code {
 public:
  BuiltCode(const Contents& contents, const kl_host& /*host*/) : contents_(contents) {}

  [[nodiscard]] const Recipe& recipe() const override { return contents_.recipes.front(); }
  const void* image_for(const KernelInfo& kernel) override;

 private:
  const Contents& contents_;
};

// Each plugin's generated source defines it.
std::unique_ptr<Code> code_for(const kl_host& host);

}  // namespace kernlet::plugin
