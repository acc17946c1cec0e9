// SpMM that gathers the rows of b which a band's entries name.
//
// A warp takes a band and a slab of b's columns, and shares nothing with the others. A stage of its ring has 32
// entries. The slab is on the 16-row side of the mma, so the gathered rows are read transposed. That moves 16-bit
// units: a lane gets a unit from entries 2t and 2t + 1 of each eight, and picks the bytes apart. The vectors are
// widened to 16 bits and read in the same way, so both sides have the entries in the same order.
#pragma once

#include "plugins/families/sparse/kernels/general.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels::spmm_vectors {

using Arguments = SparseArguments;

// A lane's entry, as it is loaded. Vectors shorter than a word come as bytes.
template <class A>
struct Entry {
  static constexpr int kWords = sparse::bits_in(A::kDtype) / 4;
  EarlyIndex index;
  u32 words[kWords];
  u32 bytes[2];

  // `size` is that of the vector, or 0 if there is no such entry.
  __device__ __forceinline__ void load(const sparse::Pattern& pattern, const u32* index_words, const u8* vector,
                                       int size) {
    index = EarlyIndex::load(pattern, index_words, size > 0);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = ptx::ld_global_or_zero(reinterpret_cast<const u32*>(vector) + i, size >= 4 * (i + 1));
#pragma unroll
    for (int i = 0; i < 2; ++i) bytes[i] = ptx::ld_global_or_zero(vector + i, size > i && size < 4);
  }

  // Where the values have at most 8 bits, the high bytes do not matter.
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

template <class Arch, class A, class B, SparseTile kTile>
struct Slab {
  using Shared = SlabShared<A, B, kTile>;
  using Stage = typename Shared::Stage;
  static constexpr int kBits = sparse::bits_in(B::kDtype);
  static constexpr int kChunks = Shared::kChunks;
  static constexpr int kTiles = Shared::kColumns / 16;
  using Sums = PlaneSums<Arch, A, B, kTiles>;

  // Where the lane copies its chunk of a group's first row to, and where it reads its own row's first chunk. From the
  // start of the shared memory, in the first stage.
  struct Places {
    u32 to_fill;
    u32 to_read;

    __device__ __forceinline__ explicit Places(int warp) {
      const auto place = [&](u32 row, u32 chunk) {
        return warp * u32{sizeof(Shared)} + (row * kChunks + (chunk ^ turn_of(row))) * kChunkBytes;
      };
      const u32 lane = ptx::lane_index();
      ptx::keep_in_register(to_fill = place(lane / kChunks * kChunks, lane % kChunks));
      ptx::keep_in_register(to_read = place(lane, 0));
    }
  };

  // So that eight neighbouring rows have the same chunk in different banks.
  static __device__ __forceinline__ constexpr u32 turn_of(u32 row) { return row * kChunks / 8 % kChunks; }

  static __device__ __forceinline__ u8* chunk_at(int slot, u32 place, int rows_on, u32 turn) {
    return reinterpret_cast<u8*>(ptx::dynamic_shared()) + (place ^ turn * kChunkBytes) + slot * sizeof(Stage) +
           rows_on * kTile.columns;
  }

  // Each kChunks lanes copy the rows of their own entries. `from` is the lane's chunk of b's first row, or null if b is
  // narrower.
  static __device__ __forceinline__ void gather(int slot, const Places& places, const u8* from, u32 pitch,
                                                int own_column) {
#pragma unroll
    for (int row = 0; row < kChunks; ++row) {
      const int column = __shfl_sync(ptx::kFullMask, own_column, row, kChunks);
      ptx::cp_async_ca_16<Arch>(chunk_at(slot, places.to_fill, row, turn_of(row)),
                                from + u64{pitch} * static_cast<u32>(column), column >= 0 && from != nullptr);
    }
  }

