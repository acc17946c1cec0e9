// SDDMM that gathers the rows of b which a band's entries name.
//
// The entries are on the 16-row side of the mma, and the band's rows of a on the other. Both run along K in memory, so
// lanes load their operands directly: a chunk each, which orders K in the same way on both sides.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels {

// A warp's sums for the entries from `first` on. A lane has entry g of each eight, and rows 2t and 2t + 1 of its
// vector.
template <class Arch, class Sum, int kHalves>
__device__ __forceinline__ void write_samples(const sparse::Product& p, const WarpTask& task, i64 first,
                                              const int (&columns)[kHalves], const Run<Sum, 2> (&sums)[kHalves],
                                              sparse::Fault& fault) {
  const int inside = ptx::lane_index() % 4 * 2;
  const i64 row = (task.band << p.pattern.vector_shift) + inside;
  const auto entry_of = [&](int half) { return first + 8 * half + ptx::lane_index() / 4; };
  if (inside + 2 <= p.pattern.rows_in(task.band)) {
    with_output_type<Sum>(p.c.to.dtype, [&]<class T>(T) {
      const float of_rows[] = {p.c.row_factor(task.batch, row), p.c.row_factor(task.batch, row + 1)};
      float of_columns[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        of_columns[half] = columns[half] >= 0 ? p.c.column_scales.at(task.batch, columns[half]) : 0;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (columns[half] < 0) continue;
        const int unfit = store_run<Arch>(reinterpret_cast<T*>(p.c.to.line(task.batch, entry_of(half))) + inside,
                                          sums[half], [&](int i) { return of_rows[i] * of_columns[half]; });
        if (unfit >= 0) p.c.note_overflow(task.batch, {entry_of(half), inside + unfit}, fault);
      }
    });
    return;
  }
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
#pragma unroll 1
    for (int i = 0; columns[half] >= 0 && i < min(2, p.pattern.vector_length() - inside); ++i)
      p.write_sampled(task.batch, row + i, columns[half], entry_of(half),
                      i == 0 ? sums[half].values[0] : sums[half].values[1], fault);
  }
}

// Out of line, and it finds its task again, so that it takes no registers from the main loop.
__device__ __noinline__ inline void poison_samples(const SparseArguments& a) {
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, static_cast<int>(blockDim.x / kWarpSize));
  sparse::poison_entries(p.pattern, task.band, p.c.to, task.batch, false, ptx::lane_index(), kWarpSize);
}

namespace sddmm_vectors {

using Arguments = SparseArguments;

// The operands of one mma that a chunk gives, by planes. A chunk of 4-bit values serves four, and one of 16-bit
// integers one.
template <class T>
constexpr int kTurns = sparse::bits_in(T::kDtype) == 4 ? 4 : 2 / kPlanes<T>;

template <class T>
__device__ __forceinline__ uint2 operand_of(const uint4& chunk, int turn, int plane) {
  if constexpr (kPlanes<T> == 2) return {plane_of(chunk.x, chunk.y, plane), plane_of(chunk.z, chunk.w, plane)};
  const uint2 words = turn % 2 == 0 ? uint2{chunk.x, chunk.y} : uint2{chunk.z, chunk.w};
  if constexpr (kTurns<T> == 4) return {raised_nibbles(words.x, turn / 2), raised_nibbles(words.y, turn / 2)};
  return words;
}

template <class Arch, class T, int kTiles>
__device__ __forceinline__ void multiply_chunks(PlaneSums<Arch, T, T, kTiles>& sums, const uint4 (&of_b)[2 * kTiles],
                                                const uint4& of_a) {
  using Sums = PlaneSums<Arch, T, T, kTiles>;
#pragma unroll
  for (int turn = 0; turn < kTurns<T>; ++turn) {
    typename Sums::DenseTiles tiles;
    typename Sums::VectorTile rows;
#pragma unroll
    for (int plane = 0; plane < kPlanes<T>; ++plane) {
      rows[plane] = operand_of<T>(of_a, turn, plane);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint2 top = operand_of<T>(of_b[2 * tile], turn, plane);
        const uint2 bottom = operand_of<T>(of_b[2 * tile + 1], turn, plane);
        tiles[tile][plane] = {top.x, bottom.x, top.y, bottom.y};
      }
    }
    sums.add(tiles, rows);
  }
}

