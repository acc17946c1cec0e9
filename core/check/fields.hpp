// Seeded arrays to compress, and ways to spoil their streams.
#pragma once

#include "core/check/distortion.hpp"
#include "core/check/random.hpp"

namespace kernlet::check {

constexpr int32_t kCompressibleTypes[] = {KL_F32, KL_F64, KL_F16, KL_BF16};
constexpr double kMixedFill = -999;

// Waves of several lengths with a little noise, between about -2 and 2.
HostArray smooth_field(Random& random, int32_t dtype, int64_t count);

// Normal values, of which one in ten thousand is ten times as large.
HostArray activations(Random& random, int32_t dtype, int64_t count);

// Runs of every kind that a tile is stored in another way for. Some hold kMixedFill.
HostArray mixed_field(Random& random, int32_t dtype, int64_t count);

// Waves along every axis. Holes are patches of kMixedFill, and single infinities and NaN.
HostArray solid_field(Random& random, int32_t dtype, const Shape& shape, bool has_holes);

// Normal values of 16 or 8 bits whose scale changes from run to run. Some runs are pruned, constant, or have outliers.
HostArray weights(Random& random, int32_t dtype, int64_t count);

inline HostArray reshaped(HostArray array, const Shape& shape) {
  array.shape = shape;
  return array;
}

// Makes the checksums right for whatever the stream now holds, so that a decoder must find any fault by itself.
void reseal(std::span<std::byte> stream);

}  // namespace kernlet::check
