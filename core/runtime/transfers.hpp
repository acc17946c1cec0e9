// Copies between host memory and packed device memory at the speed of the link.
//
// The link reads only pinned memory. The driver copies ordinary memory through a buffer of its own on one thread, so
// large copies go through a ring of our pinned buffers instead, filled and emptied by the thread pool.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "core/runtime/device.hpp"

namespace kernlet {

// One direction, for one call at a time. The host's side of a download is complete only after `finish`.
class Transfers {
 public:
  Transfers(Device& device, uint32_t threads) : device_(device), threads_(threads) {}

  void upload(const Region& host, void* device_data, void* stream);
  void download(void* device_data, const Region& host, void* stream);
  void finish();
  // After the streams have been drained: forgets unfinished downloads, and any refusal to pin.
  void reset() noexcept;

  [[nodiscard]] int64_t pinned_bytes() const;

 private:
  // A run of a region's bytes, counted as if it were packed.
  struct Part {
    Region region;
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  struct Buffer {
    Allocation memory;
    Event copied;
    Part to_empty;
  };

  enum class Direction : uint8_t { kIntoBuffer, kOutOfBuffer };

  bool uses_ring(const Region& host);
  Buffer& next_buffer();
  void copy_part(const Part& part, void* buffer, Direction direction) const;

  Device& device_;
  uint32_t threads_;
  std::vector<Buffer> ring_;
  size_t next_ = 0;
  bool pinning_refused_ = false;
};

// What one staged call needs besides device memory. A context keeps them for the next.
struct Lane {
  Lane(Device& device, uint32_t threads) : up(device, threads), down(device, threads) {}

  Transfers up;
  Transfers down;
  // Made when a call first has several pieces.
  Stream up_stream;
  Stream down_stream;
  Event handover;
  std::array<Event, 2> piece_done;
};

class Lanes {
 public:
  Lanes(Device& device, uint32_t threads) : device_(device), threads_(threads) {}

  std::unique_ptr<Lane> take();
  void give_back(std::unique_ptr<Lane> lane) noexcept;
  void trim();
  // Of the lanes that no call is using.
  [[nodiscard]] int64_t pinned_bytes();

 private:
  Device& device_;
  uint32_t threads_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_;
};

}  // namespace kernlet
