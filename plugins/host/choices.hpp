// The kernels that were chosen for the latest kinds of job. Choosing takes longer than all the rest of a small call.
#pragma once

#include <array>
#include <map>
#include <mutex>

#include "core/formats/numbers.hpp"

namespace kernlet::plugin {

class Choices {
 public:
  // All that the choice depends on.
  using Key = std::array<i64, 32>;

  template <class Choose>
  u32 recall(const Key& key, const Choose& choose) {
    const std::lock_guard lock(mutex_);
    if (const auto known = kernels_.find(key); known != kernels_.end()) return known->second;
    const u32 kernel = choose();
    if (kernels_.size() == kMost) kernels_.clear();
    return kernels_[key] = kernel;
  }

 private:
  static constexpr size_t kMost = 1024;

  std::mutex mutex_;
  std::map<Key, u32> kernels_;
};

}  // namespace kernlet::plugin
