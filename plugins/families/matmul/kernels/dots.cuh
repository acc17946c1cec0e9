// Matmul for a few tokens on the CUDA cores, by plain weights or by those whose levels are a table. It multiplies in
// f32, so the two types may differ. A warp takes a few rows, and its lanes stride over K in chunks, which go straight
// from global memory to registers, one turn ahead of their use.
#pragma once

#include "plugins/families/matmul/kernels/dots_layout.hpp"
#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/families/matmul/kernels/octets.cuh"
#include "plugins/kernels/table.cuh"

namespace kernlet::kernels::matmul_dots {

using Arguments = MatmulArguments;

// What a lane multiplies of one row in one turn. W is a format, or the type of plain weights.
template <class W>
struct Piece {
  static constexpr bool kIsPlain = kIsOneOf<W, F32, F16, Bf16>;
  static constexpr int kOctets = dot_columns<W>() / kOctet;
  static constexpr int kBytes = kIsSame<W, F32> ? 32 : 16;

  StoredOctet stored = {};
  float scale = 1;

  // `first_scale` is the row's, as in ScaleRows.
  __device__ __forceinline__ void load_scale(const Arguments& args, u32 first_scale, u32 run) {
    const Weights& w = args.w;
    if (kIsPlain) return;
    if (kIsSame<W, Table4> || w.format == Map8::kId) {
      scale = nested::block_scale(w, (first_scale + run) >> (w.block_shift - 5));  // From runs of 2^5 values to blocks.
    } else {
      const u32 index = first_scale + __umulhi(2 * run, args.group_multiplier);
      scale = w.format == Mxfp8::kId ? E8m0::decode(w.part<u8>(kScales)[index]) : w.part<float>(kScales)[index];
    }
  }

  [[nodiscard]] __device__ __forceinline__ Octet levels(const float* table, int octet) const {
    if constexpr (kIsPlain) {
      return stored.widen(W::kDtype);
    } else {
      const uint4& chunk = stored.chunks[0];
      const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      Octet values;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if constexpr (kIsSame<W, Table4>) {  // Each byte of `offsets` is that of a level in the table.
          const u32 offsets = (W::slot_of(i) % 2 == 0 ? words[octet] << 2 : words[octet] >> 2) & (0x3C * kEachByte);
          values.of[i] = *reinterpret_cast<const float*>(reinterpret_cast<const u8*>(table) +
                                                         __byte_perm(offsets, 0, 0x4440 + i / 2));
        } else {
          values.of[i] = table[__byte_perm(words[2 * octet + i / 4], 0, 0x4440 + i % 4)];
        }
      }
      return values;
    }
  }
};

template <class Arch, class W, class T, MatmulTile kTile>
class WarpDots {
  static constexpr int kRows = kTile.rows / kTile.warps;
  static constexpr int kColumns = dot_columns<W>();

 public:
  // A row past the end repeats the last.
  __device__ __forceinline__ WarpDots(const Arguments& args, const WorkTile& tile) : args_(args), tile_(tile) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const u32 row = static_cast<u32>(tile.first_weight_row(args)) + min(first_row_ + i, tile.rows - 1);
      rows_[i] = args.w.part<u8>(kCodes) + row * args.w_pitch;
      if constexpr (!Piece<W>::kIsPlain)
        first_scales_[i] =
            (args.w.block_rows == 1 ? row : row / static_cast<u32>(args.w.block_rows)) * args.scales_per_row;
    }
  }

  __device__ __forceinline__ void run(const float* table) {
    if (first_row_ >= tile_.rows) return;
    const u32 pieces = static_cast<u32>(args_.columns) / kColumns;
    Piece<W> next[kRows];
    if (ptx::lane_index() < pieces) fetch(ptx::lane_index(), next);
#pragma unroll 1
    for (u32 index = ptx::lane_index(); index < pieces; index += kWarpSize) {
      Piece<W> own[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) own[i] = next[i];
      if (index + kWarpSize < pieces) fetch(index + kWarpSize, next);
      multiply(own, index * kColumns, table);
    }
    store_lane_sums(args_, tile_, first_row_, acc_);
  }

 private:
  __device__ __forceinline__ void fetch(u32 index, Piece<W> (&pieces)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows * Piece<W>::kBytes / 16; ++i) {
      ptx::ld_global_stream_if(pieces[i % kRows].stored.chunks[i / kRows],
                               rows_[i % kRows] + index * Piece<W>::kBytes + i / kRows * 16, true);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) pieces[i].load_scale(args_, first_scales_[i], index * kColumns / kRunLength);
  }

  // A token past the end repeats the last.
  __device__ __forceinline__ void multiply(const Piece<W> (&pieces)[kRows], u32 column, const float* table) {
    float sums[kRows][kTile.tokens] = {};
    auto& targets = Piece<W>::kIsPlain ? acc_ : sums;
#pragma unroll
    for (int octet = 0; octet < Piece<W>::kOctets; ++octet) {
      Octet levels[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) levels[i] = pieces[i].levels(table, octet);
#pragma unroll
      for (int token = 0; token < kTile.tokens; ++token) {
        const T* from =
            static_cast<const T*>(args_.x) + (tile_.first_token + min(token, tile_.tokens - 1)) * args_.x_stride;
        const Octet x =
            StoredOctet::load(reinterpret_cast<const u8*>(from + column + octet * kOctet), T::kDtype).widen(T::kDtype);
#pragma unroll
        for (int i = 0; i < kRows * kOctet; ++i)
          targets[i % kRows][token] = fmaf(levels[i % kRows].of[i / kRows], x.of[i / kRows], targets[i % kRows][token]);
      }
    }
#pragma unroll
    for (int i = 0; i < (Piece<W>::kIsPlain ? 0 : kRows * kTile.tokens); ++i)
      acc_[i % kRows][i / kRows] =
          fmaf(sums[i % kRows][i / kRows], pieces[i % kRows].scale, acc_[i % kRows][i / kRows]);
  }

  const Arguments& args_;
  const WorkTile& tile_;
  int first_row_ = ptx::warp_index() * kRows;
  const u8* rows_[kRows];
  u32 first_scales_[kRows] = {};
  float acc_[kRows][kTile.tokens] = {};
};

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  ptx::griddep_wait<Arch>();
  const WorkTile tile = WorkTile::of_block(args, blockIdx.x, kTile.tokens);
  if (tile.tokens == 0) return;
  if constexpr (kIsSame<Format, Dense>) {
    with_float_type(args.w_dtype, [&]<class W>(W) { WarpDots<Arch, W, T, kTile>(args, tile).run(nullptr); });
  } else {
    WarpDots<Arch, Format, T, kTile>(args, tile).run(share_table<Format, kTile.threads()>(args.w));
  }
}

}  // namespace kernlet::kernels::matmul_dots
