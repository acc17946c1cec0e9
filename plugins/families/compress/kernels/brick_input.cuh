// How a warp reads a brick's values, and finds the head from a sample of them.
#pragma once

#include "plugins/families/compress/kernels/brick_warp.cuh"

namespace kernlet::kernels::compress_bricks {

using namespace compressed;

constexpr int kPitch = 2 * kBlockSteps + 1;  // Of the lanes' rows of integers.

// Where the rows of each sample start in the array, and how many of their 32 values the brick has.
struct SamplePlaces {
  i64 offsets[SampleRow::kCount][Neighbourhood::kRows];
  u8 counts[SampleRow::kCount][Neighbourhood::kRows];
  SampleRow samples[SampleRow::kCount];
};

struct FitShared {
  SamplePlaces places;
  Neighbourhood around;
  NormalEquations equations;
  alignas(16) float features[BrickHead::kTaps + 1][kWarpSize + 4];
};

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
  [[nodiscard]] __device__ __forceinline__ const BrickValues<Real>& map() const { return map_; }

  [[nodiscard]] __device__ __forceinline__ bool has(int lane, int position) const {
    return static_cast<u32>(position) < static_cast<u32>(__shfl_sync(ptx::kFullMask, length_, lane));
  }
  [[nodiscard]] __device__ __forceinline__ Bits bits_at(int lane, int position) const {
    return bits_at<false>(places_.offset(lane, position));
  }

  // Each thread finds the rows of one sample, and prefetches them into L2.
  __device__ __forceinline__ void place_samples(SamplePlaces& places) const {
    const int index = ptx::lane_index();
    const SampleRow sample = places.samples[index] = SampleRow::of(brick_, index);
#pragma unroll 1
    for (int row = 0; row < Neighbourhood::kRows; ++row) {
      const int lane = sample.row - Neighbourhood::rows_up(row);
      const int position = (sample.plane - Neighbourhood::planes_back(row)) * brick_.width + sample.column;
      const int left = min(__shfl_sync(ptx::kFullMask, length_, lane) - position, brick_.width - sample.column);
      const int count = Neighbourhood::has_row(sample, a_.grid.is_solid, row) ? min(max(left, 0), kWarpSize) : 0;
      const i64 offset = places.offsets[index][row] = count > 0 ? places_.offset(lane, position) : places_.offset(0, 0);
      places.counts[index][row] = count;
      prefetch(offset);
      prefetch(offset + max(count - 1, 0));
    }
    __syncwarp();
  }

  // Chooses the brick's kind and its usual exception, which the later calls need. The head lacks its weights.
  __device__ __forceinline__ BrickHead survey(const SamplePlaces& places) {
    constexpr int kInFlight = 4;
    Survey<Real> own;
#pragma unroll 1
    for (int first = 0; first < SampleRow::kCount; first += kInFlight) {
      Sampled values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) values[i] = sampled<false>(places, first + i, Neighbourhood::kOwn);
      issue_loads();
#pragma unroll
      for (const Sampled& value : values) {
        const Bits before = __shfl_up_sync(ptx::kFullMask, value.bits, 1);
        if (value.is_present) own.add(value.bits, before, a_.dtype, quantizer_);
      }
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
    auto& [places, around, equations, features] = shared;
    const int lane = ptx::lane_index();
    const int first_row = lane % kHalf;
    const int first_column = (first_row + lane / kHalf) % kHalf;
    float sums[2][2] = {};
#pragma unroll 1
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = places.samples[index];
      is_plain_ ? load_sample<true>(places, index, around) : load_sample<false>(places, index, around);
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
  [[nodiscard]] __device__ __forceinline__ bool is_narrow() const {
    return sizeof(Real) == 4 && a_.dtype != F32::kDtype;
  }

  // kIsPlain: the values are f32 or f64, and have steps.
  template <bool kIsPlain>
  [[nodiscard]] __device__ __forceinline__ int integer_of(Bits bits) const {
    const BrickValues<Real> plain{F32::kDtype, false, map_.low_bits, map_.usual};
    return (kIsPlain ? plain : map_).integer_of(bits, quantizer_);
  }

  template <bool kIsPlain>
  [[nodiscard]] __device__ __forceinline__ Bits bits_at(i64 offset) const {
    if (!kIsPlain && is_narrow()) return static_cast<const u16*>(a_.array.x)[offset];
    return static_cast<const Bits*>(a_.array.x)[offset];
  }

  __device__ __forceinline__ void prefetch(i64 offset) const {
    ptx::prefetch_l2(static_cast<const u8*>(a_.array.x) + offset * (is_narrow() ? 2 : int{sizeof(Bits)}));
  }

  // This thread's value in a row of a sample.
  struct Sampled {
    Bits bits;
    bool is_present;
  };

  template <bool kIsPlain>
  [[nodiscard]] __device__ __forceinline__ Sampled sampled(const SamplePlaces& places, int index, int row) const {
    const bool is_present = ptx::lane_index() < places.counts[index][row];
    return {bits_at<kIsPlain>(places.offsets[index][row] + (is_present ? u32(ptx::lane_index()) : 0)), is_present};
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void load_sample(const SamplePlaces& places, int index, Neighbourhood& around) const {
    Sampled values[Neighbourhood::kRows];
#pragma unroll
    for (int row = 0; row < Neighbourhood::kRows; ++row) values[row] = sampled<kIsPlain>(places, index, row);
    issue_loads();
#pragma unroll
    for (int row = 0; row < Neighbourhood::kRows; ++row) {
      const int integer = integer_of<kIsPlain>(values[row].bits);
      around.integers[row][ptx::lane_index()] = values[row].is_present ? integer : kAbsent;
    }
  }

  // For f32 in steps. The bits are copied to the rows with all loads in flight, and each lane then converts its own.
  // Returns whether all are numbers. Most blocks have only those, so kIsWhole expects that, and takes the fewest tests.
  template <bool kIsWhole>
  __device__ __forceinline__ bool load_plain(int block, int* rows) const {
    const int lane = ptx::lane_index();
    if (kIsWhole && is_uniformly(lane < brick_.height && length_ == 0)) return false;
    BrickPlaces::Walk<const Bits> walk(places_, static_cast<const Bits*>(a_.array.x), block);
    auto* to = reinterpret_cast<u32*>(rows) + lane;
    __syncwarp();
#pragma unroll(kIsWhole ? 8 : 2)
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
#pragma unroll(kIsWhole ? 8 : 4)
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
