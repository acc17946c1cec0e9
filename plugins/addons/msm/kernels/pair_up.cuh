// Sums each group of sorted entries in affine coordinates, which takes 6 products for an addition instead of 10.
//
// A group is within one bucket, since the sort has padded those. A thread takes many groups at once, and adds their
// neighbouring points in rounds. A round's additions share one inversion: on the way up it stores the product of the
// slopes' runs so far, and on the way down it takes them off one by one. That moves five points' bytes for each
// addition, so it pays only on a GPU with fast memory.
#pragma once

#include "plugins/addons/msm/kernels/entries.cuh"
#include "plugins/addons/msm/kernels/inbox.cuh"
#include "plugins/addons/msm/kernels/inlined.cuh"
#include "plugins/addons/msm/kernels/math/points.hpp"

namespace kernlet::kernels::pair_up {

using Arguments = msm::PairArguments;

// A thread's points in global memory, interleaved with those of its warp.
template <class Field>
struct Row {
  static constexpr int kQuads = sizeof(Field) / 16;

  uint4* quads;

  // Coordinate 2 i is the x of point i, and the next is its y.
  [[nodiscard]] __device__ __forceinline__ uint4* place_of(u32 coordinate) const {
    return quads + coordinate * (kQuads * kWarpSize);
  }
  __device__ __forceinline__ void store(u32 coordinate, Field value) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const u32* limbs = msm::quad_in(value, i);
      place_of(coordinate)[i * kWarpSize] = {limbs[0], limbs[1], limbs[2], limbs[3]};
    }
  }
};

