#include "core/runtime/transfers.hpp"

#include <cstring>
#include <utility>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/tensors.hpp"
#include "core/cpu/thread_pool.hpp"

namespace kernlet {
namespace {

constexpr size_t kRingLength = 3;
constexpr int64_t kBufferBytes = 16 << 20;
constexpr int64_t kSmallestForRing = 4 << 20;  // Below this, pinning and waking threads cost more than they save.
constexpr int64_t kMostPlanesToCopy = 16;      // Without the ring, each is a request to the driver.
constexpr int64_t kBytesPerTask = 512 << 10;
constexpr uint32_t kMostThreads = 16;  // More cannot outrun the link.

Region packed_plane(const Region& host, int64_t index, void* packed) {
  return host.plane(0).packed_at(advance(packed, index * host.rows * host.row_bytes));
}

}  // namespace

bool Transfers::uses_ring(const Region& host) {
  if (host.planes() <= kMostPlanesToCopy &&
      (host.bytes() < kSmallestForRing || device_.locate(host.data).kind != Placement::Kind::kUnknown))
    return false;
  try {
    while (ring_.size() < kRingLength && !pinning_refused_) {
      Event copied = make_event(device_);
      ring_.push_back({allocate(device_, Memory::kPinned, kBufferBytes), std::move(copied), {}});
    }
  } catch (const Error& error) {
    if (error.status() == KL_DEVICE_LOST) throw;
    log(KL_LOG_INFO, formatted("going on with less pinned memory: {}", error.what()));
    pinning_refused_ = true;
  }
  return !ring_.empty();
}

Transfers::Buffer& Transfers::next_buffer() {
  next_ = (next_ + 1) % ring_.size();
  Buffer& buffer = ring_[next_];
  device_.wait(buffer.copied.get());
  copy_part(std::exchange(buffer.to_empty, {}), buffer.memory.get(), Direction::kOutOfBuffer);
  return buffer;
}

void Transfers::copy_part(const Part& part, void* buffer, Direction direction) const {
  const Region& region = part.region;
  const int64_t row_bytes = region.is_packed() ? region.bytes() : region.row_bytes;
  cpu::parallel_for(std::min(threads_, kMostThreads), part.bytes, kBytesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end;) {
      const int64_t column = (part.offset + at) % row_bytes;
      const int64_t bytes = std::min(end - at, row_bytes - column);
      const int64_t row = (part.offset + at) / row_bytes;
      void* host = advance(region.plane(row / region.rows).data, row % region.rows * region.pitch + column);
      if (direction == Direction::kIntoBuffer) {
        std::memcpy(advance(buffer, at), host, bytes);
      } else {
        std::memcpy(host, advance(buffer, at), bytes);
      }
      at += bytes;
    }
  });
}

void Transfers::upload(const Region& host, void* device_data, void* stream) {
  if (!uses_ring(host)) {
    for (int64_t i = 0; i < host.planes(); ++i) device_.copy(host.plane(i), packed_plane(host, i, device_data), stream);
    return;
  }
  for (int64_t offset = 0; offset < host.bytes(); offset += kBufferBytes) {
    const Part part{host, offset, std::min(kBufferBytes, host.bytes() - offset)};
    Buffer& buffer = next_buffer();
    copy_part(part, buffer.memory.get(), Direction::kIntoBuffer);
    device_.copy({buffer.memory.get(), part.bytes}, {advance(device_data, offset), part.bytes}, stream);
    device_.record(buffer.copied.get(), stream);
  }
}

void Transfers::download(void* device_data, const Region& host, void* stream) {
  if (!uses_ring(host)) {
    for (int64_t i = 0; i < host.planes(); ++i) device_.copy(packed_plane(host, i, device_data), host.plane(i), stream);
    return;
  }
  for (int64_t offset = 0; offset < host.bytes(); offset += kBufferBytes) {
    Buffer& buffer = next_buffer();
    buffer.to_empty = {host, offset, std::min(kBufferBytes, host.bytes() - offset)};
    device_.copy({advance(device_data, offset), buffer.to_empty.bytes}, {buffer.memory.get(), buffer.to_empty.bytes},
                 stream);
    device_.record(buffer.copied.get(), stream);
  }
}

void Transfers::finish() {
  for (size_t i = 0; i < ring_.size(); ++i) next_buffer();
}

void Transfers::reset() noexcept {
  for (Buffer& buffer : ring_) buffer.to_empty = {};
  pinning_refused_ = false;
}

int64_t Transfers::pinned_bytes() const { return std::ssize(ring_) * kBufferBytes; }

std::unique_ptr<Lane> Lanes::take() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return std::make_unique<Lane>(device_, threads_);
  std::unique_ptr<Lane> lane = std::move(idle_.back());
  idle_.pop_back();
  return lane;
}

void Lanes::give_back(std::unique_ptr<Lane> lane) noexcept {
  lane->up.reset();
  lane->down.reset();
  const std::lock_guard lock(mutex_);
  try {
    idle_.push_back(std::move(lane));
  } catch (const std::bad_alloc&) {
    lane.reset();
  }
}

void Lanes::trim() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

int64_t Lanes::pinned_bytes() {
  const std::lock_guard lock(mutex_);
  int64_t bytes = 0;
  for (const auto& lane : idle_) bytes += lane->up.pinned_bytes() + lane->down.pinned_bytes();
  return bytes;
}

}  // namespace kernlet
