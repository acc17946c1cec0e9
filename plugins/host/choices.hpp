// The latest choices, for calls that have no plan. Ranking the kernels takes longer than all the rest of a small call.
#pragma once

#include <kernlet/plugin.h>

#include <array>
#include <map>
#include <mutex>

#include "core/formats/numbers.hpp"

namespace kernlet::plugin {

// Everything that a choice depends on.
class ChoiceKey {
 public:
  template <class... Values>
  void add(Values... values) {
    ((words_.at(length_++) = static_cast<i64>(values)), ...);
  }
  // A choice may depend on an address only through its remainder by 16.
  static i64 offset_of(const void* data) { return static_cast<i64>(reinterpret_cast<uintptr_t>(data) % 16); }
  void add_encoding(const kl_quantized& q) {
    i64 offsets = 0;
    for (const kl_buffer& part : q.parts) offsets = offsets * 16 + offset_of(part.data);
    add(q.format, q.flags, q.block_size, q.block_rows, q.scale_dtype, offsets);
  }

  bool operator<(const ChoiceKey& other) const { return words_ < other.words_; }

 private:
  std::array<i64, 38> words_{};
  size_t length_ = 0;
};

class ChoiceCache {
 public:
  // `choose` fills the choice if the key is new.
  template <class Choose>
  void recall(const ChoiceKey& key, kl_choice& choice, const Choose& choose) {
    const std::lock_guard lock(mutex_);
    if (const auto known = choices_.find(key); known != choices_.end()) {
      choice = known->second;
      return;
    }
    choose();
    if (choices_.size() == kCapacity) choices_.clear();
    choices_.emplace(key, choice);
  }

 private:
  static constexpr size_t kCapacity = 1024;

  std::mutex mutex_;
  std::map<ChoiceKey, kl_choice> choices_;
};

}  // namespace kernlet::plugin
