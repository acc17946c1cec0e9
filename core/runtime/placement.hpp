// Checks on where operands lie in memory.
#pragma once

#include "core/runtime/device.hpp"
#include "core/runtime/operand.hpp"

namespace kernlet {

// Throws unless each operand is marked as on the host or on this device.
void check_devices(const Operands& operands, const Device& device);

// Throws unless every buffer is where its marking says, and none that is written overlaps another.
void check_memory(const Operands& operands, Device& device, void* stream);

}  // namespace kernlet
