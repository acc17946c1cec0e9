// SpMM on the tensor cores, which gathers the rows of b that a band's entries name.
//
// A warp takes a band and a tile of b's columns, and shares nothing with other warps. It runs a cp.async pipeline
// of its own, with 32 entries in a stage. The columns are on the 16-row side of the mma, so the gathered rows are
// read with ldmatrix.trans. That moves 16-bit units: a lane gets a unit from entries 2t and 2t + 1 of each eight,
// and picks the bytes apart. The vectors are widened to 16 bits and read in the same way, so both sides have the
// entries in the same order. As in PTX's fragment layouts, g is lane / 4 and t is lane % 4.
#pragma once

#include "plugins/families/sparse/kernels/general.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels::spmm_vectors {

using Arguments = SparseArguments;

// A lane's entry, in flight from global memory. A vector shorter than a word is loaded as bytes.
template <class A>
struct Entry {
  static constexpr int kWords = sparse::bits_in(A::kDtype) / 4;
  PrefetchedIndex index;
  u32 words[kWords];
  u32 bytes[2];

  // `size` is the vector's bytes, or 0 if there is no such entry.
  __device__ __forceinline__ void load(const sparse::Pattern& pattern, const u32* index_words, const u8* vector,
                                       int size) {
    index = PrefetchedIndex::load(pattern, index_words, size > 0);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = ptx::ld_global_or_zero(reinterpret_cast<const u32*>(vector) + i, size >= 4 * (i + 1));
#pragma unroll
    for (int i = 0; i < 2; ++i) bytes[i] = ptx::ld_global_or_zero(vector + i, size > i && size < 4);
  }

  // The vector with 16 bits for each value. For values of at most 8 bits, the high bytes do not matter.
  [[nodiscard]] __device__ __forceinline__ uint4 widened(int dtype) const {
    const u32 first = words[0] | bytes[0] | bytes[1] << 8;
    if constexpr (kWords == 4) {
      return {first, words[1], words[2], words[3]};
    } else if (sparse::bits_in(dtype) == 8) {
      return {__byte_perm(first, 0, 0x1100), __byte_perm(first, 0, 0x3322), __byte_perm(words[1], 0, 0x1100),
              __byte_perm(words[1], 0, 0x3322)};
    } else {
      const auto pair = [&](u32 which) {
        return __byte_perm(raised_nibbles(first, 0), raised_nibbles(first, 1), 0x4400 + 0x1111 * which);
      };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }
};

template <class Arch, class A, class B, SpmmTile kTile>
struct WarpTile {
  using Shared = GatherShared<A, B, kTile>;
  using Stage = typename Shared::Stage;
  static constexpr int kBits = sparse::bits_in(B::kDtype);
  static constexpr int kChunks = Shared::kChunks;
  static constexpr int kTiles = Shared::kColumns / 16;
  using Accumulators = PlaneAccumulators<Arch, A, B, kTiles>;

  // A lane's two offsets into the first stage, from the start of shared memory: where its cp.async writes the first
  // row of its group, and where its ldmatrix reads its own row's first chunk.
  struct LaneOffsets {
    u32 to_fill;
    u32 to_read;

    __device__ __forceinline__ explicit LaneOffsets(int warp) {
      const auto offset = [&](u32 row, u32 chunk) {
        return warp * u32{sizeof(Shared)} + (row * kChunks + (chunk ^ swizzle_of(row))) * kChunkBytes;
      };
      const u32 lane = ptx::lane_index();
      ptx::keep_in_register(to_fill = offset(lane / kChunks * kChunks, lane % kChunks));
      ptx::keep_in_register(to_read = offset(lane, 0));
    }
  };

  // The XOR swizzle, which puts the same chunk of eight neighbouring rows in different banks.
  static __device__ __forceinline__ constexpr u32 swizzle_of(u32 row) { return row * kChunks / 8 % kChunks; }

  static __device__ __forceinline__ u8* chunk_at(int slot, u32 offset, int rows_on, u32 swizzle) {
    return reinterpret_cast<u8*>(ptx::dynamic_shared()) + (offset ^ swizzle * kChunkBytes) + slot * sizeof(Stage) +
           rows_on * kTile.column_bytes;
  }

  // Starts a stage's copies. Each group of kChunks lanes copies the rows of its own entries. `from` is the lane's
  // chunk of b's first row, or null if b ends before that chunk.
  static __device__ __forceinline__ void gather(int slot, const LaneOffsets& offsets, const u8* from, u32 pitch,
                                                int own_column) {
#pragma unroll
    for (int row = 0; row < kChunks; ++row) {
      const int column = __shfl_sync(ptx::kFullMask, own_column, row, kChunks);
      ptx::cp_async_ca_16<Arch>(chunk_at(slot, offsets.to_fill, row, swizzle_of(row)),
                                from + u64{pitch} * static_cast<u32>(column), column >= 0 && from != nullptr);
    }
  }

