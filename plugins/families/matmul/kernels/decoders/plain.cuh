// The decoder of plain bf16 weights for a GPU without bf16. Each is its own scale, so its row's gain takes it to f16.
#pragma once

#include "plugins/families/matmul/kernels/decoders/decoder.cuh"

namespace kernlet::kernels {

template <class Arch>
class Decoder<Arch, PlainBf16, F16> : public DecoderBase<Arch, PlainBf16> {
  using Base = DecoderBase<Arch, PlainBf16>;

 public:
  using Base::Base;

  // A quad's lanes start at different chunks of their k-tiles, which would otherwise lie in the same banks.
  __device__ __forceinline__ void prepare(const typename Base::Step& packed, int /*step*/) {
    constexpr int kChunks = kKTileBytes / 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4* chunks = reinterpret_cast<const uint4*>(packed.own_row(half)) + this->own_k_tile() * kChunks;
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const uint4 chunk = chunks[(i + 2 * this->own_k_tile()) % kChunks];
        const u32 pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (const u32 pair : pairs)
          largest = fmaxf(fmaxf(largest, fabsf(float_from_bits(pair))), fabsf(float_from_bits(pair << 16)));
      }
      this->gains.notice(largest, half);
    }
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile,
                                         WeightFragments& weights) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int p = 0; p < kKTileColumns / 8; p += 2) {
      const uint4 loaded =
          ptx::ldmatrix_x4(packed.row(lane % kMmaRows) + k_tile * kKTileBytes + (p + lane / kMmaRows) * 16);
      const u32 pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float gain = this->gains.of_half(i % 2);
        weights.pairs[i % 2][p + i / 2] = ptx::cvt_rn_x2<Arch, F16>(float_from_bits(pairs[i] << 16) * gain,
                                                                    float_from_bits(pairs[i] & 0xFFFF0000) * gain);
      }
    }
  }
};

}  // namespace kernlet::kernels
