// What the encoder and the decoder of bricks share. A warp takes a brick, and each thread is one of its lanes.
//
// The integers of the last steps lie in shared memory, as a matrix of lanes and steps. Every 32 steps each thread takes
// a step instead, so that the warp's accesses to the array are coalesced.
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
  // The product is subnormal, so its bits are the integer. That is sooner than a conversion.
  static __device__ __forceinline__ int whole_eighths(float from) { return as_ints(bits(__fmul_rz(from, 0x8p-149F))); }

  static __device__ __forceinline__ float product(float a, float b) { return rounded_product(a, b); }
  static __device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }
  static __device__ __forceinline__ float magnitude(float from) { return fabsf(from); }
  static __device__ __forceinline__ float magnitude_up_to(float from, float most) { return fminf(fabsf(from), most); }
  static __device__ __forceinline__ float clamp(float from, float most) {
#if __CUDA_ARCH__ >= 860
    asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(from) : "f"(most));
    return from;
#else
    return fmaxf(fminf(from, most), -most);
#endif
  }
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

// Keeps later stores behind the loads before it, so that those can be in flight together. If ptxas lacks predicates, it
// may still await each load in turn.
__device__ __forceinline__ void issue_loads() { __syncwarp(); }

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

  // `length` counts the lane's values.
  __device__ __forceinline__ WarpPredictor(const compressed::BrickHead& head, const compressed::Brick& brick,
                                           bool is_solid, int length)
      : width_(brick.width), length_(length), is_solid_(is_solid) {
#pragma unroll
    for (int tap = 0; tap < compressed::BrickHead::kTaps; ++tap) weights_[tap] = weight_of(head, tap, is_solid);
    own_.start(brick.steps_to_row(ptx::lane_index()));
  }

  // Whether a block of steps is steady as long as its own values are numbers. `lowest` is the lane's lowest integer in
  // the block before. Lanes without values take part with any integers, which only others like them read.
  [[nodiscard]] __device__ __forceinline__ bool may_be_steady(int block, int lowest) const {
    const bool is_busy = block + compressed::kBlockSteps - compressed::kSkew * ptx::lane_index() <= length_;
    const bool is_steady = is_busy && lowest > compressed::kAbsent && (!is_solid_ || own_.had_back());
    return !is_uniformly(length_ > 0 && !is_steady);
  }

  // `back` is the lane's integer so many steps ago.
  [[nodiscard]] __device__ __forceinline__ int steps_back() const { return is_solid_ ? width_ : 1; }

  __device__ __forceinline__ Predictor::Guess guess(u32 back) {
    Predictor::Guess result = own_.guess(above(), is_solid_ ? back : static_cast<u32>(compressed::kAbsent), weights_);
    if (is_uniformly(own_.is_beside_usual())) result.context = own_.context_beside_usual(result.context);
    return result;
  }
  __device__ __forceinline__ Predictor::Guess guess_steadily(u32 back) {
    return own_.guess_steadily(above(), back, weights_, has_up());
  }

  __device__ __forceinline__ void learn(u32 integer) { own_.learn(integer, weights_, width_); }
  __device__ __forceinline__ void learn_steadily(u32 integer) {
    own_.learn_steadily(integer, weights_, width_, has_up());
  }

 private:
  static __device__ __forceinline__ bool has_up() { return ptx::lane_index() != 0; }

  // Products run on another pipe than selections, which are the scarcer.
  [[nodiscard]] __device__ __forceinline__ compressed::Handover<ThreadLanes> above() const {
    const auto from_above = [](auto value) { return __shfl_up_sync(ptx::kFullMask, value, 1); };
    const auto& out = own_.handover();
    const u32 integer = from_above(out.integer);
    return {has_up() ? integer : static_cast<u32>(compressed::kAbsent), from_above(out.sum) * share_of_up_,
            from_above(out.slope) * share_of_up_, from_above(out.scale)};
  }

  Predictor own_;
  Predictor::Weights weights_;
  float share_of_up_ = has_up() ? 1 : 0;
  int width_;
  int length_;
  bool is_solid_;
};

// Where a brick's values lie in memory. A position counts a lane's values.
class BrickPlaces {
 public:
  __device__ __forceinline__ BrickPlaces(const compressed::Brick& brick, const compressed::Pitches& pitches)
      : first_(pitches.offset(brick.corner)),
        row_(pitches.row),
        between_planes_(brick.depth > 1 ? static_cast<u32>(pitches.plane - brick.width) : 0),
        inverse_((1 << kShift) / brick.width + 1) {}

  [[nodiscard]] __device__ __forceinline__ i64 offset(int lane, u32 position) const {
    return first_ + lane * row_ + position + i64{position * inverse_ >> kShift} * between_planes_;
  }

  // Whether offsets from the brick's first value fit 32 bits.
  [[nodiscard]] __device__ __forceinline__ bool is_compact(const compressed::Brick& brick) const {
    return offset(brick.height - 1, brick.depth * brick.width - 1) - first_ < i64{1} << 32;
  }

  // A thread's values in a block of steps, one in each lane. Offset may be u32 if the brick is compact.
  template <class Bits, class Offset>
  class Walk {
   public:
    __device__ __forceinline__ Walk(const BrickPlaces& places, Bits* array, int block)
        : first_(array + places.first_),
          position_(block + ptx::lane_index()),
          scaled_(position_ * places.inverse_),
          inverse_(places.inverse_),
          between_planes_(places.between_planes_),
          in_first_plane_(position_),
          stride_(static_cast<Offset>(places.row_ - compressed::kSkew)) {
      ptx::keep_in_register(first_);
    }

    // Before the lane has started, the position is too large, and the address is any.
    [[nodiscard]] __device__ __forceinline__ u32 position() const { return position_; }
    [[nodiscard]] __device__ __forceinline__ Bits* address() const {
      Bits* const own = const_cast<Bits*>(first_) + (in_first_plane_ + Offset{scaled_ >> kShift} * between_planes_);
      __builtin_assume(__isGlobal(own) != 0);
      return own;
    }

    __device__ __forceinline__ void next_lane() {
      position_ -= compressed::kSkew;
      scaled_ -= compressed::kSkew * inverse_;
      in_first_plane_ += stride_;
    }

   private:
    const Bits* first_;
    u32 position_;
    u32 scaled_;
    u32 inverse_;
    u32 between_planes_;
    Offset in_first_plane_;
    Offset stride_;
  };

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
  constexpr int kInFlight = 16;
  __builtin_assume(__isGlobal(words) != 0);
  u32 sum = ptx::lane_index() == 0 ? compressed::chunk_number_term(number) : 0;
#pragma unroll 1
  for (int first = 1; first < count; first += kInFlight * kWarpSize) {
    const int own = first + ptx::lane_index();
    u32 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = own + i * kWarpSize < count ? words[own + i * kWarpSize] : 0;
    issue_loads();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 term = compressed::checksum_term(loaded[i], own + i * kWarpSize);
      sum += own + i * kWarpSize < count ? term : 0;
      if (own + i * kWarpSize < count) visit(own + i * kWarpSize, loaded[i]);
    }
  }
  return ptx::redux_add<Arch>(sum);
}

}  // namespace kernlet::kernels