  static __device__ __forceinline__ void mma_stage(int slot, const LaneOffsets& offsets, Stage& stage,
                                                   Accumulators& acc) {
    const auto load = [&](int chunk) { return ptx::ldmatrix_x4_trans(chunk_at(slot, offsets.to_read, 0, chunk)); };
    const auto plane = [](const uint4& units, int which) {
      return uint2{plane_of(units.x, units.y, which), plane_of(units.z, units.w, which)};
    };
    const uint4 vectors = ptx::ldmatrix_x4_trans(stage.vectors[ptx::lane_index()]);
    typename Accumulators::DenseTiles tiles;
    if constexpr (!sparse::is_integer(B::kDtype)) {
      typename Accumulators::DenseTiles later;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 top = load(2 * tile);
        const uint4 bottom = load(2 * tile + 1);
        tiles[tile][0] = {top.x, bottom.x, top.y, bottom.y};
        later[tile][0] = {top.z, bottom.z, top.w, bottom.w};
      }
      acc.mma(tiles, {{vectors.x, vectors.y}});
      acc.mma(later, {{vectors.z, vectors.w}});
    } else {
      const auto tile_of = [](const uint2& top, const uint2& bottom) {
        return uint4{top.x, bottom.x, top.y, bottom.y};
      };
      const auto raised = [](const uint2& bytes, int half) {
        return uint2{raised_nibbles(bytes.x, half), raised_nibbles(bytes.y, half)};
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += kPlanes<B>) {
        const uint4 units = load(chunk);
        const uint4 next = kBits == 16 ? load(chunk + 1) : units;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (kBits == 4)
            tiles[2 * chunk + i][0] = tile_of(raised(plane(units, i), 0), raised(plane(units, i), 1));
          if constexpr (kBits == 8) tiles[chunk][0] = tile_of(plane(units, 0), plane(units, 1));
          if constexpr (kBits == 16) tiles[chunk / 2][i] = tile_of(plane(units, i), plane(next, i));
        }
      }
      typename Accumulators::VectorTile planes;
#pragma unroll
      for (int i = 0; i < kPlanes<A>; ++i) planes[i] = plane(vectors, i);
      acc.mma(tiles, planes);
    }
  }

  // The column that an mma tile has in its row g, or g + 8 if `half` is 1.
  static __device__ __forceinline__ int column_of(int tile, int g, int half) {
    if constexpr (kBits == 4) return tile / 2 * 32 + 4 * g + tile % 2 * 2 + half;
    return 16 * tile + (kBits == 8 ? 2 * g + half : g + 8 * half);
  }

  // A lane's accumulators for neighbouring columns of row 2t + i. With 16-bit values it has to exchange for them.
  static constexpr int kNeighbours = kBits == 4 ? 4 : 2;
  static __device__ __forceinline__ AlignedArray<typename Accumulators::Acc, kNeighbours> neighbours_of(
      const Accumulators& acc, int group, int i) {
    AlignedArray<typename Accumulators::Acc, kNeighbours> own;
#pragma unroll
    for (int j = 0; j < kNeighbours; ++j) own.values[j] = acc.at(group * kNeighbours / 2 + j / 2, j % 2 * 2 + i);
    if constexpr (kBits == 16) exchange_with_lane(own.values[0], own.values[1], 4);
    return own;
  }

  // The fast epilogue, for a whole tile of aligned rows. It stores whole sectors straight from the fragments.
  template <class T>
  static __device__ __forceinline__ void write_rows(const Accumulators& acc, const sparse::Output& c, const Window& w,
                                                    sparse::Fault& fault) {
    const int g = ptx::lane_index() / 4;
    const i64 first = w.column + (kBits == 16 ? g / 2 * 2 + g % 2 * 8 : kNeighbours * g);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int inside = ptx::lane_index() % 4 * 2 + i;
      const i64 row = w.row + inside;
      T* to = reinterpret_cast<T*>(c.to.line(w.batch, row)) + first;
      const float of_row = inside < w.rows ? c.row_factor(w.batch, row) : 0;
      int overflowed = -1;
#pragma unroll
      for (int group = 2 * kTiles / kNeighbours - 1; group >= 0; --group) {
        const auto values = neighbours_of(acc, group, i);
        const int offset = 8 * kNeighbours * group;
        if (inside >= w.rows) continue;
        const int own = store_array<Arch>(
            to + offset, values, [&](int j) { return of_row * c.column_scales.at(w.batch, first + offset + j); });
        overflowed = own >= 0 ? offset + own : overflowed;
      }
      if (overflowed >= 0) c.note_overflow(w.batch, {row, first + overflowed}, fault);
    }
  }
};

