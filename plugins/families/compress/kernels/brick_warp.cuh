// What the encoder and the decoder of bricks share. A warp takes a brick, and each thread is one of its lanes.
//
// The integers of the last steps lie in a ring in shared memory, with a row for each step. Every 32 steps the warp
// turns to the ring's columns, so that its accesses to the array are coalesced.
#pragma once

#include "core/formats/compressed/brick_model.hpp"
#include "plugins/families/compress/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// A thread's scalars, as the lanes that brick_model.hpp asks for.
struct ThreadLanes {
  using Ints = int;
  using Words = u32;
  using Floats = float;

  static __device__ __forceinline__ u32 words(int number) { return number; }
  static __device__ __forceinline__ float floats(float number) { return number; }
  static __device__ __forceinline__ int as_ints(u32 from) { return static_cast<int>(from); }
  static __device__ __forceinline__ u32 as_words(int from) { return from; }
  static __device__ __forceinline__ u32 bits(float from) { return bits_of(from); }
  static __device__ __forceinline__ float converted(int from) { return static_cast<float>(from); }
  static __device__ __forceinline__ int truncated(float from) { return static_cast<int>(from); }

  static __device__ __forceinline__ float product(float a, float b) { return rounded_product(a, b); }
  static __device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }
  static __device__ __forceinline__ float magnitude(float from) { return fabsf(from); }
  static __device__ __forceinline__ float clamp(float from, float most) { return fmaxf(fminf(from, most), -most); }
  static __device__ __forceinline__ float fused(float a, float b, float c) { return fused_multiply_add(a, b, c); }
  template <class T>
  static __device__ __forceinline__ T lesser(T a, T b) {
    return min(a, b);
  }
  template <class T>
  static __device__ __forceinline__ T greater(T a, T b) {
    return max(a, b);
  }
};

// The shuffle shows the compiler that all lanes agree, so that it need not guard each later vote against divergence.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(ptx::kFullMask, value, 0);
}

__device__ __forceinline__ bool is_uniformly(bool condition) { return __any_sync(ptx::kFullMask, condition) != 0; }

__device__ __forceinline__ compressed::Brick uniform_brick(compressed::Brick brick) {
  brick.depth = uniform(brick.depth);
  brick.height = uniform(brick.height);
  brick.width = uniform(brick.width);
  return brick;
}

using ThreadResidual = compressed::Residual<ThreadLanes>;
using ThreadRans = compressed::Rans<ThreadLanes>;

class WarpPredictor {
 public:
  using Predictor = compressed::LanePredictor<ThreadLanes>;

  __device__ __forceinline__ WarpPredictor(const compressed::BrickHead& head, const compressed::Brick& brick)
      : width_(brick.width) {
#pragma unroll
    for (int tap = 0; tap < compressed::BrickHead::kTaps; ++tap) weights_[tap] = head.weight(tap);
    own_.start(brick.first_column(ptx::lane_index()));
  }

  __device__ __forceinline__ Predictor::Guess guess(u32 back) {
    const auto& out = own_.handover();
    compressed::Handover<ThreadLanes> above{from_above(out.integer), from_above(out.sum), from_above(out.slope),
                                            from_above(out.scale)};
    if (ptx::lane_index() == 0) above = {static_cast<u32>(compressed::kAbsent), 0, 0, above.scale};
    Predictor::Guess result = own_.guess(above, back, weights_);
    if (__any_sync(ptx::kFullMask, own_.is_beside_usual()) != 0)
      result.context = own_.context_beside_usual(result.context);
    return result;
  }

  __device__ __forceinline__ void learn(u32 integer) { own_.learn(integer, weights_, width_); }

 private:
  template <class T>
  static __device__ __forceinline__ T from_above(T value) {
    return __shfl_up_sync(ptx::kFullMask, value, 1);
  }

  Predictor own_;
  Predictor::Weights weights_;
  int width_;
};

// Where a brick's values lie in memory. A position counts a lane's values.
class BrickPlaces {
 public:
  __device__ __forceinline__ BrickPlaces(const compressed::Brick& brick, const compressed::Pitches& pitches)
      : first_(pitches.offset(brick.corner)),
        row_(pitches.row),
        between_planes_(brick.depth > 1 ? static_cast<u32>(pitches.plane - brick.width) : 0),
        inverse_((1 << kShift) / brick.width + 1) {}

  [[nodiscard]] __device__ __forceinline__ i64 offset(int lane, int position) const {
    return first_ + lane * row_ + in_lane(position);
  }

  // Its three terms, for a loop over the lanes.
  [[nodiscard]] __device__ __forceinline__ i64 first() const { return first_; }
  [[nodiscard]] __device__ __forceinline__ i64 row() const { return row_; }
  [[nodiscard]] __device__ __forceinline__ u64 in_lane(u32 position) const {
    return position + u64{position * inverse_ >> kShift} * between_planes_;
  }

 private:
  static constexpr int kShift = 20;  // The quotient is exact for positions and widths up to 1024.

  i64 first_;
  i64 row_;
  u32 between_planes_;  // Only planes below 2^31 values share a brick.
  u32 inverse_;
};

// The sum of the lanes' counts before this one, for counts from 0 to 4, and in `all` the whole sum.
__device__ __forceinline__ int halves_before(int own, int& all) {
  const int inclusive = ptx::warp_inclusive_sum(own);
  all = __shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1);
  return inclusive - own;
}

// The checksum of a brick, whose words `visit` may also copy.
template <class Arch, class Visit>
__device__ __forceinline__ u32 checksum_of_brick(const u32* words, int count, i64 number, const Visit& visit) {
  u32 sum = ptx::lane_index() == 0 ? compressed::chunk_number_term(number) : 0;
#pragma unroll 4
  for (int first = 1; first < count; first += kWarpSize) {
    const int i = first + ptx::lane_index();
    if (i >= count) continue;
    const u32 word = words[i];
    sum += compressed::checksum_term(word, i);
    visit(i, word);
  }
  return ptx::redux_add<Arch>(sum);
}

}  // namespace kernlet::kernels
