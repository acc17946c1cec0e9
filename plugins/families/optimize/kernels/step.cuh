// An optimizer's step for many parameters. A warp takes a block of moments, and a lane eight neighbouring values.
#pragma once

#include "plugins/families/optimize/kernels/arguments.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::optimizer_step {

using Arguments = OptimizeArguments;
using optimize::FirstMap;
using optimize::Rule;
using optimize::SecondMap;

constexpr int kEach = optimize::kBlock / kWarpSize;

template <class Map>
struct Tables {
  typename Map::Levels levels;
  typename Map::Binades binades;

  // The whole block of threads must call it.
  __device__ __forceinline__ void copy(const Tables& from) {
    levels.of[threadIdx.x] = from.levels.of[threadIdx.x];
    if (threadIdx.x < Map::kBinades) binades.of[threadIdx.x] = from.binades.of[threadIdx.x];
  }
};

template <class Map>
__device__ constexpr Tables<Map> kTables = {Map::levels(), Map::binades()};

// A lane's share of a block. The usual one is whole, aligned and coded, so that no branch comes between its loads.
struct UsualShare {
  static constexpr bool kIsUsual = true;
  i64 first;

  [[nodiscard]] __device__ __forceinline__ int length() const { return kEach; }
};

struct AnyShare {
  static constexpr bool kIsUsual = false;
  i64 first;
  i64 count;  // Of the parameter.

  [[nodiscard]] __device__ __forceinline__ int length() const {
    return static_cast<int>(lesser<i64>(count - first, kEach));
  }
};

// A share's words. Those past its length are zeros.
template <class Word>
struct alignas(lesser<int>(kEach * sizeof(Word), 16)) Eight {
  u32 words[kEach * sizeof(Word) / 4];

  template <class Share>
  static __device__ __forceinline__ Eight load(const void* data, Share share) {
    const Word* from = static_cast<const Word*>(data) + share.first;
    Eight eight{};
    if constexpr (Share::kIsUsual) {
      eight = *reinterpret_cast<const Eight*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (i < share.length()) eight.put(i, from[i]);
      }
    }
    return eight;
  }

  template <class Share>
  __device__ __forceinline__ void store(void* data, Share share) const {
    Word* to = static_cast<Word*>(data) + share.first;
    if constexpr (Share::kIsUsual) {
      *reinterpret_cast<Eight*>(to) = *this;
    } else {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (i < share.length()) to[i] = at(i);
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

template <class T, class Share>
__device__ __forceinline__ void load_floats(const void* data, Share share, float (&values)[kEach]) {
  if constexpr (sizeof(T) == 4) {
    const auto eight = Eight<u32>::load(data, share);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = float_from_bits(eight.at(i));
  } else {
    const auto eight = Eight<u16>::load(data, share);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = T{eight.at(i)}.widen();
  }
}

template <class Arch, class T, class Share>
__device__ __forceinline__ void store_floats(void* data, Share share, const float (&values)[kEach]) {
  if constexpr (sizeof(T) == 4) {
    Eight<u32> eight;
#pragma unroll
    for (int i = 0; i < kEach; ++i) eight.words[i] = bits_of(values[i]);
    eight.store(data, share);
  } else {
    Eight<u16> eight;
#pragma unroll
    for (int i = 0; i < kEach; i += 2) eight.words[i / 2] = ptx::cvt_rn_x2<Arch, T>(values[i], values[i + 1]);
    eight.store(data, share);
  }
}

// The first or the second, of one block. The whole warp must store it.
template <class Arch, class Map, class Share>
struct Moment {
  void* data;
  float* scales;
  Share share;
  const Tables<Map>& tables;

  __device__ __forceinline__ void load(float (&values)[kEach]) const {
    if (!Share::kIsUsual && scales == nullptr) return load_floats<F32>(data, share, values);
    const auto codes = Eight<u8>::load(data, share);
    const float scale = scales[share.first / optimize::kBlock];
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = rounded_product(tables.levels.of[codes.at(i)], scale);
  }

  __device__ __forceinline__ void store(const float (&values)[kEach], const float (&dithers)[kEach]) const {
    if (!Share::kIsUsual && scales == nullptr) return store_floats<Arch, F32>(data, share, values);
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) largest = max(largest, i < share.length() ? magnitude_bits(values[i]) : 0);
    const optimize::MomentScale scale(ptx::redux_max<Arch>(largest));
    if (ptx::lane_index() == 0) scales[share.first / optimize::kBlock] = scale.scale;
    Eight<u8> codes{};
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      codes.put(i, Map::code_of(rounded_product(values[i], scale.factor), dithers[i], tables.binades) & 255);
    codes.store(data, share);
  }
};

struct Shared {
  Tables<FirstMap> first;
  Tables<SecondMap> second;
  optimize::Update update;
  alignas(16) float dithers[optimize::kBlock];
};

// Gives the lane's number of skipped values.
template <class Arch, class T, Rule kRule, class Share>
__device__ __forceinline__ u32 step_block(const ParameterTensors& p, const Shared& shared, Share share) {
  const Moment<Arch, FirstMap, Share> first_moment{p.moments[0], p.scales[0], share, shared.first};
  const Moment<Arch, SecondMap, Share> second_moment{p.moments[1], p.scales[1], share, shared.second};
  float values[kEach];
  float gradients[kEach];
  float firsts[kEach];
  float seconds[kEach] = {};
  load_floats<T>(p.values, share, values);
  load_floats<T>(p.gradient, share, gradients);
  first_moment.load(firsts);
  if (kRule == Rule::kAdam) second_moment.load(seconds);

  u32 skipped = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    optimize::State state{values[i], firsts[i], seconds[i]};
    if (!shared.update.template apply<kRule>(gradients[i], state) && i < share.length()) ++skipped;
    values[i] = state.value;
    firsts[i] = state.first;
    seconds[i] = state.second;
  }

  store_floats<Arch, T>(p.values, share, values);
  float dithers[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) dithers[i] = shared.dithers[ptx::lane_index() * kEach + i];
  first_moment.store(firsts, dithers);
  if (kRule == Rule::kAdam) second_moment.store(seconds, dithers);
  return skipped;
}

