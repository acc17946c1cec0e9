#include "core/runtime/staging.hpp"

#include <deque>

#include "core/base/tensors.hpp"

namespace kernlet {

bool needs_staging(const Operand& operand, const Device& device) {
  if (operand.value.view.device == device.type()) return false;
  if (operand.most_bytes > 0) return true;
  for (int index = 0; index < operand.buffer_count(); ++index) {
    if (operand.buffer(index).bytes() > 0) return true;
  }
  return false;
}

StagingLayout::StagingLayout(const Step& step, const Piece& first, const Device& device) {
  const Operands at_first = step.operands(first);
  const Operands at_last = step.operands(last_piece(step.axes, first));
  for (size_t i = 0; i < at_first.size(); ++i) {
    if (!needs_staging(at_first[i], device)) continue;
    for (int index = 0; index < at_first[i].buffer_count(); ++index) {
      const Region region = at_first[i].buffer(index);
      const int64_t size = round_up(std::max(region.bytes(), at_first[i].most_bytes), kAlignment);
      if (size == 0) continue;
      const bool has_one_place = at_first[i].access == Access::kCollect || region == at_last[i].buffer(index);
      slots.push_back({i, index, bytes, has_one_place ? 0 : size});
      bytes += size + slots.back().second_place;
    }
  }
}

Operands StagingLayout::on_device(Operands operands, const Device& device,
                                  const std::function<void*(size_t)>& place) const {
  for (size_t i = 0; i < slots.size(); ++i) {
    Operand& operand = operands[slots[i].operand];
    operand.move_buffer(slots[i].buffer, place(i));
    operand.value.view.device = device.type();
    operand.value.view.device_id = device.id();
  }
  return operands;
}

Staging::Staging(Device& device, Lanes& lanes, void* stream)
    : device_(device), lanes_(lanes), lane_(lanes.take()), stream_(stream), up_stream_(stream), down_stream_(stream) {}

Staging::~Staging() {
  if (!finished_) {
    for (void* stream : {up_stream_, stream_, down_stream_}) device_.drain(stream);
  }
  lanes_.give_back(std::move(lane_));
}

void Staging::use_three_streams() {
  for (Stream* stream : {&lane_->up_stream, &lane_->down_stream}) {
    if (!*stream) *stream = make_stream(device_);
  }
  for (Event* event : {&lane_->handover, &lane_->piece_done.front(), &lane_->piece_done.back()}) {
    if (!*event) *event = make_event(device_);
  }
  up_stream_ = lane_->up_stream.get();
  down_stream_ = lane_->down_stream.get();
  hand_over(stream_, up_stream_);
}

// What is queued on `to` from now on waits for what has been queued on `from`.
void Staging::hand_over(void* from, void* to) {
  if (from == to) return;
  device_.record(lane_->handover.get(), from);
  device_.queue_wait(to, lane_->handover.get());
}

void Staging::run(const Step& step, const Piece& first, void* memory, const Run& run, const Done& done) {
  const StagingLayout layout(step, first, device_);
  const Piece last = last_piece(step.axes, first);
  if (first != last) use_three_streams();

  struct Occupant {
    Region host;
    bool in_second_place = false;
  };
  std::vector<Occupant> occupants(layout.slots.size());
  const auto place = [&](size_t i) {
    return advance(memory, layout.slots[i].offset + (occupants[i].in_second_place ? layout.slots[i].second_place : 0));
  };

  std::deque<Piece> in_flight;
  size_t side = 0;
  for_each_piece(step.axes, first, [&](const Piece& piece) {
    // A place is next filled two pieces after its last use at the earliest, so this wait frees all that are needed.
    if (in_flight.size() == 2) {
      device_.wait(lane_->piece_done[side].get());
      done(in_flight.front());
      in_flight.pop_front();
    }
    const Operands operands = step.operands(piece);
    for (size_t i = 0; i < occupants.size(); ++i) {
      const Operand& operand = operands[layout.slots[i].operand];
      const Region host = operand.buffer(layout.slots[i].buffer);
      if (host == occupants[i].host) continue;
      occupants[i] = {host, !occupants[i].in_second_place};
      if (operand.access == Access::kRead || operand.access == Access::kUpdate)
        lane_->up.upload(host, place(i), up_stream_);
    }
    hand_over(up_stream_, stream_);
    run(piece, layout.on_device(operands, device_, place));
    hand_over(stream_, down_stream_);
    for (size_t i = 0; i < occupants.size(); ++i) {
      const bool complete = layout.slots[i].second_place != 0 || piece == last;
      const Access access = operands[layout.slots[i].operand].access;
      if (complete && (access == Access::kWrite || access == Access::kUpdate)) {
        lane_->down.download(place(i), occupants[i].host, down_stream_);
      }
    }
    if (piece != last) device_.record(lane_->piece_done[side].get(), down_stream_);
    in_flight.push_back(piece);
    side = 1 - side;
  });
  lane_->down.finish();
  device_.synchronize(down_stream_);
  finished_ = true;
  for (const Piece& piece : in_flight) done(piece);
}

}  // namespace kernlet
