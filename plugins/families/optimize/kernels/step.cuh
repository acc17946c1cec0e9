// A fused optimizer step for many parameters in one launch. A warp takes a block of 256 values, whose 8-bit moments
// share a scale, and a lane takes eight neighbours of them.
#pragma once

#include "plugins/families/optimize/kernels/arguments.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::optimizer_step {

using Arguments = OptimizeArguments;
using optimize::FirstMap;
using optimize::Rule;
using optimize::SecondMap;

constexpr int kLaneValues = optimize::kBlock / kWarpSize;

template <class Map>
struct Tables {
  typename Map::Levels levels;
  typename Map::Binades binades;

  // Copies the tables to shared memory. The whole thread block must call it.
  __device__ __forceinline__ void copy(const Tables& from) {
    levels.of[threadIdx.x] = from.levels.of[threadIdx.x];
    if (threadIdx.x < Map::kBinades) binades.of[threadIdx.x] = from.binades.of[threadIdx.x];
  }
};

template <class Map>
__device__ constexpr Tables<Map> kTables = {Map::levels(), Map::binades()};

// A lane's values of a block. A full block is whole, aligned and has 8-bit moments, so no branch comes between its
// loads.
struct FullSlice {
  static constexpr bool kIsFull = true;
  i64 first;

  [[nodiscard]] __device__ __forceinline__ int length() const { return kLaneValues; }
};

struct AnySlice {
  static constexpr bool kIsFull = false;
  i64 first;
  i64 count;  // The parameter's size.

  [[nodiscard]] __device__ __forceinline__ int length() const {
    return static_cast<int>(lesser<i64>(count - first, kLaneValues));
  }
};

// A lane's values as they are stored. Those past its length are zeros.
template <class Word>
struct alignas(lesser<int>(kLaneValues * sizeof(Word), 16)) Stored {
  u32 words[kLaneValues * sizeof(Word) / 4];

  template <class Slice>
  static __device__ __forceinline__ Stored load(const void* data, Slice slice) {
    const Word* from = static_cast<const Word*>(data) + slice.first;
    Stored stored{};
    if constexpr (Slice::kIsFull) {
      stored = *reinterpret_cast<const Stored*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        if (i < slice.length()) stored.put(i, from[i]);
      }
    }
    return stored;
  }

  template <class Slice>
  __device__ __forceinline__ void store(void* data, Slice slice) const {
    Word* to = static_cast<Word*>(data) + slice.first;
    if constexpr (Slice::kIsFull) {
      *reinterpret_cast<Stored*>(to) = *this;
    } else {
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        if (i < slice.length()) to[i] = at(i);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Word at(int i) const {
    return static_cast<Word>(words[i * sizeof(Word) / 4] >> (i * sizeof(Word) % 4 * 8));
  }
  __device__ __forceinline__ void put(int i, u32 word) {
    words[i * sizeof(Word) / 4] += word << (i * sizeof(Word) % 4 * 8);
  }
};

template <class T, class Slice>
__device__ __forceinline__ void load_floats(const void* data, Slice slice, float (&values)[kLaneValues]) {
  if constexpr (sizeof(T) == 4) {
    const auto stored = Stored<u32>::load(data, slice);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) values[i] = float_from_bits(stored.at(i));
  } else {
    const auto stored = Stored<u16>::load(data, slice);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) values[i] = T{stored.at(i)}.widen();
  }
}

template <class Arch, class T, class Slice>
__device__ __forceinline__ void store_floats(void* data, Slice slice, const float (&values)[kLaneValues]) {
  if constexpr (sizeof(T) == 4) {
    Stored<u32> stored;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) stored.words[i] = bits_of(values[i]);
    stored.store(data, slice);
  } else {
    Stored<u16> stored;
#pragma unroll
    for (int i = 0; i < kLaneValues; i += 2) stored.words[i / 2] = ptx::cvt_rn_x2<Arch, T>(values[i], values[i + 1]);
    stored.store(data, slice);
  }
}

// The first or the second moment of one block. The whole warp must store it, since the scale is a warp reduction.
template <class Arch, class Map, class Slice>
struct Moment {
  void* data;
  float* scales;
  Slice slice;
  const Tables<Map>& tables;

  __device__ __forceinline__ void load(float (&values)[kLaneValues]) const {
    if (!Slice::kIsFull && scales == nullptr) return load_floats<F32>(data, slice, values);
    const auto codes = Stored<u8>::load(data, slice);
    const float scale = scales[slice.first / optimize::kBlock];
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) values[i] = rounded_product(tables.levels.of[codes.at(i)], scale);
  }

  __device__ __forceinline__ void store(const float (&values)[kLaneValues], const float (&dithers)[kLaneValues]) const {
    if (!Slice::kIsFull && scales == nullptr) return store_floats<Arch, F32>(data, slice, values);
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) largest = max(largest, i < slice.length() ? magnitude_bits(values[i]) : 0);
    const optimize::MomentScale scale(ptx::redux_max<Arch>(largest));
    if (ptx::lane_index() == 0) scales[slice.first / optimize::kBlock] = scale.scale;
    Stored<u8> codes{};
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i)
      codes.put(i, Map::code_of(rounded_product(values[i], scale.factor), dithers[i], tables.binades) & 255);
    codes.store(data, slice);
  }
};