constexpr int kQuadBytes = 4 * kChunkBytes;

// The products of a band's rows with the rows of b that a group of entries names. Lane i has the column of entry i.
template <class Arch, class T, SparseTile kTile>
class Sampler {
 public:
  static constexpr int kHalves = kTile.rows / 8;
  using Pairs = Run<SumOf<T, T>, 2>[kHalves];

  __device__ __forceinline__ Sampler(const sparse::Product& p, const WarpTask& task)
      : p_(p),
        batch_(task.batch),
        bytes_(static_cast<int>(sparse::bytes_for(T::kDtype, p.length))),
        has_row_(ptx::lane_index() / 4 < p.pattern.rows_in(task.band)),
        own_row_(p.a.line(task.batch, (task.band << p.pattern.vector_shift) + ptx::lane_index() / 4) + in_quad()) {}

  // A quad takes an entry, and keeps `stages` chunks of it in flight.
  __device__ __forceinline__ void by_quads(const int (&columns)[kHalves], Pairs& pairs) const {
    const u8* rows[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) rows[half] = row_of_b(columns[half], in_quad());
    PlaneSums<Arch, T, T, kHalves / 2> sums(p_.a.dtype, p_.b.dtype);
#pragma unroll 1
    for (int start = 0; start < bytes_; start += kTile.stages * kQuadBytes) {
      uint4 of_a[kTile.stages];
      uint4 of_b[kTile.stages][kHalves];
#pragma unroll
      for (int step = 0; step < kTile.stages; ++step) {
        const int at = start + step * kQuadBytes;
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
          of_b[step][half] = ptx::ld_global_v4_or_zero(rows[half] + at, columns[half] >= 0 && at + in_quad() < bytes_);
        of_a[step] = chunk_of_a(at);
      }
#pragma unroll
      for (int step = 0; step < kTile.stages; ++step) multiply_chunks(sums, of_b[step], of_a[step]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) pairs[i / 2].values[i % 2] = sums.at(i / 4, i % 4);
  }

  // Two quads share an entry, so that they load a whole cache line. Each half of it meets both halves of a's line, and
  // a quad keeps the sums of the half that matches its own.
  __device__ __forceinline__ void by_lines(int own_column, Pairs& pairs) const {
    const int lane = ptx::lane_index();
    const int in_line = lane % 8 * kChunkBytes;
    const u8* rows[2 * kHalves];
    bool exists[2 * kHalves];
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int column = __shfl_sync(ptx::kFullMask, own_column, i / 2 * 8 + lane / 8 * 2 + i % 2);
      exists[i] = column >= 0;
      rows[i] = row_of_b(column, in_line);
    }
    PlaneSums<Arch, T, T, kHalves> early(p_.a.dtype, p_.b.dtype);
    PlaneSums<Arch, T, T, kHalves> late(p_.a.dtype, p_.b.dtype);
#pragma unroll 1
    for (int start = 0; start < bytes_; start += 2 * kQuadBytes) {
      uint4 of_b[2 * kHalves];
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i)
        of_b[i] = ptx::ld_global_v4_or_zero(rows[i] + start, exists[i] && start + in_line < bytes_);
      const uint4 of_a[] = {chunk_of_a(start), chunk_of_a(start + kQuadBytes)};
      multiply_chunks(early, of_b, of_a[0]);
      multiply_chunks(late, of_b, of_a[1]);
    }
    const bool is_late = in_line >= kQuadBytes;
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      auto top = is_late ? late.at(i / 2, i % 2) : early.at(i / 2, i % 2);
      auto bottom = is_late ? late.at(i / 2, 2 + i % 2) : early.at(i / 2, 2 + i % 2);
      trade(top, bottom, 4);
      pairs[i / 2].values[i % 2] = top + bottom;
    }
  }

 private:
  static __device__ __forceinline__ int in_quad() { return ptx::lane_index() % 4 * kChunkBytes; }

  [[nodiscard]] __device__ __forceinline__ const u8* row_of_b(int column, int byte) const {
    return p_.b.line(batch_, 0) + byte + u64{static_cast<u32>(p_.b.pitch)} * static_cast<u32>(column);
  }
  [[nodiscard]] __device__ __forceinline__ uint4 chunk_of_a(int at) const {
    return ptx::ld_global_v4_or_zero(own_row_ + at, has_row_ && at + in_quad() < bytes_);
  }

  const sparse::Product& p_;
  decltype(WarpTask::batch) batch_;
  int bytes_;
  bool has_row_;
  const u8* own_row_;
};

