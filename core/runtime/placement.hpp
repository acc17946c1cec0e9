// Checks on where operands lie in memory.
#pragma once

#include <span>

#include "core/runtime/device.hpp"
#include "core/runtime/operand.hpp"

namespace kernlet {

// One buffer of a call, with what the checks need of its operand.
struct Buffer {
  Buffer(const Operand& operand, int part);

  Region region;
  int64_t extent;
  int index;          // The operand's.
  uint32_t in_place;  // The same.
  bool is_on_host;    // As the caller marked it.
  bool is_written;
};

// Throws unless each operand is marked as on the host or on this device.
void check_devices(const Operands& operands, const Device& device);

// Throws unless every buffer is where its marking says, and none that is written overlaps another.
void check_memory(const Operands& operands, Device& device, void* stream);

// The two tests of check_memory, which allocate nothing. The second sorts the buffers by their addresses.
bool is_in_its_place(const Buffer& buffer, Device& device, void* stream);
bool has_overlap(std::span<const Buffer*> buffers);

// Whether a kernel can write it: on the device, or in pinned memory.
bool is_usable(kl_report* report, Device& device, void* stream);

}  // namespace kernlet