// Each thread's inverse, from one inversion by one warp. The warps take turns at that, since each has its own
// scheduler.
template <int kWarps, class Field>
__device__ __noinline__ Field inverse_in_block(Field own) {
  __shared__ Field values[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  values[warp][lane] = own;
  __syncthreads();
  if (warp == blockIdx.x % kWarps) {
    Field products[kWarps] = {values[0][lane]};
#pragma unroll 1
    for (int i = 1; i < kWarps; ++i) products[i] = products[i - 1] * values[i][lane];
    Field over = inverse(products[kWarps - 1]);
#pragma unroll 1
    for (int i = kWarps - 1; i > 0; --i) {
      const Field value = values[i][lane];
      values[i][lane] = over * products[i - 1];
      over = over * value;
    }
    values[0][lane] = over;
  }
  __syncthreads();
  return values[warp][lane];
}

// One round over some of a thread's groups. The first reads the entries' points, and the last writes the sums.
template <class Arch, class Products, class Field, int kThreads>
class Round {
 public:
  __device__ __forceinline__ Round(const Arguments& args, u32 first_group, int round, Row<Field> from, Row<Field> to)
      : args_(args),
        first_group_(first_group),
        is_first_(round == 0),
        is_last_(round == args.rounds - 1),
        from_(from),
        to_(to) {}

  // A pair's points are asked for a step before their turn, and its entries two.
  __device__ __forceinline__ void add(u32 pairs) {
    Field runs = Field::one();
    pairs_ = pairs;
    uint2 entries = entries_of(0);
    uint2 next = entries_of(1);
    request<false>(0, entries);
#pragma unroll 1
    for (u32 pair = 0; pair < pairs; ++pair) {
      const Two two = take<false>(entries);
      entries = next;
      request<false>(pair + 1, entries);
      next = entries_of(pair + 2);
      Field run;
      if (kind_of(pair, two, run) < Kind::kChord) continue;
      to_.store(2 * pair, runs);
      runs = msm::product<Products>(runs, run);
    }

    entries = entries_of(pairs - 1);
    next = entries_of(pairs - 2);
    request<true>(pairs - 1, entries);
    Field over_runs = inverse_in_block<kThreads / kWarpSize>(runs);
#pragma unroll 1
    for (u32 pair = pairs; pair-- > 0;) {
      const Two two = take<true>(entries);
      const Field earlier_runs = inbox_.take(kEarlierRuns);
      entries = next;
      request<true>(pair - 1, entries);
      next = entries_of(pair - 2);
      Affine sum = add_pair(pair, two, earlier_runs, over_runs);
      if (is_last_) {
        reinterpret_cast<Affine*>(args_.sums)[group_of(pair)] = mark_of(sum.x) == kInfinite ? Affine{} : sum;
      } else {
        to_.store(2 * pair, sum.x);
        to_.store(2 * pair + 1, sum.y);
      }
    }
  }

 private:
  using Affine = msm::Affine<Field>;
  enum class Kind : u8 { kInfinity, kFirst, kSecond, kChord, kTangent };  // Of a pair's sum.
  struct Two {
    Affine points[2];
  };
  static constexpr int kEarlierRuns = 4;  // Its slot, after those of the coordinates.

  // Between rounds, infinity has an x that no point has.
  static constexpr u32 kInfinite = ~0U;
  static __device__ __forceinline__ u32& mark_of(Field& x) { return x.part(0).number[Field::Base::Number::kLimbs - 1]; }

  [[nodiscard]] __device__ __forceinline__ u32 group_of(u32 own) const { return first_group_ + own * kThreads; }

  [[nodiscard]] __device__ __forceinline__ uint2 entries_of(u32 pair) const {
    if (!is_first_ || pair >= pairs_) return {};
    const int shift = args_.rounds - 1;
    return __ldg(reinterpret_cast<const uint2*>(args_.entries) + (group_of(pair >> shift) << shift) +
                 (pair & ((1U << shift) - 1)));
  }

  [[nodiscard]] __device__ __forceinline__ const Affine* point_of(u32 entry) const {
    return msm::point_of<Affine>(args_.points, entry == msm::kNoKey ? 0 : entry);
  }

  template <bool kIsOnTheWayDown>
  __device__ __forceinline__ void request(u32 pair, const uint2& entries) {
    if (pair >= pairs_) return;
    if (kIsOnTheWayDown) inbox_.request_interleaved(kEarlierRuns, to_.place_of(2 * pair));
    if (is_first_) {
#pragma unroll
      for (int slot = 0; slot < 4; slot += kIsOnTheWayDown ? 1 : 2)
        inbox_.request_scattered(slot, &point_of(slot < 2 ? entries.x : entries.y)->x + slot % 2);
    } else {
#pragma unroll
      for (int slot = 0; slot < 4; slot += kIsOnTheWayDown ? 1 : 2)
        inbox_.request_interleaved(slot, from_.place_of(4 * pair) + slot * Row<Field>::kQuads * kWarpSize);
    }
  }

  template <bool kHasY>
  [[nodiscard]] __device__ __forceinline__ Two take(const uint2& entries) const {
    inbox_.wait();
    Two two;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Affine& own = two.points[i];
      const u32 entry = i == 0 ? entries.x : entries.y;
      own.x = inbox_.take(2 * i);
      if (kHasY) own.y = inbox_.take(2 * i + 1);
      if (entry == msm::kNoKey || (own.x.is_zero() && is_first_ && point_of(entry)->y.is_zero()))
        mark_of(own.x) = kInfinite;
      if (kHasY && entry % 2 != 0) own.y = negated(own.y);
    }
    return two;
  }

  __device__ __forceinline__ Kind kind_of(u32 pair, Two two, Field& run) const {
    const bool lacks_first = mark_of(two.points[0].x) == kInfinite;
    if (mark_of(two.points[1].x) == kInfinite) return lacks_first ? Kind::kInfinity : Kind::kFirst;
    if (lacks_first) return Kind::kSecond;
    run = two.points[1].x - two.points[0].x;
    if (!run.is_zero()) return Kind::kChord;
    const uint2 entries = entries_of(pair);
    run = y_of(2 * pair, entries.x) + y_of(2 * pair + 1, entries.y);
    return run.is_zero() ? Kind::kInfinity : Kind::kTangent;
  }

  [[nodiscard]] __device__ __forceinline__ Field y_of(u32 point, u32 entry) const {
    const Field y = is_first_ ? msm::load_quads<Field>(reinterpret_cast<const uint4*>(&point_of(entry)->y), 1)
                              : msm::load_quads<Field>(from_.place_of(2 * point + 1), kWarpSize);
    return entry % 2 != 0 ? negated(y) : y;
  }

  // Takes the pair's run off the inverse.
  __device__ __forceinline__ Affine add_pair(u32 pair, const Two& two, const Field& earlier_runs,
                                             Field& over_runs) const {
    const Affine& first = two.points[0];
    Affine sum = two.points[1];
    Field run;
    const Kind kind = kind_of(pair, two, run);
    if (kind == Kind::kFirst) return first;
    if (kind == Kind::kInfinity) mark_of(sum.x) = kInfinite;
    if (kind < Kind::kChord) return sum;
    const Field both_x = first.x + sum.x;
    const Field rise = kind == Kind::kChord ? sum.y - first.y : msm::tangent_rise<Field>(first.x);
    const Field over_run = msm::product<Products>(over_runs, earlier_runs);
    over_runs = msm::product<Products>(over_runs, run);
    const Field slope = msm::product<Products>(rise, over_run);
    const Field x = msm::square<Products>(slope) - both_x;
    return {x, msm::product<Products>(slope, first.x - x) - first.y};
  }

  const Arguments& args_;
  u32 first_group_;
  u32 pairs_ = 0;
  bool is_first_;
  bool is_last_;
  Row<Field> from_;
  Row<Field> to_;
  msm::Inbox<Arch, Field, kEarlierRuns + 1, kThreads> inbox_;
};

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Field = typename G::Field;
  constexpr u32 kThreads = kTile.threads();
  const u32 all = *args.entry_count >> args.rounds;
  // The rounds write the two rows in turn.
  const u32 first_coordinates = args.most_groups << args.rounds;
  const u64 warp_quads = u64{first_coordinates} * 3 / 2 * Row<Field>::kQuads * kWarpSize;
  const Row<Field> first{reinterpret_cast<uint4*>(args.room) + grid_thread() / kWarpSize * warp_quads +
                         threadIdx.x % kWarpSize};
  const Row<Field> second{first.place_of(first_coordinates)};

  // A scheduler favours some of its warps. So blocks take turns as they come. The last lap's are shorter.
  __shared__ u32 ticket;
  for (;;) {
    if (threadIdx.x == 0) ticket = atomicAdd(args.tickets, 1U);
    __syncthreads();
    u32 start = 0;
    u32 turn = 0;
    for (u32 lap = 0; lap <= ticket / gridDim.x && start < all; ++lap) {
      turn = min(divide_up(all - start, gridDim.x * kThreads), args.most_groups);
      start += turn * kThreads * (lap == ticket / gridDim.x ? ticket % gridDim.x : gridDim.x);
    }
    if (start >= all) return;
    const u32 group = start + threadIdx.x;
    const u32 groups = group < all ? min(turn, divide_up(all - group, kThreads)) : 0;
#pragma unroll 1
    for (int round = 0; round < args.rounds; ++round) {
      const bool is_even = round % 2 == 0;
      Round<Arch, msm::HotProducts<Arch, kTile.inlines>, Field, kTile.threads()>(
          args, group, round, is_even ? second : first, is_even ? first : second)
          .add(groups << (args.rounds - 1 - round));
    }
  }
}

}  // namespace kernlet::kernels::pair_up
