// How a warp reads a brick's values, and finds the head from a sample of them.
#pragma once

#include "plugins/families/compress/kernels/brick_warp.cuh"

namespace kernlet::kernels::compress_bricks {

using namespace compressed;

struct FitShared {
  Neighbourhood around;
  NormalEquations equations;
  alignas(16) float features[BrickHead::kTaps + 1][kWarpSize + 4];
};

template <class Real>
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
  [[nodiscard]] __device__ __forceinline__ const BrickValues<Real>& map() const { return map_; }

  [[nodiscard]] __device__ __forceinline__ bool has(int lane, int position) const {
    return static_cast<u32>(position) < static_cast<u32>(__shfl_sync(ptx::kFullMask, length_, lane));
  }
  [[nodiscard]] __device__ __forceinline__ Bits bits_at(int lane, int position) const {
    const i64 offset = places_.offset(lane, position);
    if (is_narrow()) return static_cast<const u16*>(a_.array.x)[offset];
    return static_cast<const Bits*>(a_.array.x)[offset];
  }

  // Chooses the brick's kind and its usual exception, which the other calls need. The head lacks its weights.
  __device__ __forceinline__ BrickHead survey() {
    Survey<Real> own;
#pragma unroll 4
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = SampleRow::of(brick_, index);
      const int position = sampled(sample.plane, sample.row, sample.column);
      const Bits bits = bits_at(position < 0 ? 0 : sample.row, max(position, 0));
      const Bits before = __shfl_up_sync(ptx::kFullMask, bits, 1);
      if (position >= 0) own.add(bits, before, a_.dtype, quantizer_);
    }
#pragma unroll 1
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      own.largest_steps = max(own.largest_steps, __shfl_xor_sync(ptx::kFullMask, own.largest_steps, distance));
      own.usual_key = max(own.usual_key, __shfl_xor_sync(ptx::kFullMask, own.usual_key, distance));
      own.misfits += __shfl_xor_sync(ptx::kFullMask, own.misfits, distance);
    }
    const BrickHead head = own.head(a_.dtype, quantizer_);
    map_ = BrickValues<Real>::of(head, a_.dtype);
    is_plain_ = is_uniformly(!is_narrow() && !map_.is_exact);
    return head;
  }

  // The sums are symmetric. Each of 28 threads adds up a block of 2 x 2 on or above the diagonal, over the samples in
  // their order.
  __device__ __forceinline__ void fit(FitShared& shared, BrickHead& head) const {
    constexpr int kTaps = BrickHead::kTaps;
    constexpr int kHalf = (kTaps + 1) / 2;
    auto& [around, equations, features] = shared;
    const int lane = ptx::lane_index();
    const int first_row = lane % kHalf;
    const int first_column = (first_row + lane / kHalf) % kHalf;
    float sums[2][2] = {};
#pragma unroll 1
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = SampleRow::of(brick_, index);
      is_plain_ ? load_sample<true>(sample, around) : load_sample<false>(sample, around);
      __syncwarp();
      float own[kTaps + 1];
      const int column = min(max(lane, Neighbourhood::kFirstColumn), Neighbourhood::kLastColumn);
      around.features(sample, a_.grid.is_solid, column, column == lane, own);
#pragma unroll
      for (int i = 0; i <= kTaps; ++i) features[i][lane] = own[i];
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kWarpSize; first += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto a = *reinterpret_cast<const float4*>(&features[first_row + i / 2 * kHalf][first]);
          const auto b = *reinterpret_cast<const float4*>(&features[first_column + i % 2 * kHalf][first]);
          float& sum = sums[i / 2][i % 2];
          sum = fused_multiply_add(a.y, b.y, fused_multiply_add(a.x, b.x, sum));
          sum = fused_multiply_add(a.w, b.w, fused_multiply_add(a.z, b.z, sum));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + i / 2 * kHalf;
      const int column = first_column + i % 2 * kHalf;
      if (lane < 4 * kHalf && row < kTaps) equations.sums[row][column] = sums[i / 2][i % 2];
      if (lane >= kHalf && lane < 4 * kHalf && column < kTaps) equations.sums[column][row] = sums[i / 2][i % 2];
    }
    __syncwarp();
    if (lane < kTaps) equations.add_ridge(lane);
