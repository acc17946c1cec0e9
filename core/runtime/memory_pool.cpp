#include "core/runtime/memory_pool.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/formats/numbers.hpp"

namespace kernlet {
namespace {

// The driver gives allocations of more than half a page whole pages, and packs smaller ones together.
constexpr int64_t kPage = 2 << 20;
constexpr int64_t kSmallStep = 512;

int64_t largest_within(int64_t limit) {
  return limit >= kPage ? limit / kPage * kPage : std::min(limit, kPage / 2) / kSmallStep * kSmallStep;
}

}  // namespace

int64_t MemoryPool::limit_for(int64_t bytes) { return round_up(bytes, bytes > kPage / 2 ? kPage : kSmallStep); }

int64_t MemoryPool::room_for(int64_t wanted, int64_t held) {
  if (limit_) return std::min(wanted, largest_within(*limit_ - held));
  const std::lock_guard lock(mutex_);
  if (std::ranges::any_of(blocks_, [&](const Block& block) { return block.bytes >= wanted; })) return wanted;
  // The rest is left for loading kernels, and for the program.
  return std::min(wanted, largest_within(std::max(kPage / 2, usage_.current + device_.memory_info().free / 4 * 3)));
}

MemoryPool::Block* MemoryPool::find_idle(int64_t bytes, int64_t most, void* stream, bool without_waiting) {
  Block* best = nullptr;
  for (Block& block : blocks_) {
    if (block.leased || block.bytes < bytes || block.bytes > most || (best != nullptr && best->bytes <= block.bytes))
      continue;
    if (!without_waiting || block.stream == stream || device_.has_happened(block.returned.get())) best = &block;
  }
  return best;
}

// Null if the device refuses.
MemoryPool::Block* MemoryPool::grow(int64_t bytes) {
  try {
    Event returned = make_event(device_);
    Block& block = blocks_.emplace_back(Block{allocate(device_, Memory::kDevice, bytes), std::move(returned), bytes});
    usage_.current += bytes;
    usage_.peak = std::max(usage_.peak, usage_.current);
    return &block;
  } catch (const Error& error) {
    if (error.status() != KL_NO_MEMORY) throw;
    return nullptr;
  }
}

MemoryPool::Lease MemoryPool::acquire(int64_t bytes, void* stream, Wait wait, bool leaves_room) {
  bytes = limit_for(bytes);
  const int64_t most = leaves_room ? bytes + bytes / 4 : INT64_MAX;
  std::unique_lock turn(turnstile_, std::defer_lock);
  if (wait != Wait::kNever) turn.lock();
  std::unique_lock lock(mutex_);
  for (;;) {
    Block* block = find_idle(bytes, most, stream, true);
    if (block == nullptr) free_idle_below(bytes);  // The new block can serve whatever those did.
    const bool within_limit = !limit_ || usage_.current + bytes <= *limit_;
    if (block == nullptr && within_limit) block = grow(bytes);
    if (block == nullptr) block = find_idle(bytes, most, stream, false);
    if (block == nullptr && !std::ranges::all_of(blocks_, &Block::leased)) {
      free_idle_below(INT64_MAX);  // They are too large, and in the way.
      continue;
    }
    if (block != nullptr) {
      device_.queue_wait(stream, block->returned.get());
      block->leased = true;
      block->stream = stream;
      return {block, {this}};
    }
    const bool waits = within_limit ? wait == Wait::kForLimitOrDevice : wait != Wait::kNever;
    if (!waits || blocks_.empty()) fail(KL_NO_MEMORY, "there is no room for {} bytes", bytes);
    lease_ended_.wait(lock);
  }
}

void MemoryPool::give_back(Block& block) noexcept {
  const std::lock_guard lock(mutex_);
  try {
    device_.record(block.returned.get(), block.stream);
  } catch (const std::exception&) {
    device_.drain(block.stream);
  }
  block.leased = false;
  if (device_.type() == KL_CPU) free_idle_below(INT64_MAX);  // The C library has a cache of its own.
  lease_ended_.notify_all();
}

void MemoryPool::free_idle_below(int64_t bytes) noexcept {
  blocks_.remove_if([&](const Block& block) {
    if (block.leased || block.bytes >= bytes) return false;
    device_.drain_event(block.returned.get());
    usage_.current -= block.bytes;
    return true;
  });
}

MemoryPool::Usage MemoryPool::usage() {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void MemoryPool::trim() {
  const std::lock_guard lock(mutex_);
  free_idle_below(INT64_MAX);
  usage_.peak = usage_.current;
}

}  // namespace kernlet
