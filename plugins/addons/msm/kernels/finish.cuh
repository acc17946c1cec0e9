// Turns a row's total into its point. That takes 256 doublings in a row, so four lanes share the products of each.
#pragma once

#include "plugins/addons/msm/kernels/math/conversion.hpp"

namespace kernlet::kernels::finish {

using Arguments = msm::FinishArguments;

constexpr int kQuad = 4;

template <class Field>
__device__ __forceinline__ Field of_lane(Field value, int lane) {
#pragma unroll
  for (int part = 0; part < Field::kDegree; ++part) {
#pragma unroll
    for (u32& limb : value.part(part).number.limbs) limb = __shfl_sync(~0U, limb, lane, kQuad);
  }
  return value;
}

// As double_point, in three rounds of products. The lanes of a quad hold the same point, and the whole warp calls it.
template <class Field>
__device__ __forceinline__ void double_in_quads(msm::Xyzz<Field>& point, int times) {
  const int lane = threadIdx.x % kQuad;
  // Lanes 0 and 1 keep x and y, lane 2 zz, and lane 3 zzz.
  Field x = point.x;
  Field y = point.y;
  Field z = select(lane == 2, point.zz, point.zzz);
#pragma unroll 1
  for (; times > 0; --times) {
    const Field run = y + y;
    const Field own = square(select(lane == 0, x, run));  // x^2 in lane 0, and run^2 in the others.
    const Field rise = own + own + own;
    // rise^2, x run^2, zz run^2 and run^3.
    const Field second = select(lane == 0, rise, select(lane == 1, x, select(lane == 2, z, run))) * select(lane == 0, rise, own);
    const Field first_x = of_lane(second, 1);
    const Field run_cubed = of_lane(second, 3);
    x = of_lane(second, 0) - (first_x + first_x);
    const Field third = select(lane == 0, rise, select(lane == 1, y, z)) * select(lane == 0, first_x - x, run_cubed);
    y = of_lane(third, 0) - of_lane(third, 1);
    z = select(lane == 2, second, third);
  }
  point = {x, y, of_lane(z, 2), of_lane(z, 3)};
}

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Point = msm::Xyzz<typename G::Field>;
  constexpr int kQuads = kTile.threads() / kQuad;
  constexpr int kSlotsOfQuad = (msm::kDigitBits - 1) / kQuads;
  __shared__ Point sums[kQuads];
  const int quad = threadIdx.x / kQuad;
  const Point* slots = args.totals.of<Point>(blockIdx.x).slots + quad * kSlotsOfQuad;

  // Horner's rule over each quad's slots, and then a tree over the quads.
  Point sum = quad == kQuads - 1 ? slots[kSlotsOfQuad] : Point{};
  int slots_left = kSlotsOfQuad;
  int quads_left = kQuads;
#pragma unroll 1
  while (quads_left > 1) {
    int doublings = 1;
    Point lower{};
    if (slots_left > 0) {
      lower = slots[--slots_left];
    } else {
      if (threadIdx.x % kQuad == 0) sums[quad] = sum;
      __syncthreads();
      doublings = (msm::kDigitBits - 1) / quads_left;
      quads_left /= 2;
      sum = {};
      if (quad < quads_left) lower = sums[2 * quad], sum = sums[2 * quad + 1];
      __syncthreads();
    }
    if (__any_sync(~0U, !sum.is_infinity()) != 0) double_in_quads(sum, doublings);
    add_to(sum, lower);
  }
  if (threadIdx.x == 0) msm::write_sum<G>(args, blockIdx.x, sum);
}

}  // namespace kernlet::kernels::finish
