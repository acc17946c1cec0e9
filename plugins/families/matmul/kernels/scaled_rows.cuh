// Kernels that copy a matrix to a narrower type, with a scale for each row. A block takes a row, and each quad a run.
#pragma once

#include "plugins/families/matmul/kernels/octets.cuh"
#include "plugins/families/matmul/kernels/operands.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <class Arch, int kWarps>
class RowCopy {
 public:
  __device__ __forceinline__ explicit RowCopy(const CopyArguments& args) : args_(args) {}

  // The bits of the row's largest magnitude. NaN is the largest of all.
  [[nodiscard]] __device__ __forceinline__ u32 largest() const {
    __shared__ u32 of_warps[kWarps];
    u32 own = 0;
    for_each_octet([&](const Octet& values, u32 /*octet*/, bool /*is_inside*/) {
#pragma unroll
      for (const float value : values.of) own = max(own, magnitude_bits(value));
    });
    own = ptx::redux_max<Arch>(own);
    if (ptx::lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    return ptx::redux_max<Arch>(of_warps[threadIdx.x % kWarps]);
  }

  // Calls visit(values, octet, is_inside) in whole warps. Past the end of the row the values are 0, and past the end of
  // its last run they are not inside. A warp has read all its values by then, so it may write over them.
  template <class Visitor>
  __device__ __forceinline__ void for_each_octet(const Visitor& visit) const {
    const u8* from = args_.from + blockIdx.x * args_.from_pitch;
    const auto columns = static_cast<int>(args_.columns);
#pragma unroll 2
    for (int column = threadIdx.x * kOctet; column - ptx::lane_index() * kOctet < columns;
         column += kWarps * kWarpSize * kOctet) {
      const Octet values = column < columns ? load_octet(from, args_.from_dtype, column, columns - column) : Octet{};
      __syncwarp();
      visit(values, column / kOctet, column / kRunLength * kRunLength < columns);
    }
  }

  template <class Word>
  [[nodiscard]] __device__ __forceinline__ Word* to() const {
    return reinterpret_cast<Word*>(args_.to + blockIdx.x * args_.to_pitch);
  }
  __device__ __forceinline__ void store_scale(float scale) const {
    if (threadIdx.x == 0) to<float>()[(args_.to_pitch - kRowScaleBytes) / sizeof(float)] = scale;
  }

 private:
  const CopyArguments& args_;
};

struct ScalingToF16 {
  float scale;  // It leaves out 2^-kTopExponent. NaN or infinity makes it NaN.
  float factor;
};
__device__ __forceinline__ ScalingToF16 scaling_to_f16(u32 largest) {
  const u32 exponent = max(largest >> 23, SplitF32::kTopExponent);
  return {float_from_bits(exponent == 255 ? kNanBits : exponent << 23),
          float_from_bits((2 * 127 + SplitF32::kTopExponent - exponent) << 23)};
}

// Writes f16, perhaps over the bf16 that it reads. A bf16 within 2^31 of its row's largest stays exact.
namespace scale_rows {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const RowCopy<Arch, kTile.warps> row(args);
  const ScalingToF16 scaling = scaling_to_f16(row.largest());
  row.store_scale(scaling.scale);
  row.for_each_octet([&](Octet values, u32 octet, bool is_inside) {
#pragma unroll
    for (float& value : values.of) value *= scaling.factor;
    if (is_inside) row.template to<uint4>()[octet] = narrow_octet<Arch, F16>(values);
  });
}

}  // namespace scale_rows

// The same for a transposed panel, which needs a scale for each column of each expert. Those follow the panel. A block
// takes 32 columns of an expert, and its warps take the rows round-robin.
namespace scale_columns {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  __shared__ u32 of_warps[kTile.warps][kWarpSize];
  const u32 strips = divide_up<u32>(args.columns, kWarpSize);
  const u32 expert = blockIdx.x / strips;
  const u32 column = blockIdx.x % strips * kWarpSize + ptx::lane_index();
  const i64 first_row = expert * args.expert_rows + threadIdx.x / kWarpSize;
  const i64 end_row = column < args.columns ? (expert + 1) * args.expert_rows : 0;
  const auto value_at = [&](i64 row) { return load_float(args.from + row * args.from_pitch, args.from_dtype, column); };
  u32 largest = 0;
#pragma unroll 8
  for (i64 row = first_row; row < end_row; row += kTile.warps) largest = max(largest, magnitude_bits(value_at(row)));
  of_warps[threadIdx.x / kWarpSize][ptx::lane_index()] = largest;
  __syncthreads();
#pragma unroll
  for (const auto& each : of_warps) largest = max(largest, each[ptx::lane_index()]);

