// Unpacks the device code that the build compressed. xz is a fifth smaller than the compression that the driver reads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kernlet::plugin {

// The first block of an xz file whose only filter is LZMA2, or nothing if it is malformed. The checksum is not read.
std::vector<uint8_t> unpack_xz(std::span<const uint8_t> file);

}  // namespace kernlet::plugin
