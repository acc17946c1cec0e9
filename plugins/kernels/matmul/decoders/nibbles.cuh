// Decoders for grouped int4, NF4, FP4 and MXFP4.
#pragma once

#include "plugins/kernels/matmul/decoders/separate_scales.cuh"

namespace kernlet::kernels {

// A run is stored in the order of the operands, so word t is lane t's.
template <class Arch, class T>
class Decoder<Arch, Grouped<4>, T> : public SeparateScales<Grouped<4>> {
 public:
  using SeparateScales::SeparateScales;

  __device__ __forceinline__ void prepare(const Stored& /*stored*/, int /*step*/) {
    prepare_runs([](const Scale& upper, const Scale& lower) {
      return Run{ptx::pack_pair<Arch, T>(upper.factor, lower.factor),
                 ptx::pack_pair<Arch, T>(-upper.zero * upper.factor, -lower.zero * lower.factor)};
    });
  }

  __device__ __forceinline__ void decode(const Stored& stored, int box, BoxPairs& pairs) const {
    const int lane = ptx::lane_index();
    const uint4 loaded = ptx::load_matrices(stored.piece(lane % kSlabRows, 2 * box + lane / kSlabRows));
    const u32 words[2][2] = {{loaded.x, loaded.y}, {loaded.z, loaded.w}};
    const auto runs = scales_of<BoxScales<Run, 2>>(box);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto [scales, offsets] = runs.of[run];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2;
        pairs.of[half][4 * run + i / 2] = ptx::multiply_add<T>(ptx::centred_nibbles<T>(words[run][half] >> (i / 2 * 4)),
                                                               ptx::both(scales, half), ptx::both(offsets, half));
      }
    }
  }

 private:
  struct Run {
    u32 scales;  // Of both rows.
    u32 offsets;
  };
};

// Each byte is one lookup, which gives the levels of two neighbours.
template <class Arch, DecodedByPairs Format, class T>
class Decoder<Arch, Format, T> : public SeparateScales<Format> {
  using Base = SeparateScales<Format>;

 public:
  using Base::Base;

  static __device__ __forceinline__ void fill_tables(const Weights& w, typename Base::Layout::Tables& tables,
                                                     int threads) {
    const float level = Format::level(w, threadIdx.x % 16);
#pragma unroll 4
    for (int four = threadIdx.x; four < 256 * 8; four += threads) {  // Four of an entry's 32 copies.
      const float low = __shfl_sync(ptx::kAllLanes, level, four / 8 % 16);
      const float high = __shfl_sync(ptx::kAllLanes, level, four / 128);
      const u32 pair =
          Format::slot_of(0) == 0 ? ptx::pack_pair<Arch, T>(low, high) : ptx::pack_pair<Arch, T>(high, low);
      reinterpret_cast<uint4*>(tables.pairs)[four] = {pair, pair, pair, pair};
    }
    for (int code = threadIdx.x; kIsSame<Format, Table4> && w.has(kNested) && code < nested::kTableSize;
         code += threads)
      tables.levels[code] = __ldg(w.part<float>(kScaleTable) + code);
  }

  __device__ __forceinline__ void prepare(const typename Base::Stored& /*stored*/, int /*step*/) {
    this->prepare_runs(
        [](const auto& upper, const auto& lower) { return ptx::pack_pair<Arch, T>(upper.factor, lower.factor); });
  }

  __device__ __forceinline__ void decode(const typename Base::Stored& stored, int box, BoxPairs& pairs) const {
    // One dot product picks the lane's byte of a word, multiplies it by an entry's 128 bytes, and adds the lane's bank.
    const u32 bank = ptx::shared_address(&this->tables_.pairs[ptx::lane_index()]);
    const u32 own_byte = 128U << (ptx::lane_index() % 4 * 8);
    const auto scales = this->template scales_of<BoxScales<u32, 2>>(box);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 codes = stored.piece(ptx::lane_index() / 4, 2 * box + run)[half * 8 * kBoxBytes / 16];
        const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const u32 levels = *static_cast<const u32*>(__cvta_shared_to_generic(__dp4a(words[p], own_byte, bank)));
          pairs.of[half][4 * run + p] = ptx::multiply<T>(levels, ptx::both(scales.of[run], half));
        }
      }
    }
  }
};

}  // namespace kernlet::kernels
