// The device memory that the library holds for scratch and staging, kept within the context's limit.
//
// It is a stream-ordered cache of whole allocations. The driver's own pools reserve in steps too large for a small
// limit, and not every device has them.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>

#include "core/runtime/device.hpp"

namespace kernlet {

class MemoryPool {
 public:
  struct Block {
    Allocation memory;
    Event returned;  // Recorded on `stream` after the last work that used the block.
    int64_t bytes = 0;
    void* stream = nullptr;
    bool leased = false;
  };

  struct GiveBack {
    MemoryPool* pool;
    void operator()(Block* block) const noexcept { pool->give_back(*block); }
  };
  // For work on the stream that it was acquired for. Ends inside a DeviceScope.
  using Lease = std::unique_ptr<Block, GiveBack>;

  // What a request may wait for other threads' leases to end for. A thread that holds one must not wait.
  enum class Wait : uint8_t { kNever, kForLimit, kForLimitOrDevice };

  struct Usage {
    int64_t current = 0;
    int64_t peak = 0;
  };

  // With no limit, it follows what is free on the device.
  MemoryPool(Device& device, std::optional<int64_t> limit) : device_(device), limit_(limit) {}

  [[nodiscard]] std::optional<int64_t> limit() const { return limit_; }
  // As much of `wanted` as one lease can have, beside the bytes that its caller holds.
  int64_t room_for(int64_t wanted, int64_t held = 0);
  // A limit under which one lease can have this much.
  static int64_t limit_for(int64_t bytes);

  // Throws KL_NO_MEMORY if the limit or the device has no room. A caller that will ask for more `leaves_room`, and
  // gets no block that is much larger than it needs.
  Lease acquire(int64_t bytes, void* stream, Wait wait, bool leaves_room = false);

  [[nodiscard]] Usage usage();
  // Frees what no call is using, and restarts the peak.
  void trim();

 private:
  Block* find_idle(int64_t bytes, int64_t most, void* stream, bool without_waiting);
  Block* grow(int64_t bytes);
  void free_idle_below(int64_t bytes) noexcept;
  void give_back(Block& block) noexcept;

  Device& device_;
  std::optional<int64_t> limit_;
  std::mutex turnstile_;  // Held by a waiting request, so that later ones cannot starve it.
  std::mutex mutex_;
  std::condition_variable lease_ended_;
  std::list<Block> blocks_;
  Usage usage_;
};

}  // namespace kernlet
