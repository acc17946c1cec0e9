// SpMM on the tensor cores, which gathers the rows of b that a band's entries name.
//
// A warp takes a band and a tile of b's columns, or for floats perhaps only some of the band's entries. It runs a
// cp.async pipeline of its own, with 32 entries in a stage. The vectors are widened to 16 bits and read with
// ldmatrix.trans, as the gathered rows are, so both sides have the entries in the same order.
#pragma once

#include "plugins/families/sparse/kernels/band_product.cuh"
#include "plugins/families/sparse/kernels/general.cuh"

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

  // The vector with 16 bits for each value. For integers of at most 8 bits, the high bytes do not matter.
  [[nodiscard]] __device__ __forceinline__ uint4 widened(int dtype) const {
    const u32 first = words[0] | bytes[0] | bytes[1] << 8;
    if constexpr (kWords == 4) {
      if constexpr (!sparse::is_integer(A::kDtype)) {
        if (dtype != A::kDtype) return floats_of_integers<A>({first, words[1]}, dtype);
      }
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
  static constexpr int kChunks = Shared::kChunks;
  using Tile = BandProduct<Arch, A, B, kChunks>;
  using Accumulators = typename Tile::Accumulators;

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
    const uint4 vectors = ptx::ldmatrix_x4_trans(stage.vectors[ptx::lane_index()]);
    const auto load = [&](int chunk) { return ptx::ldmatrix_x4_trans(chunk_at(slot, offsets.to_read, 0, chunk)); };
    if constexpr (sparse::is_integer(B::kDtype)) {
      typename Accumulators::DenseTiles tiles;
      Tile::load_integers(tiles, load);
      typename Accumulators::VectorTile planes;
#pragma unroll
      for (int i = 0; i < kPlanes<A>; ++i) planes[i] = Tile::plane(vectors, i);
      acc.mma(tiles, planes);
    } else {
      typename Accumulators::DenseTiles early;
      typename Accumulators::DenseTiles late;
#pragma unroll
      for (int tile = 0; tile < Tile::kTiles; ++tile) {
        const uint4 top = load(2 * tile);
        const uint4 bottom = load(2 * tile + 1);
        early[tile][0] = {top.x, bottom.x, top.y, bottom.y};
        late[tile][0] = {top.z, bottom.z, top.w, bottom.w};
      }
      acc.mma(early, {{vectors.x, vectors.y}});
      acc.mma(late, {{vectors.z, vectors.w}});
    }
  }
};

// Adds up the sums of the `ways` warps that share a band, and returns whether this warp has the total. One that has
// seen a fault hands on NaN.
template <class Shared, class Accumulators>
__device__ __forceinline__ bool add_up_ways(Accumulators& acc, Shared* own, int ways, const sparse::Fault& fault) {
  const int warp = ptx::warp_index();
  const bool is_first = (warp & (ways - 1)) == 0;
  const auto sums_of = [&](int way) { return reinterpret_cast<float4*>(own + way) + ptx::lane_index(); };
  if (!is_first) acc.store(sums_of(0), __any_sync(ptx::kFullMask, fault.exists()) != 0 ? float_from_bits(~0U) : 1);
  asm volatile("bar.sync %0, %1;" ::"r"(1 + (warp & -ways)), "r"(ways * kWarpSize) : "memory");
#pragma unroll 1
  for (int way = 1; is_first && way < ways; ++way) acc.add(sums_of(way));
  return is_first;
}

template <class Arch, class A, class B, SpmmTile kTile>
__device__ __forceinline__ void multiply_tile(const sparse::Product& p, const Window& window, const sparse::Span& span,
                                              int ways, sparse::Fault& fault) {
  using Warp = WarpTile<Arch, A, B, kTile>;
  constexpr int kRoundEntries = kTile.stages * kWarpSize;
  const int warp = ptx::warp_index();
  auto& shared = reinterpret_cast<typename Warp::Shared*>(ptx::dynamic_shared())[warp];
  const typename Warp::LaneOffsets offsets(warp);
  const int lane = ptx::lane_index();
  const auto batch = static_cast<u32>(window.batch);
  const auto count = static_cast<int>(span.end - span.begin);
  const int byte = lane % Warp::kChunks * kChunkBytes;
  const u8* from = byte * 8 < window.columns * Warp::Tile::kBits
                       ? p.b.line(batch, 0) + window.column * Warp::Tile::kBits / 8 + byte
                       : nullptr;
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
  if constexpr (!sparse::is_integer(B::kDtype)) {
    // A narrow product reads each entry once, from DRAM, for which the pipeline is too short.
    const int ahead_entries = p.length <= Warp::Shared::kColumns ? min(count, 1024) : 0;
    for (int entry = kRoundEntries + 8 * lane; entry < ahead_entries; entry += 8 * kWarpSize) {
      ptx::prefetch_l2(p.a.line(batch, span.begin + entry));
      ptx::prefetch_l2(PrefetchedIndex::words_of(p.pattern, span.begin + entry));
    }
  }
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
  if constexpr (!sparse::is_integer(B::kDtype)) {
    if (ways > 1 && !add_up_ways(acc, &shared, ways, fault)) return;
  }
  if (p.c.has_aligned_rows() && window.columns == Warp::Shared::kColumns) {
    with_output_type<typename Warp::Accumulators::Acc>(
        p.c.to.dtype, [&]<class T>(T) { Warp::Tile::template write_rows<T>(acc, p.c, window, fault); });
    return;
  }
#pragma unroll
  for (int i = 0; i < 4 * Warp::Tile::kTiles; ++i)
    shared.staging.at(p.c.to.by_columns, lane % 4 * 2 + i % 2, Warp::Tile::column_of(i / 4, lane / 4, i / 2 % 2)) =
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
  const int ways = sparse::is_integer(B::kDtype) ? 1 : a.ways;
  const WarpTask task(p.pattern, a.parts, kTile.warps, __ffs(ways) - 1);
  const i64 column = i64{task.part} * kColumns;
  const Window window{task.batch, task.band << p.pattern.vector_shift, column, p.pattern.rows_in(task.band),
                      static_cast<int>(lesser<i64>(kColumns, p.length - column))};
  if (!task.begin<Arch>(p.pattern)) return;
  sparse::Fault fault;
  if (const sparse::Span span = p.pattern.vectors_of(task.band, fault); span.end - span.begin <= kMostEntries) {
    const sparse::Span own =
        sparse::is_integer(B::kDtype) ? span : part_of(span, ptx::warp_index() & (ways - 1), ways, kWarpSize);
    multiply_tile<Arch, A, B, kTile>(p, window, own, ways, fault);
  } else {
    fault = multiply_on_cuda_cores<GeneralAccumulator<B>>(a, Window(window));
  }
  report_and_poison(a.report, fault, [&] {
    if ((ptx::warp_index() & (ways - 1)) != 0) return;
    sparse::poison_rows(p.pattern, task.band, p.c.to, task.batch, {column + ptx::lane_index(), column + window.columns},
                        kWarpSize);
  });
}

}  // namespace kernlet::kernels::spmm_vectors
