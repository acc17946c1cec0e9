// Bit-packs a lane's residuals into a body in shared memory, and unpacks them. They move in units of at most 32
// bits. A unit holds up to kMerged residuals of a group, or half of one if kMerged is 0.
#pragma once

#include "core/formats/compressed/tile.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

using LaneWidths = int[compressed::kLaneGroups];

template <int kCount>
struct Merged {
  static constexpr int kValue = kCount;
};

// Calls `visit` with the number of residuals of the warp's widest width that fit a unit.
template <class Integer, class Visit>
__device__ __forceinline__ void with_merging(int widest, const Visit& visit) {
  if (widest <= 8) {
    visit(Merged<4>{});
  } else if (widest <= 10) {
    visit(Merged<3>{});
  } else if (widest <= 16) {
    visit(Merged<2>{});
  } else {
    visit(Merged < sizeof(Integer) == 4 ? 1 : 0 > {});
  }
}

// A mask of the low `count` bits, from none to all 32.
__device__ __forceinline__ u32 low_bits(int count) { return __funnelshift_lc(~0U, 0, count); }

// Lanes may share a word. The one that reaches its end stores it, and the others add their bits later.
class LaneWriter {
 public:
  __device__ __forceinline__ LaneWriter(u32* body, int first_byte)
      : word_(body + first_byte / 4), position_(8 * first_byte) {}

  template <int kMerged, class Integer>
  __device__ __forceinline__ void write(const Integer (&residuals)[compressed::kLaneLength], const LaneWidths& widths) {
#pragma unroll
    for (int group = 0; group < compressed::kLaneGroups; ++group) {
      const int width = widths[group];
      const Integer* const own = residuals + group * compressed::kGroupLength;
      if constexpr (kMerged == 0) {
        const auto offset = compressed::residual_offset<Integer>(width);
#pragma unroll
        for (int i = 0; i < compressed::kGroupLength; ++i) {
          append(static_cast<u32>(own[i] + offset), min(width, 32));
          append(static_cast<u32>((own[i] + offset) >> 32), max(width - 32, 0));
        }
      } else {
        // Multiplying merges the signed residuals, and one sum then adds all their offsets.
        const u32 factor = low_bits(width) + 1;
#pragma unroll
        for (int first = 0; first < compressed::kGroupLength; first += kMerged) {
          const int count = lesser(kMerged, compressed::kGroupLength - first);
          u32 unit = 0;
          u32 offsets = 0;
#pragma unroll
          for (int i = count - 1; i >= 0; --i) {
            unit = unit * factor + static_cast<u32>(own[first + i]);
            offsets = offsets * factor + compressed::residual_offset<u32>(width);
          }
          append(unit + offsets, count * width);
        }
      }
    }
  }

  // Adds the lane's last bits, once the warp has synchronized. A word that no lane has stored must be zero.
  __device__ __forceinline__ void finish() const {
    if (pending_ != 0) atomicOr(word_, pending_);
  }

 private:
  __device__ __forceinline__ void append(u32 unit, int bits) {
    const u32 start = position_;
    position_ += bits;
    pending_ |= __funnelshift_l(0, unit, start);
    if (((start ^ position_) & 32) != 0) {  // The unit has filled the word.
      *word_++ = pending_;
      pending_ = __funnelshift_l(unit, 0, start);
    }
  }

  u32* word_;
  u32 position_;  // In bits. The shifts take it modulo 32.
  u32 pending_ = 0;
};

// Unpacks a lane's residuals. It reads up to two words past the lane's bits.
template <int kMerged, class Integer>
__device__ __forceinline__ void read_lane(const u32* body, int first_byte, const LaneWidths& widths,
                                          Integer (&residuals)[compressed::kLaneLength]) {
  u32 position = 8 * first_byte;
  const auto take = [&](int bits) {
    const u32 unit = __funnelshift_r(body[position / 32], body[position / 32 + 1], position);
    position += bits;
    return unit;
  };
#pragma unroll
  for (int group = 0; group < compressed::kLaneGroups; ++group) {
    const int width = widths[group];
    const auto offset = compressed::residual_offset<Integer>(width);
    const u32 mask = low_bits(width);
    Integer* const own = residuals + group * compressed::kGroupLength;
#pragma unroll
    for (int first = 0; first < compressed::kGroupLength; first += greater(kMerged, 1)) {
      if constexpr (kMerged == 0) {
        const int high_width = max(width - 32, 0);
        const u32 low = take(width - high_width) & mask;
        own[first] = (low | u64{take(high_width) & low_bits(high_width)} << 32) - offset;
      } else {
        const int count = lesser(kMerged, compressed::kGroupLength - first);
        const u32 unit = take(count * width);
#pragma unroll
        for (int i = 0; i < count; ++i) own[first + i] = (unit >> i * width & mask) - offset;
      }
    }
  }
}

}  // namespace kernlet::kernels
