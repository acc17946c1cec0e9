// The one-dimensional streams of cuSZp 3. They record neither their mode, type, length nor bound.
#pragma once

#include <functional>

#include "core/files/byte_streams.hpp"

namespace kernlet::files {

enum class CuszpMode : uint8_t { kFixed, kPlain, kOutlier };

struct CuszpStream {
  CuszpMode mode;
  int32_t dtype;  // KL_F32 or KL_F64.
  int64_t count;
  double bound;  // Absolute.
};

// Gives `visit` the values in order, a few at a time. A stream whose length does not fit what is said of it is refused
// before the first, if the source is a file.
void read_cuszp(Source& source, const CuszpStream& stream,
                const std::function<void(std::span<const std::byte>)>& visit);

}  // namespace kernlet::files
