// How a warp reads a brick's values, and turns them into integers.
#pragma once

#include "plugins/families/compress/kernels/brick_warp.cuh"

namespace kernlet::kernels::compress_bricks {

using namespace compressed;

// A lane's row of integers has two blocks of steps. The odd pitch keeps rows and columns free of bank conflicts.
constexpr int kPitch = 2 * kBlockSteps + 1;

template <class Arch, class Real>
class BrickInput {
 public:
  using Bits = typename Precision<Real>::Integer;

  __device__ __forceinline__ BrickInput(const BrickArguments& a, const Quantizer<Real>& quantizer, const Brick& brick)
      : a_(a),
        quantizer_(quantizer),
        brick_(brick),
        places_(brick, a.pitches),
        length_(a.grid.lane_length(brick, ptx::lane_index())) {}

  // The number of this thread's values as a lane.
  [[nodiscard]] __device__ __forceinline__ int length() const { return length_; }
  [[nodiscard]] __device__ __forceinline__ const BrickPlaces& places() const { return places_; }

  // The conversions to integers need the head.
  __device__ __forceinline__ void set_head(const BrickHead& head) {
    map_ = BrickValues<Real>::of(head, a_.dtype);
    is_plain_ = is_uniformly(!is_narrow() && !map_.is_exact && places_.is_compact(brick_));
  }
  [[nodiscard]] __device__ __forceinline__ const BrickValues<Real>& map() const { return map_; }
  [[nodiscard]] __device__ __forceinline__ bool is_plain() const { return is_plain_; }

  [[nodiscard]] __device__ __forceinline__ bool has(int lane, int position) const {
    return static_cast<u32>(position) < static_cast<u32>(__shfl_sync(ptx::kFullMask, length_, lane));
  }
  [[nodiscard]] __device__ __forceinline__ Bits bits_at(int lane, int position) const {
    const i64 offset = places_.offset(lane, position);
    if (is_narrow()) return static_cast<const u16*>(a_.array.x)[offset];
    return static_cast<const Bits*>(a_.array.x)[offset];
  }

  [[nodiscard]] __device__ __forceinline__ bool is_narrow() const {
    return sizeof(Real) == 4 && a_.dtype != F32::kDtype;
  }

  // kIsPlain: the values are f32 or f64 and have steps, and the brick is compact.
  template <bool kIsPlain>
  [[nodiscard]] __device__ __forceinline__ int integer_of(Bits bits) const {
    const BrickValues<Real> plain{F32::kDtype, false, map_.low_bits, map_.usual};
    return (kIsPlain ? plain : map_).integer_of(bits, quantizer_);
  }

  __device__ __forceinline__ void prefetch(i64 offset) const {
    ptx::prefetch_l2(static_cast<const u8*>(a_.array.x) + offset * (is_narrow() ? 2 : int{sizeof(Bits)}));
  }

  // Gives each lane's row its integers of a block of steps. Returns whether the block is steady, which `may_be_steady`
  // from the predictor leaves open.
  __device__ __forceinline__ bool load_block(int block, bool may_be_steady, int* rows) const {
    // The next block's values arrive in L2 meanwhile.
    const int lane = ptx::lane_index();
    if (const int ahead = block + kBlockSteps + kBlockSteps / 2 - kSkew * lane; ahead >= 0 && ahead < length_)
      prefetch(places_.offset(lane, ahead));
    bool has_only_numbers;
    if constexpr (sizeof(Real) == 8) {
      has_only_numbers = is_plain_ ? load_any<true, Bits>(block, rows) : load_any<false, Bits>(block, rows);
    } else if (!is_plain_) {
      has_only_numbers =
          is_uniformly(is_narrow()) ? load_any<false, u16>(block, rows) : load_any<false, Bits>(block, rows);
    } else {
      return (may_be_steady && load_plain<true>(block, rows)) || (load_plain<false>(block, rows) && may_be_steady);
    }
    return has_only_numbers && may_be_steady;
  }

 private:
  // For f32 in steps. The bits are copied to the rows with all loads in flight, and each lane then converts its own.
  // Returns whether all are numbers. Most blocks have only those, so kIsWhole expects that, and takes the fewest tests.
  template <bool kIsWhole>
  __device__ __forceinline__ bool load_plain(int block, int* rows) const {
    constexpr int kCopiesInTurn = kIsWhole ? 8 : 2;
    constexpr int kStepsInTurn = kIsWhole ? 8 : 4;
    const int lane = ptx::lane_index();
    if (kIsWhole && is_uniformly(lane < brick_.height && length_ == 0)) return false;
    BrickPlaces::Walk<const Bits, u32> walk(places_, static_cast<const Bits*>(a_.array.x), block);
    auto* to = reinterpret_cast<u32*>(rows) + lane;
    __syncwarp();
#pragma unroll kCopiesInTurn
    for (int row = 0; row < brick_.height; ++row, to += kPitch, walk.next_lane()) {
      const Bits* const from = walk.address();
      if (kIsWhole || has(row, static_cast<int>(walk.position()))) ptx::cp_async_ca_4<Arch>(to, from, true);
    }
    ptx::cp_async_commit_group<Arch>();
    ptx::cp_async_wait_group<Arch, 0>();
    __syncwarp();

    int* const own = rows + lane * kPitch;
    const u32 first = block - kSkew * lane;
    int lowest = 0;
    bool are_accepted = true;
#pragma unroll kStepsInTurn
    for (int step = 0; step < kBlockSteps; ++step) {
      if constexpr (kIsWhole) {
        const auto [steps, is_accepted] = quantizer_.quantize(real_from_bits(static_cast<Bits>(own[step])));
        are_accepted &= is_accepted;
        own[step] = static_cast<int>(steps);
      } else {
        const int integer = integer_of<true>(own[step]);
        own[step] = first + step < static_cast<u32>(length_) ? integer : kAbsent;
        lowest = min(lowest, own[step]);
      }
    }
    return !is_uniformly(length_ > 0 && (!are_accepted || lowest < kAbsent));
  }

  template <bool kIsPlain, class Stored>
  __device__ __forceinline__ bool load_any(int block, int* rows) const {
    constexpr int kInFlight = kIsPlain ? 8 : 4;
    BrickPlaces::Walk<const Stored, i64> walk(places_, static_cast<const Stored*>(a_.array.x), block);
    bool has_exception = false;
#pragma unroll 1
    for (int first = 0; first < kWarpSize; first += kInFlight) {
      Bits bits[kInFlight];
      bool is_present[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, walk.next_lane()) {
        const Stored* const address = walk.address();
        is_present[i] = has(first + i, static_cast<int>(walk.position()));
        bits[i] = is_present[i] ? *address : 0;
      }
      issue_loads();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int integer = integer_of<kIsPlain>(bits[i]);
        has_exception |= is_present[i] & (integer < kAbsent);
        rows[(first + i) * kPitch + ptx::lane_index()] = is_present[i] ? integer : kAbsent;
      }
    }
    return !is_uniformly(has_exception);
  }

  const BrickArguments& a_;
  const Quantizer<Real>& quantizer_;
  const Brick& brick_;
  BrickPlaces places_;
  BrickValues<Real> map_;
  int length_;
  bool is_plain_;
};

}  // namespace kernlet::kernels::compress_bricks
