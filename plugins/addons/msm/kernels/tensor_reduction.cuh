// Montgomery's reduction on the tensor cores, for the 32 products of a warp at once.
//
// Half of a product's multiplications are by the modulus, which is a constant. Let a wide number have the bytes b[i]
// below its limb n - 1. Modulo p, dividing them by 2^(32 (n - 1)) gives the sum of b[i] times a constant for each i.
// For a warp that is a product of two matrices of bytes. What remains is one step of the usual reduction.
#pragma once

#include "plugins/addons/msm/kernels/math/field.hpp"
#include "plugins/addons/msm/kernels/ptx/byte_mma.cuh"
#include "plugins/kernels/base.hpp"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::msm {

// The constants, as each lane holds them for mma. The columns are ordered so that lane 4g + q gets quarter q of a sum:
// its two columns of tile t are bytes 2t and 2t + 1 of that.
template <class Prime>
struct ReductionMatrix {
  using Number = typename Modulus<Prime>::Number;
  static constexpr int kTiles = Number::kLimbs / 2;
  static constexpr int kSteps = Number::kBytes / 16;
  static constexpr int kQuads = divide_up(kTiles * kSteps, 4);

  alignas(16) u32 words[kQuads][kernels::kWarpSize][4] = {};

  // An instruction's two words are neighbours.
  static KL_PORTABLE constexpr int word_of(int tile, int step) { return step < 2 ? 2 * tile + step : 2 * kTiles + tile; }

  KL_PORTABLE constexpr ReductionMatrix() {
    Number constant{1};
    for (int byte = Number::kBytes - 5; byte >= 0; --byte) {
      constant = constants::scaled(constant, -8, Prime::value());
      for (int tile = 0; tile < kTiles; ++tile) {
        const int word = word_of(tile, byte / 16);
        for (int column = 0; column < 8; ++column) {
          words[word / 4][4 * column + byte % 16 / 4][word % 4] |=
              constant.byte(column / 2 * Number::kLimbs + 2 * tile + column % 2) << byte % 4 * 8;
        }
      }
    }
  }
};

template <class Prime>
__device__ constexpr ReductionMatrix<Prime> kReductionMatrix;

// A warp's way from a number in each lane to mma's layout, and back. The padding avoids bank conflicts.
struct ReductionRoom {
  uint4 rows[kernels::kWarpSize][3];
  uint4 quarters[4][kernels::kWarpSize + 2];
};
constexpr int kMostTeamWarps = 4;

__device__ __forceinline__ ReductionRoom& reduction_room() {
  __shared__ ReductionRoom rooms[kMostTeamWarps];
  return rooms[threadIdx.x / kernels::kWarpSize];
}

// Two neighbouring bytes' sums, which are below 2^22. The shifts here are funnel shifts, or else ptxas would multiply,
// and the multipliers are what the kernels wait for.
__device__ __forceinline__ u32 paired(u32 low, u32 high) { return low + __funnelshift_l(low, high, 8); }

// A quarter of a sum, from its pairs of bytes. The word after its limbs is what overflows.
template <int kTiles>
__device__ __forceinline__ uint4 carried(const u32 (&pairs)[kTiles]) {
  u32 words[4] = {ptx::add_cc(pairs[0], __byte_perm(pairs[1], 0, 0x1044))};
#pragma unroll
  for (int i = 1; i < kTiles / 2; ++i)
    words[i] = ptx::addc_cc(pairs[2 * i], __funnelshift_l(pairs[2 * i - 1], pairs[2 * i + 1], 16));
  words[kTiles / 2] = ptx::addc(pairs[kTiles - 1] >> 16, 0);
  return {words[0], words[1], words[2], words[3]};
}

// wide / R modulo p, and below wide / R + 1.00001 p. Every lane of the warp must take part.
template <class Prime, int kWideBits>
__device__ __forceinline__ Natural<kWideBits / 2> reduce_together(const Natural<kWideBits>& wide) {
  using Matrix = ReductionMatrix<Prime>;
  using Number = Natural<kWideBits / 2>;
  constexpr int kLimbs = Number::kLimbs;
  const int lane = threadIdx.x % kernels::kWarpSize;
  ReductionRoom& room = reduction_room();
#pragma unroll
  for (int i = 0; i < Matrix::kSteps; ++i)
    room.rows[lane][i] = {wide[4 * i], wide[4 * i + 1], wide[4 * i + 2], wide[4 * i + 3]};
  u32 b[4 * Matrix::kQuads];
#pragma unroll
  for (int i = 0; i < Matrix::kQuads; ++i) {
    const uint4 quad = __ldg(reinterpret_cast<const uint4*>(kReductionMatrix<Prime>.words[i][lane]));
    b[4 * i] = quad.x, b[4 * i + 1] = quad.y, b[4 * i + 2] = quad.z, b[4 * i + 3] = quad.w;
  }
  __syncwarp();

  uint4 last{};
  if constexpr (Matrix::kSteps == 3) last = ptx::ldmatrix_x4(&room.rows[lane][2]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 a = ptx::ldmatrix_x4(&room.rows[16 * half + lane % 16][lane / 16]);
    u32 upper[Matrix::kTiles];
    u32 lower[Matrix::kTiles];
#pragma unroll
    for (int tile = 0; tile < Matrix::kTiles; ++tile) {
      uint4 sums = ptx::mma_u8_k32(a, b[Matrix::word_of(tile, 0)], b[Matrix::word_of(tile, 1)]);
      if constexpr (Matrix::kSteps == 3) ptx::mma_u8_k16(sums, half == 0 ? last.x : last.z, half == 0 ? last.y : last.w, b[Matrix::word_of(tile, 2)]);
      upper[tile] = paired(sums.x, sums.y);
      lower[tile] = paired(sums.z, sums.w);
    }
    room.quarters[lane % 4][16 * half + lane / 4] = carried(upper);
    room.quarters[lane % 4][16 * half + lane / 4 + 8] = carried(lower);
  }
  __syncwarp();

  ProductSum<kLimbs + 1> sum;
  u32* even = sum.limbs[0];
  constexpr int kQuarter = kLimbs / 4;
  u32 overflow = wide[kLimbs - 1];
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    const uint4 quad = room.quarters[q][lane];
    const u32 words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < kQuarter; ++i) {
      const int at = q * kQuarter + i;
      even[at] = at == 0 ? ptx::add_cc(words[i], overflow) : ptx::addc_cc(words[i], i == 0 ? overflow : 0);
      sum.limbs[1][at + 1] = wide[kLimbs + at];
    }
    overflow = words[kQuarter];
  }
  even[kLimbs] = ptx::addc(overflow, 0);
  sum.add_row(modulus_in_memory<Prime>, even[0] * negative_inverse_in_memory<Prime>, 0);
  return sum.template total<Number::kBits>(1);
}

}  // namespace kernlet::msm