struct Shared {
  Tables<FirstMap> first;
  Tables<SecondMap> second;
  optimize::Update update;
  alignas(16) float dithers[optimize::kBlock];
};

// Updates one block. Returns how many values the lane skipped.
template <class Arch, class T, Rule kRule, class Slice>
__device__ __forceinline__ u32 step_block(const ParameterTensors& p, const Shared& shared, Slice slice) {
  const Moment<Arch, FirstMap, Slice> first_moment{p.moments[0], p.scales[0], slice, shared.first};
  const Moment<Arch, SecondMap, Slice> second_moment{p.moments[1], p.scales[1], slice, shared.second};

  // Load, and dequantize the moments.
  float values[kLaneValues];
  float gradients[kLaneValues];
  float firsts[kLaneValues];
  float seconds[kLaneValues] = {};
  load_floats<T>(p.values, slice, values);
  load_floats<T>(p.gradient, slice, gradients);
  first_moment.load(firsts);
  if (kRule == Rule::kAdam) second_moment.load(seconds);

  // Update.
  u32 skipped = 0;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    optimize::State state{values[i], firsts[i], seconds[i]};
    if (!shared.update.template apply<kRule>(gradients[i], state) && i < slice.length()) ++skipped;
    values[i] = state.value;
    firsts[i] = state.first;
    seconds[i] = state.second;
  }

  // Store, and quantize the moments.
  store_floats<Arch, T>(p.values, slice, values);
  float dithers[kLaneValues];
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) dithers[i] = shared.dithers[ptx::lane_index() * kLaneValues + i];
  first_moment.store(firsts, dithers);
  if (kRule == Rule::kAdam) second_moment.store(seconds, dithers);
  return skipped;
}

template <class Arch, class Format, class T, OptimizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() == optimize::kCodeCount, "a thread brings an entry of each table");
  constexpr int kFirstDistance = 32;
  static_assert(Arguments::kMostParameters <= 2 * kFirstDistance, "the search must reach every parameter");
  __shared__ Shared shared;

  // Find this thread block's parameter, by binary search.
  int index = 0;
#pragma unroll
  for (int distance = kFirstDistance; distance > 0; distance /= 2) {
    if (index + distance < a.count && a.parameters[index + distance].first_block <= blockIdx.x) index += distance;
  }
  const ParameterTensors& p = a.parameters[index];

  // Fill shared memory: the tables, the update's coefficients and the dither.
  shared.first.copy(kTables<FirstMap>);
  shared.second.copy(kTables<SecondMap>);
  const double step = optimize::read_number(p.step, p.step_dtype, a.settings.step);
  if (threadIdx.x == 0) {
    shared.update = {a.settings, step, optimize::read_number(a.rate, a.rate_dtype, a.settings.learning_rate),
                     T::kDtype};
  }
  shared.dithers[threadIdx.x] = optimize::Dither(step).at(static_cast<int>(threadIdx.x));
  __syncthreads();

  // The full blocks take the vectorized path, and the rest the general one.
  const i64 begin = i64{blockIdx.x - p.first_block} * values_in_block(kTile);
  const i64 end = lesser(begin + values_in_block(kTile), p.count);
  const auto address = [](const void* data) { return reinterpret_cast<u64>(data); };
  const u64 addresses = address(p.values) | address(p.gradient) | address(p.moments[0]) | address(p.moments[1]);
  const i64 full_end = p.scales[0] != nullptr && addresses % 16 == 0 ? end - end % optimize::kBlock : 0;
  u32 skipped = 0;
  optimize::with_rule(a.settings.rule, [&]<Rule kRule>() {
    constexpr int kStride = kTile.warps * optimize::kBlock;
    const int own = ptx::lane_index() * kLaneValues;
    i64 block = begin + ptx::warp_index() * optimize::kBlock;
#pragma unroll 1
    for (; block < full_end; block += kStride) skipped += step_block<Arch, T, kRule>(p, shared, FullSlice{block + own});
#pragma unroll 1
    for (; block < end; block += kStride)
      skipped += step_block<Arch, T, kRule>(p, shared, AnySlice{block + own, p.count});
  });
  if (skipped != 0 && a.skipped != nullptr) atomicAdd(a.skipped, u64{skipped});
}

}  // namespace kernlet::kernels::optimizer_step
