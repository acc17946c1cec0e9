// Carries the host operands of a step through device memory, a piece at a time.
#pragma once

#include "core/runtime/device.hpp"
#include "core/runtime/planner.hpp"

namespace kernlet {

// Whether the operand has bytes that the device cannot use in place.
bool needs_staging(const Operand& operand, const Device& device);

class Staging {
 public:
  // Cuts the step to fit `budget`, and finer if the device has less room than that.
  Staging(Device& device, void* stream, const Step& step, int64_t budget);

  // For each piece: uploads, calls `run` with operands on the device, and downloads. Returns when all is done.
  void run(const std::function<void(const Piece&, const Operands&)>& run);

 private:
  struct Slot {
    size_t operand;
    int buffer;
    int64_t offset;
    Region holds;  // The host bytes that were last uploaded, so that an input shared by pieces travels once.
  };

  // Lays out the slots for the first piece, and gives their total size.
  int64_t lay_out(const Piece& first);

  Device& device_;
  void* stream_;
  const Step& step_;
  Piece first_;
  std::vector<Slot> slots_;
  Allocation arena_;
};

}  // namespace kernlet