#pragma unroll 1
    for (int pivot = 0; pivot < kTaps; ++pivot) {
      __syncwarp();
      if (lane > pivot && lane <= kTaps) equations.eliminate(pivot, lane);
    }
    __syncwarp();
    if (lane < kTaps) head.weights[lane] = equations.weight(lane);
    __syncwarp();
  }

  // Gives `to` this thread's integers of a block of steps, one for each lane. Returns whether none is an exception.
  // `may_be_steady` is the predictor's word on the block.
  __device__ __forceinline__ bool load_block(int block, bool may_be_steady, int* to) const {
    // The next block's values arrive in L2 meanwhile.
    const int lane = ptx::lane_index();
    if (const int ahead = block + kBlockSteps + kBlockSteps / 2 - kSkew * lane; ahead >= 0 && ahead < length_)
      ptx::prefetch_l2(static_cast<const u8*>(a_.array.x) + places_.offset(lane, ahead) * bytes_of_dtype(a_.dtype));
    if constexpr (sizeof(Real) == 4) {
      if (is_plain_ && may_be_steady && load_numbers(block, to)) return true;
      if (is_uniformly(is_narrow())) return load_any<false, u16>(block, to);
    }
    return is_plain_ ? load_any<true, Bits>(block, to) : load_any<false, Bits>(block, to);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool is_narrow() const {
    return sizeof(Real) == 4 && a_.dtype != F32::kDtype;
  }

  // kIsPlain: the values are f32 or f64, and have steps.
  template <bool kIsPlain>
  [[nodiscard]] __device__ __forceinline__ int integer_of(Bits bits) const {
    const BrickValues<Real> plain{F32::kDtype, false, map_.low_bits, map_.usual};
    return (kIsPlain ? plain : map_).integer_of(bits, quantizer_);
  }

  // This thread's position in a row of a sample, or -1.
  [[nodiscard]] __device__ __forceinline__ int sampled(int plane, int lane, int column) const {
    const int position = plane * brick_.width + column + ptx::lane_index();
    return has(lane, position) && column + ptx::lane_index() < brick_.width ? position : -1;
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void load_sample(const SampleRow& sample, Neighbourhood& around) const {
    Bits bits[Neighbourhood::kRows];
    bool is_present[Neighbourhood::kRows];
#pragma unroll
    for (int row = 0; row < Neighbourhood::kRows; ++row) {
      const int lane = sample.row - Neighbourhood::rows_up(row);
      const int position = sampled(sample.plane - Neighbourhood::planes_back(row), lane, sample.column);
      is_present[row] = position >= 0 && Neighbourhood::has_row(sample, a_.grid.is_solid, row);
      const int own_lane = is_present[row] ? lane : 0;
      const int own_position = is_present[row] ? position : 0;
      bits[row] = kIsPlain ? static_cast<const Bits*>(a_.array.x)[places_.offset(own_lane, own_position)]
                           : bits_at(own_lane, own_position);
    }
#pragma unroll
    for (int row = 0; row < Neighbourhood::kRows; ++row) {
      const int integer = integer_of<kIsPlain>(bits[row]);
      around.integers[row][ptx::lane_index()] = is_present[row] ? integer : kAbsent;
    }
  }

  // Most blocks of f32 have only numbers, which take the fewest tests. Returns false if this one does not. The lanes
  // are loaded in two halves, which overlap in a brick of fewer than 32.
  __device__ __forceinline__ bool load_numbers(int block, int* to) const {
    constexpr int kInFlight = kWarpSize / 2;
    if (is_uniformly(ptx::lane_index() < max(brick_.height, kInFlight) && length_ == 0)) return false;
    bool are_accepted = true;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int first = half * (brick_.height - kInFlight);
      BrickPlaces::Walk<const Bits> walk(places_, static_cast<const Bits*>(a_.array.x), block, first);
      Bits bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, walk.next_lane()) bits[i] = *walk.address();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto [steps, is_accepted] = quantizer_.quantize(real_from_bits(bits[i]));
        are_accepted &= is_accepted;
        to[first + i] = static_cast<int>(steps);
      }
    }
#pragma unroll 1
    for (int lane = brick_.height; lane < kWarpSize; ++lane) to[lane] = kAbsent;
    return !is_uniformly(!are_accepted);
  }

  template <bool kIsPlain, class Stored>
  __device__ __forceinline__ bool load_any(int block, int* to) const {
    constexpr int kInFlight = kIsPlain ? 8 : 4;
    BrickPlaces::Walk<const Stored> walk(places_, static_cast<const Stored*>(a_.array.x), block);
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
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int integer = integer_of<kIsPlain>(bits[i]);
        has_exception |= is_present[i] & (integer < kAbsent);
        to[first + i] = is_present[i] ? integer : kAbsent;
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
