// A warp finds a brick's head from a sample of its rows.
#pragma once

#include "plugins/families/compress/kernels/brick_input.cuh"

namespace kernlet::kernels::compress_bricks {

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
class BrickSample {
 public:
  using Input = BrickInput<Arch, Real>;
  using Bits = typename Input::Bits;

  // Each thread finds the rows of one sample, and prefetches them into L2.
  __device__ __forceinline__ BrickSample(const BrickArguments& a, const Brick& brick, const Input& input,
                                         FitShared& shared)
      : a_(a), input_(input), shared_(shared) {
    SamplePlaces& places = shared.places;
    const int index = ptx::lane_index();
    const SampleRow sample = places.samples[index] = SampleRow::of(brick, index);
#pragma unroll 1
    for (int row = 0; row < Neighbourhood::kRows; ++row) {
      const int lane = sample.row - Neighbourhood::rows_up(row);
      const int position = (sample.plane - Neighbourhood::planes_back(row)) * brick.width + sample.column;
      const int left = min(__shfl_sync(ptx::kFullMask, input.length(), lane) - position, brick.width - sample.column);
      const int count = Neighbourhood::has_row(sample, a_.grid.is_solid, row) ? min(max(left, 0), kWarpSize) : 0;
      const i64 offset = places.offsets[index][row] =
          count > 0 ? input.places().offset(lane, position) : input.places().offset(0, 0);
      places.counts[index][row] = count;
      input.prefetch(offset);
      input.prefetch(offset + max(count - 1, 0));
    }
    __syncwarp();
  }

  // Chooses the brick's kind and its usual exception. The head lacks its weights.
  __device__ __forceinline__ BrickHead survey(const Quantizer<Real>& quantizer) const {
    constexpr int kInFlight = 4;
    Survey<Real> own;
#pragma unroll 1
    for (int first = 0; first < SampleRow::kCount; first += kInFlight) {
      Sampled values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        values[i] = input_.is_narrow() ? sampled<u16>(first + i, Neighbourhood::kOwn)
                                       : sampled<Bits>(first + i, Neighbourhood::kOwn);
      }
      issue_loads();
#pragma unroll
      for (const Sampled& value : values) {
        const Bits before = __shfl_up_sync(ptx::kFullMask, value.bits, 1);
        if (value.is_present) own.add(value.bits, before, a_.dtype, quantizer);
      }
    }
#pragma unroll 1
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      own.largest_steps = max(own.largest_steps, __shfl_xor_sync(ptx::kFullMask, own.largest_steps, distance));
      own.usual_key = max(own.usual_key, __shfl_xor_sync(ptx::kFullMask, own.usual_key, distance));
      own.misfits += __shfl_xor_sync(ptx::kFullMask, own.misfits, distance);
    }
    return own.head(a_.dtype, quantizer);
  }

  // The sums are symmetric. Each of 28 threads adds up a block of 2 x 2 on or above the diagonal, over the samples in
  // their order. The input must have its head.
  __device__ __forceinline__ void fit(BrickHead& head) const {
    constexpr int kTaps = BrickHead::kTaps;
    constexpr int kHalf = (kTaps + 1) / 2;
    auto& [places, around, equations, features] = shared_;
    const int lane = ptx::lane_index();
    const int first_row = lane % kHalf;
    const int first_column = (first_row + lane / kHalf) % kHalf;
    float sums[2][2] = {};
    Sampled rows[Neighbourhood::kRows];
    load_sample(0, rows);
#pragma unroll 1
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = places.samples[index];
      input_.is_plain() ? convert_sample<true>(rows, around) : convert_sample<false>(rows, around);
      load_sample((index + 1) % SampleRow::kCount, rows);  // It arrives while this one is summed.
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

 private:
  // This thread's value in a row of a sample.
  struct Sampled {
    Bits bits;
    bool is_present;
  };

  template <class Stored>
  [[nodiscard]] __device__ __forceinline__ Sampled sampled(int index, int row) const {
    const bool is_present = ptx::lane_index() < shared_.places.counts[index][row];
    const u32 own = is_present ? ptx::lane_index() : 0;
    return {static_cast<const Stored*>(a_.array.x)[shared_.places.offsets[index][row] + own], is_present};
  }

  __device__ __forceinline__ void load_sample(int index, Sampled* values) const {
    if (is_uniformly(input_.is_narrow())) {
#pragma unroll
      for (int row = 0; row < Neighbourhood::kRows; ++row) values[row] = sampled<u16>(index, row);
    } else {
#pragma unroll
      for (int row = 0; row < Neighbourhood::kRows; ++row) values[row] = sampled<Bits>(index, row);
    }
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void convert_sample(const Sampled* values, Neighbourhood& around) const {
#pragma unroll
    for (int row = 0; row < Neighbourhood::kRows; ++row) {
      const int integer = input_.template integer_of<kIsPlain>(values[row].bits);
      around.integers[row][ptx::lane_index()] = values[row].is_present ? integer : kAbsent;
    }
  }

  const BrickArguments& a_;
  const Input& input_;
  FitShared& shared_;
};

}  // namespace kernlet::kernels::compress_bricks