  const ScalingToF16 scaling = scaling_to_f16(largest);
  if (threadIdx.x < kWarpSize && column < args.columns)
    reinterpret_cast<float*>(args.to + args.rows * args.to_pitch)[expert * args.columns + column] = scaling.scale;
  // The copy may be in place, so the loads of a batch come before its stores.
  constexpr int kBatch = 8;
#pragma unroll 1
  for (i64 row = first_row; row < end_row; row += kBatch * kTile.warps) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = row + i * kTile.warps < end_row ? value_at(row + i * kTile.warps) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const i64 own = row + i * kTile.warps; own < end_row)
        reinterpret_cast<F16*>(args.to + own * args.to_pitch)[column] = F16::from(values[i] * scaling.factor);
    }
  }
}

}  // namespace scale_columns

// Writes the terms of SplitF32, perhaps over the f32 that it reads.
namespace split_rows {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  ptx::griddep_wait<Arch>();
  const RowCopy<Arch, kTile.warps> row(args);
  const auto [scale, factor] = scaling_to_f16(row.largest());
  row.store_scale(scale);
  row.for_each_octet([&](Octet values, u32 octet, bool is_inside) {
#pragma unroll
    for (float& value : values.of) value *= factor;
    const uint4 high = narrow_octet<Arch, F16>(values);
    const Octet rounded = StoredOctet{{high}}.widen(F16::kDtype);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values.of[i] -= rounded.of[i];
    if (!is_inside) return;
    uint4* to = row.template to<uint4>() + octet / 4 * 8 + octet % 4;
    to[0] = high;
    to[4] = narrow_octet<Arch, F16>(values);
  });
}

}  // namespace split_rows

// Rounds x to E4M3 as the format's own encoder does, for 4-bit weights. Place 16h + 4t + p of a run gets the column
// whose weight is nibble 4h + p of word t, so that lane t's word decodes to its part of the A fragment.
namespace round_rows_to_fp8 {

using Arguments = CopyArguments;

// Lane t of a quad gets byte t of each lane's word.
__device__ __forceinline__ u32 transposed_in_quad(u32 word) {
  word = __byte_perm(word, __shfl_xor_sync(ptx::kFullMask, word, 1), threadIdx.x % 2 == 0 ? 0x6240 : 0x3715);
  return __byte_perm(word, __shfl_xor_sync(ptx::kFullMask, word, 2), threadIdx.x % 4 < 2 ? 0x5410 : 0x3276);
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  ptx::griddep_wait<Arch>();
  const RowCopy<Arch, kTile.warps> row(args);
  const Scaling scaling = Fp8E4m3::scaling_for({}, {.above = row.largest()});
  row.store_scale(scaling.scale);
  // Grouped int4 has column 8p + 2t + h there, and MXFP4 column 8t + 4h + p.
  const bool is_grouped = args.w_format == Grouped<4>::kId;
  row.for_each_octet([&](const Octet& values, u32 octet, bool is_inside) {
    const auto four = [&](int first) {
      const float* own = values.of + first;
      return ptx::cvt_rn_e4m3x4(own[0] * scaling.factor, own[1] * scaling.factor, own[2] * scaling.factor,
                                own[3] * scaling.factor);
    };
    uint2 words = {four(0), four(4)};
    if (is_grouped) {
      words = {transposed_in_quad(__byte_perm(words.x, words.y, 0x6420)),
               transposed_in_quad(__byte_perm(words.x, words.y, 0x7531))};
    }
    if (!is_inside) return;
    u32* to = row.template to<u32>() + octet / 4 * 8 + octet % 4;
    to[0] = words.x;
    to[4] = words.y;
  });
}

}  // namespace round_rows_to_fp8
}  // namespace kernlet::kernels