  static __device__ __forceinline__ void multiply(int slot, const Places& places, Stage& stage, Sums& sums) {
    const auto load = [&](int chunk) { return ptx::ldmatrix_x4_trans(chunk_at(slot, places.to_read, 0, chunk)); };
    const auto plane = [](const uint4& units, int which) {
      return uint2{plane_of(units.x, units.y, which), plane_of(units.z, units.w, which)};
    };
    const uint4 vectors = ptx::ldmatrix_x4_trans(stage.vectors[ptx::lane_index()]);
    typename Sums::DenseTiles tiles;
    if constexpr (!sparse::is_integer(B::kDtype)) {
      typename Sums::DenseTiles later;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 top = load(2 * tile);
        const uint4 bottom = load(2 * tile + 1);
        tiles[tile][0] = {top.x, bottom.x, top.y, bottom.y};
        later[tile][0] = {top.z, bottom.z, top.w, bottom.w};
      }
      sums.add(tiles, {{vectors.x, vectors.y}});
      sums.add(later, {{vectors.z, vectors.w}});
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
      typename Sums::VectorTile planes;
#pragma unroll
      for (int i = 0; i < kPlanes<A>; ++i) planes[i] = plane(vectors, i);
      sums.add(tiles, planes);
    }
  }

  // Of the slab: the one that a tile has in its row g, or g + 8 if `half` is 1.
  static __device__ __forceinline__ int column_of(int tile, int g, int half) {
    if constexpr (kBits == 4) return tile / 2 * 32 + 4 * g + tile % 2 * 2 + half;
    return 16 * tile + (kBits == 8 ? 2 * g + half : g + 8 * half);
  }

  // A lane's neighbouring sums in row 2t + i. With 16 bits it has to trade for them.
  static constexpr int kRun = kBits == 4 ? 4 : 2;
  static __device__ __forceinline__ Run<typename Sums::Sum, kRun> run_of(const Sums& sums, int run, int i) {
    Run<typename Sums::Sum, kRun> own;
#pragma unroll
    for (int j = 0; j < kRun; ++j) own.values[j] = sums.at(run * kRun / 2 + j / 2, j % 2 * 2 + i);
    if constexpr (kBits == 16) trade(own.values[0], own.values[1], 4);
    return own;
  }

  // A whole slab of aligned rows goes straight from the fragments, in whole sectors.
  template <class T>
  static __device__ __forceinline__ void write_rows(const Sums& sums, const sparse::Output& c, const Window& w,
                                                    sparse::Fault& fault) {
    const int g = ptx::lane_index() / 4;
    const i64 first = w.column + (kBits == 16 ? g / 2 * 2 + g % 2 * 8 : kRun * g);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int inside = ptx::lane_index() % 4 * 2 + i;
      const i64 row = w.row + inside;
      T* to = reinterpret_cast<T*>(c.to.line(w.batch, row)) + first;
      const float of_row = inside < w.rows ? c.row_factor(w.batch, row) : 0;
      int unfit = -1;
#pragma unroll
      for (int run = 2 * kTiles / kRun - 1; run >= 0; --run) {
        const auto values = run_of(sums, run, i);
        const int place = 8 * kRun * run;
        if (inside >= w.rows) continue;
        const int own = store_run<Arch>(to + place, values,
                                        [&](int j) { return of_row * c.column_scales.at(w.batch, first + place + j); });
        unfit = own >= 0 ? place + own : unfit;
      }
      if (unfit >= 0) c.note_overflow(w.batch, {row, first + unfit}, fault);
    }
  }
};

