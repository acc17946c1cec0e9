#include "core/runtime/workspace.hpp"

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"

namespace kernlet {
namespace {

// Larger pieces gain nothing, so no more is taken even if there is room, unless the smallest piece needs it.
constexpr int64_t kMostStaging = int64_t{128} << 20;
constexpr int64_t kMostScratch = int64_t{256} << 20;
constexpr int64_t kStagedShare = 4;  // Of a step's most scratch. No kernel runs while the first piece is uploaded.

// Advice is rounded up to this, which also covers an operation's later, smaller steps.
constexpr int64_t kAdviceStep = 64 << 10;

int64_t advice_for(int64_t bytes) { return round_up(MemoryPool::limit_for(bytes), kAdviceStep); }

}  // namespace

Workspace::Workspace(Device& device, MemoryPool& pool, const kl_call& settings, bool measuring)
    : device_(device),
      pool_(pool),
      settings_(settings),
      measuring_(measuring),
      scratch_used_(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(settings.scratch.data) % kAlignment)) {}

Workspace::Room Workspace::fit(const Axes& axes, const Cost& cost, Use use, int64_t most_scratch) {
  const Piece whole = whole_of(axes);
  const int64_t wanted = cost(whole);
  if (wanted == 0) return {whole};
  if (use == Use::kStaging)
    return in_pool(axes, cost, std::min(wanted, std::max(kMostStaging, most_scratch / kStagedShare)), use);

  const int64_t available = static_cast<int64_t>(settings_.scratch.bytes) - scratch_used_;
  if (measuring_ || wanted <= available) return in_scratch(whole, wanted, use);
  // A temporary that must be cut leaves half of the room to the steps that use it.
  const bool is_temporary = use == Use::kTemporary;
  if ((settings_.flags & KL_CALL_NO_ALLOCATION) != 0) {
    const Piece first = choose_first_piece(axes, is_temporary ? available / 2 : available, cost);
    const int64_t bytes = cost(first);
    if (bytes > 0 && bytes > available) {
      fail(KL_NO_MEMORY, "call.scratch has {} bytes and KL_CALL_NO_ALLOCATION is set; {} bytes would do",
           settings_.scratch.bytes, scratch_used_ + bytes + kAlignment);
    }
    return in_scratch(first, bytes, use);
  }
  int64_t budget = std::min(wanted, std::max(kMostScratch, most_scratch));
  if (is_temporary) {
    const int64_t asked = pool_.limit() ? 2 * budget : budget;  // Under a limit, so does one that would only just fit.
    if (const int64_t most = pool_.room_for(asked); most < asked) budget = most / 2;
  }
  Room room = in_pool(axes, cost, budget, use);
  if (is_temporary && room.lease) leased_bytes_ += room.lease->bytes;
  return room;
}

Workspace::Room Workspace::in_scratch(const Piece& first, int64_t bytes, Use use) {
  Room room{first, {advance(settings_.scratch.data, scratch_used_), static_cast<uint64_t>(bytes)}};
  scratch_peak_ = std::max(scratch_peak_, scratch_used_ + bytes);
  if (use == Use::kTemporary) scratch_used_ += round_up(bytes, kAlignment);
  return room;
}

void Workspace::refuse_limit(int64_t bytes) const {
  fail(KL_NO_MEMORY,
       "even the smallest piece of this call does not fit the memory limit of {} bytes; {} bytes would do",
       pool_.limit().value_or(0), advice_for(leased_bytes_ + MemoryPool::limit_for(bytes)));
}

Workspace::Room Workspace::in_pool(const Axes& axes, const Cost& cost, int64_t budget, Use use) {
  const bool capturing = device_.is_capturing(settings_.stream);
  for (budget = pool_.room_for(budget, leased_bytes_);; budget /= 2) {
    Room room{choose_first_piece(axes, budget, cost)};
    const int64_t bytes = cost(room.first);
    if (bytes == 0) return room;
    const bool finest = room.first == finest_piece(axes);
    if (pool_.limit() && pool_.room_for(bytes, leased_bytes_) < bytes) refuse_limit(bytes);
    try {
      using Wait = MemoryPool::Wait;
      if (capturing) {
        room.in_graph = allocate(device_, Memory::kGraph, bytes, settings_.stream);
      } else {
        const Wait patience = finest ? Wait::kForLimitOrDevice : Wait::kForLimit;
        room.lease =
            pool_.acquire(bytes, settings_.stream, leased_bytes_ > 0 ? Wait::kNever : patience, use == Use::kTemporary);
      }
      room.memory = {capturing ? room.in_graph.get() : room.lease->memory.get(), static_cast<uint64_t>(bytes)};
      return room;
    } catch (const Error& error) {
      if (error.status() != KL_NO_MEMORY) throw;
      if (finest) {
        fail(KL_NO_MEMORY, "{} has no room for even the smallest piece of this call; {} bytes would do", device_.name(),
             advice_for(bytes));
      }
    }
    budget = bytes;
  }
}

}  // namespace kernlet
