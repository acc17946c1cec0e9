// A warp decodes a tile's body, which lies in its shared memory, to rows in the same place. Masks and codes are read
// before the body is known to hold them, but never from outside that memory.
#pragma once

#include "plugins/families/compress/kernels/lane_bits.cuh"
#include "plugins/families/compress/kernels/tile_rows.cuh"

namespace kernlet::kernels {

template <class Arch, class T>
class TileDecoder {
 public:
  using Types = TileTypes<T>;
  using Real = typename Types::Real;
  using Integer = typename Types::Integer;

  // `stored` is the same body in global memory. Returns false if the body is malformed.
  __device__ __forceinline__ bool decode(const compressed::TileDescriptor& descriptor, uint4* buffer, const u32* stored,
                                         Real step) {
    using compressed::TileKind;
    const u32* const body = reinterpret_cast<const u32*>(buffer);
    // Unpack the residuals, and undo the prediction.
    const int skipped = descriptor.has_exceptions() ? read_exceptions(body, descriptor.kind) : 0;
    if (skipped > descriptor.body_bytes ||
        !read_integers(body + skipped / 4, descriptor.body_bytes - skipped, descriptor.order))
      return false;

    // Turn the integers into values: steps are dequantized, and exact bits are shifted back.
    if (descriptor.kind != TileKind::kExact) {
      if (packing_.is_folded) return false;
      const Real stride = step * power_of_two<Real>(packing_.shift);
#pragma unroll
      for (Integer& value : values_) {
        value = Types::placed(
            rounded_product(static_cast<Real>(static_cast<typename Precision<Real>::Signed>(value)), stride));
      }
    } else {
#pragma unroll
      for (Integer& value : values_) {
        value = packing_.is_folded ? value >> 1 << packing_.shift | (value & 1) << (8 * sizeof(T) - 1)
                                   : value << packing_.shift;
        value <<= Types::kPlace;
      }
    }
    if (descriptor.kind == TileKind::kStepsAndOneException) {
      const Integer exception = stored_value(body, 0) << Types::kPlace;
#pragma unroll
      for (int i = 0; i < kLength; ++i) values_[i] = (exceptions_ >> i & 1) != 0 ? exception : values_[i];
    }

    // The rows overwrite the body, so every lane must have read it. Exceptions then come from global memory.
    __syncwarp();
    uint4* const row = buffer + ptx::lane_index() * TileLayout<T>::kPitch;
#pragma unroll
    for (int vector = 0; vector < TileLayout<T>::kRowVectors; ++vector)
      row[vector] = Types::join(values_ + vector * Types::kVectorLength);
    if (descriptor.kind == TileKind::kStepsAndExceptions) {
      int index = exceptions_before_;
      for (u32 left = exceptions_; left != 0; left &= left - 1) {
        reinterpret_cast<typename Types::Bits*>(row)[__ffs(left) - 1] = stored_value(stored, index++);
      }
    }
    __syncwarp();
    return true;
  }

 private:
  static constexpr int kLength = compressed::kLaneLength;

  static __device__ __forceinline__ Integer integer_at(const u32* words) {
    if constexpr (sizeof(Integer) == 8) {
      return words[0] | u64{words[1]} << 32;
    } else {
      return words[0];
    }
  }

  [[nodiscard]] __device__ __forceinline__ Integer stored_value(const u32* body, int index) const {
    const u32* const values = body + first_value_word_;
    return sizeof(T) == 2 ? values[index / 2] >> 16 * (index % 2) & 0xFFFF : integer_at(values + index * sizeof(T) / 4);
  }

  // Reads the exceptions' masks, and returns the size of the body's part that holds exceptions.
  __device__ __forceinline__ int read_exceptions(const u32* body, compressed::TileKind kind) {
    const u32 lanes = body[0];
    exceptions_ = (lanes >> ptx::lane_index() & 1) != 0 ? body[1 + ptx::rank_among(lanes)] : 0;
    first_value_word_ = 1 + __popc(lanes);
    int count = 1;
    if (kind == compressed::TileKind::kStepsAndExceptions) {
      const int inclusive = ptx::warp_inclusive_sum(__popc(exceptions_));
      exceptions_before_ = inclusive - __popc(exceptions_);
      count = __shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1);
    }
    return compressed::exception_bytes(__popc(lanes), count, T::kDtype);
  }

  __device__ __forceinline__ bool read_integers(const u32* from, int bytes, int order) {
    const int anchor_bytes = compressed::residual_bytes<Integer>(order, 0, 0);
    const Integer anchor = order != 0 ? integer_at(from) : 0;
    from += anchor_bytes / 4;
    const u16* const halves = reinterpret_cast<const u16*>(from + 1);
    const u32 lanes = bytes > anchor_bytes ? from[0] : 0;
    const u16 packing = lanes != 0 ? halves[0] : 0;
    const int codes = (lanes >> ptx::lane_index() & 1) != 0 ? halves[1 + ptx::rank_among(lanes)] : 0;
    packing_ = compressed::Packing::from(packing);

    LaneWidths widths;
    int own_bytes = 0;
    int widest = 0;
#pragma unroll
    for (int i = 0; i < compressed::kLaneGroups; ++i) {
      own_bytes += widths[i] =
          packing_.width_of(codes >> compressed::kWidthCodeBits * i & compressed::kLargestWidthCode);
      widest = max(widest, widths[i]);
    }
    const int inclusive = ptx::warp_inclusive_sum(own_bytes);
    if (!compressed::Packing::is_possible(packing, 8 * sizeof(Integer)) ||
        compressed::residual_bytes<Integer>(order, __popc(lanes),
                                            __shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1)) != bytes) {
      return false;
    }
    with_merging<Integer>(ptx::redux_max<Arch>(widest), [&](auto merged) {
      read_lane<decltype(merged)::kValue>(
          from, compressed::kResidualHeadBytes + compressed::kWidthCodesBytes * __popc(lanes) + inclusive - own_bytes,
          widths, values_);
    });
#pragma unroll 1
    for (int left = order; left > 0; --left) prefix_sum(left == 1 ? anchor : 0);
    return true;
  }

  // An inclusive prefix sum over the tile, which undoes one order of differences.
  __device__ __forceinline__ void prefix_sum(Integer start) {
    Integer total = 0;
#pragma unroll
    for (const Integer value : values_) total += value;
    Integer sum = start + ptx::warp_inclusive_sum(total) - total;
#pragma unroll
    for (Integer& value : values_) value = sum += value;
  }

  Integer values_[kLength];
  compressed::Packing packing_;
  u32 exceptions_ = 0;
  int exceptions_before_ = 0;
  int first_value_word_ = 0;
};

}  // namespace kernlet::kernels
