#include "core/runtime/staging.hpp"

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"

namespace kernlet {

bool needs_staging(const Operand& operand, const Device& device) {
  if (operand.value.view.device == device.type()) return false;
  for (int index = 0; index < operand.buffer_count(); ++index) {
    if (operand.buffer(index).bytes() > 0) return true;
  }
  return false;
}

Staging::Staging(Device& device, void* stream, const Step& step, int64_t budget)
    : device_(device), stream_(stream), step_(step) {
  while (!arena_) {
    first_ = choose_first_piece(step.axes, budget, [&](const Piece& piece) { return lay_out(piece); });
    const int64_t bytes = lay_out(first_);
    try {
      arena_ = allocate(device, Memory::kDevice, bytes);
    } catch (const Error& error) {
      const bool finest = first_[0].end <= step.axes[0].step && first_[1].end <= step.axes[1].step;
      if (error.status() != KL_NO_MEMORY || finest) throw;
      budget = bytes / 2;
    }
  }
}

int64_t Staging::lay_out(const Piece& first) {
  const Operands operands = step_.operands(first);
  slots_.clear();
  int64_t bytes = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!needs_staging(operands[i], device_)) continue;
    for (int index = 0; index < operands[i].buffer_count(); ++index) {
      const int64_t size = operands[i].buffer(index).bytes();
      if (size > 0) slots_.push_back({i, index, bytes, {}});
      bytes += round_up(size, kAlignment);
    }
  }
  return bytes;
}

void Staging::run(const std::function<void(const Piece&, const Operands&)>& run) {
  for_each_piece(step_.axes, first_, [&](const Piece& piece) {
    const Operands on_host = step_.operands(piece);
    Operands on_device = on_host;
    for (Slot& slot : slots_) {
      Operand& operand = on_device[slot.operand];
      const Region host = on_host[slot.operand].buffer(slot.buffer);
      void* place = advance(arena_.get(), slot.offset);
      if (operand.access != Access::kWrite && host != slot.holds) device_.copy(host, host.packed_at(place), stream_);
      slot.holds = host;
      operand.move_buffer(slot.buffer, place);
      operand.value.view.device = device_.type();
      operand.value.view.device_id = device_.id();
    }
    run(piece, on_device);
    for (const Slot& slot : slots_) {
      if (on_host[slot.operand].access == Access::kRead) continue;
      device_.copy(slot.holds.packed_at(advance(arena_.get(), slot.offset)), slot.holds, stream_);
    }
  });
  device_.synchronize(stream_);
}

}  // namespace kernlet
