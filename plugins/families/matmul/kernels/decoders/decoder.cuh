// A decoder turns a slab's stored bytes into operands for the tensor cores, in registers and in x's type.
//
// Lane (g, t) = (lane / 4, lane % 4) works on rows g and g + 8, its upper and lower half. It prepares their scales for
// box t of each step, and the other three lanes take them from it. A Decoder<Arch, Format, T> has
//   fill_tables(w, tables, threads)  once, by the block's first `threads` threads
//   fetch_scales(slab, step)         starts to load the scales that are stored apart from the codes
//   prepare(stored, step)            works out that step's scales. Past the end of a row they are finite.
//   decode(stored, box, pairs)       gives the weights, for each box of the step in order
//
// Each rounding must be small beside the weight itself, and not only beside its block's largest. An error that a whole
// block shares, as of a rounded offset, adds up when the inputs have one sign. So 0 decodes to 0.
#pragma once

#include "plugins/families/matmul/kernels/decoders/slab.cuh"

namespace kernlet::kernels {

// Pair p of each half holds columns 8p + 2t and 8p + 2t + 1 of the box.
struct BoxPairs {
  u32 of[2][kKTileColumns / 8];

  // The operand of an mma or wgmma on the box's columns from 16 * index on.
  [[nodiscard]] __device__ __forceinline__ uint4 fragment(int index) const {
    return {of[0][2 * index], of[1][2 * index], of[0][2 * index + 1], of[1][2 * index + 1]};
  }
};

// Adds the product with a box of x to a warp's sums, of which each four are for 8 tokens.
template <class Arch, class T, class Box, int kCount>
__device__ __forceinline__ void multiply_by_mma(const BoxPairs& weights, const Box& x, float (&sums)[kCount]) {
  const int lane = ptx::lane_index();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint4 inputs = ptx::ldmatrix_x4(x.pieces[x.place_of(lane % 8, side * 4 + lane / 8) + 2 * i * Box::kPieces]);
      float4 own = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      ptx::mma<Arch, T>(own, weights.fragment(2 * side), inputs.x, inputs.y);
      ptx::mma<Arch, T>(own, weights.fragment(2 * side + 1), inputs.z, inputs.w);
      sums[i] = own.x;
      sums[i + 1] = own.y;
      sums[i + 2] = own.z;
      sums[i + 3] = own.w;
    }
  }
}

// Where the scales of the lane's two rows start, counted as `scales_per_row` does. Rows past the end stand for the
// last.
struct OwnRows {
  u32 first[2];

  __device__ __forceinline__ OwnRows(const MatmulArguments& a, i64 first_row, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row = static_cast<u32>(first_row) + min(ptx::lane_index() / 4 + 8 * half, rows - 1);
      first[half] = (a.w.block_rows == 1 ? row : row / static_cast<u32>(a.w.block_rows)) * a.scales_per_row;
      ptx::keep_in_register(first[half]);
    }
  }
};

// What a box's scales are kept in, to be loaded at once.
template <class Value, int kCount>
struct alignas(lesser<int>(sizeof(Value) * kCount, 16)) BoxScales {
  Value of[kCount];
};

template <class Arch, class Format, class T>
class Decoder;

// What a decoder has unless it says otherwise.
template <class Format>
class DecoderBase {
 public:
  using Layout = DecoderLayout<Format>;
  using Stored = StoredStep<Format>;

  __device__ __forceinline__ DecoderBase(const MatmulArguments& a, const typename Layout::Tables& tables,
                                         typename Layout::Decoded& decoded)
      : a_(a), tables_(tables), decoded_(decoded) {}

  static __device__ __forceinline__ void fill_tables(const Weights& w, typename Layout::Tables& tables, int threads) {
    if constexpr (Format::kTableSize > 0 && Format::kTableSize <= sizeof(tables.levels) / sizeof(float)) {
      for (int code = threadIdx.x; code < Format::kTableSize; code += threads)
        tables.levels[code] = Format::level(w, code);
    }
  }
  __device__ __forceinline__ void fetch_scales(const OwnRows& /*rows*/, int /*step*/) {}

 protected:
  static __device__ __forceinline__ int own_box() { return ptx::lane_index() % 4; }

  static __device__ __forceinline__ int place_of(int box) { return box * kScalesApart + ptx::lane_index() / 4; }

  // The scales of the lane's box, for the other lanes of its rows. A second array skips the first's bytes for a lane.
  template <int kSkipped = 0, class Scales>
  __device__ __forceinline__ void publish(const Scales& scales) const {
    static_assert(kSkipped + sizeof(Scales) <= Layout::kScaleBytes, "each lane has its place");
    array_after<Scales>(kSkipped)[place_of(own_box())] = scales;
    __syncwarp();
  }
  template <class Scales, int kSkipped = 0>
  [[nodiscard]] __device__ __forceinline__ Scales scales_of(int box) const {
    return array_after<Scales>(kSkipped)[place_of(box)];
  }
  template <class Scales>
  [[nodiscard]] __device__ __forceinline__ Scales* array_after(int skipped) const {
    return reinterpret_cast<Scales*>(decoded_.bytes + skipped * kKTilesPerStep * kScalesApart);
  }

  // Two of the lane's bytes, from each 8 of a row.
  static __device__ __forceinline__ u32 own_bytes(const u8* eight) {
    return reinterpret_cast<const u16*>(eight)[ptx::lane_index() % 4];
  }
  // Those of 16 bytes: the first two in bytes 0 and 2, so that a mask gives a pair, and the others in 1 and 3.
  static __device__ __forceinline__ u32 own_word(const u8* sixteen) {
    return __byte_perm(own_bytes(sixteen), own_bytes(sixteen + 8), 0x5140);
  }

  const MatmulArguments& a_;
  const typename Layout::Tables& tables_;
  typename Layout::Decoded& decoded_;
};

}  // namespace kernlet::kernels