template <class Arch, class A, class B, SpmmTile kTile>
__device__ __forceinline__ void multiply_tile(const sparse::Product& p, const Window& window, const sparse::Span& span,
                                              sparse::Fault& fault) {
  using Warp = WarpTile<Arch, A, B, kTile>;
  constexpr int kRoundEntries = kTile.stages * kWarpSize;
  const int warp = ptx::warp_index();
  auto& shared = reinterpret_cast<typename Warp::Shared*>(ptx::dynamic_shared())[warp];
  const typename Warp::LaneOffsets offsets(warp);
  const int lane = ptx::lane_index();
  const auto batch = static_cast<u32>(window.batch);
  const auto count = static_cast<int>(span.end - span.begin);
  const int byte = lane % Warp::kChunks * kChunkBytes;
  const u8* from =
      byte * 8 < window.columns * Warp::kBits ? p.b.line(batch, 0) + window.column * Warp::kBits / 8 + byte : nullptr;
  auto pitch = static_cast<u32>(p.b.pitch);
  const u32* index_words = PrefetchedIndex::words_of(p.pattern, span.begin + lane);
  const u8* vector = p.a.line(batch, span.begin + lane);
  ptx::keep_in_register(pitch);

  // Prologue: load the entries of the pipeline's first round.
  Entry<A> ahead[kTile.stages];
  const auto load_entry = [&](int slot, int first) {
    const auto size = static_cast<int>(p.a.pitch);
    ahead[slot].load(p.pattern, index_words, vector, first + lane < count ? size : 0);
    ptx::keep_in_register(index_words += p.pattern.wide_indices ? 2 * kWarpSize : kWarpSize);
    ptx::keep_in_register(vector += size * kWarpSize);
  };
#pragma unroll
  for (int slot = 0; slot < kTile.stages; ++slot) load_entry(slot, slot * kWarpSize);
  typename Warp::Accumulators acc(p.a.dtype, p.b.dtype);

  // Mainloop. While one stage is multiplied, the next ones are gathered, and the next round's entries are loaded. The
  // first round only fills the stages.
#pragma unroll 1
  for (int round = -kRoundEntries; round < count; round += kRoundEntries) {
#pragma unroll
    for (int slot = 0; slot < kTile.stages; ++slot) {
      auto& stage = shared.stages[slot];
      const int next = round + slot * kWarpSize + kRoundEntries;
      if (round >= 0 && next - kRoundEntries < count) {
        ptx::cp_async_wait_group<Arch, kTile.stages - 1>();
        __syncwarp();
        Warp::mma_stage(slot, offsets, stage, acc);
        __syncwarp();  // Every lane has read the stage before any refills it.
      }
      if (next < count) {
        Warp::gather(slot, offsets, from, pitch,
                     ahead[slot].index.column(p.pattern, span.begin + next + lane, next + lane < count, fault));
        *reinterpret_cast<uint4*>(stage.vectors[lane]) = ahead[slot].widened(p.a.dtype);
        load_entry(slot, next + kRoundEntries);
      }
      ptx::cp_async_commit_group<Arch>();
    }
  }

  // Epilogue.
  if (p.c.has_aligned_rows() && window.columns == Warp::Shared::kColumns) {
    with_output_type<typename Warp::Accumulators::Acc>(
        p.c.to.dtype, [&]<class T>(T) { Warp::template write_rows<T>(acc, p.c, window, fault); });
    return;
  }
#pragma unroll
  for (int i = 0; i < 4 * Warp::kTiles; ++i)
    shared.staging.at(p.c.to.by_columns, lane % 4 * 2 + i % 2, Warp::column_of(i / 4, lane / 4, i / 2 % 2)) =
        acc.at(i / 4, i % 4);
  write_epilogue_tile<Arch>(shared.staging, p.c, window, fault);
}

// The fallback for a band with so many entries that an int32 accumulator could overflow.
template <class Acc>
__device__ __noinline__ sparse::Fault multiply_on_cuda_cores(const Arguments& a, const Window& window) {
  sparse::Fault fault;
  for (int column = ptx::lane_index(); column < window.columns; column += kWarpSize)
    multiply_column<Acc>(a.product, window.batch, window.row >> a.product.pattern.vector_shift, window.column + column,
                         fault);
  return fault;
}

// `parts` warps share a band, each with its own tile of columns.
template <class Arch, class A, class B, SpmmTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kColumns = GatherShared<A, B, kTile>::kColumns;
  constexpr i64 kMostEntries = sparse::is_integer(B::kDtype) ? kMostPlaneTerms : 1 << 30;
  static_assert(kTile.warps * sizeof(GatherShared<A, B, kTile>) <= Arch::kSharedBytes,
                "the pipelines do not fit the shared memory");
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  const i64 column = i64{task.part} * kColumns;
  const Window window{task.batch, task.band << p.pattern.vector_shift, column, p.pattern.rows_in(task.band),
                      static_cast<int>(lesser<i64>(kColumns, p.length - column))};
  if (!task.begin<Arch>(p.pattern)) return;
  sparse::Fault fault;
  if (const sparse::Span span = p.pattern.vectors_of(task.band, fault); span.end - span.begin <= kMostEntries) {
    multiply_tile<Arch, A, B, kTile>(p, window, span, fault);
  } else {
    fault = multiply_on_cuda_cores<GeneralAccumulator<B>>(a, Window(window));
  }
  report_and_poison(a.report, fault, [&] {
    sparse::poison_rows(p.pattern, task.band, p.c.to, task.batch, {column + ptx::lane_index(), column + window.columns},
                        kWarpSize);
  });
}

}  // namespace kernlet::kernels::spmm_vectors
