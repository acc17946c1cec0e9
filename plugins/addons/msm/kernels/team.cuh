// Where latency counts, a team of lanes works on one point, and each makes another of a formula's products. The whole
// warp calls these functions.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/math/points.hpp"

namespace kernlet::kernels {

using msm::kTeam;

template <class Field>
__device__ __forceinline__ Field of_lane(Field value, int lane) {
#pragma unroll
  for (int part = 0; part < Field::kDegree; ++part) {
#pragma unroll
    for (u32& limb : value.part(part).number.limbs) limb = __shfl_sync(~0U, limb, lane, kTeam);
  }
  return value;
}

// Lane i gets argument i, and the later lanes the last.
template <int kLane = 0, class Field, class... Rest>
__device__ __forceinline__ Field by_lane(const Field& first, const Rest&... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return select(threadIdx.x % kTeam == kLane, first, by_lane<kLane + 1>(rest...));
  }
}

// *to += *from in four rounds of products, if `to` is set.
template <class Field>
__device__ __forceinline__ void add_in_teams(msm::Xyzz<Field>* to, const msm::Xyzz<Field>* from) {
  constexpr int kCoordinates = 4;
  const int lane = threadIdx.x % kTeam;
  const bool adds = to != nullptr && !from->is_infinity();
  const bool copies = adds && to->is_infinity();
  const auto coordinate = [&](const msm::Xyzz<Field>* point, int index) { return adds ? (&point->x)[index] : Field{}; };
  // Lanes 0 to 3 rescale the sum's coordinates by the other's, and lanes 4 and 5 the other's x and y.
  const bool is_first = lane < kCoordinates;
  const Field own =
      coordinate(is_first ? to : from, lane % kCoordinates) * coordinate(is_first ? from : to, 2 + lane % 2);
  const Field run = of_lane(own, 4) - of_lane(own, 0);
  const Field rise = of_lane(own, 5) - of_lane(own, 1);
  const Field squares = square(by_lane(rise, run));
  const Field third = select(lane % 2 == 0, own, run) * of_lane(squares, 1);
  const Field first_x = of_lane(third, 0);
  const Field run_cubed = of_lane(third, 1);
  const Field x = of_lane(squares, 0) - run_cubed - (first_x + first_x);
  const Field fourth = by_lane(rise, own) * by_lane(first_x - x, run_cubed);
  const Field result = by_lane(x, of_lane(fourth, 0) - fourth, third, fourth);

  if (!adds || !is_first) return;
  if (copies || !run.is_zero() || !rise.is_zero()) {
    (&to->x)[lane] = copies ? coordinate(from, lane) : result;
  } else if (lane == 0) {
    double_point(*to);
  }
}

}  // namespace kernlet::kernels
