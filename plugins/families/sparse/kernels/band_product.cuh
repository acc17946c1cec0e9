// The product of a band with a tile of b's columns, 32 entries at a time, once their rows are in shared memory.
//
// The columns are on the 16-row side of the mma, so the rows are read with ldmatrix.trans. That moves 16-bit units: a
// lane gets a unit from entries 2t and 2t + 1 of each eight, and picks the bytes apart. As in PTX's fragment layouts, g
// is lane / 4 and t is lane % 4.
#pragma once

#include "plugins/families/sparse/kernels/epilogue.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels {

template <class Arch, class A, class B, int kChunks>
struct BandProduct {
  static constexpr int kBits = sparse::bits_in(B::kDtype);
  static constexpr int kTiles = kChunks * 8 / kBits;
  using Accumulators = PlaneAccumulators<Arch, A, B, kTiles>;

  static __device__ __forceinline__ uint2 plane(const uint4& units, int which) {
    return {plane_of(units.x, units.y, which), plane_of(units.z, units.w, which)};
  }

  // `load(chunk)` is the ldmatrix of one 16-byte chunk of the 32 rows.
  template <class Load>
  static __device__ __forceinline__ void load_integers(typename Accumulators::DenseTiles& tiles, const Load& load) {
    const auto tile_of = [](const uint2& top, const uint2& bottom) { return uint4{top.x, bottom.x, top.y, bottom.y}; };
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

  // The epilogue for any output and window, for sums that cannot overflow. Rows 2t and 2t + 1 are stored together if
  // they are neighbours in memory.
  template <class T>
  static __device__ __forceinline__ void write_pairs(const Accumulators& acc, const sparse::Output& c,
                                                     const Window& w) {
    const int inside = ptx::lane_index() % 4 * 2;
    if (inside >= w.rows) return;
    const i64 row = w.row + inside;
    const bool has_both = inside + 1 < w.rows;
    const float of_rows[] = {c.row_factor(w.batch, row), has_both ? c.row_factor(w.batch, row + 1) : 0};
    const i64 down = c.to.by_columns ? i64{sizeof(T)} : c.to.pitch;
    const i64 across = c.to.by_columns ? c.to.pitch : i64{sizeof(T)};
    u8* corner = c.to.line(w.batch, 0) + row * down + w.column * across;
    using Pair = AlignedArray<T, 2>;
    const bool is_one_store =
        has_both && c.to.by_columns && (reinterpret_cast<u64>(corner) | across) % sizeof(Pair) == 0;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int column = column_of(i / 2, ptx::lane_index() / 4, i % 2);
      if (column >= w.columns) continue;
      const float of_column = c.column_scales.at(w.batch, w.column + column);
      const AlignedArray<typename Accumulators::Acc, 2> sums{{acc.at(i / 2, i % 2 * 2), acc.at(i / 2, i % 2 * 2 + 1)}};
      Pair pair;
      store_array<Arch>(pair.values, sums, [&](int j) { return of_rows[j] * of_column; });
      u8* to = corner + column * across;
      if (is_one_store) {
        *reinterpret_cast<Pair*>(to) = pair;
      } else {
        *reinterpret_cast<T*>(to) = pair.values[0];
        if (has_both) *reinterpret_cast<T*>(to + down) = pair.values[1];
      }
    }
  }
};

}  // namespace kernlet::kernels
