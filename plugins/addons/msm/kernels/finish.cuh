// Turns a row's total into its point. That takes 256 doublings in a row, so teams make them. In projective coordinates
// a doubling is two rounds of products, and an addition four.
#pragma once

#include "plugins/addons/msm/kernels/math/conversion.hpp"
#include "plugins/addons/msm/kernels/team.cuh"

namespace kernlet::kernels::finish {

using Arguments = msm::FinishArguments;

// The point (x / z, y / z), or infinity if z is 0.
template <class Field>
struct Projective {
  Field x;
  Field y;
  Field z;
};

template <class Field>
__device__ __forceinline__ Projective<Field> projective(const msm::Xyzz<Field>& point) {
  const Field own = by_lane(point.x, point.y, point.zz) * by_lane(point.zzz, point.zz, point.zzz);
  return {of_lane(own, 0), of_lane(own, 1), of_lane(own, 2)};
}

// With t = 3 b z^2, the double is (2 x y (y^2 - 3 t), (y^2 - 3 t) (y^2 + t) + 8 y^2 t, 8 y^3 z).
template <class G, class Field>
__device__ __noinline__ void double_in_teams(Projective<Field>& point, int times) {
  const int lane = threadIdx.x % kTeam;
  Field y = point.y;
  const Field b = G::b();
  Field own = by_lane(point.x, y, point.z, (b + b + b) * point.z);  // Lanes 3 and 4 keep 3 b z.
  Field z = point.z;
#pragma unroll 1
  for (; times > 0; --times) {
    // x y, y^2, y z, t and 3 b y z.
    const Field first = select(lane == 1, y, own) * select(lane == 3, z, y);
    const Field twice = first + first;
    const Field more = twice + select(lane == 3, first, twice);
    const Field yy = of_lane(first, 1);
    const Field eight_yy = of_lane(more + more, 1);
    const Field difference = yy - of_lane(more, 3);
    const Field sum = yy + of_lane(first, 3);
    // x, a part of y, z, the other part of y, and 3 b z.
    const Field second = select(lane < 2, difference, eight_yy) * by_lane(twice, sum, first);
    y = of_lane(second, 1) + of_lane(second, 3);
    z = of_lane(second, 2);
    own = of_lane(second, lane == 3 ? 4 : lane);
  }
  point = {of_lane(own, 0), y, z};
}

template <class G, class Field>
__device__ __forceinline__ void add_projective(Projective<Field>& sum, const Projective<Field>& point) {
  const bool are_finite = !sum.z.is_zero() && !point.z.is_zero();
  if (sum.z.is_zero()) sum = point;
  if (__any_sync(~0U, are_finite) == 0) return;
  Field own = by_lane(sum.x, sum.y, sum.z, point.x, point.y) * select(threadIdx.x % kTeam < 3, point.z, sum.z);
  const Field x = of_lane(own, 0);
  const Field y = of_lane(own, 1);
  const Field z = of_lane(own, 2);
  const Field run = of_lane(own, 3) - x;
  const Field rise = of_lane(own, 4) - y;
  own = square(by_lane(rise, run));
  own = own * by_lane(z, run, x);
  const Field run_cubed = of_lane(own, 1);
  const Field first_x = of_lane(own, 2);
  const Field new_x = of_lane(own, 0) - run_cubed - (first_x + first_x);
  own = by_lane(run, rise, run_cubed) * by_lane(new_x, first_x - new_x, y, z);
  Projective<Field> result{of_lane(own, 0), of_lane(own, 1) - of_lane(own, 2), of_lane(own, 3)};

  if (const bool is_tangent = are_finite && run.is_zero() && rise.is_zero(); __any_sync(~0U, is_tangent) != 0) {
    Projective<Field> doubled = sum;
    double_in_teams<G>(doubled, 1);
    if (is_tangent) result = doubled;
  }
  if (are_finite) sum = result;
}

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Field = typename G::Field;
  using Point = Projective<Field>;
  constexpr int kTeams = kTile.threads() / kTeam;
  constexpr int kSlotsOfTeam = (msm::kDigitBits - 1) / kTeams;
  __shared__ Point sums[kTeams];
  const int team = threadIdx.x / kTeam;
  const auto* slots = args.totals.of<msm::Xyzz<Field>>(blockIdx.x).slots + team * kSlotsOfTeam;

  // Horner's rule over each team's slots, and then a tree over the teams. The last team has a slot more.
  Point sum{};
  int slots_left = kSlotsOfTeam + 1;
#pragma unroll 1
  for (int teams_left = kTeams; teams_left > 1;) {
    int doublings = 1;
    Point lower{};
    if (slots_left-- > 0) {
      lower = projective(slots[slots_left]);
      if (slots_left == kSlotsOfTeam && team != kTeams - 1) lower.z = {};
    } else {
      if (threadIdx.x % kTeam == 0) sums[team] = sum;
      __syncthreads();
      doublings = (msm::kDigitBits - 1) / teams_left;
      teams_left /= 2;
      sum = {};
      if (team < teams_left) lower = sums[2 * team], sum = sums[2 * team + 1];
      __syncthreads();
    }
    if (__any_sync(~0U, !sum.z.is_zero()) != 0) double_in_teams<G>(sum, doublings);
    add_projective<G>(sum, lower);
  }
  if (threadIdx.x != 0) return;
  const Field over_z = inverse(sum.z);
  msm::write_sum<G>(args, blockIdx.x, {(sum.x * over_z).reduced(), (sum.y * over_z).reduced()});
}

}  // namespace kernlet::kernels::finish