template <class Arch, class Format, class T, OptimizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() == optimize::kCodeCount, "a thread brings an entry of each table");
  __shared__ Shared shared;
  int index = 0;
#pragma unroll
  for (int distance = 32; distance > 0; distance /= 2) {
    if (index + distance < a.count && a.parameters[index + distance].first_block <= blockIdx.x) index += distance;
  }
  const ParameterTensors& p = a.parameters[index];
  shared.first.copy(kTables<FirstMap>);
  shared.second.copy(kTables<SecondMap>);
  const double step = optimize::read_number(p.step, p.step_dtype, a.settings.step);
  if (threadIdx.x == 0) {
    shared.update = {a.settings, step, optimize::read_number(a.rate, a.rate_dtype, a.settings.learning_rate),
                     T::kDtype};
  }
  shared.dithers[threadIdx.x] = optimize::Dither(step).at(static_cast<int>(threadIdx.x));
  __syncthreads();

  const i64 begin = i64{blockIdx.x - p.first_block} * values_in_block(kTile);
  const i64 end = lesser(begin + values_in_block(kTile), p.count);
  const auto address = [](const void* data) { return reinterpret_cast<u64>(data); };
  const u64 addresses = address(p.values) | address(p.gradient) | address(p.moments[0]) | address(p.moments[1]);
  const i64 usual_end = p.scales[0] != nullptr && addresses % 16 == 0 ? end - end % optimize::kBlock : 0;
  u32 skipped = 0;
  optimize::with_rule(a.settings.rule, [&]<Rule kRule>() {
    constexpr int kStride = kTile.warps * optimize::kBlock;
    const int own = ptx::lane_index() * kEach;
    i64 block = begin + ptx::warp_index() * optimize::kBlock;
#pragma unroll 1
    for (; block < usual_end; block += kStride)
      skipped += step_block<Arch, T, kRule>(p, shared, UsualShare{block + own});
#pragma unroll 1
    for (; block < end; block += kStride)
      skipped += step_block<Arch, T, kRule>(p, shared, AnyShare{block + own, p.count});
  });
  if (skipped != 0 && a.skipped != nullptr) atomicAdd(a.skipped, u64{skipped});
}

}  // namespace kernlet::kernels::optimizer_step