template <class Arch, class A, class B, SparseTile kTile>
__device__ __forceinline__ void multiply_slab(const sparse::Product& p, const Window& window, const sparse::Span& span,
                                              sparse::Fault& fault) {
  using Own = Slab<Arch, A, B, kTile>;
  constexpr int kRingEntries = kTile.stages * kWarpSize;
  const int warp = ptx::warp_index();
  auto& shared = reinterpret_cast<typename Own::Shared*>(ptx::dynamic_shared())[warp];
  const typename Own::Places places(warp);
  const int lane = ptx::lane_index();
  const auto batch = static_cast<u32>(window.batch);
  const auto count = static_cast<int>(span.end - span.begin);
  const int byte = lane % Own::kChunks * kChunkBytes;
  const u8* from =
      byte * 8 < window.columns * Own::kBits ? p.b.line(batch, 0) + window.column * Own::kBits / 8 + byte : nullptr;
  auto pitch = static_cast<u32>(p.b.pitch);
  const u32* index_words = EarlyIndex::words_of(p.pattern, span.begin + lane);
  const u8* vector = p.a.line(batch, span.begin + lane);
  ptx::keep_in_register(pitch);

  // While a stage is multiplied, the next ones are gathered, and the entries for the ring's next round are loaded.
  Entry<A> ahead[kTile.stages];
  const auto load_entry = [&](int slot, int first) {
    const auto size = static_cast<int>(p.a.pitch);
    ahead[slot].load(p.pattern, index_words, vector, first + lane < count ? size : 0);
    ptx::keep_in_register(index_words += p.pattern.wide_indices ? 2 * kWarpSize : kWarpSize);
    ptx::keep_in_register(vector += size * kWarpSize);
  };
#pragma unroll
  for (int slot = 0; slot < kTile.stages; ++slot) load_entry(slot, slot * kWarpSize);
  typename Own::Sums sums(p.a.dtype, p.b.dtype);
#pragma unroll 1
  for (int round = -kRingEntries; round < count; round += kRingEntries) {
#pragma unroll
    for (int slot = 0; slot < kTile.stages; ++slot) {
      auto& stage = shared.ring[slot];
      const int next = round + slot * kWarpSize + kRingEntries;
      if (round >= 0 && next - kRingEntries < count) {
        ptx::cp_async_wait_group<Arch, kTile.stages - 1>();
        __syncwarp();
        Own::multiply(slot, places, stage, sums);
        __syncwarp();
      }
      if (next < count) {
        Own::gather(slot, places, from, pitch,
                    ahead[slot].index.column(p.pattern, span.begin + next + lane, next + lane < count, fault));
        *reinterpret_cast<uint4*>(stage.vectors[lane]) = ahead[slot].widened(p.a.dtype);
        load_entry(slot, next + kRingEntries);
      }
      ptx::cp_async_commit_group<Arch>();
    }
  }

  if (p.c.has_aligned_rows() && window.columns == Own::Shared::kColumns) {
    with_output_type<typename Own::Sums::Sum>(
        p.c.to.dtype, [&]<class T>(T) { Own::template write_rows<T>(sums, p.c, window, fault); });
    return;
  }
#pragma unroll
  for (int i = 0; i < 4 * Own::kTiles; ++i)
    shared.patch.at(p.c.to.by_columns, lane % 4 * 2 + i % 2, Own::column_of(i / 4, lane / 4, i / 2 % 2)) =
        sums.at(i / 4, i % 4);
  write_patch<Arch>(shared.patch, p.c, window, fault);
}

template <class Sum>
__device__ __noinline__ sparse::Fault multiply_plainly(const Arguments& a, const Window& window) {
  sparse::Fault fault;
  for (int column = ptx::lane_index(); column < window.columns; column += kWarpSize)
    multiply_column<Sum>(a.product, window.batch, window.row >> a.product.pattern.vector_shift, window.column + column,
                         fault);
  return fault;
}

// The parts are slabs.
template <class Arch, class A, class B, SparseTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kColumns = SlabShared<A, B, kTile>::kColumns;
  constexpr i64 kMostEntries = sparse::is_integer(B::kDtype) ? kMostPlaneTerms : 1 << 30;
  static_assert(kTile.warps * sizeof(SlabShared<A, B, kTile>) <= Arch::kSharedBytes,
                "the rings do not fit the shared memory");
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  const i64 column = i64{task.part} * kColumns;
  const Window window{task.batch, task.band << p.pattern.vector_shift, column, p.pattern.rows_in(task.band),
                      static_cast<int>(lesser<i64>(kColumns, p.length - column))};
  if (!task.begin<Arch>(p.pattern)) return;
  sparse::Fault fault;
  if (const sparse::Span span = p.pattern.vectors_of(task.band, fault); span.end - span.begin <= kMostEntries) {
    multiply_slab<Arch, A, B, kTile>(p, window, span, fault);
  } else {
    fault = multiply_plainly<GeneralSum<B>>(a, Window(window));
  }
  report_and_poison(a.report, fault, [&] {
    sparse::poison_rows(p.pattern, task.band, p.c.to, task.batch, {column + ptx::lane_index(), column + window.columns},
                        kWarpSize);
  });
}

}  // namespace kernlet::kernels::spmm_vectors
