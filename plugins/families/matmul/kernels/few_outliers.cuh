// Adds the product of LLM.int8's outlier columns to y, for few tokens. It has few registers and no shared memory, so
// with PDL it runs beside the int8 matmul of the other columns, and waits for that only in its epilogue.
//
// A thread takes a row. Each warp lists the columns for itself, one in each lane.
#pragma once

#include "core/formats/row_int8.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::add_few_outliers {

using Arguments = OutlierArguments;

// Walks the set bits of the outlier mask, 32 words at a time.
class ColumnList {
 public:
  __device__ __forceinline__ explicit ColumnList(const Arguments& args)
      : words_(args.outliers), word_count_(static_cast<int>(divide_up<i64>(args.matmul.columns, kRunLength))) {}

  // Gives the next columns to the first lanes, and returns how many. The other lanes get column 0.
  __device__ __forceinline__ int take(int most, u32& column) {
    column = 0;
    int count = 0;
    while (count < most) {
      const u32 holders = __ballot_sync(ptx::kFullMask, bits_ != 0);
      if (holders == 0) {
        if (first_word_ += kWarpSize; first_word_ >= word_count_) break;
        const int own = first_word_ + ptx::lane_index();
        bits_ = own < word_count_ ? words_[own] : 0;
        continue;
      }
      const int holder = __ffs(holders) - 1;
      const int bit = __shfl_sync(ptx::kFullMask, __ffs(bits_) - 1, holder);
      if (ptx::lane_index() == holder) bits_ &= bits_ - 1;
      if (ptx::lane_index() == count++) column = (first_word_ + holder) * kRunLength + bit;
    }
    return count;
  }

 private:
  const u32* words_;
  int word_count_;
  int first_word_ = -kWarpSize;
  u32 bits_ = 0;
};

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& outlier_args) {
  static_assert(kTile.rows == kTile.threads() && kTile.tokens <= kWarpSize, "a lane holds a token's values");
  const MatmulArguments& args = outlier_args.matmul;
  const WorkTile tile = WorkTile::of_block(args, blockIdx.x, kTile.tokens);
  if (tile.tokens == 0) return;
  const int row = min(static_cast<int>(threadIdx.x), tile.rows - 1);
  const i64 weight_row = tile.first_weight_row(args) + row;
  const u8* const codes = args.w.part<u8>(kCodes) + args.w.index_of(weight_row, 0);
  const float scale = args.w.part<float>(kScales)[weight_row];
  const i64 own_token = (tile.first_token + min(ptx::lane_index(), tile.tokens - 1)) * args.x_stride;

  // Mainloop: each round takes a few columns. Lane t loads token t's values, and shuffles them to the other lanes.
  float acc[kTile.tokens] = {};
  bool has_outliers = false;
  ColumnList list(outlier_args);
  u32 listed = 0;
  while (const int count = list.take(kTile.columns_per_step, listed)) {
    has_outliers = true;
    u32 columns[kTile.columns_per_step];
    u32 w[kTile.columns_per_step];
    float x[kTile.columns_per_step];
#pragma unroll
    for (int i = 0; i < kTile.columns_per_step; ++i) {
      columns[i] = __shfl_sync(ptx::kFullMask, listed, i);
      w[i] = i < count ? codes[columns[i]] : 0;
    }
    with_float_type(outlier_args.x_dtype, [&]<class X>(X) {
#pragma unroll
      for (int i = 0; i < kTile.columns_per_step; ++i)
        x[i] = static_cast<const X*>(args.x)[own_token + columns[i]].widen();
    });
#pragma unroll
    for (int i = 0; i < kTile.columns_per_step; ++i) {
      if (i >= count) break;
      const float weight = RowInt8::decode(w[i], scale);
#pragma unroll
      for (int token = 0; token < kTile.tokens; ++token)
        acc[token] += __shfl_sync(ptx::kFullMask, x[i], token) * weight;
    }
  }

  // Epilogue: the int8 matmul must have written y.
  ptx::griddep_wait<Arch>();
  if (!has_outliers || static_cast<int>(threadIdx.x) != row) return;
  with_float_type(args.y_dtype, [&]<class Y>(Y) {
    Y* const y = static_cast<Y*>(args.y) + tile.first_token * args.y_stride + tile.first_row + row;
    // Every load comes before any store, so that their latencies overlap.
#pragma unroll
    for (int token = 0; token < kTile.tokens; ++token)
      acc[token] += y[min(token, tile.tokens - 1) * args.y_stride].widen();
#pragma unroll
    for (int token = 0; token < kTile.tokens; ++token) {
      if (token < tile.tokens) y[token * args.y_stride] = Y::from(acc[token]);
    }
  });
}

}  // namespace kernlet::kernels::add_few_outliers