// The parts are shares of a band's entries. A warp takes the tile's `rows` of them at once.
template <class Arch, class A, class T, SparseTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Sampler<Arch, T, kTile>;
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  const Own sampler(p, task);
  if (!task.begin<Arch>(p.pattern)) return;

  sparse::Fault fault;
  const sparse::Span span = share_of(p.pattern.vectors_of(task.band, fault), task.part, a.parts, kTile.rows);
  for_each_group<kTile.rows>(p.pattern, span, fault, [&](i64 first, int own_column) {
    int columns[Own::kHalves];
#pragma unroll
    for (int half = 0; half < Own::kHalves; ++half)
      columns[half] = __shfl_sync(ptx::kFullMask, own_column, 8 * half + ptx::lane_index() / 4);
    typename Own::Pairs pairs;
    if constexpr (kTile.columns == 2 * kQuadBytes) {
      sampler.by_lines(own_column, pairs);
    } else {
      sampler.by_quads(columns, pairs);
    }
    write_samples<Arch>(p, task, first, columns, pairs, fault);
  });
  report_and_poison(a.report, fault, [&] { poison_samples(a); });
}

}  // namespace sddmm_vectors

// Takes SDDMM's values from a whole product. That is in place of b, and has a line of 32-bit sums for each column.
namespace sample_panel {

using Arguments = SparseArguments;

template <class Arch, class Sum>
__device__ __forceinline__ void sample(const sparse::Product& p, const WarpTask& task, const sparse::Span& span,
                                       sparse::Fault& fault) {
  constexpr int kHalves = kWarpSize / 8;
  const int lane = ptx::lane_index();
  const i64 row = (task.band << p.pattern.vector_shift) + lane % 4 * 2;
  const int rows = p.pattern.rows_in(task.band) - lane % 4 * 2;
  for_each_group<kWarpSize>(p.pattern, span, fault, [&](i64 first, int own_column) {
    int columns[kHalves];
    Run<Sum, 2> pairs[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      columns[half] = __shfl_sync(ptx::kFullMask, own_column, 8 * half + lane / 4);
      const Sum* sums = reinterpret_cast<const Sum*>(p.b.line(0, columns[half])) + row;
#pragma unroll
      for (int i = 0; i < 2; ++i) pairs[half].values[i] = columns[half] >= 0 && i < rows ? sums[i] : 0;
    }
    write_samples<Arch>(p, task, first, columns, pairs, fault);
  });
}

template <class Arch, class A, class B, SparseTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  if (!task.begin<Arch>(p.pattern)) return;
  sparse::Fault fault;
  const sparse::Span span = share_of(p.pattern.vectors_of(task.band, fault), task.part, a.parts, kWarpSize);
  if (p.b.dtype == sparse::kI32) {
    sample<Arch, int>(p, task, span, fault);
  } else {
    sample<Arch, float>(p, task, span, fault);
  }
  report_and_poison(a.report, fault, [&] { poison_samples(a); });
}

}  // namespace sample_panel
}  // namespace kernlet::kernels
