// A decoder dequantizes a slab's packed bytes into A fragments for the tensor cores, in registers and in x's type.
//
// Lane (g, t) = (lane / 4, lane % 4) works on rows g and g + 8, its upper and lower half. It prepares their scales for
// k-tile t of each step, and the other three lanes of its quad take them from it.
// A Decoder<Arch, Format, T> has
//   fill_tables(w, tables, threads)  once, by the block's first `threads` threads
//   fetch_scales(rows, step)         starts to load the scales that are stored apart from the codes
//   prepare(packed, step)            works out that step's scales. Past the end of a row they are finite.
//   decode(packed, k_tile, weights)  gives the fragments, for each k-tile of the step in order
//
// Each rounding must be small beside the weight itself, and not only beside its block's largest. An error that a whole
// block shares, as of a rounded offset, adds up when the inputs have one sign. So 0 decodes to 0.
#pragma once

#include "plugins/families/matmul/kernels/decoders/gains.cuh"
#include "plugins/families/matmul/kernels/decoders/slab.cuh"

namespace kernlet::kernels {

// A lane's decoded weights of one k-tile. Pair p of each half holds columns 8p + 2t and 8p + 2t + 1.
struct WeightFragments {
  u32 pairs[2][kKTileColumns / 8];

  // The A fragment of an mma or wgmma for the 16 columns from 16 * index on.
  [[nodiscard]] __device__ __forceinline__ uint4 fragment(int index) const {
    return {pairs[0][2 * index], pairs[1][2 * index], pairs[0][2 * index + 1], pairs[1][2 * index + 1]};
  }
};

// Multiplies the weights by a k-tile of x. Each four accumulators are the C fragment of 8 tokens, and one ldmatrix
// loads those tokens' B fragments for one side of the k-tile, 32 columns.
template <class Arch, class T, class XTile, int kCount>
__device__ __forceinline__ void mma_k_tile(const WeightFragments& weights, const XTile& x, float (&acc)[kCount]) {
  const int lane = ptx::lane_index();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint4 b = ptx::ldmatrix_x4(x.chunks[x.swizzle(lane % 8, side * 4 + lane / 8) + 2 * i * XTile::kChunks]);
      float4 c = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
      ptx::mma<Arch, T>(c, weights.fragment(2 * side), b.x, b.y);
      ptx::mma<Arch, T>(c, weights.fragment(2 * side + 1), b.z, b.w);
      acc[i] = c.x;
      acc[i + 1] = c.y;
      acc[i + 2] = c.z;
      acc[i + 3] = c.w;
    }
  }
}

// Where the scales of the lane's two rows start, in the units of `scales_per_row`. A row past the end takes the last
// row's scales.
struct ScaleRows {
  u32 first[2];
  u32 index[2];  // The rows themselves.

  __device__ __forceinline__ ScaleRows(const MatmulArguments& args, i64 first_row, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row = index[half] = static_cast<u32>(first_row) + min(ptx::lane_index() / 4 + 8 * half, rows - 1);
      first[half] = (args.w.block_rows == 1 ? row : row / static_cast<u32>(args.w.block_rows)) * args.scales_per_row;
      ptx::keep_in_register(first[half]);
    }
  }
};

// Prepared scales, aligned so that one vector load reads them.
template <class Value, int kCount>
struct alignas(lesser<int>(sizeof(Value) * kCount, 16)) ScaleVector {
  Value of[kCount];
};

template <class Arch, class Format, class T>
class Decoder;

// The defaults and the helper functions of every decoder.
template <class Arch, class Format>
class DecoderBase {
 public:
  using Layout = DecoderLayout<Format>;
  using Step = PackedStep<Format>;

  __device__ __forceinline__ DecoderBase(const MatmulArguments& args, const typename Layout::Tables& tables,
                                         typename Layout::Scratch& scratch)
      : args_(args), tables_(tables), scratch_(scratch) {}

  static __device__ __forceinline__ void fill_tables(const Weights& w, typename Layout::Tables& tables, int threads) {
    if constexpr (Format::kTableSize > 0 && Format::kTableSize <= sizeof(tables.levels) / sizeof(float)) {
      for (int code = threadIdx.x; code < Format::kTableSize; code += threads)
        tables.levels[code] = Format::level(w, code);
    }
  }
  __device__ __forceinline__ void fetch_scales(const ScaleRows& /*rows*/, int /*step*/) {}

  RowGains<Arch, Format> gains;

 protected:
  // The upper and the lower row's scale as a pair. Past the end of the row they may be anything, and become 0.
  template <class T>
  __device__ __forceinline__ u32 narrow_scales(float upper, float lower, bool is_inside = true) {
    const auto gained = [&](float scale, int half) { return gains.apply(Arch::kBf16 || is_inside ? scale : 0, half); };
    const u32 pair = ptx::cvt_rn_x2<Arch, T>(gained(upper, 0), gained(lower, 1));
    return is_inside ? pair : 0;
  }

  // The k-tile of each step whose scales this lane prepares.
  static __device__ __forceinline__ int own_k_tile() { return ptx::lane_index() % 4; }

  static __device__ __forceinline__ int slot_of(int k_tile) { return k_tile * kScaleSlots + ptx::lane_index() / 4; }

  // Shares the scales of the lane's k-tile with its quad. For a second array, kSkipped is the first's bytes per lane.
  template <int kSkipped = 0, class Scales>
  __device__ __forceinline__ void publish(const Scales& scales) const {
    static_assert(kSkipped + sizeof(Scales) <= Layout::kScaleBytes, "a lane's scales must fit its slot");
    array_after<Scales>(kSkipped)[slot_of(own_k_tile())] = scales;
    __syncwarp();
  }
  template <class Scales, int kSkipped = 0>
  [[nodiscard]] __device__ __forceinline__ Scales scales_of(int k_tile) const {
    return array_after<Scales>(kSkipped)[slot_of(k_tile)];
  }
  template <class Scales>
  [[nodiscard]] __device__ __forceinline__ Scales* array_after(int skipped) const {
    return reinterpret_cast<Scales*>(scratch_.bytes + skipped * kKTilesPerStep * kScaleSlots);
  }

  // The lane's two of eight bytes: bytes 2t and 2t + 1.
  static __device__ __forceinline__ u32 own_bytes(const u8* eight) {
    return reinterpret_cast<const u16*>(eight)[ptx::lane_index() % 4];
  }
  // The lane's four of 16 bytes. The first two go to bytes 0 and 2 of the word, so that a mask gives a pair. The other
  // two go to bytes 1 and 3.
  static __device__ __forceinline__ u32 own_word(const u8* sixteen) {
    return __byte_perm(own_bytes(sixteen), own_bytes(sixteen + 8), 0x5140);
  }

  const MatmulArguments& args_;
  const typename Layout::Tables& tables_;
  typename Layout::Scratch& scratch_;
};

}  // namespace kernlet::kernels
